#!/usr/bin/env bash
# `gcloud compute tpus queued-resources` for tests: a host is a folder, and ssh is a local process.
# $CLOUD holds the commands so far, and a folder for each TPU with its state and its hosts' homes.
# A test makes a slice unreachable with the file $CLOUD/away.SLICE, and has a host's answers lost
# with $CLOUD/mute.HOST.
set -euo pipefail
shopt -s nullglob

(IFS=$'\t'; echo "$*") >>"$CLOUD/commands"
action=$4 slices=1 words=()
for word in "${@:5}"; do
  case $word in
    --node-count=*) slices=${word#*=} ;;
    --accelerator-type=*) type=${word#*=} ;;
    --command=*) command=${word#*=} ;;
    --*) ;;
    *) words+=("$word") ;;
  esac
done

set_state() { echo "$2" >"$1/next" && mv "$1/next" "$1/state"; }

power_off() {
  for pid in "$tpu"/host*/jaxpt-launch/attempt/pid; do
    [ -e "${pid%pid}status" ] || kill -s KILL "$(<"$pid")" || true
    flock --wait 10 "${pid%attempt/pid}running.lock" true
  done
}

# With a node that it cannot prepare, gcloud warns, goes on with the rest, and exits with 0.
reach() {
  local index per_slice=$((${#homes[@]} / $(cut -f 1 "$tpu/shape")))
  host_count=${#homes[@]}
  for index in "${!homes[@]}"; do
    if [[ $* != *"--node=all --worker=all"* ]] && ((index > 0)); then
      unset 'homes[index]'
    elif [ "$(<"$tpu/state")" != ACTIVE ] || [ -e "$CLOUD/away.$((index / per_slice))" ]; then
      unset 'homes[index]'
      echo "WARNING: Could not prepare all $((host_count / per_slice)) nodes," \
        "attempting to ssh into the rest." >&2
    fi
  done
}

ssh() {
  local index sessions=() status=0
  for index in "${!homes[@]}"; do
    (
      cd "${homes[index]}"
      unset "${!LAPTOP_@}"
      [ ! -e "$CLOUD/mute.$index" ] || exec >/dev/null
      HOME=$PWD JAXPT_PROCESSES=$host_count JAXPT_PROCESS_ID=$index exec bash -c "$command"
    ) &
    sessions+=($!)
  done
  for session in "${sessions[@]}"; do wait "$session" || status=$?; done
  return "$status"
}

if [ "$action" = list ]; then
  for file in "$CLOUD"/*/state; do
    tpu=${file%/state}
    read -r state initiator <"$file"
    printf '%s\t%s\t%s\t%s\n' "${tpu##*/}" "$state" "$(<"$tpu/shape")" "$initiator"
    [ "$state" != WAITING_FOR_RESOURCES ] || set_state "$tpu" "${GRANTED:-ACTIVE}"
  done
  exit
fi

tpu=$CLOUD/${words[-1]%:}
homes=("$tpu"/host*)
case $action in
  scp | ssh) reach "$@" ;;&
  create)
    mkdir "$tpu"
    case $type in   # From Cloud TPU's tables.
      v5litepod-8 | v6e-8) hosts=1 ;;
      v4-16 | v5p-16) hosts=2 ;;
      v5litepod-16 | v6e-16) hosts=4 ;;
    esac
    for ((host = 0; host < hosts * slices; host++)); do mkdir "$tpu/host$host"; done
    printf '%s\t%s' "$slices" "$type" >"$tpu/shape"
    set_state "$tpu" WAITING_FOR_RESOURCES ;;
  delete) power_off; rm -r "$tpu" ;;
  scp) for home in "${homes[@]}"; do cp "${words[@]:0:${#words[@]}-1}" "$home"; done ;;
  ssh)
    [[ $command != *" start" ]] || ssh   # gcloud repeats a command whose connection dropped.
    ssh ;;
  suspend)   # Not gcloud's: it is how a test takes a TPU away.
    set_state "$tpu" "SUSPENDING ${words[0]}"
    power_off
    set_state "$tpu" "SUSPENDED ${words[0]}" ;;
esac
