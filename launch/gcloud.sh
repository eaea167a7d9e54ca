# shellcheck shell=bash disable=SC2034,SC2154
# How tpu.sh talks to Google Cloud. It sources this file, and the two share their variables.

HOST_STATE='^(running|exited|stopped|idle)'

# gcloud says a lot on stderr, which is shown only if the command fails. When it cannot reach a
# slice at all, it warns of that and exits with 0.
queued() {
  set -- gcloud compute tpus queued-resources "$@" "--zone=$zone" ${project:+"--project=$project"}
  if [ -n "$dry_run" ]; then
    { printf '%q ' "$@"; echo --quiet; } >&3
  elif ! "$@" --quiet </dev/null 2>"$work/stderr" ||
    grep -q 'Could not prepare all' "$work/stderr"; then
    tail -n 20 "$work/stderr" >&2
    return 1
  fi
}

to_hosts() { queued "$@" --node=all --worker=all --batch-size=all ${route:+"$route"}; }

on_hosts() { to_hosts ssh "$name" "--command=bash tpu_worker.sh $*"; }

on_first_host() {
  queued ssh "$name" --node=0 --worker=0 ${route:+"$route"} "--command=bash tpu_worker.sh $*"
}

# A VM has four chips, but a v5e-8 or a v6e-8 is one VM. v4 and v5p count half-chips.
count_hosts() {
  local size=${shape##*-}
  case $shape in
    *xv4-* | *xv5p-*) echo $((${shape%%x*} * size / 8)) ;;
    *) echo $((${shape%%x*} * (size > 8 ? size / 4 : 1))) ;;
  esac
}

# Prints a line for each host that answers, and fails unless all do.
host_states() {
  local answers status=0 answered
  answers=$(on_hosts state) || status=1
  [ -z "$dry_run" ] || return 0
  grep -E "$HOST_STATE" <<<"$answers" || true
  answered=$(grep -cE "$HOST_STATE" <<<"$answers") || true
  [ "$answered" -lt "$(count_hosts)" ] || return "$status"
  say "Only $answered of $(count_hosts) hosts answered."
  return 1
}

# From a line for each host to "hosts: 1 exited 2, 3 running".
tally() {
  sed 's/^running.*/running/' | sort | uniq -c |
    awk '{ $1 = $1; all = all (NR > 1 ? ", " : "hosts: ") $0 } END { if (NR) print all }'
}

# Sets state, shape and ended_by. Unlike describe, list tells a missing TPU from a failed call.
look() {
  local rows size='tpu.nodeSpec.len(),tpu.nodeSpec[0].node.acceleratorType.basename()'
  rows=$(queued list "--format=value(name.basename(),state.state,$size,state.stateInitiator)") ||
    return 1
  [ -z "$dry_run" ] || { state=ACTIVE shape='' ended_by=''; return; }
  read -r state shape ended_by <<<"$(awk -F '\t' -v name="$name" '
    $1 == name { print $2, $3 "x" $4, $5; found = 1 }
    END { if (!found) print "ABSENT" }' <<<"$rows")"
}

create() {
  local nodes=("--node-id=$name")
  [ "$slices" = 1 ] || nodes=("--node-count=$slices" "--node-prefix=$name")
  queued create "$name" "${nodes[@]}" "--accelerator-type=${type/v5e/v5litepod}" \
    "--runtime-version=$runtime" ${create_flags[@]+"${create_flags[@]}"} && state=ACCEPTED
}

remove() { queued delete "$name" --force && state=ABSENT; }

mention_the_bill() {
  local delete="launch/tpu.sh delete --name $name --zone $zone${project:+ --project $project}"
  case $dry_run$state in
    ACTIVE) say "$name is still running and billing. To end that: $delete" ;;
    CREATING | ACCEPTED | WAITING_FOR_RESOURCES | PROVISIONING)
      say "$name is still queued, and bills once it is granted. To end that: $delete" ;;
  esac
}
