#!/usr/bin/env bash
# sbatch [SLURM OPTION...] launch/slurm.sbatch CONFIG [KEY=VALUE...]
#
# Submit it with jaxpt on PATH. A node's tasks share its GPUs out among themselves. run_dir, the
# sources and the cache must be on storage that the nodes share.
#
#SBATCH --job-name=jaxpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

say() { printf 'slurm.sbatch: %s\n' "$*" >&2; }

# Slurm runs this script apart from its folder, so it has its own copy of launch/restarts.sh.
max_restarts=${JAXPT_RESTARTS:-6}
first_delay=${JAXPT_RESTART_SECONDS:-10}
if ! [[ $max_restarts =~ ^(0|[1-9][0-9]*)$ && $first_delay =~ ^[0-9]+(\.[0-9]+)?$ ]]; then
  echo "JAXPT_RESTARTS is '$max_restarts' and JAXPT_RESTART_SECONDS is '$first_delay'." \
    "Give a whole number, and a number of seconds." >&2
  exit 2
fi

# back_off FAILURES WHAT_HAPPENED: waits before the next try, or fails if there is to be none.
back_off() {
  local delay timer
  if [ "$1" -gt "$max_restarts" ]; then
    say "$2 That is $1 failures in a row with no new checkpoint; giving up."
    return 1
  fi
  delay=$(awk -v first="$first_delay" -v n="$1" 'BEGIN { print first * 2 ^ (n > 6 ? 5 : n - 1) }')
  say "$2 Trying again in $delay s."
  sleep "$delay" &
  timer=$!
  wait "$timer" || kill "$timer" 2>/dev/null || true   # Unlike sleep, wait gives way to a trap.
}

# number_in KEY: the whole number that the JSON on stdin has for that key, if any.
number_in() { sed -n "s/.*\"$1\": *\([0-9][0-9]*\).*/\1/p"; }
# End of the copy.

# newest_checkpoint SECONDS: prints its step, or 0 if there is none. Fails if it cannot tell in time.
newest_checkpoint() {
  local step
  [ -n "$run_dir" ] || return 1
  step=$(timeout "$1" jaxpt status --json -- "$run_dir" 2>/dev/null | number_in checkpoint_step) ||
    [ $? = 2 ] || return 1
  echo "${step:-0}"
}

requeue() {
  if [ "${SLURM_RESTART_COUNT:-0}" -ge "$max_restarts" ] &&
    step=$(newest_checkpoint 10) && [ "$step" = "$first_step" ]; then
    say "This job's whole turn brought no new checkpoint; giving up. Is --time too short?"
    exit 1
  fi
  say "Requeueing the job."
  local tries=0
  until scontrol requeue "$SLURM_JOB_ID"; do
    back_off $((++tries)) "The job could not be requeued." || exit 75
  done
  exit 143
}

# Has the trainers save and stop, and the job requeued before its limit even if they never do.
wind_up() {
  local end
  end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
  if [[ $end =~ ^[0-9]+$ ]]; then
    sleep_until $(((started + end) / 2))   # A short job is warned as soon as it starts.
  else
    end=$(($(date +%s) + 540))
  fi
  say "The time limit is near, so the run saves and stops."
  scancel --signal=TERM "$SLURM_JOB_ID"
  sleep_until $((end - 15))
  kill -s ALRM $$
}

sleep_until() { while [ "$(date +%s)" -lt "$1" ]; do sleep 1; done; }

# The other tasks may still be saving when the first exits, so they get time to finish. srun's own
# errors would have status 1.
train() {
  SLURM_EXIT_ERROR=75 srun --kill-on-bad-exit=0 --wait=120 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" jaxpt train "$@" &
  local srun=$! warned_before=$winding_up
  wait "$srun"
  status=$?
  if [ "$winding_up" != "$warned_before" ]; then   # The trap cut the wait short.
    wait "$srun"
    status=$?
  fi
}

started=$(date +%s) winding_up='' failures=0
trap '[ -n "$winding_up" ] || { wind_up & winding_up=$!; }' USR1
trap requeue ALRM
trap '[ -z "$winding_up" ] || kill "$winding_up" 2>/dev/null' EXIT

# With the Python that is installed beside jaxpt. The trainer reports a config's mistakes.
run_dir=$(PATH=$(dirname "$(realpath "$(command -v jaxpt)")"):$PATH python3 -c '
import sys, jaxpt
print(jaxpt.load_config(sys.argv[1], sys.argv[2:]).run_dir)' "$@" 2>/dev/null) ||
  say "The config could not be read here, so a new checkpoint will not reset the failures."
first_step=$(newest_checkpoint 60)
last_step=${first_step:-0}

while true; do
  train "$@"
  case $status in 0 | 1 | 2) exit "$status" ;; esac
  # 143 is a stop on SIGTERM. scancel ends this script too, so it never gets here.
  [ "$status" != 143 ] && [ -z "$winding_up" ] || requeue
  if step=$(newest_checkpoint 60) && [ "$step" -gt "$last_step" ]; then
    last_step=$step failures=0
  fi
  back_off $((++failures)) "Training broke off with status $status." || exit "$status"
  [ -z "$winding_up" ] || requeue
done
