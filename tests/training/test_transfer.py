import functools

import jax
import numpy as np
import pytest

from jaxpt import UserError, load_config
from jaxpt.config.training import OptimizerConfig
from jaxpt.training.optimizer import Optimizer
from tests.model.networks import large_weights, network

MUP = {"init": "mup", "tie_embeddings": False}


def changes(net, grads, batch_tokens=None, **keys):
    config, before = OptimizerConfig(clip=None, **keys), large_weights(net)
    optimizer = Optimizer(config, net.weights, batch_tokens=batch_tokens)
    update = functools.partial(optimizer.update, lr=0.1, count=0)
    return jax.jit(update)(grads, optimizer.init(before), before)[0]


@pytest.mark.parametrize(("rule", "hidden"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_at_four_times_the_width_only_matrices_and_the_head_take_smaller_steps(rule, hidden):
    net = network(layers=1, **MUP)
    keys = {"grads": large_weights(net), "name": rule, "weight_decay": 0}
    plain, scaled = changes(net, **keys), changes(net, **keys, base_width=8)
    for name, factor in {
        "embed.weight": 1,
        "final_norm.scale": 1,
        "head.weight": 1 / 4,
        "blocks.attention.query.weight": hidden,
        "blocks.mlp.down.weight": hidden,
    }.items():
        np.testing.assert_allclose(scaled[name], factor * plain[name], atol=1e-6, err_msg=name)


def test_four_times_the_batch_doubles_a_step_and_keeps_the_decay_of_each_token():
    net, name = network(layers=1, **MUP), "blocks.mlp.up.weight"
    before, keys = large_weights(net), {"batch_tokens": 400, "base_batch_tokens": 100}
    moved = changes(net, before, weight_decay=0, **keys)[name]
    decayed = changes(net, {n: 0 * w for n, w in before.items()}, base_width=8, **keys)[name]

    np.testing.assert_allclose(moved, -2 * 0.1 * np.sign(before[name]), atol=1e-4)
    np.testing.assert_allclose(decayed, -4 * 0.1 * 0.1 * before[name], atol=1e-6)


def test_mup_starts_with_unit_embeddings_and_with_nothing_written_to_the_stream_or_the_logits():
    params = jax.jit(network(**MUP).init)(jax.random.key(0))
    zero = {name for name, values in params.items() if not values.any()}

    assert zero == {"head.weight", "blocks.attention.output.weight", "blocks.mlp.down.weight"}
    assert params["embed.weight"].std() == pytest.approx(1, rel=0.05)
    assert params["blocks.mlp.up.weight"].std() == pytest.approx(32**-0.5, rel=0.05)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.tie_embeddings=true", "mup needs model.tie_embeddings=false"),
        ("model.family=olmo2", "mup needs model.branch_norm=before"),
        ("model.init=normal", "optimizer.base_width: it needs model.init=mup"),
    ],
)
def test_what_mup_does_not_hold_for_is_refused(key, message):
    with pytest.raises(UserError, match=message):
        load_config("speedrun", [key])
