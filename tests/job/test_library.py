"""jaxpt as a library: users' modules, losses, whole optimizers and loops."""

import runpy
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpt
from jaxpt import UserError
from jaxpt.config import plugins
from jaxpt.convert.export import why_unexportable
from jaxpt.infer import logits_from
from jaxpt.job.plugins import try_out
from jaxpt.model.layers import Compute
from jaxpt.model.network import Network
from jaxpt.training.progress import Controls
from tests import commands, toy
from tests.model.networks import VOCAB, large_weights, network, random_batch, train_step

EXAMPLES = commands.ROOT / "examples"
HYBRID = "model.pattern=[{mixer: gated_conv}, {mixer: attention}]"


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})
    monkeypatch.setattr(plugins, "_imported", {})


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments, devices=1):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with toy.on_devices(devices):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_gated_convolution_passes_the_trial_and_is_not_exported(config):
    loaded = jaxpt.load_config(config, [f"plugins=[{EXAMPLES}/gated_conv.py]", HYBRID])
    try_out(loaded)
    assert "its mixer, gated_conv" in why_unexportable(loaded.whole_model, None)["hf"]


@pytest.mark.end_to_end
@pytest.mark.release
def test_the_gated_convolution_learns_the_same_on_eight_devices_and_resumes(
    example, config, tmp_path, messages
):
    run, spread, again = (tmp_path / name for name in ("run", "spread", "again"))
    keys = ["optimizer.name=muon", "model.options.gated_conv.taps=2", "eval.holdout=0"]
    example("gated_conv.py", config, *keys)
    layout = ["mesh.fsdp=2", "mesh.context=2", "train.micro_batch_size=1", "compute.remat=full"]
    example("gated_conv.py", config, *keys, *layout, f"run_dir={spread}", devices=8)

    np.testing.assert_allclose(toy.losses(spread), toy.losses(run), rtol=2e-4)
    assert toy.losses(run)[-1] < 0.7 * toy.losses(run)[0]
    own = {name: array.shape for name, array in toy.arrays(run, 12).items() if "conv" in name}
    assert own["params/blocks.gated_conv.inputs.kernel"] == (1, 32, 96)
    adams = {name.split("/")[-1] for name in own if "/square/" in name}  # Muon has the matrices.
    assert adams == {"blocks.gated_conv.taps.0", "blocks.gated_conv.taps.1"}

    shutil.copytree(run, again)
    shutil.rmtree(again / "checkpoints/12")
    toy.train(again, f"plugins=[{EXAMPLES}/gated_conv.py]")
    toy.assert_identical(again, run)
    assert "has changed" not in messages.text

    model, prompt = jaxpt.load(run), "arma virum"
    ids = [model.tokenizer.begin, *model.tokenizer.encode(prompt)]
    logits_of = jax.jit(model.module)
    while ids[-1] != model.tokenizer.end and len(ids) < 32:
        ids.append(int(logits_of(np.pad(ids, (0, 32 - len(ids))))[len(ids) - 1].argmax()))
    greedy = model.tokenizer.decode(ids[1:]).removesuffix("</s>")
    assert model.generate(prompt, temperature=0).startswith(greedy) and greedy != prompt
    with pytest.raises(UserError, match="cannot be exported as hf: its mixer, gated_conv"):
        commands.invoke("export", run, "--format", "hf", "--out", tmp_path / "hf")

    wider = (EXAMPLES / "gated_conv.py").read_text().replace("use_bias=False", "use_bias=True")
    (tmp_path / "wider.py").write_text(wider)
    with pytest.raises(UserError, match=r"wider\.py:\d+: .* inputs\.bias \[96\].* but the run has"):
        toy.train(run, f"plugins=[{tmp_path}/wider.py]", "train.steps=13")


def test_an_auxiliary_loss_trains_its_own_scalar_and_leaves_a_model_that_exports(
    example, config, finished, tmp_path
):
    run = tmp_path / "run"
    example("auxiliary_loss.py", config, f"init_from={finished}", "train.micro_batch_size=4")
    first, *_, last = toy.metrics(run)

    assert first["total_loss"] == pytest.approx(first["loss"] + 0.01 * first["drift"], rel=1e-5)
    assert first["log_variance"] == 0
    # Adam's first step is the rate, 0.01 / 2, towards the logarithm of the drift.
    moved = toy.metrics(run)[1]["log_variance"]
    assert moved == pytest.approx(0.005 * np.sign(first["drift"] - 1), rel=1e-3)
    assert toy.arrays(run, 12)["params/loss.log_variance"] == pytest.approx(
        last["log_variance"], abs=1e-3
    )
    plugins._registered.clear()
    commands.invoke("export", run, "--format", "hf", "--out", tmp_path / "hf")


@pytest.mark.release
def test_a_loop_of_ones_own_learns_from_the_runs_model_and_batches(example, finished):
    lines = example("own_loop.py", finished).splitlines()
    losses = [float(line.split()[-1]) for line in lines[:12]]
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) < toy.losses(finished)[5]


def test_the_module_on_the_runs_batches_gives_the_loss_that_the_run_logged(config, finished):
    batches = list(jaxpt.batches(finished))
    batch, module = batches[8], jaxpt.load(finished, step=8).module

    def plain(module):
        logits = module(batch.inputs, batch.positions, batch.segments)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.average(losses, weights=batch.weights)

    loss, grads = jax.jit(jax.value_and_grad(plain))(module)
    logged = toy.metrics(finished)[8]
    assert (loss, optax.tree.norm(grads)) == pytest.approx(
        (logged["loss"], logged["grad_norm"]), rel=1e-4
    )
    assert jax.jit(jaxpt.cross_entropy)(module, batch)[0] == pytest.approx(float(loss), rel=1e-5)
    assert len(batches) == 12
    np.testing.assert_equal(next(jaxpt.batches(config)), batches[0])  # Of a run not yet started.


@pytest.mark.end_to_end
@pytest.mark.release
def test_the_module_gives_each_sequences_own_gradient_under_vmap_and_marks_a_wrong_id(finished):
    model = jaxpt.load(finished)
    ids = np.array([[1, 5, 9, 2], [7, 7, 3, 4], [7, 300, 3, 4]])

    def gradient(sequence):
        last = jax.grad(lambda module: module(sequence[None])[0, -1, 0])
        return last(model.module).blocks.mlp.up.weight[...]

    each, second, logits = jax.jit(
        lambda ids: (jax.vmap(gradient)(ids[:2]), gradient(ids[1]), jax.vmap(model.module)(ids))
    )(ids)
    np.testing.assert_allclose(each[1], second, atol=1e-5)
    np.testing.assert_allclose(logits[0], model.logits(ids[0]), atol=1e-5)
    assert np.isnan(logits).all((1, 2)).tolist() == [False, False, True]


def test_a_whole_optax_optimizer_takes_the_configs_place_and_resumes(config, tmp_path):
    run, again = tmp_path / "run", tmp_path / "again"
    rate = optax.linear_schedule(1e-2, 1e-3, 8)
    keys = ["train.steps=8", "eval.holdout=0"]
    toy.train(config, *keys, optimizer=optax.sgd(rate, momentum=0.5))
    lines, arrays = toy.metrics(run), toy.arrays(run, 8)

    module, optimizer = jaxpt.load(run, step=4).module, optax.sgd(rate, momentum=0.5)
    momentum = toy.arrays(run, 4)["optimizer/0_trace/final_norm.scale"]
    scale_gradient = jax.jit(
        lambda *both: jax.grad(jaxpt.cross_entropy, has_aux=True)(*both)[0].final_norm.scale[...]
    )
    assert arrays["optimizer/1_count/all"] == 8 and not any(line.get("lr") for line in lines)

    shutil.copytree(run, again)
    shutil.rmtree(again / "checkpoints/8")
    with pytest.raises(UserError, match=r"optimizer\.name: .*jaxpt\.train"):
        toy.train(again)
    seen = {}

    def keep(step, metrics, model):
        seen[step] = np.array(model.params["final_norm.scale"])

    toy.train(again, optimizer=optimizer, callbacks=[keep])
    toy.assert_identical(again, run)
    direction = 0.5 * momentum + scale_gradient(module, list(jaxpt.batches(run))[4])
    np.testing.assert_allclose(seen[5], module.final_norm.scale[...] - rate(4) * direction, 1e-6)


class Stock(nnx.Module):
    """Stock layers, with a random stream, a loop, a constant and a variable that a rule updates."""

    def __init__(self, config, *, rngs):
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.heads = nnx.LinearGeneral(config.width, (4, 8), rngs=rngs)
        self.rnn = nnx.RNN(nnx.SimpleCell(32, config.width, rngs=rngs), rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.constant = jnp.arange(config.width)
        self.seen = nnx.Variable(jnp.zeros((), jnp.int32))

    def __call__(self, x, context):
        context.add_to_total("tokens", context.is_real.sum())
        context.add_loss("size", jnp.square(self.norm.bias[...] - 1).sum(), weight=100)
        hidden = self.heads(self.norm(x)).reshape(x.shape) * (self.constant > 0)
        return self.dropout(self.rnn(hidden))

    def after_step(self, totals):
        self.seen[...] += totals["tokens"]
        return {"seen_max": self.seen[...]}


@pytest.mark.end_to_end
@pytest.mark.release
def test_a_module_of_stock_layers_gets_sharding_accumulation_losses_and_its_own_rule():
    jaxpt.register("feed_forward", "stock")(Stock)
    net, batch = network(feed_forward="stock", dropout=0.1), random_batch(0)
    step = train_step(net, (2, 2, 1), Compute(unroll=True), {"clip": None}, micro_batches=2)
    state, metrics = step(step.start(0), batch, Controls())
    state, _ = step(state, batch, Controls(skip=np.True_))
    own = {name.removeprefix("blocks.stock."): array for name, array in state.params.items()}

    tokens = sum(range(2, 18, 2))  # The inputs of the eight sequences, without their padding.
    assert own["seen"].tolist() == [tokens, tokens] and metrics["seen_max"] == tokens
    assert own["constant"].tolist() == [list(range(32))] * 2
    assert own["heads.kernel"].addressable_shards[0].data.shape == (2, 16, 4, 8)
    assert net.weights["blocks.stock.heads.kernel"].matrix_shape == (32, 32)
    assert not {"blocks.stock.seen", "blocks.stock.constant"} & state.optimizer["mean"].keys()
    assert metrics["size"] == pytest.approx(32) and metrics["loss"] < 2 * np.log(VOCAB)
    # A tenth of the gradient of 100 × (bias - 1)², shared by two layers.
    np.testing.assert_allclose(state.optimizer["mean"]["blocks.stock.norm.bias"], -10, atol=0.1)


def test_flaxs_attention_and_weights_in_plain_python_pass_the_trial(config):
    @jaxpt.register("mixer", "flax")
    class FlaxAttention(nnx.Module):
        def __init__(self, config, *, rngs):
            self.attention = nnx.MultiHeadAttention(
                config.heads, config.width, decode=False, dropout_rate=0.1, rngs=rngs
            )
            self.gain, self.bounds = nnx.Param(1.0), nnx.data((-jnp.ones(()), jnp.ones(())))

        def __call__(self, x, context):
            same = context.segments[:, :, None] == context.segments[:, None]
            return (self.gain * self.attention(x, mask=jnp.tril(same)[:, None])).clip(*self.bounds)

    loaded = jaxpt.load_config(config, ["model.mixer=flax"])
    try_out(loaded)
    weights = Network(loaded.whole_model, VOCAB).weights
    assert weights["blocks.flax.gain"].shape == weights["blocks.flax.bounds.1"].shape == (2,)
    assert weights["blocks.flax.attention.out.kernel"].matrix_shape == (32, 32)


def test_a_modules_flops_are_the_compilers_unless_it_gives_its_own():
    class Dense(nnx.Module):
        def __init__(self, config, *, rngs):
            self.linear = nnx.Linear(config.width, config.width, use_bias=False, rngs=rngs)

        def __call__(self, x, context):
            return self.linear(self.linear(x))

    class Counted(Dense):
        def flops(self, seq_len, window):
            return 0

    def flops(module):
        jaxpt.register("feed_forward", "mine")(module)
        return network(feed_forward="mine", layers=1).flops_per_token(16, 16)

    assert flops(Dense) - flops(Counted) == pytest.approx(2 * 6 * 32 * 32, rel=0.01)
    assert flops(Stock) - flops(Counted) >= 3 * 6 * 32 * 32  # Two of them are in its loop.


MIXER = """\
import jax, jax.numpy as jnp, jaxpt
from flax import nnx

@jaxpt.register("mixer", "mine")
class Mine(nnx.Module):
    def __init__(self, config, *, rngs):
        self.gain = nnx.Param(jnp.zeros(config.width))
        self.norm = nnx.BatchNorm(config.width, rngs=rngs)

    def __call__(self, x, context):
        last = 0 * x[:, :1] if context.cache is None else context.cache
        context.cache = x[:, -1:]
        earlier = jnp.concatenate([last, x[:, :-1]], 1) * (context.positions[..., None] > 0)
        return x + self.gain[...] * earlier

    def empty_cache(self, length, dtype):
        return jnp.zeros((1, 1, len(self.gain)), dtype)
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("jnp.zeros(config.width)", "jnp.zeros(config.wide)", "7: .* raised AttributeError"),
        ("(nnx.Module)", "", "10: .* must be an nnx.Module"),
        ("self.norm =", "self.again = self.gain; self.norm =", "10: .* holds one weight twice"),
        ("x + self", "x @ self", "14: .* raised"),
        ("] * earlier", "] * earlier, {}", r"10: .* must return the shape .* not a tuple"),
        ("x + self.gain[...]", "x + jnp.sqrt(self.gain[...])", "10: .* not finite, for gain"),
        ("x + self", "jnp.log(x) + self", "10: .* gives values that are not finite"),
        ("return x", "return self.norm(x)", "10: .* changes a variable as it runs"),
        ("return x", "context.log('loss', 1); return x", "10: .* gives loss, as jaxpt does"),
        ("x[:, :-1]", "x[:, 1:] + jnp.roll(x, -1, 1)[:, 1:]", "10: .* see later ones"),
        ("] > 0", "] >= 0", "10: .* see other documents"),
        ("context.cache = x[:, -1:]", "pass", "10: .* other values through its cache"),
        ("cache = x[:, -1:]", "cache = x[:, -1:] * jnp.nan", "10: .* through its cache"),
    ],
)
def test_a_faulty_module_is_stopped_with_its_file_and_line(config, tmp_path, old, new, message):
    (tmp_path / "lab.py").write_text(MIXER.replace(old, new, 1))
    loaded = jaxpt.load_config(config, [f"plugins=[{tmp_path}/lab.py]", "model.mixer=mine"])
    with pytest.raises(UserError, match=rf"lab\.py:{message}"):
        try_out(loaded)


def test_a_masked_models_mixer_may_see_later_tokens_but_not_the_next_document(config, tmp_path):
    ahead = MIXER.replace("[last, x[:, :-1]]", "[x[:, 1:], last]")
    (tmp_path / "lab.py").write_text(ahead)
    keys = [f"plugins=[{tmp_path}/lab.py]", "model.mixer=mine", "model.family=bert"]
    with pytest.raises(UserError, match="see other documents"):
        try_out(jaxpt.load_config(config, keys))
    try_out(jaxpt.load_config(config, [*keys, "data.mask_documents=false"]))


def test_two_parts_that_log_one_name_give_the_mean_over_both():
    class Logging(nnx.Module):
        def __init__(self, config, *, rngs, level):
            self.level = level

        def __call__(self, x, context):
            context.log("level", self.level)
            return x

    jaxpt.register("mixer", "first")(Logging)
    jaxpt.register("feed_forward", "second")(Logging)
    options = {"first": {"level": 1}, "second": {"level": 4}}
    net = network(pattern=[{"mixer": "first"}, {}], feed_forward="second", options=options)
    loss = jax.jit(lambda params: jaxpt.cross_entropy(net.bind(params, Compute()), random_batch(0)))

    assert loss(large_weights(net))[1]["level"] == pytest.approx((1 + 4 + 4) / 3)


def test_a_mixer_with_a_cache_samples_through_it_what_it_gives_over_the_whole_text(
    config, tmp_path
):
    (tmp_path / "lab.py").write_text(MIXER)
    keys = [f"plugins=[{tmp_path}/lab.py]", "model.pattern=[{mixer: mine}, {}]"]
    loaded = jaxpt.load_config(config, keys)
    try_out(loaded)
    net = Network(loaded.whole_model, VOCAB)
    params, ids = large_weights(net), np.arange(5, 11)
    logits = jax.jit(lambda *text: logits_from(net.bind(params, Compute()), *text))

    first, caches = logits(ids[:3], 0, net.empty_caches(8, "float32"))
    second, _ = logits(ids[3:], 3, caches)
    np.testing.assert_allclose([*first, *second], logits(ids, 0, None)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: jaxpt.cross_entropy(model, batch)[0], "a scalar and a dict"),
        (lambda model, batch: (model(batch.inputs).sum(), {"all": batch.weights}), "a scalar for"),
        (lambda model, batch: (model(batch.inputs).sum(), {"step": 1}), "gives step, as jaxpt"),
        (lambda model, batch: (model(batch.inputs).sum(), {}), "metrics of jaxpt.cross_entropy"),
    ],
)
def test_a_faulty_loss_is_stopped_with_its_file_and_line(loss, message):
    jaxpt.register("loss", "mine")(loss)
    net = network(layers=1, experts={"count": 2, "active": 2})
    with pytest.raises(UserError, match=rf"test_library\.py:\d+: the loss mine .*{message}"):
        train_step(Network(net.config, VOCAB, "mine")).traced()


@pytest.mark.parametrize("kind", ["loss", "total"])
def test_a_loss_that_would_drop_what_a_module_adds_is_refused(kind):
    @jaxpt.register("feed_forward", "damped")
    class Damped(nnx.Module):
        def __init__(self, config, *, rngs):
            self.linear = nnx.Linear(config.width, config.width, rngs=rngs)

        def __call__(self, x_BTD, context):
            add = context.add_loss if kind == "loss" else context.add_to_total
            add("size", jnp.square(x_BTD).mean())
            return self.linear(x_BTD)

    jaxpt.register("loss", "alone")(lambda model, batch: (model(batch.inputs).sum(), {}))
    jaxpt.register("loss", "whole")(lambda model, batch: jaxpt.cross_entropy(model, batch))
    damped, plain = network(layers=1, feed_forward="damped").config, network(layers=1).config

    train_step(Network(damped, VOCAB, "whole")).traced()
    train_step(Network(plain, VOCAB, "alone")).traced()
    with pytest.raises(UserError, match=f"with its own, for the {kind} size of damped"):
        train_step(Network(damped, VOCAB, "alone")).traced()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.options.other.taps=2", "no layer has a plug-in named other"),
        ("model.pattern=[{mixer: attention}]", "each layer has its own mixer"),
        ("model.pattern=[{mixer: gated_cnv}]", "is not a choice.*For a plug-in"),
    ],
)
def test_a_key_that_no_layer_would_use_is_refused(config, key, message):
    with pytest.raises(UserError, match=message):
        jaxpt.load_config(
            config, [f"plugins=[{EXAMPLES}/gated_conv.py]", "model.mixer=gated_conv", key]
        )
