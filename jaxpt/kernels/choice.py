"""Which attention kernel runs, and why. It is chosen once, and nothing falls back later."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax import Array

from jaxpt.devices.chips import Chip
from jaxpt.devices.mesh import partition
from jaxpt.errors import UserError
from jaxpt.kernels import cudnn, xla


@dataclass(frozen=True)
class Kernel:
    name: str = "xla"
    reason: str = field(default="", compare=False)
    masks_documents: bool = True
    ladder: tuple[int, ...] = ()
    """The variants that hold up to so many documents a row. The variant None holds any number."""
    slots: int | None = None
    """The variant that a call runs."""

    def slots_for(self, documents: int) -> int | None:
        return next((slots for slots in self.ladder if documents <= slots), None)

    def __call__(self, q: Array, k: Array, v: Array, segments_BT: Array, *, causal: bool) -> Array:
        segments = segments_BT if self.masks_documents else None
        if self.name == "xla":
            return xla.attend(q, k, v, segments, causal=causal)
        # The compiler cannot split a fused kernel, so each device runs it on its own part.
        heads = partition("BTHK")
        return jax.shard_map(
            functools.partial(self._fused(), causal=causal),
            in_specs=(heads, heads, heads, partition("BT")),
            out_specs=heads,
            check_vma=False,
        )(q, k, v, segments)

    def _fused(self) -> Callable[..., Array]:
        if self.name == "splash":
            from jaxpt.kernels import splash  # Pallas takes a second to import.

            return splash.attend
        return functools.partial(cudnn.attend, slots=self.slots)


def choose_kernel(
    request: str,
    chip: Chip,
    *,
    dtype: str,
    seq_len: int,
    head_size: int,
    masks_documents: bool,
    deterministic: bool,
) -> Kernel:
    """The fastest kernel that can run, for `auto`. A request that cannot be met is an error."""
    fused = {"gpu": "cudnn", "tpu": "splash"}.get(chip.platform)
    name = fused if request == "auto" else request
    if name in (None, "xla"):
        why = "as requested" if name else "no fused kernel runs on a CPU"
        return Kernel("xla", why, masks_documents)
    if obstacle := _obstacle(name, chip, dtype, seq_len, head_size):
        if request != "auto":
            raise UserError(f"compute.attention: {name} {obstacle}. Change that, or use auto.")
        return Kernel("xla", f"{name} {obstacle}", masks_documents)
    if name == "splash":
        return Kernel(name, "the fused kernel for TPUs", masks_documents)
    if not masks_documents:
        return Kernel(name, "fused, with no document mask", masks_documents)
    if chip.capability < 9 or deterministic:
        why = "for the same bits every run" if deterministic else "as packing needs Hopper or later"
        return Kernel(name, f"fused, with a dense document mask, {why}")
    why = f"fused, packed for up to {cudnn.LADDER[-1]} documents a row and with a dense mask above"
    return Kernel(name, why, ladder=cudnn.LADDER)


def _obstacle(name: str, chip: Chip, dtype: str, seq_len: int, head_size: int) -> str | None:
    widest = 256 if chip.capability >= 9 else 128
    needs = {
        "splash": {
            f"a TPU, not a {chip.name}": chip.platform == "tpu",
            f"a data.seq_len that is a multiple of 128, not {seq_len}": seq_len % 128 == 0,
        },
        "cudnn": {
            f"an NVIDIA GPU from Ampere on, not a {chip.name}": chip.capability >= 8,
            f"compute.dtype bfloat16, not {dtype}": dtype == "bfloat16",
            f"an even data.seq_len, not {seq_len}": seq_len % 2 == 0,
            f"a head size that is a multiple of 8, up to {widest}, not {head_size}": (
                head_size % 8 == 0 and head_size <= widest
            ),
        },
    }
    return next((f"needs {need}" for need, met in needs[name].items() if not met), None)
