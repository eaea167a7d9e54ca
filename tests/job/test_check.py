import json
import re
import subprocess
import sys

import jax
import pytest

from jaxpt import UserError, load_config
from jaxpt.config.layers import recipes
from jaxpt.devices.chips import CHIPS
from jaxpt.devices.machine import Machine
from jaxpt.fit.layouts import layouts
from jaxpt.job import plan
from jaxpt.job.wiring import workload
from tests import commands, toy

# The vocabulary of each recipe, and the parameters of the published model that it follows.
PUBLISHED = {
    "tiny": (2048, 1_115_264),
    # Each layer gains QK-norm, a router and 14 experts beyond the two that make tiny's width.
    "tiny-moe": (2048, 1_115_264 + 4 * (2 * 32 + 128 * 16 + 14 * 3 * 128 * 192)),
    "speedrun": (1024, 1_115_264 + 4 * 2 * 32),  # QK-norm, and two tables of half the size.
    "speedrun-32k": (32_000, 2 * 32_000 * 256 + 4 * (256 * (4 * 256 + 3 * 704 + 2) + 2 * 32) + 256),
    "smollm3-3b": (128_256, 3_075_098_624),
    "shakespeare": (32_000, 30_023_936 - 32_000 * 256),  # Tied here.
    "smollm-135m": (49_152, 134_515_008),
    "llama-1b": (128_256, 1_235_814_400),
    "llama-8b": (128_256, 8_030_261_248),
    "llama-8b-128k": (128_256, 8_030_261_248),
    "qwen3-30b-a3b": (151_936, 30_532_122_624),
    "gpt2-124m": (50_257, 124_439_808),
    "deepseek-v3": (129_280, 671_026_404_352),
    "modernbert-base": (50_368, 149_655_232),
    # Three layers trade attention for Gated DeltaNet, and the fourth gains a gate and QK-norm.
    "tiny-hybrid": (2048, 1_115_264 + 3 * (63_156 - 4 * 128 * 128) + 128 * 128 + 2 * 32),
    "bert-base": (28_996, 108_340_804),
}


def sized(name, target, *overrides):
    config = load_config(name, overrides)
    planned = plan.plan(config, Machine.named(target, compile=False), here=False, with_data=False)
    return planned.summary, planned.problems


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_and_has_its_published_size(name):
    vocab_size, parameters = PUBLISHED[name]
    assert workload(load_config(name), vocab_size).network.parameters == parameters


@pytest.mark.parametrize("name", commands.in_ci(recipes(), "speedrun", "smollm-135m", "bert-base"))
def test_every_recipes_step_traces(name):
    config, (vocab_size, _) = load_config(name), PUBLISHED[name]
    # Splash takes over a minute to lay out the mask of a longer sequence.
    work = workload(config, vocab_size).but({"data.seq_len": min(config.data.seq_len, 16_384)})
    network = work.network
    machine = Machine(CHIPS["TPU v5"], 8, devices=jax.devices())
    step = work.step(layouts(work, machine)[-1], machine)
    state, metrics = step.traced().out_info

    assert metrics["loss"].shape == () and state.params.keys() == network.weights.keys()


def test_check_reports_the_run_as_json_and_makes_no_run_folder(config, tmp_path):
    found = json.loads(commands.jaxpt("check", config, "--json").stdout)
    source = found["sources"]["main"]
    rows = (source["tokens"] - source["held_out_tokens"] - 1) // 32

    assert (found["tokens_per_step"], found["fits"], found["attention"]) == (256, True, "xla")
    assert found["parameters"] == 300 * 32 + 32 + 2 * (2 * 32 + 3 * 32 * 64 + 32 * 96)
    assert source["epochs"] == 12 * 8 / rows
    assert not (tmp_path / "run").exists()


def test_a_recipe_is_sized_without_its_data_but_a_mistyped_path_is_an_error(tmp_path):
    env = commands.environment(JAX_PLATFORMS="cuda")  # To open that would be an error.
    result = commands.jaxpt("check", "llama-1b", "--target", "h100-8", cwd=tmp_path, env=env)
    assert re.search(r"memory .* \(estimate\)", result.stdout) and "at 40% MFU" in result.stdout
    assert "sized without its data" in result.stderr

    result = commands.jaxpt("check", "tiny", "data.sources=nwhere", "--json", status=2)
    assert json.loads(result.stdout)["parameters"] == 1_115_264 and "nwhere" in result.stderr


def test_auto_accumulates_before_it_recomputes_and_recomputes_the_least_that_fits():
    # A block of llama-8b keeps 1.06 GiB for a sequence, 0.28 if selective, and 0.06 if full.
    targets = ("h100-8", "v6e-256", "v5e-256")
    found = [sized("llama-8b", target, "data.mask_documents=false")[0] for target in targets]

    assert [(each["fits"], each["remat"]) for each in found] == [
        (True, "none"),
        (True, "selective"),
        (True, "full"),
    ]
    for each in found:
        assert each["micro_batch_size"] * each["passes"] * each["devices"] == 512


def test_a_card_with_less_memory_gets_a_smaller_micro_batch():
    arguments = ("check", "smollm-135m", "--target", "rtx3090-1", "--no-data", "--json")
    listed, small = (json.loads(commands.invoke(*arguments, *x)) for x in ([], ["--memory=12GiB"]))

    assert small["bytes_per_device"] < 12 * 2**30 and small["fits"]
    assert small["micro_batch_size"] < listed["micro_batch_size"]


def test_a_measured_mfu_sets_the_time():
    arguments = ("check", "llama-1b", "--target", "h100-8", "--no-data", "--json", "--mfu", 0.5)
    found = json.loads(commands.invoke(*arguments))

    assert found["seconds"] == pytest.approx(found["flops"] / (8 * 989e12 * 0.5))
    assert (found["steps"], found["total_tokens"]) == (100_000, 100_000 * 256 * 4096)


@pytest.mark.parametrize(
    ("target", "overrides", "fix"),
    [
        ("h100-8", ["train.micro_batch_size=64"], "train.micro_batch_size=auto"),
        ("v6e-256", ["compute.remat=none"], "compute.remat=auto"),
        ("h100-8", ["mesh.data=8"], "mesh.data=auto"),
        ("h100-1", [], r"(mesh.tensor=\d )?on \d devices"),
    ],
)
def test_a_model_that_does_not_fit_is_told_what_would(target, overrides, fix):
    found, (problem,) = sized("llama-8b", target, *overrides)
    assert not found["fits"]
    assert re.search(f"does not fit.*GiB.*it fits (with )?{fix}", str(problem))


def test_the_mesh_keeps_fsdp_within_a_slice_and_within_the_width():
    unused = {"tensor": 1, "expert": 1, "context": 1, "pipeline": 1}
    assert sized("llama-8b", "2xv6e-256")[0]["mesh"] == {"data": 2, "fsdp": 256} | unused
    narrow = sized("llama-1b", "v5e-256", "model.width=576", "model.head_size=64")[0]
    assert narrow["mesh"] == {"data": 4, "fsdp": 64} | unused


@pytest.mark.parametrize(
    ("target", "override", "expected"),
    [
        ("h100-8", "mesh.fsdp=3", "cannot multiply to the 8 devices"),
        ("h100-8", "mesh.tensor=16", "cannot multiply to the 8 devices"),
        ("h100-8", "mesh.tensor=8", r"must divide the key/value heads \(4\)"),
        ("h100-8", "train.batch_size=12", "12 sequences do not split over 8 devices"),
        ("h100-8", "train.micro_batch_size=4", "each device has 2 sequences"),
        ("2xv5e-4", "mesh.data=1", "multiple of the 2 slices"),
        ("v5e-12", "seed=0", "the sizes known for v5e are 1, 4, 8"),
        ("banana-8", "seed=0", "write CHIP-N"),
    ],
)
def test_a_layout_that_cannot_be_is_explained(target, override, expected):
    with pytest.raises(UserError, match=expected):
        sized("tiny", target, override)


def test_show_gives_a_steps_text_and_lines_without_opening_a_device(config, tmp_path):
    script = (
        "import atexit; from jax._src import xla_bridge; from jaxpt.cli import main;"
        "atexit.register(lambda: print(xla_bridge.backends_are_initialized())); main()"
    )
    arguments = [sys.executable, "-c", script, "show", config, "--step", "11", "--json"]
    shown, opened_a_device = subprocess.check_output(arguments, text=True).splitlines()
    rows, texts = json.loads(shown)["rows"], toy.documents()

    assert opened_a_device == "False"
    assert [(row["source"], len(row["tokens"])) for row in rows] == [("main", 33)] * 8
    for document in (each for row in rows for each in row["documents"]):
        assert document["file"] == str(tmp_path / "corpus.jsonl")
        assert document["text"] in f"<s>{texts[document['line'] - 1]}</s>"
