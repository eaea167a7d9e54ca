#!/usr/bin/env bash
# Installs the outside programs that `make test-peers` checks against, into .peers/. Linux only.
set -euo pipefail
cd "$(dirname "$0")/.."
peers="$PWD/.peers"

if ! command -v micromamba >/dev/null; then
  echo "The peers need micromamba, for llama.cpp and Python 3.12. Install it first." >&2
  exit 1
fi
conda() { micromamba create --quiet --yes --prefix "$peers/$1" --channel conda-forge "${@:2}"; }
rm -rf "$peers"
mkdir -p "$peers/bin"

# PyTorch and its users get an environment of their own, because they hold tokenizers below 1.0.
"${PYTHON:-python3}" -m venv "$peers/torch"
pip=("$peers/torch/bin/python" -m pip install --quiet --no-compile)
"${pip[@]}" torch==2.13.0 transformers==5.27.1 datatrove==0.10.1 tokenizers==0.23.3 \
  orjson protobuf requests sentencepiece
"${pip[@]}" --no-deps megatron-core==0.16.1
"${pip[@]}" --no-deps --target "$peers/transformers4" \
  transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2

conda llama.cpp 'llama.cpp=*=cpu*'

# The newest JAX, with the TPU compiler.
conda newest python=3.12 pip
"$peers/newest/bin/python" -m pip install --quiet --no-compile --constraint constraints.txt \
  --editable '.[dev,tpu]'

for tool in gcloud:google-cloud-sdk shellcheck:shellcheck; do
  if ! command -v "${tool%:*}" >/dev/null; then
    conda "${tool%:*}" "${tool#*:}"
    ln -s "$peers/${tool%:*}/bin/${tool%:*}" "$peers/bin/"
  fi
done
