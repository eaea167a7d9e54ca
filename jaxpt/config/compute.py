"""How a step is spread over the devices and computed."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from jaxpt.config.section import Count, CountOrAuto, Name, Section, SwitchOrAuto, as_typed

Flag = Annotated[bool | int | float | str, BeforeValidator(as_typed)]


class MeshConfig(Section):
    """How the devices are arranged. The sizes multiply to the number of devices."""

    data: CountOrAuto = "auto"
    """Data parallelism: copies of the model. `auto` takes the devices that are left, or for a
    small model on a CPU, its cores."""
    fsdp: CountOrAuto = "auto"
    """FSDP (ZeRO-3): devices over which each copy's weights and optimizer state are split. `auto`
    takes as many as divide `model.width`, within one slice."""
    tensor: Count = 1
    """Tensor parallelism: devices over which heads, feed-forward width and vocabulary are split."""
    expert: CountOrAuto = "auto"
    """Expert parallelism: devices over which the experts are spread. Tokens travel to them. `auto`
    takes up to 8 neighbouring accelerators, and is 1 for a dense model."""
    context: CountOrAuto = "auto"
    """Context parallelism: devices over which each sequence is spread. It must divide the heads.
    `auto` is 1, unless a sequence does not fit on one device."""


class ComputeConfig(Section):
    """How the step is computed. None of it changes the function, beyond rounding."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the activations; weights stay float32. `auto` is float32 on a CPU and on
    NVIDIA GPUs before Ampere, and otherwise bfloat16."""
    matmul: Literal["auto", "fp8"] = "auto"
    """Precision of the blocks' matrix products. `auto` is `dtype`. `fp8` rounds both factors to 8
    bits, forward and backward. It needs Ada, Hopper or later, or a TPU7x; a CPU emulates it."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The attention kernel. `auto` takes the fastest that can run, and says why."""
    attention_block: CountOrAuto = "auto"
    """Tokens in a block of the `splash` or `xla` kernel. `auto` suits the chip and the length."""
    fused_backward: SwitchOrAuto = "auto"
    """Whether Splash's backward pass is one kernel. `auto` fuses it for blocks from 2,048 up."""
    experts: Literal["auto", "loop", "batched", "megablox"] = "auto"
    """The experts' grouped matmul. `auto` suits the chip, and says why."""
    embedding: Literal["auto", "gather", "one_hot"] = "auto"
    """How a token's vector is looked up. `auto` is a one-hot matmul on TPUs only."""
    remat: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation checkpointing. The backward pass recomputes each feed-forward (`selective`), or
    each whole block (`full`). `auto` recomputes the least that fits."""
    unroll: SwitchOrAuto = "auto"
    """Compile each layer apart, which runs faster and compiles slower than a loop over them.
    `auto` does so for 3 to 48 layers, except on TPUs."""
    xla_flags: dict[Name, Flag | None] = {}  # noqa: RUF012
    """Compiler flags for the step, by name, over jaxpt's own. null takes one of those away."""
    deterministic: bool = False
    """Give the same bits on every GPU run, at a cost in speed. CPUs and TPUs need no setting."""
