"""Decides on the device whether a step is applied, so every host and every resume agrees."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array

Progress = dict[str, Array]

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
    progress: Progress, loss: Array, norm: Array, *, threshold: Array, listed: Array, new_mix: Array
) -> tuple[Array, Progress]:
    """Why to skip the step, and the progress after it. A new mixture has a range of its own."""
    seen = jnp.where(new_mix, 0, progress["recent_steps"])
    mean, variance = progress["recent_mean"], progress["recent_variance"]
    offset = jnp.log(jnp.stack([loss, norm]) + 1e-9) - mean
    is_high = (offset > threshold * jnp.maximum(jnp.sqrt(variance), _NARROWEST)).any()
    reason = jnp.select(
        [listed, ~jnp.isfinite(loss + norm), is_high & (seen >= _STEPS_TO_LEARN)],
        [SkipReason.LISTED, SkipReason.NOT_FINITE, SkipReason.SPIKE],
        SkipReason.NONE,
    )
    applied = reason == SkipReason.NONE
    surprise = jnp.where(seen > 0, offset**2, 0) - variance
    return reason, {
        "updates": progress["updates"] + applied,
        "skipped_in_a_row": jnp.where(applied, 0, progress["skipped_in_a_row"] + ~listed),
        "recent_steps": seen + applied,
        "recent_mean": jnp.where(
            applied, mean + offset / jnp.minimum(seen + 1, _MEAN_MEMORY), mean
        ),
        "recent_variance": jnp.where(
            applied, variance + surprise / jnp.minimum(seen + 1, _VARIANCE_MEMORY), variance
        ),
    }
