#!/usr/bin/env bash
# install.sh CHECKOUT CONFIG tpu|cuda: installs jaxpt into ./venv, on a TPU host or in a pod.
set -euo pipefail

checkout=$1 config=$2 extras=$3
PATH=$PATH:$HOME/.local/bin
! grep -q '"wandb": "' "$config" || extras+=,wandb
! grep -q '"s3://' "$config" || extras+=,s3
# A TPU image's Python is too old for JAX, and uv fetches a newer one.
command -v uv >/dev/null || python3 -m pip install --quiet --user 'uv>=0.7,<1'
uv venv --quiet --allow-existing --python 3.12 venv
uv pip install --quiet --python venv --compile-bytecode --reinstall-package jaxpt \
  --constraint "$checkout/constraints.txt" "./${checkout}[$extras]"
