import pytest

from jaxpt import load_config
from tests.config.runs import refusal, start

EXPERTS = "model.experts={count: 4, active: 2}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.window=0"], "model.window: should be greater than 0"),
        (["model.pattern=[{window: 0}]"], "model.pattern.0.window: expected a positive whole"),
        (["model.pattern=[{}, {}, {}]"], "model.pattern: its 3 layers do not divide a depth of 4"),
        (["model.pattern=[{windw: 4}]"], "model.pattern.0.windw: unknown key. Did you mean window"),
        (["model.family=bert", "model.window=4"], "model.window: only a causal model"),
        (["model.family=bert", "model.pattern.0.window=4"], "model.pattern: only a causal model"),
        (["model.family=gpt2", "model.pattern.0.rope_theta=5"], "model.pattern: this model has le"),
        (["model.family=bert", "model.branch_norm=both"], "model.branch_norm: post_norm puts"),
        ([EXPERTS, "model.experts.active=5"], "model.experts.active: 5 is more than the 4 experts"),
        ([EXPERTS, "model.experts.active=1"], "model.experts.renormalize: one active expert"),
        ([EXPERTS, "model.experts.shared_gate=true"], "shared_gate: there is no shared expert"),
        ([EXPERTS, "model.bias=true"], "model.experts: experts have no biases"),
        ([EXPERTS, "model.pattern=[{experts: null}]"], "model.pattern: no layer has experts"),
        (["model.bias=mlp"], "model.bias: expected true, false, attention or qkv"),
        (["model.rope_scaling={factor: 2, beta_fast: 8}"], "beta_fast: llama3 scaling has no such"),
        (["model.rope_scaling={type: yarn, factor: 2, beta_slow: 40}"], "must be above beta_slow"),
    ],
)
def test_an_impossible_model_is_refused_with_the_key(overrides, message):
    assert message in refusal("tiny", *overrides)


@pytest.mark.parametrize(("layers", "period"), [(2, 1), (12, 6), (26, 26)])
def test_a_familys_pattern_is_cut_off_at_any_depth(layers, period):
    scaling = "model.rope_scaling=" + ("{type: linear, factor: 8}" if layers > 5 else "null")
    model = load_config("tiny", ["model.family=gemma3", f"model.layers={layers}", scaling]).model

    assert len(model.pattern) == period
    assert [(s.window, s.rope_theta, bool(s.rope_scaling)) for s in model.all_layer_specs] == [
        (None, 1e6, True) if n in (5, 11, 17, 23) else (1024, 1e4, False) for n in range(layers)
    ]


def test_a_run_folder_keeps_inherit_apart_from_null_and_derives_a_pattern_again():
    begun = start("tiny", "run_dir=a", "model.window=8", "model.pattern=[{}, {window: null}]")
    start("tiny", "run_dir=b", "model.family=smollm3")

    assert load_config("a") == begun
    wider = load_config("a", ["run_dir=c", "model.window=9"]).model
    assert [spec.window for spec in wider.layer_specs] == [9, None]
    assert len(load_config("b", ["run_dir=c", "model.layers=6"]).model.pattern) == 6


def test_one_key_of_a_familys_experts_leaves_the_others():
    experts = load_config("tiny", ["model.family=mixtral", "model.experts.count=16"]).model.experts
    assert (experts.count, experts.active) == (16, 2)


@pytest.mark.parametrize(("kind", "context"), [("yarn", 16), ("linear", None)])
def test_another_type_of_scaling_drops_the_origins_keys(kind, context):
    start("tiny", "run_dir=a", "model.rope_scaling={factor: 2, original_max_positions: 16}")
    longer = ["init_from=a", f"model.rope_scaling={{type: {kind}, factor: 8}}"]
    scaling = load_config("tiny", longer).model.rope_scaling
    assert (scaling.original_max_positions, scaling.low_freq_factor) == (context, None)
