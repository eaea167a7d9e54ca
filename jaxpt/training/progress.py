"""What a step learns from the steps before it: whether it is a spike, and float16's loss scale.

Both are decided on the device, so that every host and every resume agrees.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Progress = dict[str, Array]


class Controls(NamedTuple):
    """What the host tells each step. They are arguments, so a change needs no new compile."""

    step: Any = np.int32(1)
    seed: Any = np.int32(0)
    lr: Any = np.float32(0)
    spike_threshold: Any = np.float32(np.inf)
    skip: Any = np.False_
    new_stage: Any = np.False_
    samples_softmax: Any = np.False_


_STEPS_TO_LEARN = 30  # The recent range is not trusted before this many steps.
# In steps. The mean's memory is short, so that a falling curve does not pass for a noisy one.
_MEAN_MEMORY, _VARIANCE_MEMORY = 5, 50
_NARROWEST = 0.01  # A range is at least about 1% wide, so that a flat curve has no false spikes.


class SkipReason(IntEnum):
    NONE = 0
    LISTED = 1
    NOT_FINITE = 2
    SPIKE = 3


def no_progress() -> Progress:
    counts = ("updates", "skipped_in_a_row", "recent_steps")
    # The two entries are for the logarithms of the loss and of the gradient norm.
    ranges = {"recent_mean": jnp.zeros(2), "recent_variance": jnp.zeros(2)}
    return {name: jnp.zeros((), jnp.int32) for name in counts} | ranges


def check_step(
    progress: Progress, loss: Array, norm: Array, controls: Controls
) -> tuple[Array, Progress]:
    """Why to skip the step, and the progress after it. A new data stage has its own range."""
    seen = jnp.where(controls.new_stage, 0, progress["recent_steps"])
    mean, variance = progress["recent_mean"], progress["recent_variance"]
    offset = jnp.log(jnp.maximum(jnp.stack([loss, norm]), 0) + 1e-9) - mean
    is_high = (
        offset > controls.spike_threshold * jnp.maximum(jnp.sqrt(variance), _NARROWEST)
    ).any()
    reason = jnp.select(
        [controls.skip, ~jnp.isfinite(loss + norm), is_high & (seen >= _STEPS_TO_LEARN)],
        [SkipReason.LISTED, SkipReason.NOT_FINITE, SkipReason.SPIKE],
        SkipReason.NONE,
    )
    applied = reason == SkipReason.NONE
    variance_change = jnp.where(seen > 0, offset**2, 0) - variance
    return reason, {
        "updates": progress["updates"] + applied,
        "skipped_in_a_row": jnp.where(applied, 0, progress["skipped_in_a_row"] + ~controls.skip),
        "recent_steps": seen + applied,
        "recent_mean": jnp.where(
            applied, mean + offset / jnp.minimum(seen + 1, _MEAN_MEMORY), mean
        ),
        "recent_variance": jnp.where(
            applied, variance + variance_change / jnp.minimum(seen + 1, _VARIANCE_MEMORY), variance
        ),
    }


# float16 has too little range for gradients, so they are taken of a multiple of the loss.

_LEAST_SCALE, _MOST_SCALE = 2.0**-4, 2.0**30
_STEPS_TO_DOUBLE = 200  # An overflow costs one more gradient, so this costs half a per cent.
FIRST_LOSS_SCALE: dict[str, Any] = {"loss_scale": np.float32(2**22), "steps_at_scale": np.int32(0)}


def with_loss_scale(gradients: Callable[[Array], Any], progress: Progress) -> tuple[Any, Progress]:
    """`gradients(scale)`, which gives metrics first and gradients last; and the next scale.

    After an overflow the batch is taken again at half the scale, so no step is lost to one.
    """
    gradients, old = jax.jit(gradients), progress["loss_scale"]

    def is_finite(result: Any) -> Array:
        return jnp.isfinite(optax.tree.norm(result[-1]))

    def attempt(earlier: Any) -> Any:
        _, too_large, _ = earlier
        result = gradients(scale := too_large / 2)
        overflowed = jnp.isfinite(result[0]["loss"]) & ~is_finite(result)
        return overflowed & (scale > _LEAST_SCALE), scale, result

    nothing = optax.tree.zeros_like(jax.eval_shape(gradients, old))
    _, scale, result = jax.lax.while_loop(lambda x: x[0], attempt, (True, 2 * old, nothing))
    scale = jnp.where(is_finite(result), scale, old)  # What no scale mends is no overflow.
    steps = jnp.where(scale < old, 0, progress["steps_at_scale"] + 1)
    doubles = (steps % _STEPS_TO_DOUBLE == 0) & (steps > 0) & (scale < _MOST_SCALE)
    return result, {"loss_scale": jnp.where(doubles, 2 * scale, scale), "steps_at_scale": steps}
