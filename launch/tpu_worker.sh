#!/usr/bin/env bash
# What tpu.sh runs on each TPU host. gcloud repeats a command whose connection dropped, so every
# action is safe to repeat.
set -Eeuo pipefail

script=$(realpath "$0")
mkdir -p ~/jaxpt-launch
cd ~/jaxpt-launch

is_running() { ! flock --nonblock --shared running.lock true; }

# install GENERATION
install() {
  exec 8>install.lock
  flock 8
  ! is_running || return 0
  trap 'echo install failed' ERR   # To tpu.sh, a failed ssh looks the same otherwise.
  rm -rf checkout attempt
  mkdir -m 700 checkout
  tar -xzf ~/jaxpt.tar.gz -C checkout
  bash checkout/launch/install.sh checkout checkout/config.json tpu
  # Without them, the runtime of v5e and later is slow to start and to stop.
  [ "$1" = v4 ] || sudo -n tee /sys/kernel/mm/transparent_hugepage/enabled <<<always >/dev/null ||
    echo "Transparent huge pages could not be turned on." >&2
}

start() {
  mkdir attempt 2>/dev/null || return 0
  exec 9>running.lock
  flock 9
  touch train.log
  wc -c <train.log >attempt/log_start
  setsid bash "$script" train </dev/null >>train.log 2>&1 &   # It inherits the lock.
}

train() {
  local status=0
  # shellcheck source=/dev/null
  source checkout/environment
  JAXPT_CLUSTER=auto venv/bin/jaxpt train checkout/config.json 9>&- &
  echo $! >attempt/pid
  wait $! || status=$?
  echo "$status" >attempt/status
}

state() {
  if [ -e attempt/stopped ]; then
    echo stopped
  elif is_running; then
    echo "running $(cksum <checkout/config.json)"
  elif [ -e attempt/status ]; then
    echo "exited $(cat attempt/status)"
  else
    echo idle
  fi
}

progress() (
  # shellcheck source=/dev/null
  source checkout/environment
  run_dir=$(python3 -c 'import json, sys; print(json.load(sys.stdin.buffer)["run_dir"])' \
    <checkout/config.json)
  timeout 120 venv/bin/jaxpt status --json -- "$run_dir" 2>/dev/null || true
)

# Prints the whole log; or, for a named reader, the lines of this attempt that it has not seen.
log() {
  [ -e attempt/log_start ] || return 0
  [ $# -gt 0 ] || exec cat train.log
  local seen size
  seen=$(cat "attempt/seen.$1" 2>/dev/null || cat attempt/log_start)
  size=$(wc -c <train.log)
  head -c "$size" train.log | tail -c "+$((seen + 1))"
  echo "$size" >"attempt/seen.$1"
}

# SIGTERM makes the trainer save and exit. One that has lost a peer may never get that far.
halt() {
  local signal
  for signal in TERM KILL; do
    is_running || return 0
    until [ -s attempt/pid ] || ! is_running; do sleep 0.1; done
    kill -s "$signal" "$(cat attempt/pid)" 2>/dev/null || true
    flock --wait 600 --shared running.lock true || true
  done
}

# The mark tells a person's stop from a pre-emption, which also comes as SIGTERM.
stop() {
  ! is_running || touch attempt/stopped
  halt
}

case $1 in
  install) install "$2" ;;
  start) start ;;
  train) train; exit ;;   # A later launch may have overwritten this file, so read no more of it.
  state) state ;;
  progress) progress ;;
  log) log "${@:2}" ;;
  halt) halt ;;
  stop) stop ;;
esac
