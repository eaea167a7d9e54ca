"""How a step is spread over the devices and computed."""

from typing import Literal

from jaxpt.config.section import Count, CountOrAuto, Section


class MeshConfig(Section):
    """How the devices are arranged. The three sizes multiply to the number of devices."""

    data: CountOrAuto = "auto"
    """Copies of the model. `auto` takes the devices that are left."""
    fsdp: CountOrAuto = "auto"
    """Devices over which each copy's weights and optimizer state are split. `auto` takes as many
    as divide `model.width`, within one slice."""
    tensor: Count = 1
    """Devices over which heads, feed-forward width and vocabulary are split."""


class ComputeConfig(Section):
    """How the step is computed. None of it changes the function, beyond rounding."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the activations; weights stay float32. `auto` is bfloat16 on accelerators."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The attention kernel. `auto` takes the fastest that can run, and says why."""
    remat: Literal["auto", "none", "full"] = "auto"
    """`full` recomputes each block in the backward pass. `auto` does so only to fit."""
    deterministic: bool = False
    """Give the same bits on every GPU run, at a cost in speed. CPUs and TPUs need no setting."""
