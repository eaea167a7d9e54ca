"""What the model and the attention kernels tell each other."""

import importlib
import math
from dataclasses import dataclass, field
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxpt.devices.chips import CPU, Chip
from jaxpt.devices.mesh import MESH_AXES_OF, partition, shards

RESIDUALS = "attention"  # The checkpoint name of all that a kernel's backward pass reads.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Which keys a query sees."""

    causal: bool = field(metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    """A causal query sees only this many keys, its own included."""
    segments: Array | None = None
    """[B, T], counting up along a row. A query sees only its own segment."""

    def __post_init__(self) -> None:
        assert self.causal or not self.window, "the kernels have a window only behind a query"

    def in_reach(self, queries_T: Array, keys_S: Array) -> Array:
        """[T, S], for these places in the row and whatever their segments."""
        distance_TS = queries_T[:, None] - keys_S
        visible_TS = distance_TS >= 0 if self.causal else jnp.ones(distance_TS.shape, bool)
        return visible_TS & (distance_TS < self.window) if self.window else visible_TS

    def dense(self, length: int) -> Array:
        """[B or 1, T, T]."""
        visible_BTS = self.in_reach(jnp.arange(length), jnp.arange(length))[None]
        if self.segments is None:
            return visible_BTS
        return visible_BTS & (self.segments[:, :, None] == self.segments[:, None, :])


@dataclass(frozen=True)
class Kernel:
    """One of this folder's kernels, with the work that it was chosen for and its settings."""

    name: str = "xla"
    chip: Chip = CPU
    dtype: str = "float32"
    seq_len: int = 0
    head_size: int = 0
    masks_documents: bool = True
    deterministic: bool = False
    block: int | None = None
    fused_backward: bool | None = None
    dense_mask: bool = True
    """Whether a device has room for a mask over every pair of a row's tokens."""
    capacities: tuple[int, ...] = ()
    """It has a faster variant for rows of up to each of these numbers of documents."""
    capacity: int | None = None
    """The variant that a call runs. None takes any number of documents."""
    reason: str = field(default="", compare=False)

    @property
    def module(self) -> ModuleType:
        # Only when it is needed: Pallas takes a second to import, and cuDNN's part is private.
        return importlib.import_module(f"jaxpt.kernels.{self.name}")

    def capacity_for(self, documents: int) -> int | None:
        return next((capacity for capacity in self.capacities if documents <= capacity), None)

    def mask_bytes(self, rows: int) -> int:
        """Of the dense mask that one of its variants keeps from the first layer to the last."""
        is_dense = self.name == "cudnn" and self.masks_documents and self.dense_mask
        return 2 * rows * self.seq_len**2 if is_dense else 0

    def __call__(self, q: Array, k: Array, v: Array, mask: Mask) -> Array:
        def attend(q: Array, k: Array, v: Array, mask: Mask) -> Array:
            if shards("T") == 1:
                return self.module.attend(q, k, v, mask, self)
            q, k, v = (checkpoint_name(_by_head(each), RESIDUALS) for each in (q, k, v))
            y = self.module.attend(q, k, v, mask, self)
            return jax.lax.all_to_all(y, MESH_AXES_OF["T"], 1, 2, tiled=True)

        window = mask.window if mask.window and mask.window < q.shape[1] else None
        mask = Mask(mask.causal, window, mask.segments if self.masks_documents else None)
        if jax.sharding.get_abstract_mesh().size <= 1:
            return attend(q, k, v, mask)
        # The compiler cannot split a kernel, so each device runs it on its own rows and heads.
        heads = partition("BTHK")
        specs = (heads, heads, heads, partition("B"))
        return jax.shard_map(attend, in_specs=specs, out_specs=heads, check_vma=False)(
            q, k, v, mask
        )


def _by_head(x_BTHK: Array) -> Array:
    """Devices trade all heads of a part of each row for some heads of the whole row.

    Where there are too few key/value heads to go round, several devices get the same one.
    """
    if (copies := shards("T") // math.gcd(shards("T"), x_BTHK.shape[2])) > 1:
        x_BTHK = jnp.repeat(x_BTHK, copies, axis=2)
    return jax.lax.all_to_all(x_BTHK, MESH_AXES_OF["T"], 2, 1, tiled=True)


def unmet(needs: dict[str, bool]) -> str | None:
    return next((f"needs {need}" for need, met in needs.items() if not met), None)
