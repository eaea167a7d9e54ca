"""Models that transformers made, read here and written back, against it and llama.cpp."""

import dataclasses
import functools
import json
import re
from itertools import product
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxpt.convert.export import export, why_unexportable
from jaxpt.convert.hf_weights import read_model
from jaxpt.devices.mesh import MeshShape, make_mesh
from jaxpt.families import FAMILIES
from jaxpt.infer import Model
from jaxpt.model.layers import Compute
from jaxpt.model.loss import cross_entropy
from jaxpt.system.files import locate
from tests.commands import peer_python
from tests.convert.folders import like_qwens
from tests.convert.peers import (
    ask_transformers,
    assert_logits_agree,
    llama_cpp_logits,
    llama_cpp_text,
)
from tests.model.networks import packed
from tests.tokenizer.samples import trained

pytestmark = pytest.mark.peers

PROMPT = "the quick brown fox jumps over the lazy dog and the parser of the arguments"
IDS = np.random.default_rng(0).integers(4, 500, (2, 150)).tolist()

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
GEMMA = {"sliding_window": 6, "head_dim": 32, "query_pre_attn_scalar": 20}
OLMO3 = {"sliding_window": 6, "num_hidden_layers": 8}
# OLMo 3's, but for its original context of 8,192.
PUBLISHED_YARN = YARN | {"factor": 8.0, "attention_factor": 1.2079441541679836}
PUBLISHED_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SIGMOID |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = SIGMOID | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
OSS = {"num_local_experts": 12, "num_experts_per_tok": 3, "head_dim": 32, "sliding_window": 6}

# A family's own case is named after it. Twelve experts sort wrongly as text, and a width of 96 or
# 48 lets a transposed one pass for right.
CASES = {
    "mistral": {"sliding_window": 6, "head_dim": 32},
    "mistral without a window": {"sliding_window": None, "rope_scaling": LINEAR},
    "mixtral": {"num_local_experts": 12, "intermediate_size": 48},
    "mixtral fused": {"num_local_experts": 12, "intermediate_size": 96, "sliding_window": 6},
    "qwen2": {"rope_scaling": YARN},
    "qwen2 with a window": SLIDING | {"max_window_layers": 1},
    "qwen3 with an attention factor": {"rope_scaling": YARN | {"attention_factor": 1.5}},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe fused": EXPERTS | {"moe_intermediate_size": 48, "norm_topk_prob": False},
    "qwen3_moe partly dense": EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2},
    "smollm3": {"num_hidden_layers": 8},
    "smollm3 every other": SLIDING | {"no_rope_layer_interval": 2, "mlp_bias": False},
    "olmo2": {},
    "olmo3": OLMO3 | {"rope_scaling": PUBLISHED_YARN},
    "olmo3 every other": OLMO3
    | {
        "layer_types": 4 * ["sliding_attention", "full_attention"],
        "rope_scaling": YARN | {"attention_factor": 1.5},
    },
    "olmo3 all sliding": OLMO3 | {"num_hidden_layers": 2},
    "olmo3 all full": {"layer_types": 2 * ["full_attention"], "rope_scaling": YARN},
    "gemma3": GEMMA | {"num_hidden_layers": 7, "rope_scaling": LINEAR},
    "gemma3 capped": GEMMA | {"sliding_window_pattern": 2, "final_logit_softcapping": 2.0},
    "phi3": {"partial_rotary_factor": 0.75},
    "qwen3_5": DELTA,
    "qwen3_5 with wide values": DELTA
    | {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3, "attention_bias": True},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 32, "rope_scaling": YARN},
    "deepseek_v3": LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3 fused, in halves": LATENT
    | {"rope_interleave": False, "q_lora_rank": None, "rms_norm_eps": 1e-2, "n_shared_experts": 2}
    | {"norm_topk_prob": False, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}},
    "deepseek_v3 unscaled": LATENT | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "glm4_moe": SIGMOID | {"attention_bias": True, "use_qk_norm": True, "head_dim": 32},
    "gpt_oss": OSS | {"rope_scaling": YARN},
    "gpt_oss as published": OSS,  # In MXFP4, and with a YaRN ramp whose ends are not rounded.
    "roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm_roberta": {"pad_token_id": 3, "num_hidden_layers": 1},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 8},
    "llama with attention biases": {
        "attention_bias": True,
        "hidden_act": "relu2",
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.5},
    },
}
OWN = [name for name in CASES if name in FAMILIES]
# llama.cpp cannot slide these windows, so each is its file's context.
WITHIN_WINDOW = ["mistral", "mixtral fused", "qwen2 with a window", "olmo3 all sliding"]
NO_GGUF = {
    "qwen3_moe fused": "llama.cpp always renormalises",
    "qwen3_moe partly dense": "dense layers among the experts",
    "gpt_oss as published": "rounds YaRN's ramp",
    "smollm3 every other": "one layer in 4 has no rotation",
    "llama with attention biases": "relu2.*beta_slow",
    "qwen3_5 with wide values": "model.bias.*value_size to equal key_size",
}
ENCODERS = [name for name in OWN if not FAMILIES[name].gguf]
DECODERS = [name for name in OWN[1:] if name not in ENCODERS]
# Between them, these have every mechanism. The others wait for a release.
REPRESENTATIVES = ["olmo3", "gemma3", "qwen3_next", "deepseek_v3", "gpt_oss", "modernbert"]
REPRESENTATIVES += ["roberta", "qwen3_moe fused"]


def for_each(names):
    marks = {name: () if name in REPRESENTATIVES else pytest.mark.release for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in marks])


def ids_for(name):
    """Two sequences, longer than the window, or than two of a recurrent layer's chunks."""
    return (
        IDS if "layer_types" in CASES[name] and name.startswith("qwen3") else [x[:25] for x in IDS]
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    """With a folder for each case that a selected test needs."""
    root, cases = tmp_path_factory.mktemp("families"), {}
    qwens = like_qwens(root / "qwen")
    selected = [item for item in request.session.items if item.module is request.module]
    for name in dict.fromkeys(item.callspec.params["name"] for item in selected):
        kind = FAMILIES[name.split()[0]].huggingface.model_type
        settings = CASES[name] | {"model_type": kind}
        cases[name] = {"settings": settings, "ids": ids_for(name), "fused": "fused" in name}
        for folder in ("model", "gradients", "gradients after"):
            (qwens if kind == "qwen2" else trained()).save(locate(root / name / folder))
    (root / "cases.json").write_text(json.dumps(cases))
    peer_python(Path(__file__).with_name("families_peer.py"), root)

    if (absent := root / "qwen3_moe partly dense" / "model" / "config.json").exists():
        settings = json.loads(absent.read_text())
        del settings["norm_topk_prob"]
        absent.write_text(json.dumps(settings))
    for name in cases:
        export(read_model(str(root / name / "model")), "hf", locate(root / name / "hf"), "f32")
    return root


@functools.cache
def opened(folder):
    return Model.of(read_model(str(folder / "model")))


@for_each(CASES)
def test_an_import_gives_transformers_logits(root, name):
    expected = np.load(root / name / "logits.npy")[0]
    found = opened(root / name).logits(ids_for(name)[0])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@functools.cache
def exports_in_transformers(root, version):
    """Of all the cases, in one process. Version 5 leaves their gradients too."""
    jobs = {}
    for name in json.loads((root / "cases.json").read_text()):
        job = {"model": root / name / "hf", "ids": ids_for(name)[0]}
        if version == 5:
            jobs[name] = job | {
                "batch": ids_for(name),
                "gradients": root / name / "gradients after",
            }
        elif not name.startswith("qwen3_5"):
            jobs[name] = job
    return ask_transformers(root / f"answers{version}", jobs, version)


@for_each([*OWN, "gemma3 capped", "qwen3_moe partly dense"])
def test_a_batchs_gradients_are_those_of_transformers_before_and_after_an_export(root, name):
    exports_in_transformers(root, 5)
    model, tensor = opened(root / name), 2 if name == "olmo2" else 1  # Its norm spans the heads.
    stored = [read_model(str(root / name / each)) for each in ("gradients", "gradients after")]
    net, ids = model.network, np.array(ids_for(name))
    if net.config.causal:
        batch = packed([[row] for row in ids], seq_len=ids.shape[1] - 1)
    else:  # Each token is its own target.
        batch = packed([[[*row, 0]] for row in ids], seq_len=ids.shape[1])._replace(targets=ids)
    if experts := net.config.experts:  # transformers adds no router loss unless it is asked to.
        unbalanced = {"experts": experts.model_copy(update={"balance": 0})}
        net = type(net)(net.config.model_copy(update=unbalanced), net.vocab_size)
    mesh = make_mesh(MeshShape(tensor=tensor), jax.devices()[:tensor])

    def mean_loss(params):
        return cross_entropy(net.bind(params, Compute()), batch)[0]

    gradient = Compute().jit(mesh, jax.grad(mean_loss), in_shardings=(net.shardings(mesh),))
    for theirs, (key, ours) in product(stored, gradient(jax.device_get(model.params)).items()):
        expected = theirs.weight(key) if net.weights[key].kind else np.zeros(ours.shape)
        tolerance = max(1e-4 * abs(expected).max(), 1e-8)  # A key's bias has no gradient.
        np.testing.assert_allclose(ours[: len(expected)], expected, atol=tolerance, err_msg=key)


@for_each(CASES)
def test_an_export_gives_the_same_logits_in_transformers(root, name):
    expected = np.load(root / name / "logits.npy")[0]
    for version in [5] if name.startswith("qwen3_5") else [4, 5]:
        answer = exports_in_transformers(root, version)[name]
        assert answer["problems"] == []
        np.testing.assert_allclose(answer["logits"], expected, rtol=0, atol=1e-4)


@for_each([*DECODERS, "mistral", "modernbert", "qwen3_moe partly dense"])
def test_an_export_has_the_tensors_that_transformers_saved(root, name):
    saved, ours = (load_file(root / name / each / "model.safetensors") for each in ("model", "hf"))
    np.testing.assert_equal(ours, saved)


@for_each([name for name in CASES if name not in (*NO_GGUF, *ENCODERS)])
def test_llama_cpp_gives_the_same_logits(root, name):
    model, path = opened(root / name), root / name / "model.gguf"
    stored = read_model(str(root / name / "model"))
    export(stored, "gguf", locate(path), "f32")
    fields = gguf.GGUFReader(path).fields
    context = next(f for key, f in fields.items() if key.endswith(".context_length")).contents()
    prompt = "the d" if name in WITHIN_WINDOW else PROMPT

    logits = model.logits(prompt)
    assert 2 < len(logits) <= context
    # Even in f32, llama.cpp looks GELU up in a table of halves.
    tolerance = 1e-3 if "gemma" in name else 1e-4
    assert_logits_agree(llama_cpp_logits(path, prompt), logits[-1], tolerance)


@for_each(DECODERS)
def test_llama_cpp_runs_the_quantised_file(root, name):
    path = root / name / "q8_0.gguf"
    stored = read_model(str(root / name / "model"))
    if experts := stored.config.experts:  # All are active, or rounding would change the choice.
        every = {
            "experts": experts.model_copy(
                update={"active": experts.count, "active_groups": experts.groups}
            )
        }
        stored = dataclasses.replace(stored, config=stored.config.model_copy(update=every))
    export(stored, "gguf", locate(path), "q8_0")
    expected = (Model.of(stored) if experts else opened(root / name)).logits(PROMPT)[-1]
    assert_logits_agree(llama_cpp_logits(path, PROMPT), expected, 5e-2)


def has_no_near_tie(model, prompt):
    """llama.cpp rounds its cache to f16, which could break one the other way."""
    gaps = []

    def likeliest(logits):
        gaps.append(np.ptp(np.sort(logits)[-2:]))
        return int(logits.argmax())

    list(model._continue([model.opening, *model.tokenizer.encode(prompt)], 12, likeliest))
    return min(gaps) > 0.01


@for_each(["mistral without a window", *DECODERS])
def test_llama_cpp_writes_the_same_greedy_text(root, name):
    path = root / name / "greedy.gguf"
    export(read_model(str(root / name / "model")), "gguf", locate(path), "f32")
    model = opened(root / name)
    prompt = next(
        PROMPT[:n] for n in range(len(PROMPT), 40, -1) if has_no_near_tie(model, PROMPT[:n])
    )
    ours = model.generate(prompt, tokens=12, temperature=0)

    def readable(text):  # A random model writes bytes that are no UTF-8.
        return text[text.index(prompt) :].replace("\ufffd", "").rstrip("\n")

    assert len(readable(ours)) > len(prompt) + 2
    assert readable(llama_cpp_text(path, prompt, 12)) == readable(ours)


@for_each(NO_GGUF)
def test_what_llama_cpp_would_run_differently_is_refused(root, name):
    model = read_model(str(root / name / "model"))
    reasons = why_unexportable(model.config, model.tokenizer)

    assert reasons.keys() == {"gguf"}
    assert re.search(NO_GGUF[name], reasons["gguf"])
