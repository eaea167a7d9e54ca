import json
import re
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpt
from jaxpt.convert.export import export
from jaxpt.convert.hf_config import why_config_unsupported
from jaxpt.convert.hf_weights import read_model, write_model
from jaxpt.errors import UserError
from jaxpt.model.network import Network
from jaxpt.system.files import locate
from tests import toy
from tests.commands import invoke
from tests.convert import folders
from tests.convert.models import VARIANTS, random_model


def written(folder, dtype="f32", **keys):
    model = random_model(**keys)
    write_model(model, locate(folder), dtype)
    return model


def change_settings(folder, without=(), **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in settings.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_same_weights(folder, model):
    read = read_model(str(folder))
    for name in Network(model.config, model.tokenizer.vocab_size).weights:
        np.testing.assert_array_equal(read.weight(name), model.weight(name), name, strict=True)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_comes_back_as_it_was_written(tmp_path, variant, tied):
    model = written(tmp_path, tie_embeddings=tied, **VARIANTS[variant])
    read = read_model(str(tmp_path))

    assert read.config == model.config
    assert read.tokenizer.fingerprint == model.tokenizer.fingerprint
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is tied
    assert_same_weights(tmp_path, model)


@pytest.mark.parametrize(
    "keys",
    [
        {"family": "mistral", "window": 8, "rope_scaling": {"type": "linear", "factor": 2}},
        {"family": "mixtral", "experts": {"count": 12, "active": 3, "balance": 0.1}},
        {"family": "qwen2", "window": 8, "pattern": [{"window": None}, {}]},
        {"family": "qwen3", "bias": "attention", "rope_scaling": {"type": "yarn", "factor": 2}},
        {"family": "qwen3_moe", "experts": {"mlp_width": 64}, "pattern": [{"experts": None}, {}]},
        {"family": "smollm3", "layers": 8},
        {"family": "olmo2"},
        {"family": "olmo3", "layers": 8, "rope_scaling": {"type": "yarn", "factor": 8}},
        {"family": "gemma3", "layers": 7, "query_scalar": 20, "logit_cap": 30},
        {"family": "qwen3_5", "layers": 4, "delta": {"key_heads": 2, "value_heads": 4}},
        {"family": "deepseek_v3", "experts": {"mlp_width": 16, "shared_width": 32, "groups": 2}},
        {"family": "gpt_oss", "experts": {"balance": 0.1}},
        {"family": "roberta"},
        {"family": "modernbert", "layers": 4},
    ],
    ids=lambda keys: keys["family"],
)
def test_a_familys_own_settings_come_back_as_they_were_written(tmp_path, keys):
    model = written(tmp_path, tokenizer=folders.like_qwens(tmp_path / "qwen"), **keys)

    assert why_config_unsupported(model.config) == []
    assert read_model(str(tmp_path)).config == model.config
    assert_same_weights(tmp_path, model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window": 8}, "model.window is not one that llama can have"),
        ({"experts": {"count": 4, "active": 2}}, "model.experts is set"),
        ({"family": "mixtral", "experts": None}, "model.experts is null"),
        ({"family": "mixtral", "experts": {"renormalize": False}}, "renormalize is false"),
        ({"family": "mixtral", "experts": {"active": 1, "renormalize": False}}, "active is 1"),
        ({"family": "qwen3_moe", "experts": {"shared_width": 8}}, "shared_width is 8"),
        ({"family": "mixtral", "pattern": [{"experts": None}, {}]}, "the experts of layer 0"),
        ({"family": "mistral", "pattern": [{"window": 4}, {}]}, "the window of layer 1"),
        ({"family": "qwen2", "pattern": [{"window": 4}, {"window": 8}]}, "the window of layer 1"),
        ({"family": "qwen3", "pattern": [{}, {"rope_theta": None}]}, "the rope_theta of layer 1"),
        ({"family": "olmo3", "pattern": [{"rope_theta": 9}, {"window": None}]}, "theta of layer 0"),
        ({"family": "qwen2", "bias": False}, "model.bias is false, but qwen2 needs qkv"),
        ({"mixer": "gated_delta"}, "model.mixer is gated_delta in a layer, which llama cannot"),
        ({"sinks": True}, "model.sinks is true, but llama needs false"),
        ({"family": "mixtral", "experts": {"router": "sigmoid"}}, "router is sigmoid, but mixtral"),
        ({"family": "deepseek_v3", "mixer": "attention"}, "model.mixer is attention in a layer"),
        ({"family": "deepseek_v3", "experts": {"shared_width": 0}}, "shared_width is 0"),
        ({"family": "modernbert", "pattern": [{}, {"window": None}]}, "the window of layer 0"),
        ({"family": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling is"),
        ({"logit_cap": 30}, "model.logit_cap is 30, but llama needs null"),
    ],
)
def test_what_the_family_cannot_say_in_its_config_is_named(keys, message):
    assert message in " ".join(why_config_unsupported(random_model(**keys).config))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_half_precision_is_stored_as_such_and_read_as_float32(tmp_path, name, dtype):
    rounded = written(tmp_path, name).weight("embed.weight").astype(dtype)

    assert load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].dtype == dtype
    read = read_model(str(tmp_path)).weight("embed.weight")
    np.testing.assert_array_equal(read, rounded.astype(np.float32), strict=True)


@pytest.mark.parametrize("without", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_the_rotary_settings_are_read_in_either_versions_spelling(tmp_path, without):
    written(tmp_path, rope_theta=500_000, rope_scaling={"factor": 32})
    change_settings(tmp_path, without)
    config = read_model(str(tmp_path)).config

    assert (config.rope_theta, config.rope_scaling.factor) == (500_000, 32)


@pytest.mark.parametrize("without", [[], ["layer_types"]])
def test_olmo3_in_its_published_spelling_scales_only_its_full_layers(tmp_path, without):
    written(tmp_path, family="olmo3", layers=8)
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    change_settings(tmp_path, ["rope_parameters", *without], rope_scaling=yarn)
    layers = read_model(str(tmp_path)).config.all_layer_specs

    found = [(each.window, each.rope_theta, bool(each.rope_scaling)) for each in layers]
    assert found == 2 * [*3 * [(4096, 500_000, False)], (None, 500_000, True)]


def test_an_original_context_beside_the_scaling_counts_as_it_does_in_transformers(tmp_path):
    written(tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4}
    change_settings(tmp_path, rope_parameters=yarn, original_max_position_embeddings=32)

    assert read_model(str(tmp_path)).config.rope_scaling.original_max_positions == 32


def test_an_absent_setting_has_transformers_default_and_not_ours(tmp_path):
    written(tmp_path)
    change_settings(tmp_path, ["tie_word_embeddings", "rms_norm_eps"])
    model = read_model(str(tmp_path))

    assert (model.config.tie_embeddings, model.config.norm_eps) == (False, 1e-6)
    with pytest.raises(UserError, match=r"lm_head\.weight is missing"):
        model.weight("embed.weight")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type is mamba. Only llama"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"sliding_window": 4096}, "sliding_window is 4096"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "lacks factor"),
        ("qwen2", {"rope_parameters": {"type": "yarn", "factor": 4, "mscale": 2}}, "has mscale"),
        ("llama", {"rope_theta": 5}, "rope_theta is given as both 5 and 10000"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"mlp_bias": True}, "these biases"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"vocab_size": 300}, "vocab_size is 300, but its tokenizer has 500"),
        ("llama", {"intermediate_size": 97}, r"shape \(96, 64\), but config.json gives \(97, 64\)"),
        ("llama", {"num_hidden_layers": 1}, r"layers\.1\..* has no place"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers lists 1 of the 2 layers"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("roberta", {"pad_token_id": None}, "pad_token_id is None, but the positions are counted"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"qk_nope_head_dim": "a"}, "qk_nope_head_dim is 'a'"),
        ("gpt_oss", {"swiglu_limit": 5}, "swiglu_limit is 5"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_an_error(tmp_path, family, changes, message):
    written(tmp_path, family=family)
    change_settings(tmp_path, **changes)

    with pytest.raises(UserError, match=message):
        read_model(str(tmp_path)).weight("embed.weight")


def test_what_is_left_out_of_an_old_bert_is_reported(tmp_path, messages):
    model = written(tmp_path, family="bert")
    change_settings(tmp_path, attention_probs_dropout_prob=0.1, favourite_colour="red")
    extra = {"bert.pooler.dense.bias": np.ones(64), "cls.seq_relationship.bias": np.ones(2)}

    def as_in_2018(tensors):
        del tensors["cls.predictions.decoder.bias"]
        old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
        for before, after in old.items():
            tensors = {name.replace(before, after): array for name, array in tensors.items()}
        return tensors | extra

    change_tensors(tmp_path, as_in_2018)

    assert_same_weights(tmp_path, model)
    assert "dropout of 0.1 on attention weights is not applied" in messages.text
    assert "no such setting: favourite_colour" in messages.text


def test_an_encoder_saved_for_another_task_gets_a_new_head_and_says_so(tmp_path, messages):
    model = written(tmp_path, family="roberta")
    other = {"classifier.dense.bias": np.ones(64)}
    change_tensors(tmp_path, lambda old: {k: old[k] for k in old if "lm_head" not in k} | other)

    weight = read_model(str(tmp_path)).weight
    np.testing.assert_array_equal(weight("position.weight"), model.weight("position.weight"))
    assert weight("head.transform.weight").std() == pytest.approx(0.02, rel=0.1)
    assert (weight("head.norm.scale") == 1).all() and not weight("head.bias").any()
    assert "has no masked-LM head, and needs a new one" in messages.text
    assert "left out its head for another task" in messages.text
    with pytest.raises(UserError, match="predictions would be random"):
        jaxpt.load(tmp_path)
    with pytest.raises(UserError, match="predictions would be random"):
        export(read_model(str(tmp_path)), "hf", locate(tmp_path / "out"), "f32")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["lora.rank=2"], r"would stay random.*head\.\*"),
        (["distill.teacher={folder}"], "distill.teacher: .* nothing to teach"),
    ],
)
def test_a_new_head_is_neither_frozen_nor_a_teachers(config, tmp_path, keys, message):
    written(folder := tmp_path / "headless", family="roberta")
    change_tensors(folder, lambda old: {k: old[k] for k in old if "lm_head" not in k})
    config.write_text(re.sub("(?m)^(tokenizer|model): .*", "", config.read_text()))

    with pytest.raises(UserError, match=message):
        toy.train(config, f"init_from={folder}", *(key.format(folder=folder) for key in keys))


@pytest.mark.release
def test_the_card_says_that_the_head_is_new_even_after_a_resume(config, tmp_path):
    written(folder := tmp_path / "headless", family="roberta", layers=1)
    change_tensors(folder, lambda old: {k: old[k] for k in old if "lm_head" not in k})
    config.write_text(re.sub("(?m)^(tokenizer|model): .*", "", config.read_text()))
    for steps in (2, 3):
        toy.train(config, f"init_from={folder}", f"train.steps={steps}", "eval.holdout=0")
    invoke("export", tmp_path / "run", "--out", tmp_path / "hf")

    assert "had no masked-LM head" in (tmp_path / "hf/README.md").read_text()


def test_a_models_page_or_a_config_is_told_from_a_model(config):
    with pytest.raises(UserError, match=r"name alone: lab/base\.$"):
        read_model("https://huggingface.co/lab/base/tree/main")
    with pytest.raises(UserError, match=r"is a file.*run_dir"):
        jaxpt.load(config)


def test_an_export_is_a_gguf_file_if_its_name_says_so(tmp_path):
    written(tmp_path / "model")
    invoke("export", tmp_path / "model", "--out", tmp_path / "a.GGUF")
    invoke("export", tmp_path / "model", "--out", tmp_path / "a.1")

    assert (tmp_path / "a.GGUF").read_bytes().startswith(b"GGUF")
    assert (tmp_path / "a.1/model.safetensors").is_file()


def test_the_text_model_is_read_out_of_one_that_also_sees_images(tmp_path, messages):
    model = written(tmp_path, family="qwen3_5", layers=4)
    text = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_theta", "rope_scaling", "partial_rotary_factor", "tie_word_embeddings"):
        del text[key]
    text["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    whole = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(whole | {"vision_config": {}}))
    others = {"model.visual.pos_embed.weight": np.ones(2), "mtp.fc.weight": np.ones(2)}
    change_tensors(
        tmp_path, lambda old: {f"model.language_{k}": v for k, v in old.items()} | others
    )

    assert read_model(str(tmp_path)).config == model.config
    assert_same_weights(tmp_path, model)
    assert "multi-token prediction and its vision encoder" in messages.text


def test_a_routers_bias_keeps_its_digits_and_a_prediction_layer_is_left_out(tmp_path, messages):
    model, name = written(tmp_path, "bf16", family="deepseek_v3"), "blocks.experts.router.balance"
    extra = {f"model.layers.2.{part}.weight": np.ones(2) for part in ("eh_proj", "enorm")}
    change_tensors(tmp_path, lambda old: old | extra)

    np.testing.assert_array_equal(read_model(str(tmp_path)).weight(name), model.weight(name))
    assert "left out its layer for multi-token prediction" in messages.text


def test_a_berts_pooler_and_next_sentence_head_are_in_its_export(tmp_path):
    written(tmp_path / "in", family="bert")
    draw = np.random.default_rng(0)
    shapes = {"bert.pooler.dense.weight": (64, 64), "bert.pooler.dense.bias": (64,)}
    shapes["cls.seq_relationship.weight"] = (2, 64)
    spare = {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    change_tensors(tmp_path / "in", lambda tensors: tensors | spare)
    export(read_model(str(tmp_path / "in")), "hf", locate(tmp_path / "out"), "f32")

    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("in", "out"))
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize(
    ("family", "key", "name"),
    [
        ("gemma3", "hidden_activation", "gelu_pytorch_tanh"),
        ("gpt2", "activation_function", "gelu_new"),
    ],
)
def test_an_activation_has_the_name_that_its_family_uses(tmp_path, family, key, name):
    written(tmp_path, family=family)

    assert json.loads((tmp_path / "config.json").read_text())[key] == name


@pytest.mark.parametrize(
    ("keys", "spelt"),
    [
        (
            {"family": "gpt2", "mlp_width": 256},
            {"activation_function": "gelu_fast", "n_inner": None},
        ),
        ({}, {"hidden_act": "swish", "rope_theta": 10000}),
        ({"family": "gemma3", "pattern": [{}, {"window": None}]}, {"sliding_window_pattern": 2}),
    ],
)
def test_a_setting_keeps_its_origins_spelling_unless_it_has_changed(tmp_path, keys, spelt):
    written(tmp_path / "in", **keys)
    change_settings(tmp_path / "in", **spelt)
    model = read_model(str(tmp_path / "in"))
    changed = model.config.model_copy(update={"norm_eps": 0.5})
    export(replace(model, config=changed), "hf", locate(tmp_path / "out"), "f32")

    settings = json.loads((tmp_path / "out" / "config.json").read_text())
    assert repr({key: settings[key] for key in spelt}) == repr(spelt)
    assert read_model(str(tmp_path / "out")).config.norm_eps == 0.5


def test_embedding_rows_beyond_the_tokenizer_are_padding(tmp_path):
    model = written(tmp_path, tie_embeddings=False)
    change_settings(tmp_path, vocab_size=512)

    def pad(array):
        return np.pad(array, [(0, 12), (0, 0)]) if len(array) == 500 else array

    change_tensors(tmp_path, lambda tensors: {name: pad(a) for name, a in tensors.items()})

    assert_same_weights(tmp_path, model)


def test_a_special_token_beyond_the_table_gets_the_mean_row(tmp_path):
    folder, name = folders.chat(tmp_path / "chat"), "model.embed_tokens.weight"
    table = load_file(folder / "model.safetensors")[name][:263]
    change_tensors(folder, lambda tensors: tensors | {name: table})
    change_settings(folder, vocab_size=263)

    found = read_model(str(folder)).weight("embed.weight")
    np.testing.assert_array_equal(found, [*table, table.mean(0)])


def test_a_stored_head_must_equal_the_table_that_it_is_tied_to(tmp_path):
    model = written(tmp_path)
    table = model.weight("embed.weight")

    change_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": table})
    assert_same_weights(tmp_path, model)
    change_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": -table})
    with pytest.raises(UserError, match="tie_word_embeddings is true, but"):
        read_model(str(tmp_path)).weight("embed.weight")


def test_shards_are_read_and_a_cut_one_is_named(tmp_path):
    model = written(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: tensors[n] for n in shards if shards[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    assert_same_weights(tmp_path, model)
    cut = tmp_path / "model-1.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model-1\.safetensors: is missing or damaged"):
        read_model(str(tmp_path)).weight("embed.weight")


def test_pickled_weights_are_refused_and_only_when_one_is_needed(tmp_path):
    written(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    model = read_model(str(tmp_path))

    with pytest.raises(UserError, match="Pickled weights"):
        model.weight("embed.weight")


def test_a_model_goes_to_a_bucket_and_back():
    model = random_model()
    for _ in range(2):
        export(model, "hf", locate("memory://bucket/hf"), "f32")

    assert_same_weights("memory://bucket/hf", model)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_reading_and_writing_together_hold_less_than_half_the_model(tmp_path, format):
    written(tmp_path / "in", layers=8, width=256, mlp_width=256)
    model = read_model(str(tmp_path / "in"))

    tracemalloc.start()
    export(model, format, locate(tmp_path / "out"), "f16")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < (tmp_path / "in" / "model.safetensors").stat().st_size / 2
