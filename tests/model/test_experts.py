import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpt.data.objectives import blank, stack
from jaxpt.model.layers import Compute
from jaxpt.model.moe import Experts, choose
from jaxpt.model.network import run_alone
from jaxpt.training.progress import Controls
from tests.model.networks import VOCAB, large_weights, network, random_batch, train_step

FOUR = {"count": 4, "active": 2, "mlp_width": 16}


def one_layer(**keys):
    """A layer of experts as a function of its weights, and weights for it."""
    net = network(layers=1, experts=FOUR | keys)
    graph, state = nnx.split(Experts(net.config, rngs=nnx.Rngs(0)))
    weights = {
        name.removeprefix("blocks.experts."): array[0]
        for name, array in large_weights(net).items()
        if ".experts." in name
    }

    def layer(weights, x):
        bound = nnx.merge(graph, nnx.map_state(lambda path, _: weights[".".join(path)], state))
        segments = jnp.zeros(x.shape[:2], int)
        y, context = run_alone(net.config, "experts", bound, x, segments)
        return y, {key.name: value for key, value in context.extras.items() if key.kind != "loss"}

    return jax.jit(layer), weights


def by_a_plain_loop(w, x, renormalize):
    def mlp(token, name, *expert):
        gate, up, down = (w[f"{name}.{part}.weight"][expert] for part in ("gate", "up", "down"))
        return (token @ gate / (1 + np.exp(-token @ gate)) * (token @ up)) @ down

    def mixed(token):
        odds = np.exp(token @ w["router.weight"])
        best = np.argsort(-odds)[:2]
        y = sum(odds[e] * mlp(token, "routed", e) for e in best)
        y /= odds[best].sum() if renormalize else odds.sum()
        if "shared_gate" in w:
            y += mlp(token, "shared") / (1 + np.exp(-token @ w["shared_gate"]))
        return y

    return np.apply_along_axis(mixed, -1, x.astype(np.float64))


@pytest.mark.parametrize(
    "keys", [{"renormalize": True}, {"renormalize": False, "shared_width": 8, "shared_gate": True}]
)
def test_the_layer_is_a_plain_loop_even_if_every_token_goes_to_the_same_experts(keys):
    layer, weights = one_layer(**keys)
    x = np.random.default_rng(1).normal(size=(3, 11, 32)).astype("f")
    x[..., 0] = 1
    crowded = weights | {"router.weight": weights["router.weight"].copy()}
    crowded["router.weight"][0] = [0, 30, 0, 29]

    for each in (weights, crowded):
        y, metrics = layer(each, x)
        np.testing.assert_allclose(y, by_a_plain_loop(each, x, keys["renormalize"]), atol=1e-4)
    assert metrics["tokens"].tolist() == [0, 33, 0, 33]
    np.testing.assert_allclose(metrics["balance_loss"], 2, rtol=1e-4)  # Half of 4 experts work.


def test_in_bfloat16_the_router_tells_logits_a_thousandth_apart():
    layer, weights = one_layer()
    weights["router.weight"] = np.outer(np.eye(32)[0], [8, 8.001, 8.003, 8.002]).astype("f")
    y, metrics = layer(weights, jnp.ones((1, 1, 32), jnp.bfloat16))

    assert y.dtype == jnp.bfloat16 and metrics["tokens"].tolist() == [0, 0, 1, 1]
    np.testing.assert_allclose(metrics["router_z_loss"], (8.0015 + np.log(4)) ** 2, rtol=1e-5)


@functools.cache
def after_a_step(balance, mesh=(1, 1, 1), micro_batches=1, blank_rows=0):
    """The metrics and the router's gradient, which no language loss reaches."""
    net = network(layers=1, experts=FOUR | {"balance": balance, "z_loss": balance / 10})
    params, batch = large_weights(net), random_batch(0, rows=32)
    params["final_norm.scale"] *= 0
    if blank_rows:  # And other tokens in every row's padding.
        is_padding = batch.segments == 2
        batch = batch._replace(inputs=np.where(is_padding, 7, batch.inputs))
        batch = jax.tree.map(lambda *a: np.concatenate(a), batch, stack([blank(16)] * blank_rows))
    keys = {"optimizer": {"clip": None}, "rows": 32 + blank_rows, "micro_batches": micro_batches}
    step = train_step(net, mesh, **keys)
    state, metrics = step(step.start(0, net.place(params.get, step.mesh)), batch, Controls())
    return jax.device_get((metrics, 10 * state.optimizer["mean"]["blocks.experts.router.weight"]))


@pytest.mark.parametrize(
    "change",
    [{"mesh": (2, 4, 1), "micro_batches": 4}, {"blank_rows": 3}],
    ids=["layout", "padding"],
)
def test_the_routers_losses_and_loads_do_not_depend_on(change):
    found, expected = after_a_step(0.1, **change), after_a_step(0.1)

    assert expected[0]["expert_load_max"] > 1 > expected[0]["expert_load_min"]
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)


def test_the_routers_losses_reach_it_by_their_weight_and_stay_out_of_the_logged_loss():
    (metrics, once), (_, twice) = after_a_step(0.1), after_a_step(0.2)

    assert abs(once).max() > 1e-3
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(metrics["loss"], np.log(VOCAB), rtol=1e-6)


@pytest.mark.release
def test_experts_among_dense_layers_learn_the_same_on_every_axis_unrolled_or_not(capfd):
    experts = FOUR | {"active": 1, "renormalize": False, "shared_width": 8, "balance": 0}
    net = network(layers=4, experts=experts, pattern=[{"experts": None, "window": 3}, {}])
    spread = {"mesh": (2, 2, 2), "compute": Compute(unroll=True, remat="selective")}

    def gradients(**layout):
        step = train_step(net, **layout)
        params = net.place(large_weights(net).get, step.mesh)
        state, _ = step(step.start(0, params), random_batch(0), Controls())
        return jax.device_get(state.optimizer["mean"])

    alone, together = gradients(), gradients(**spread)
    assert alone["blocks.mlp.up.weight"].shape == (2, 32, 48)
    assert alone["blocks.experts.routed.up.weight"].shape == (2, 4, 32, 16)
    assert abs(alone["blocks.experts.router.weight"]).max() > 1e-5  # Though only one is active.
    for name, expected in alone.items():
        np.testing.assert_allclose(together[name], expected, atol=1e-6, err_msg=name)
    assert "rematerialization" not in capfd.readouterr().err


def test_only_the_active_experts_count_in_the_flops_and_the_active_parameters():
    dense, router = network(mlp_width=2 * 16 + 8), 2 * 32
    for count in (4, 64):
        sparse = network(experts=FOUR | {"count": count, "shared_width": 8})
        assert sparse.active_parameters == dense.parameters + router * count
        assert sparse.parameters - sparse.active_parameters == 2 * (count - 2) * 3 * 32 * 16
        assert sparse.flops_per_token(16, 16) == dense.flops_per_token(16, 16) + 6 * router * count


def test_the_balancing_bias_decides_the_choice_but_not_the_weights():
    config = network(layers=1, experts=FOUR | {"router": "sigmoid", "scale": 2}).config
    logits = np.log(np.array([[3, 1, 1 / 3, 1 / 9]], np.float32))  # Scores of 0.75 down to 0.1.

    chosen, gates = choose(logits, config.experts, jnp.array([0, 0, 0.3, 0]))
    assert chosen.tolist() == [[0, 2]]
    np.testing.assert_allclose(gates, [[1.5, 0.5]], rtol=1e-6)


@pytest.mark.parametrize(
    ("rate", "tokens", "moves"),
    [
        (0.001, [90, 10, 40, 20], [-0.001, 0.001, 0, 0.001]),
        (None, [180, 98, 80, 42], [-0.01, 0.001, 0.004, 0.01]),
        (None, [0, 0, 0, 0], [0, 0, 0, 0]),
    ],
)
def test_the_bias_moves_against_the_load_and_by_default_further_if_far_off(rate, tokens, moves):
    config = network(layers=1, experts=FOUR | {"router": "sigmoid", "bias_rate": rate}).config
    layer = Experts(config, rngs=nnx.Rngs(0))
    layer.after_step({"tokens": jnp.array(tokens, jnp.float32)})
    np.testing.assert_allclose(layer.router.balance[...], moves, rtol=1e-5)
