"""Users' own activations, attention, objectives, optimizers, metrics and callbacks."""

import json
import os
import shutil
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpt
from jaxpt import UserError
from jaxpt.config import plugins
from jaxpt.job.plugins import as_observer, try_out
from tests import commands, toy
from tests.toy import train

LAB = """\
import jax.numpy as jnp
import optax

import jaxpt


@jaxpt.register("activation", "own_silu")
def silu(x):
    return x / (1 + jnp.exp(-x))


@jaxpt.register("attention", "in_halves")
def in_halves(q, k, v, attend):
    return 2 * attend(q, k, v / 2)


@jaxpt.register("optimizer", "own_adam")
def adam(b2):
    return optax.chain(optax.scale_by_adam(0.9, b2), optax.add_noise(0.0, 0.5, key=0))


@jaxpt.register("objective", "doubled")
def doubled(row, rng):
    return row._replace(weights=2 * row.weights)


@jaxpt.register("metric", "moved")
def moved(params, grads, updates):
    return optax.tree.norm(updates)
"""
KEYS = [
    "model.activation=own_silu",
    "model.attention=in_halves",
    "data.objective=doubled",
    "optimizer.name=own_adam",
    "optimizer.options.b2=0.95",
    "log.metrics=[moved]",
    "log.norms=true",
]


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_imported", {})


@pytest.fixture(scope="module")
def _lab_run(tmp_path_factory):
    config = toy.write_config(tmp_path_factory.mktemp("lab"))
    config.with_name("lab.py").write_text(LAB)
    commands.jaxpt("train", config, "plugins=[lab.py]", *KEYS, cwd=config.parent)
    return config.with_name("run")


@pytest.fixture
def lab_run(_lab_run, tmp_path):
    return shutil.copytree(_lab_run, tmp_path / "lab-run")


def test_plugins_that_restate_the_built_in_parts_train_the_same_model(lab_run, finished):
    np.testing.assert_allclose(toy.losses(lab_run), toy.losses(finished), rtol=1e-4)
    assert set(json.loads((lab_run / "run.json").read_text())["plugins"]) == {
        "activation own_silu",
        "attention in_halves",
        "objective doubled",
        "optimizer own_adam",
        "metric moved",
    }


def test_the_norms_are_those_of_each_layers_weights(lab_run):
    line, before = toy.metrics(lab_run)[8], toy.arrays(lab_run, 8)
    name = "blocks.mlp.up.weight"
    expected = [np.linalg.norm(layer) for layer in before[f"params/{name}"]]
    assert line["norms"]["weight"][name] == pytest.approx(expected, rel=1e-5)
    for kind, total in {"grad": line["grad_norm"], "update": line["moved"]}.items():
        parts = np.concatenate([np.ravel(each) for each in line["norms"][kind].values()])
        assert np.linalg.norm(parts) == pytest.approx(total, rel=1e-5)


def test_an_optimizers_own_state_resumes_bit_for_bit_and_not_without_it(lab_run, _lab_run):
    shutil.rmtree(lab_run / "checkpoints/12")
    with pytest.raises(UserError, match=r"optimizer\.name: 'own_adam' is not a choice"):
        train(lab_run, "plugins=[]")
    (lab_run / "other.py").write_text(LAB.replace("scale_by_adam(0.9, b2)", "trace(b2)"))
    with pytest.raises(UserError, match=r"other\.py:17: .* 0_trace.* step 8 has 0_count, 0_mean"):
        train(lab_run, f"plugins=[{lab_run}/other.py]")
    commands.jaxpt("train", lab_run)
    toy.assert_identical(lab_run, _lab_run)
    assert toy.arrays(lab_run, 12)["optimizer/1_count/embed.weight"] == 12


def test_a_finished_run_keeps_the_record_of_its_plugins_and_says_how_to_sample_it(
    lab_run, messages
):
    recorded = json.loads((lab_run / "run.json").read_text())["plugins"]
    (lab_run / "other.py").write_text(LAB.replace("x / (1 +", "x / (2 +"))
    with toy.on_devices(1):
        said = commands.invoke("train", lab_run, f"plugins=[{lab_run}/other.py]")

    assert "the activation own_silu" in messages.text and f"--plugin {lab_run}/other.py" in said
    assert json.loads((lab_run / "run.json").read_text())["plugins"] == recorded


def test_opening_a_model_runs_no_code_that_its_folder_names(lab_run, _lab_run, config, tmp_path):
    out = ["--format", "hf", "--out", tmp_path / "hf"]
    commands.invoke("status", lab_run)
    commands.invoke("report", lab_run, "--out", tmp_path / "report.html")
    for opening in (
        lambda: jaxpt.load(lab_run),
        lambda: commands.invoke("export", lab_run, *out),
        lambda: commands.invoke("eval", lab_run, config.with_name("corpus.jsonl")),
        lambda: jaxpt.load_config(config, [f"init_from={lab_run}"]),
    ):
        with pytest.raises(UserError, match="own_silu, is a plug-in, and opening a model runs no"):
            opening()
    assert not plugins._registered

    given = ["--plugin", _lab_run.with_name("lab.py")]
    text = commands.invoke("sample", lab_run, *given, "--prompt", "arma", "--tokens", 3)
    assert text.startswith("arma")
    with pytest.raises(UserError, match="cannot be exported as hf: its activation, own_silu"):
        commands.invoke("export", lab_run, *given, *out)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import optax", "import optaxx", "2: ModuleNotFoundError"),
        ("def silu(x):", "def silu(x)", "8: SyntaxError"),
        ("jnp.exp(-x)", "jnp.expo(-x)", "9: the activation own_silu raised AttributeError"),
        ("return 2 * attend(q, k, v / 2)", "return v", "12: the attention in_halves must return"),
        ("def adam(b2)", "def adam(beta2)", "17: the optimizer own_adam raised TypeError"),
        ("adam(0.9, b2)", "adam('a', b2)", "17: the optimizer own_adam raised TypeError"),
        ("weights=2 * row.weights", "targets=row.targets + 999", "22: .* gives ids outside"),
        ("optax.tree.norm(updates)", "updates", "27: the metric moved must return a scalar"),
        ('"own_silu"', '"silu"', "7: UserError: 'silu' cannot name a new activation"),
    ],
)
def test_a_faulty_plugin_stops_before_step_1_with_its_line(config, tmp_path, old, new, message):
    (tmp_path / "lab.py").write_text(LAB.replace(old, new))
    with pytest.raises(UserError, match=rf"lab\.py:{message}"):
        train(config, f"plugins=[{tmp_path}/lab.py]", *KEYS)
    assert not (tmp_path / "run").exists()


@pytest.mark.release
def test_each_run_of_a_sweep_gets_the_function_that_its_own_file_gives_a_name(config, tmp_path):
    for name in ("relu", "silu"):
        source = f"import jax, jaxpt\njaxpt.register('activation', 'mine')(jax.nn.{name})\n"
        (tmp_path / f"{name}.py").write_text(source)
    keys = ["model.activation=mine", "train.steps=1", "eval.holdout=0", "--json", "--over"]
    with toy.on_devices(1):
        said = commands.invoke(
            "sweep", config, *keys, f"plugins=[{tmp_path}/silu.py],[{tmp_path}/relu.py]"
        )
    silu, relu = (run["loss"] for run in json.loads(said)["runs"])
    built_in = train(config, "train.steps=1", "eval.holdout=0", f"run_dir={tmp_path}/built-in")
    assert silu == pytest.approx(built_in["loss"], rel=1e-6) and silu != pytest.approx(
        relu, rel=1e-5
    )


def test_groups_scale_the_rate_set_the_decay_and_freeze(config, finished, tmp_path):
    groups = "{'*': {lr_scale: 0}, 'embed.*': {lr_scale: 4, weight_decay: 0}}"
    keys = [f"branch_from={finished}/checkpoints/8", "train.steps=9", "optimizer.clip=null"]
    keys += ["schedule.decay=constant"]
    train(config, *keys, f"optimizer.groups={groups}")
    train(config, *keys, "optimizer.weight_decay=0", f"run_dir={tmp_path}/plain")
    before, name = toy.arrays(finished, 8), "params/embed.weight"
    after, plain = (toy.arrays(tmp_path / run, 9) for run in ("run", "plain"))

    assert not [key for key in after if "blocks" in key]  # Neither they nor their moments.
    kept = {f"params/{n}": each for n, each in jaxpt.load(tmp_path / "run").params.items()}
    changed = [
        key for key in before if key.startswith("params") and (before[key] != kept[key]).any()
    ]
    assert changed == [name]
    np.testing.assert_allclose(
        after[name] - before[name], 4 * (plain[name] - before[name]), atol=1e-6
    )
    with pytest.raises(UserError, match=r"embedding\* matches no weight.*embed\.weight"):
        train(config, "optimizer.groups={embedding*: {lr_scale: 2}}", f"run_dir={tmp_path}/x")


def test_a_callback_sees_each_logged_step_and_what_it_returns_is_logged(config, tmp_path):
    def callback(step, metrics, model):
        return {"twice": 2 * metrics["loss"], "size": abs(model.params["embed.weight"]).sum()}

    train(config, "log.every=4", callbacks=[callback])
    lines = [line for line in jaxpt.metrics(tmp_path / "run") if "twice" in line]
    assert [(line["step"], line["twice"]) for line in lines] == [
        (line["step"], 2 * line["loss"]) for line in lines if line["step"] in (4, 8, 12)
    ]
    size = abs(toy.arrays(tmp_path / "run", 12)["params/embed.weight"]).sum()
    assert len(lines) == 3 and lines[-1]["size"] == pytest.approx(size, rel=1e-5)


def test_a_callbacks_error_is_passed_on_as_it_is(config):
    with pytest.raises(FileNotFoundError):
        train(config, callbacks=[lambda *_: config.with_name("none").read_text()])


def test_a_dictionary_and_an_iterator_give_the_run_that_files_do(config, finished, tmp_path):
    tokens = tmp_path / "tokens"
    counts = jaxpt.prepare(iter(toy.documents()), tokenizer=finished, out=tokens)
    assert counts["documents"] == 40 and not list(tmp_path.glob(".jaxpt-*"))
    keys = {"extends": config, "tokenizer": {"path": tokens}, "data.sources": tokens}
    with toy.on_devices(1):
        jaxpt.train(keys)
    assert toy.losses(tmp_path / "run") == toy.losses(finished)
    with pytest.raises(UserError, match="<texts>:2: is a dict"):
        jaxpt.prepare(["a", {"text": "b"}], tokenizer=finished, out=tmp_path / "other")
    assert commands.invoke("--version") == f"jaxpt {jaxpt.__version__}\n"


@pytest.mark.parametrize("key", ["samples", "eval_loss", "loss", "expert_load_max"])
def test_a_callback_may_not_give_a_key_that_jaxpt_has_on_any_line(key):
    observer = as_observer(lambda *_: {key: 4}, [1], lambda state: None)
    with pytest.raises(UserError, match=f"returns {key}, as jaxpt does"):
        observer.run(None, {"step": 1, "loss": 2.0})


def test_what_a_callback_returns_is_logged_as_it_is():
    def logged(callback):
        return as_observer(callback, [1], lambda state: None).run(None, {"step": 1, "loss": np.nan})

    plain = {"top": [["the", 0.5], ["a", 0.25]], "ragged": [[1], [2, 3]], "mixed": [1, 2.5, True]}
    assert repr(logged(lambda step, metrics, model: metrics | plain)) == repr(plain)
    arrays = {"a": (np.arange(2), {1: np.float32(0.5)})}
    assert logged(lambda *_: arrays) == {"a": [[0, 1], {"1": 0.5}]}
    with pytest.raises(UserError, match="returns odd, which JSON cannot hold"):
        logged(lambda *_: {"odd": {1, 2}})


def test_every_call_of_a_callback_has_a_loss_also_with_an_evaluation_at_the_start(config):
    seen = {}
    keys = ["train.steps=2", "eval.at_start=true"]
    train(config, *keys, callbacks=[lambda step, metrics, _: seen.update({step: metrics["loss"]})])
    assert list(seen) == [1, 2]


@pytest.mark.release
def test_a_second_run_in_one_process_uses_the_plugin_as_it_is_then(config, tmp_path, monkeypatch):
    jaxpt.register("metric", "level")(lambda *_: float(os.environ["LEVEL"]))
    for level in (1, 2):
        monkeypatch.setenv("LEVEL", str(level))
        keys = ["train.steps=1", "eval.holdout=0", f"run_dir={tmp_path}/{level}"]
        assert train(config, *keys, "log.metrics=[level]")["level"] == level


REACHING = """\
import functools, jax, numpy as np, optax, jaxpt, neighbour
SLOPE, TABLE, RULE, UNUSED = 0.1, np.arange(3), optax.scale(7), 5
class Settings:
    gain = 11
    def shift(self): return 12
@jax.jit
def helper(x, power=13): return x**power
def scaled(factor):
    return lambda x: factor * x
double, add = scaled(14), functools.partial(np.add, 15)
@jaxpt.register("activation", "mine")
def mine(x):
    parts = [SLOPE * x for _ in TABLE], RULE, Settings.gain, Settings().shift()
    return parts, helper(x), double(x), add(x), neighbour.bend(x)
"""


@pytest.mark.parametrize(
    "old", ["0.1", "(3", "(7", "= 11", "return 12", "=13", "(14", ", 15", "x + 16", ", 5"]
)
def test_a_change_in_anything_that_a_plugin_uses_is_noticed(tmp_path, monkeypatch, messages, old):
    def fingerprint(folder, change):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "lab.py").write_text(change(REACHING))
        (tmp_path / folder / "neighbour.py").write_text(change("def bend(x): return x + 16"))
        monkeypatch.syspath_prepend(tmp_path / folder)
        plugins.import_all([f"{tmp_path}/{folder}/lab.py"])
        del sys.modules["neighbour"]
        return plugins.fingerprint("activation", "mine")

    recorded = {"activation mine": fingerprint("before", str)}
    fingerprint("after", lambda source: source.replace(old, f"{old}1"))
    plugins.warn_of_changes(recorded, [("activation", "mine")])
    assert ("has changed" in messages.text) == (old != ", 5")


def shifted(x):
    return jnp.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1]


@pytest.mark.parametrize(
    ("kind", "function", "keys", "seen"),
    [
        ("attention", lambda q, k, v, f: f(q, k, v + jnp.roll(v, -1, 1)), [], "later ones"),
        ("attention", lambda q, k, v, f: f(q, k, v + jnp.roll(v, 1, 1)), [], "later ones"),
        ("attention", lambda q, k, v, f: f(q, k / k.std(1, keepdims=True), v), [], "later ones"),
        ("attention", lambda q, k, v, f: f(q, k - k.mean(1, keepdims=True), v), [], None),
        ("activation", lambda x: x / jax.lax.stop_gradient(x.std()), [], "later ones"),
        ("attention", lambda q, k, v, f: f(q, k, v + shifted(v)), [], "other documents"),
        ("activation", lambda x: x - x.mean(0), [], "other documents"),
        ("attention", lambda q, k, v, f: f(q, k, shifted(v)), ["data.mask_documents=false"], None),
        ("activation", lambda x: x - x.mean(1, keepdims=True), ["model.family=bert"], None),
        ("attention", lambda q, k, v, f: f(q, k, v) - f(q[..., :4], k[..., :4], v), [], None),
        ("activation", lambda x: jax.nn.softmax(x), [], None),
    ],
)
def test_a_causal_models_plugin_may_see_no_later_token_and_no_other_document(
    config, kind, function, keys, seen
):
    jaxpt.register(kind, "mine")(function)
    loaded = jaxpt.load_config(config, [f"model.{kind}=mine", *keys])
    with pytest.raises(UserError, match=f"lets a token see {seen}") if seen else nullcontext():
        try_out(loaded)
