# shellcheck shell=bash
# The restart policy. A launcher sources this file, and defines `say`.
#
# The trainer's status 0 means done, and 1 or 2 that a restart will not help. Any other is a
# failure, and failures are counted for as long as they follow each other with no new checkpoint.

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
