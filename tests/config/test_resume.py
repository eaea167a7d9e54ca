import pytest

from jaxpt import load_config
from jaxpt.config.resume import rewrites
from tests.config.runs import advice, start

TWO = "data.sources={prose: p.txt, verse: {path: 'v #1.txt', split: line, weight: 3}}"
STAGE = "data.stages=[{start_step: 3, weights: {verse: 1}}]"
BRANCH = ["run_dir=b", "branch_from=a/checkpoints/4"]


def changes(old, *overrides):
    new = load_config("a", overrides)
    return "\n".join(rewrites(old, new, 4, branching=new.run_dir != "a"))


@pytest.mark.parametrize("how", [[], BRANCH], ids=["resume", "branch"])
@pytest.mark.parametrize(
    ("begun", "change", "weights"),
    [
        ([], ["data.sources.verse.weight=5"], {"prose": 1, "verse": 5}),
        ([], ["data.sources.new=it's new.txt"], {"prose": 1, "verse": 3, "new": 1}),
        ([], ["data.sources={prose: p.txt}"], {"prose": 1}),
        ([], ["data.sources={prose: p.txt, v1.5: v.txt}"], {"prose": 1, "v1.5": 1}),
        ([], [STAGE], {"verse": 1}),
        ([STAGE], ["data.stages=[]"], {"prose": 1, "verse": 3}),
        ([STAGE], ["data.stages.0.weights={prose: 2}"], {"prose": 2}),
    ],
)
def test_the_advice_on_a_new_mixture_brings_it_in_at_the_next_step(how, begun, change, weights):
    old = start("tiny", "run_dir=a", TWO, *begun)
    message = changes(old, *how, *change)
    [fix] = advice(message)

    assert "branch" not in message
    assert changes(old, *how, *change, *fix) == ""
    data = load_config("a", [*how, *change, *fix]).data
    assert data.weights_by_stage()[5] == weights
    assert data.sources["verse"].path == "v #1.txt" and data.sources["verse"].split == "line"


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
    back, onward = advice(changes(old, change))

    assert load_config("a", [change, *back]) == old
    assert load_config("a", [change, *onward]).run_dir != "a"
    assert ("branch_from=a/checkpoints/4" in onward) == branch_helps
    assert (changes(old, change, *BRANCH) == "") == branch_helps


def test_a_branch_that_cannot_have_the_change_is_told_to_start_afresh():
    old = start("tiny", "run_dir=a")
    assert advice(changes(old, *BRANCH, "seed=3")) == [["seed=0"], ["branch_from=null"]]


def test_the_advice_on_a_skip_in_the_past_keeps_the_later_ones():
    old = start("tiny", "run_dir=a", "train.skip_steps=[2]")
    message = changes(old, "train.skip_steps=[2, 3, 9]")
    assert advice(message) == [["train.skip_steps=[2, 9]"]] and "before step 3" in message


def test_how_a_run_is_computed_and_watched_may_change():
    old = start("tiny", "run_dir=a")
    free = "train.steps=999 train.micro_batch_size=2 mesh.tensor=2 compute.remat=full log.every=1"
    free += " checkpoint.keep=9 spikes.threshold=6 eval.every=1 data.cache_dir=c data.sources=moved"
    assert changes(old, *free.split()) == ""
