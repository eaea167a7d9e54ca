from pathlib import Path

import numpy as np
import pytest

import jaxpt
from jaxpt.job.summary import sequences_of_step
from tests import commands, toy


@pytest.mark.peers
def test_ten_steps_agree_with_transformers_llama_under_torchs_adamw(config, finished, tmp_path):
    commands.jaxpt("export", finished, "--format", "hf", "--out", tmp_path / "start")
    keys = [
        f"init_from={tmp_path}/start",
        "train.steps=10",
        "eval.holdout=0",
        "schedule.min_lr=1e-3",
    ]
    toy.train(config, *keys)
    lines, loaded = toy.metrics(tmp_path / "run"), jaxpt.load_config(config, keys)
    rows = [[row["tokens"] for row in sequences_of_step(loaded, step)] for step in range(1, 11)]
    np.savez(tmp_path / "batches", rows=rows, rates=[line["lr"] for line in lines])

    peer = Path(__file__).with_name("torch_peer.py")
    commands.peer_python(peer, tmp_path / "start", tmp_path / "batches.npz", tmp_path / "torch.npz")
    theirs = np.load(tmp_path / "torch.npz")

    np.testing.assert_allclose([line["loss"] for line in lines], theirs["losses"], rtol=1e-5)
    np.testing.assert_allclose([line["grad_norm"] for line in lines], theirs["norms"], rtol=1e-4)
    for run, key in ((finished, "first_logits"), (tmp_path / "run", "last_logits")):
        ours = jaxpt.load(run).logits(rows[0][0][:-1])
        np.testing.assert_allclose(ours, theirs[key], atol=1e-4 * np.ptp(ours))
