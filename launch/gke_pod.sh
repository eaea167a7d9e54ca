#!/usr/bin/env bash
# A pod's command: gke_pod.sh tpu|cuda. Its folder is the run's ConfigMap.
# Status 1 or 2 fails the JobSet. After any other failure, JobSet makes every pod anew.
set -uo pipefail

files=$(cd "$(dirname "$0")" && pwd)
say() { printf 'gke_pod.sh: %s\n' "$*" >&2; }
# shellcheck source=launch/restarts.sh
source "$files/restarts.sh"

export JAXPT_JOIN_SECONDS=${JAXPT_JOIN_SECONDS:-1800}   # Some pods first wait for a node.
# GKE mounts the driver here, and only NVIDIA's own images look for it.
[ "$1" != cuda ] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64

# bash puts off a trap until a command in the foreground has ended.
interruptibly() { "$@" & wait $!; }

install() {
  local tries=0
  python3 -W ignore -m tarfile --extract "$files/jaxpt.tar.xz" checkout || exit 1
  until interruptibly bash "$files/install.sh" checkout "$config" "$1"; do
    back_off $((++tries)) "jaxpt could not be installed." || exit 1
  done
  PATH=$PWD/venv/bin:$PATH
}

# The run folder counts the failed starts, but those of an earlier JobSet are not held against this.
back_off_from_failed_starts() {
  local restarts=${JOBSET_RESTARTS:-0} failures
  [ "$restarts" -gt 0 ] || return 0
  interruptibly timeout 120 jaxpt status --json -- "$(<"$files/run_dir")" >status.json
  case $? in
    0) failures=$(number_in failed_starts <status.json) ;;
    2) failures=$restarts ;;   # No start got as far as making the folder.
    *) failures=1 ;;
  esac
  [ "${failures:-0}" -gt 0 ] || return 0
  back_off $((failures < restarts ? failures : restarts)) "The last start failed." || exit 1
}

# As process 1, the trainer would not hear a SIGTERM that came before it had its handler.
train() {
  local trainer status signalled=''
  jaxpt train "$config" &
  trainer=$!
  trap 'signalled=1; kill "$trainer" 2>/dev/null' TERM
  while wait "$trainer"; status=$?; [ -n "$signalled" ]; do signalled=''; done
  exit "$status"
}

trap 'exit 143' TERM
cd "$(mktemp -d)" || exit 1
config=$files/config.json
if [ -n "${JAXPT_POD_CONFIG:-}" ]; then   # A config with a secret in it comes whole in the Secret.
  config=$PWD/config.json
  printf %s "$JAXPT_POD_CONFIG" >"$config"
  unset JAXPT_POD_CONFIG
fi
command -v jaxpt >/dev/null || install "$1"
back_off_from_failed_starts
train
