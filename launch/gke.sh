#!/usr/bin/env bash
# Trains on Google Kubernetes Engine. This finds a Python that has jaxpt's libraries, for gke.py.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}   # What is checked is what is shipped.
jaxpt=$(command -v jaxpt || echo "$checkout/.venv/bin/jaxpt")
beside_jaxpt=$(dirname "$(readlink "$jaxpt" || echo "$jaxpt")")/python
for python in "$beside_jaxpt" "$checkout/.venv/bin/python" python3; do
  if "$python" -c 'import jaxpt' 2>/dev/null; then exec "$python" "$checkout/launch/gke.py" "$@"; fi
done
echo "gke.sh: jaxpt is not installed. Run: pip install --editable $checkout" >&2
exit 2
