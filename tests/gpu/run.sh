#!/usr/bin/env bash
# `make test-gpu`: run.sh JAX_PYTHON TORCH_PYTHON. A part that fails does not stop the later ones.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit
jax=$1 torch=$2 results=${RESULTS:-build/test-gpu.txt} status=0
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
mkdir -p "$(dirname "$results")" && : >"$results"

part() {
  echo "== after $SECONDS s: ${*:2}" | tee -a "$results"
  "$@" 2>&1 | tee -a "$results" || status=1
}

timing=(--bench-only --windows 4 --torch "$torch")
experts=(--windows 4 --counts 64 --variants compute.experts=loop compute.matmul=fp8 --
  optimizer.name=adamw model.experts.active=8)
if [[ ${JAX_PLATFORMS:-} == cpu ]]; then
  echo "A rehearsal on a CPU, at small sizes. It says nothing about a GPU." | tee -a "$results"
  timing+=(--lead 1 --windows 2 model.layers=1 model.width=192 model.mlp_width=256 model.heads=3
    model.kv_heads=1 train.batch_size=1 data.seq_len=64)
  experts+=(model.layers=1 model.experts.mlp_width=48 train.batch_size=1)
elif "$jax" -c 'import jax; jax.devices("cuda")'; then
  experts+=(model.layers=2 model.width=2048 model.heads=16 model.experts.mlp_width=768
    model.mlp_width=6144 data.seq_len=4096 train.batch_size=4)
else
  echo "JAX sees no GPU. To rehearse without one: JAX_PLATFORMS=cpu make test-gpu" >&2
  exit 1
fi

part "$jax" -m pytest -m gpu tests/gpu --verbose --capture=no --no-header --show-capture=no
part "$jax" benchmarks/speed.py 135m "${timing[@]}"
part "$jax" benchmarks/speed.py 1b "${timing[@]}"
part "$jax" benchmarks/speed.py 1b "${timing[@]}" compute.matmul=fp8
part "$jax" benchmarks/experts.py "${experts[@]}"
echo "== done after $SECONDS s, with status $status" | tee -a "$results"
exit "$status"
