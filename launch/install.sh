#!/usr/bin/env bash
# install.sh CHECKOUT CONFIG tpu|cuda: installs jaxpt into ./venv, on a TPU host or in a pod.
set -euo pipefail

checkout=$1 config=$2 platform=$3
PATH=$PATH:$HOME/.local/bin
# A TPU image's Python is too old for JAX, and uv fetches a newer one.
command -v uv >/dev/null || python3 -m pip install --quiet --user 'uv>=0.7,<1'
uv venv --quiet --allow-existing --python 3.12 venv
extras=$(venv/bin/python "$(dirname "$0")/pod_config.py" extras "$platform" <"$config")
uv pip install --quiet --python venv --compile-bytecode --reinstall-package jaxpt \
  --constraint "$checkout/constraints.txt" "./${checkout}[$extras]"
