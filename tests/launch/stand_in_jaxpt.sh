#!/usr/bin/env bash
# A `jaxpt` that needs no JAX. `check` loads the real config. The Nth `train` on a host ends with
# the Nth word of $ENDINGS: a status, or `never`. HOST0_ENDINGS overrides that for the first host.
# With a + before its ending, that start saves a checkpoint, and `status` reports one step more.
if [ "$1" = check ]; then
  answer=$CLOUD/../checked.$(printf '%s\n' "$@" | cksum)   # Most tests ask the same.
  [ -s "$answer" ] || "$PYTHON" -c '
import json, sys
from jaxpt.config.load import load
from jaxpt.errors import UserError
from jaxpt.system.console import without_secrets
try:
    config = load(sys.argv[1], [word for word in sys.argv[2:] if "=" in word])
except UserError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
shown = {"config": config.model_dump(mode="json"), "given": config.given}
print(json.dumps(shown if "--show-secrets" in sys.argv else without_secrets(shown)))' "${@:2}" >"$answer" || exit
  exec cat "$answer"
fi

if [ "$1" = status ]; then
  [[ " $* " == *" ${RUN_DIR:-gs://bucket/run} "* ]] || exit 2
  [ -z "${STATUS_FAILS:-}" ] || exit "$STATUS_FAILS"
  step=$(grep -sc . "$CLOUD/checkpoints") || step=null
  printf '{"runs": [{"step": 999, "checkpoint_step": %s,\n "failed_starts": %s}]}\n' \
    "$step" "${FAILED_STARTS:-0}"
  exit
fi

trap 'echo "host $host saved"; exit "${ON_SIGTERM:-143}"' TERM
[ "${ON_SIGTERM:-}" != nothing ] || trap '' TERM
host=${JAXPT_PROCESS_ID:-0}
[ "$host" != 0 ] || ENDINGS=${HOST0_ENDINGS:-$ENDINGS}
echo "${JAXPT_CLUSTER:-} ${LAPTOP_SECRET:-}" >>"$CLOUD/starts.$host"
attempt=$(wc -l <"$CLOUD/starts.$host")
ending=$(cut -d ' ' -f "$attempt" <<<"$ENDINGS")
[[ $ending != +* ]] || echo saved >>"$CLOUD/checkpoints"
ending=${ending#+}
echo "host $host, attempt $attempt"
while [ "$ending" = never ]; do sleep 0.1; done
exit "$ending"
