"""Asking transformers and llama.cpp what they make of a model."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from tests.commands import llama_cpp, peer_python


def ask_transformers(folder, jobs, version=5):
    """Run all the jobs in one process. Each result has `logits`, and whatever else was asked."""
    folder.mkdir(exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    peer_python(Path(__file__).with_name("transformers_peer.py"), folder, transformers=version)
    results = json.loads((folder / "results.json").read_text())
    logits = [np.load(folder / f"{n}.npy") for n in range(len(jobs))]
    return {name: results[name] | {"logits": each} for name, each in zip(jobs, logits, strict=True)}


def assert_logits_agree(actual, expected, share_of_range=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share_of_range * np.ptp(expected))


def run_llama_cpp(program, model, *arguments, text=""):
    result = subprocess.run(
        [llama_cpp(program), "-m", model, *map(str, arguments)],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout.decode(errors="replace")


def llama_cpp_ids(model, text):
    options = ["--stdin", "--ids", "--no-escape", "--no-parse-special", "--log-disable"]
    return json.loads(run_llama_cpp("llama-tokenize", model, *options, text=text))


def llama_cpp_logits(model, text):
    """The logits after the last token, computed without rounding the keys and values."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", model.parent]
    run_llama_cpp("llama-debug", model, "-p", text, *exact, *saving)
    return np.fromfile(model.with_name(f"llamacpp-{model.stem}.bin"), np.float32)


def llama_cpp_text(model, prompt, tokens):
    """The prompt with its special tokens spelt out, and its greedy continuation."""
    # llama-completion prints from a logging thread that it does not wait for, and so can lose text.
    return run_llama_cpp("llama-simple", model, "-n", tokens, prompt)
