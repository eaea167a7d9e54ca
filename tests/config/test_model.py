import pytest

from jaxpt import load_config
from tests.config.runs import refusal, resolved, start

EXPERTS = "model.experts={count: 4, active: 2}"
DELTA, LATENT = "model.mixer=gated_delta", "model.mixer=latent_attention"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.window=0"], "model.window: should be greater than 0"),
        (["model.pattern=[{window: 0}]"], "model.pattern.0.window: expected a positive whole"),
        (["model.pattern=[{}, {}, {}]"], "model.pattern: its 3 layers do not divide a depth of 4"),
        (["model.pattern=[{windw: 4}]"], "model.pattern.0.windw: unknown key. Did you mean window"),
        (["model.family=bert", DELTA], "gated_delta reads from left to right"),
        (["model.family=bert", "model.embed_norm=true"], "model.embed_norm: post_norm normalises"),
        (["model.pattern=[{mixer: gated_delta, window: 4}]"], "gated_delta layer has no window"),
        ([DELTA, "model.delta.value_heads=6"], "value_heads: 6 is not a multiple of key_heads (4)"),
        ([DELTA, "model.delta.key_heads=x"], "model.delta.key_heads: "),
        ([DELTA, "model.sinks=true"], "model.sinks is for the mixer `attention`"),
        ([DELTA, "model.kv_heads=2"], "model.kv_heads is for the mixer `attention`"),
        ([DELTA, "model.query_scalar=4"], "model.query_scalar is for the mixer `attention`"),
        ([DELTA, "model.window=4"], "model.window is for the mixer `attention`"),
        ([DELTA, "model.pattern=[{mixer: attention}]"], "each layer has its own mixer"),
        (["model.delta.key_size=8"], "model.delta: no layer has gated_delta"),
        ([LATENT, "model.kv_heads=2"], "model.kv_heads is for the mixer `attention`"),
        ([LATENT, "model.latent.rope_size=32"], "rope_size must be even and below"),
        (["model.rope_share=0.1"], "model.rope_share: 0.1 of a head of 32 is 3 dimensions"),
        (["model.activation=clamped_swiglu", "model.gated=false"], "clamped_swiglu needs a gate"),
        (["model.family=gpt2", "model.pattern.0.rope_theta=5"], "model.pattern: this model has le"),
        (["model.family=bert", "model.branch_norm=both"], "model.branch_norm: post_norm puts"),
        ([EXPERTS, "model.experts.active=5"], "model.experts.active: 5 is more than the 4 experts"),
        ([EXPERTS, "model.experts.active=1"], "model.experts.renormalize: one active expert"),
        ([EXPERTS, "model.experts.shared_gate=true"], "shared_gate: there is no shared expert"),
        ([EXPERTS, "model.experts.dense_layers=4"], "leaves none of the 4 layers for the experts"),
        ([EXPERTS, "model.experts.bias_rate=0.1"], "bias_rate: only a sigmoid router"),
        ([EXPERTS, "model.experts.groups=2"], "groups: only a sigmoid router"),
        (["model.family=deepseek_v3", "model.experts.groups=3"], "8 experts do not make 3 equal"),
        (["model.family=deepseek_v3", "model.experts.active_groups=2"], "of the 1 groups, not 2"),
        ([EXPERTS, "model.pattern=[{experts: null}]"], "model.pattern: no layer has experts"),
        (["model.rope_theta=null"], "for none set model.pattern=[{rope_theta: null}]"),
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


def test_a_stored_run_keeps_the_bias_rate_that_was_the_default(tmp_path):
    command = ["tiny", f"run_dir={tmp_path}", EXPERTS, "model.experts.router=sigmoid"]
    assert start(*command).model.experts.bias_rate == "auto"
    stored = tmp_path / "config.yaml"
    stored.write_text(stored.read_text().replace("bias_rate: auto", "bias_rate: 0.001"))

    for again in (command, [str(tmp_path)]):
        assert resolved(*again).config.model.experts.bias_rate == 0.001
