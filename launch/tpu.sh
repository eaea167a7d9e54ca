#!/usr/bin/env bash
# Keeps a run going on a Cloud TPU queued resource. Written for bash 3.2, which macOS has.
set -euo pipefail

usage() {
  cat <<'END'
launch/tpu.sh run    --name NAME --zone ZONE --type TYPE [OPTION...] CONFIG [KEY=VALUE...]
launch/tpu.sh status|logs|stop|delete --name NAME --zone ZONE

  run      Check the config, get the TPU, train and follow the log. Resumes after a pre-emption.
  status   Print the state of the TPU and of its hosts.
  logs     Print the hosts' logs.
  stop     Save a checkpoint and stop training. The TPU stays.
  delete   Delete the TPU. The run folder stays.

  --project ID        Default: gcloud's own.
  --tunnel-through-iap, --internal-ip
                      How ssh reaches hosts that have no external address.
  --dry-run           Print the gcloud commands, and run none.
For run:
  --type TYPE         v4-N, v5e-N, v5p-N or v6e-N.
  --slices N          How many slices of that type. Default: 1.
  --spot              Cheaper, but may be taken away.
  --env NAME          Give the hosts this environment variable, such as HF_TOKEN. Repeatable.
  --create-flag FLAG  Add a flag to gcloud's create, such as --network=lab. Repeatable.
  --shared DIR        A folder that every host mounts, and that may hold run_dir and the data.
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
poll_seconds=${JAXPT_POLL_SECONDS:-30}
away_seconds=${JAXPT_AWAY_SECONDS:-3600}   # Maintenance takes the hosts of an ACTIVE TPU away.
JAXPT_RESTART_SECONDS=${JAXPT_RESTART_SECONDS:-$poll_seconds}
# shellcheck source=launch/restarts.sh
source "$checkout/launch/restarts.sh"
# shellcheck source=launch/gcloud.sh
source "$checkout/launch/gcloud.sh"

name='' zone='' project='' type='' slices=1 shared='' dry_run='' runtime='' route=''
create_flags=() variables=() config=()
state=ABSENT failures=0 last_step=0

say() { printf 'tpu.sh: %s\n' "$*" >&2; }
quit() { say "$2"; exit "$1"; }

parse_arguments() {
  local run_only=''
  while [ $# -gt 0 ]; do
    case $1 in
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    esac
    case $1 in
      -h | --help) usage; exit 0 ;;
      --dry-run) dry_run=1 ;;
      --tunnel-through-iap | --internal-ip)
        [ "${route:-$1}" = "$1" ] || quit 2 "Give $route or $1, not both."
        [ "$action" != delete ] || quit 2 "$1: delete does not use ssh."
        route=$1 ;;
      --spot) create_flags+=(--spot); run_only=$1 ;;
      --name | --zone | --project | --type | --slices | --env | --create-flag | --shared)
        [ $# -gt 1 ] || quit 2 "$1 needs a value."
        set_option "$1" "$2"
        case $1 in --name | --zone | --project) ;; *) run_only=$1 ;; esac
        shift ;;
      -*) quit 2 "$1 is not an option. See --help." ;;
      *) config+=("$1"); run_only=${1%%=*} ;;   # A value may be a secret.
    esac
    shift
  done
  [ "$action" = run ] || [ -z "$run_only" ] || quit 2 "$run_only: only run takes this."
  [[ $name =~ ^[[:lower:]][[:lower:][:digit:]-]*$ ]] ||
    quit 2 "Give a --name of lower-case letters, digits and hyphens."
  [ -n "$zone" ] || quit 2 "Give the --zone, such as us-east5-b."
}

set_option() {
  case $1 in
    --name) name=$2 ;;
    --zone) zone=$2 ;;
    --project) project=$2 ;;
    --type) type=${2/v5litepod/v5e} ;;
    --slices) slices=$2 ;;
    --shared) shared=$2 ;;
    --create-flag) create_flags+=("$2") ;;
    --env)
      printenv -- "$2" >/dev/null || quit 2 "--env takes the name of an exported variable."
      variables+=("$2") ;;
  esac
}

choose_runtime() {
  [[ $slices =~ ^[1-9][0-9]*$ ]] || quit 2 "--slices is '$slices'. Give a whole number."
  [[ $away_seconds =~ ^[1-9][0-9]*$ ]] ||
    quit 2 "JAXPT_AWAY_SECONDS is '$away_seconds'. Give a whole number."
  case $type in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5e-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) quit 2 "Give a --type such as v6e-16. After v6e, TPUs need launch/gke.sh." ;;
  esac
}

# Starting a run and keeping it going

# The hosts get the config with its overrides applied, so no argument passes through a remote shell.
check_and_pack() {
  local variable target=$type
  [ "$slices" = 1 ] || target=${slices}x$type
  [ ${#config[@]} -gt 0 ] || quit 2 "Give a config: a YAML file or the name of a recipe."
  PATH=$PATH:$checkout/.venv/bin jaxpt check "${config[@]}" --target "$target" --no-data --json \
    --show-secrets >"$work/check.json" ||
    quit $? "The check failed, so nothing was created or started."
  python3 "$checkout/launch/pod_config.py" for-hosts "$shared" <"$work/check.json" \
    >"$work/config.json"
  for variable in ${variables[@]+"${variables[@]}"}; do
    printf 'export %q=%q\n' "$variable" "$(printenv -- "$variable")"
  done >"$work/environment"
  (umask 077 && COPYFILE_DISABLE=1 tar -czf "$work/jaxpt.tar.gz" --exclude=__pycache__ \
    -C "$checkout" pyproject.toml constraints.txt README.md LICENSE jaxpt configs \
    launch/install.sh launch/pod_config.py -C "$work" config.json environment)
}

failed() {
  failures=$((failures + 1))
  back_off "$failures" "$1" || exit 1
}

ship() { to_hosts scp "$checkout/launch/tpu_worker.sh" "$work/jaxpt.tar.gz" "$name:"; }

# Starts training, unless it is going already. Like follow, it fails if a host does not answer.
start() {
  local hosts
  ship && hosts=$(host_states) || return 1
  if grep -q '^running' <<<"$hosts"; then
    grep -qx "running $(cksum <"$work/config.json")" <<<"$hosts" ||
      quit 2 "$name is training with another config. Stop that run first, or use another --name."
    say "This run is going already."
  else
    [ -n "$dry_run" ] || say "Installing and starting on every host."
    if ! hosts=$(on_hosts install "${type%-*}"); then
      grep -qx 'install failed' <<<"$hosts" || return 1
      failed "The hosts could not be set up."
      return
    fi
    on_hosts start || return 1
  fi
  started=1
}

# Shows what is new in the logs. Exits if the run is over, and clears started if it crashed.
follow() {
  local hosts status step
  hosts=$(host_states) && on_hosts log "$$-$launched_at" || return 1
  grep -qvx 'exited 0' <<<"$hosts" || quit 0 "The run has finished."
  grep -qvE '^(running.*|exited 0)$' <<<"$hosts" || return 0
  on_hosts halt && on_hosts log "$$-$launched_at" || return 1
  ! grep -qx stopped <<<"$hosts" || quit 143 "The run was stopped. Run this again to continue."
  look && [ "$state" = ACTIVE ] || return 0   # If the TPU is going, that is the cause.
  for status in 2 1; do
    ! grep -qx "exited $status" <<<"$hosts" ||
      quit "$status" "The run ended with status $status, which a restart would not mend."
  done
  started=''
  # A host is asked, since this machine need not be able to read the run folder.
  step=$(on_first_host progress | number_in checkpoint_step | tail -n 1) || true
  [ "${step:-0}" -le "$last_step" ] || last_step=$step failures=0
  failed "Training broke off ($(tally <<<"$hosts"))."
}

use_the_tpu() {
  local next=start
  [ -z "$started" ] || next=follow
  if "$next"; then
    away_since=''
    return
  fi
  away_since=${away_since:-$SECONDS}
  [ $((SECONDS - away_since)) -le "$away_seconds" ] ||
    quit 1 "Some hosts have not answered for $away_seconds s; giving up."
  say "Some hosts did not answer. Asking again."
  [ -z "$started" ] || ship || true   # A host may come back with a new disk.
}

replace_the_tpu() {
  if [ "$state" = FAILED ]; then
    queued describe "$name" '--format=value(state.failedData.error.message)' >&2 || true
    failed "Google Cloud could not provide $name."
  else
    say "$name was taken away. Asking for another, to resume from the last checkpoint."
    failures=0
  fi
  remove || return 0
  until create; do
    failed "$name could not be created."
  done
}

run() {
  local launched_at started='' away_since='' shown=''
  launched_at=$(date +%s)
  choose_runtime
  check_and_pack
  look
  [ -z "$dry_run" ] || { create; start; return; }
  case $state in
    ABSENT) create ;;
    SUSPENDED | FAILED) remove; create ;;
    *) [ "$shape" = "${slices}x${type/v5e/v5litepod}" ] ||
      quit 2 "$name exists as $shape, not ${slices}x$type. Delete it, or use another --name." ;;
  esac
  while true; do
    if look; then
      [ "$state" = "$shown" ] || say "$name is $state."
      shown=$state
      [ "$state" = ACTIVE ] || started='' away_since=''
      case $state:$ended_by in
        ABSENT:* | DELETING:* | SUSPEND*:USER) quit 1 "$name was deleted, so it is not replaced." ;;
        SUSPENDED:* | FAILED:*) replace_the_tpu ;;
        ACTIVE:*) use_the_tpu ;;
      esac
    else
      away_since=''   # It may be this machine that is cut off.
    fi
    sleep "$poll_seconds"
  done
}

# The other actions

require_active() {
  look
  [ "$state" = ACTIVE ] || quit 1 "$name is $state in $zone, so it has no hosts."
}

status() {
  look
  [ -n "$dry_run" ] || echo "$name: $state${shape:+ ($shape)}"
  [ "$state" != ACTIVE ] || host_states | tally
}

delete() {
  look
  [ "$state" != ABSENT ] || quit 2 "There is no $name in $zone. Check --zone and --project."
  remove
  [ -n "$dry_run" ] || say "Deleted $name."
}

action=${1:-}
case $action in
  run | status | logs | stop | delete) parse_arguments "${@:2}" ;;
  -h | --help) usage; exit 0 ;;
  *) usage >&2; exit 2 ;;
esac
exec 3>&1   # For --dry-run, whose output must get past command substitutions.
work=$(mktemp -d)
trap 'rm -rf "$work"; mention_the_bill' EXIT
trap 'quit 130 "No longer watching. Training goes on, but will not resume after a pre-emption."' INT
case $action in
  run) run ;;
  status) status ;;
  logs) require_active; on_hosts log ;;
  stop) require_active; on_hosts stop ;;
  delete) delete ;;
esac
