import re

import pytest

from jaxpt import load_config
from jaxpt.config.resume import rewrites
from tests.config.runs import start

TWO = "data.sources={prose: p.txt, verse: {path: 'v #1.txt', split: line, weight: 3}}"
STAGE = "data.stages=[{start_step: 3, weights: {verse: 1}}]"
BRANCH = ["run_dir=b", "branch_from=a/checkpoints/4"]


def changes(old, *overrides):
    new = load_config("a", overrides)
    return "\n".join(rewrites(old, new, 4, branching=new.run_dir != "a"))


@pytest.mark.parametrize("how", [[], BRANCH], ids=["resume", "branch"])
@pytest.mark.parametrize(
    ("begun", "change", "expected"),
    [
        ([], "data.sources.verse.weight=5", "(weights): was {'prose': 1.0, 'verse': 3.0}, is now"),
        ([], "data.sources.new=new.txt", "is now {'prose': 1.0, 'verse': 3.0, 'new': 1.0}"),
        ([], "data.sources={prose: p.txt}", "is now {'prose': 1.0}"),
        ([], STAGE, "(at step 3): was None, is now {'verse': 1.0}"),
        ([STAGE], "data.stages=[]", "(at step 3): was {'verse': 1.0}, is now None"),
    ],
)
def test_a_new_mixture_may_come_only_at_a_later_step(how, begun, change, expected):
    old = start("tiny", "run_dir=a", TWO, *begun)
    message = changes(old, *how, change)
    assert expected in message and "A later item of data.stages" in message

    later = f"data.stages.{len(begun)}={{start_step: 5, weights: {{new: 1}}}}"
    assert changes(old, *how, "data.sources.new={path: new.txt, weight: 0}", later) == ""


@pytest.mark.parametrize(
    ("change", "branch_helps"),
    [
        ("optimizer.lr=0.5", True),
        ("optimizer.clip=null", True),
        ("optimizer.weight_decay_on=[]", True),
        ("schedule.decay_steps=9", True),
        ("train.z_loss=1e-4", True),
        ("optimizer.name=adamw", False),
        ("train.batch_size=4", True),
        ("data.mask_documents=false", False),
        ("model.rope_scaling.factor=2", True),
        ("tokenizer.vocab_size=500", False),
        ("eval.holdout=0.5", False),
        ("seed=3", False),
    ],
)
def test_a_branch_is_advised_only_where_it_helps(change, branch_helps):
    old = start("tiny", "run_dir=a")
    message = changes(old, change)

    assert re.search(r": was .*, is now .*\.\n    Set it back, or ", message)
    assert ("branch_from=a/checkpoints/4" in message) == branch_helps
    assert (changes(old, change, *BRANCH) == "") == branch_helps


def test_only_later_steps_may_be_skipped():
    old = start("tiny", "run_dir=a", "train.skip_steps=[2]")
    assert "train.skip_steps: was [2], is now [2, 3]" in changes(old, "train.skip_steps=[2, 3, 9]")
    assert changes(old, "train.skip_steps=[2, 9]") == ""


def test_how_a_run_is_computed_and_watched_may_change():
    old = start("tiny", "run_dir=a")
    free = "train.steps=999 train.micro_batch_size=2 mesh.tensor=2 compute.remat=full log.every=1"
    free += " checkpoint.keep=9 spikes.threshold=6 eval.every=1 data.cache_dir=c data.sources=moved"
    assert changes(old, *free.split()) == ""
