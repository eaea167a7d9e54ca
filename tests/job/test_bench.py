import json

import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.devices.chips import CPU
from jaxpt.devices.machine import Machine
from jaxpt.job import bench
from jaxpt.job.bench import describe_bench
from tests import commands, toy


def test_bench_needs_no_data_or_tokenizer_and_leaves_nothing(tmp_path, monkeypatch):
    keys = [
        "model.layers=1",
        "model.width=8",
        "model.heads=1",
        "train.batch_size=2",
        "data.seq_len=16",
    ]
    arguments = ("bench", "bert-base", *keys, "--seconds", 0, "--json")
    monkeypatch.chdir(tmp_path)
    with toy.on_devices(1):
        found = json.loads(commands.invoke(*arguments))

    assert (found["vocab_size"], found["mfu"]) == (28_996, None)
    assert found["tokens_per_second"] > 0 and found["seconds_to_first_step"] > 0
    assert found["peak_bytes"] > found["state_bytes_per_device"]
    assert 0 < found["kernel_error"] < 1e-5
    assert "tokens/s" in describe_bench(found)
    assert not list(tmp_path.iterdir())


def test_tuning_survives_a_layout_that_runs_out_of_memory_and_prints_the_fastest(
    monkeypatch, config
):
    seconds = {4: 2.0, 2: 0.5}

    def uncompiled(loop, config, machine, fit, batches):
        loop._step = fit.step

    def run(loop, count):
        if (size := 8 // loop._step.micro_batches) == 8:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return count * seconds.get(size, 4) * (1 + (loop._step.compute.remat != "none"))

    monkeypatch.setattr(bench.Loop, "__init__", uncompiled)
    monkeypatch.setattr(bench.Loop, "run", run)
    machine = Machine(CPU._replace(memory=2**30, flops=1e9), 1, devices=jax.devices()[:1])
    with bench.open_bench(load_config(config), machine, None, 10, seconds=1) as benchmark:
        found = benchmark.measure(tune=True)
    rates = [each["tokens_per_second"] for each in found["candidates"]]
    best = load_config(config, found["best"])

    assert rates[0] is None and max(filter(None, rates)) == found["tokens_per_second"] == 512
    assert (best.train.micro_batch_size, best.compute.remat) == (2, "none")
    # Two layers' matrices and attention, and the head.
    assert found["mfu"] == pytest.approx(512 * 6 * (2 * (9216 + 32 * 32) + 300 * 32) / 1e9)
    assert "out of memory" in describe_bench(found)


def test_tuning_on_eight_devices_tries_other_meshes(config):
    machine = Machine(CPU._replace(memory=2**30), 8, devices=jax.devices())
    with bench.open_bench(load_config(config), machine, None, 10, seconds=1) as benchmark:
        fits = benchmark._fits({}, bench.ROUNDS[0](None))
        assert {fit.layout.mesh[:3] for fit in fits} == {(8, 1, 1), (1, 8, 1), (1, 4, 2)}


def test_an_unknown_tokenizer_is_not_fetched(config):
    loaded = load_config(config, ["tokenizer.path=some/model"])
    with pytest.raises(UserError, match="--vocab-size"), bench.open_bench(loaded, None, None, 9, 1):
        pass
