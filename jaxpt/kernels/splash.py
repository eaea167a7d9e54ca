"""Splash, the Pallas flash attention for TPUs."""

import math
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxpt.kernels.kernel import RESIDUALS, Kernel, Mask, unmet

# As MaxText's tuned runs have it on these chips, with the VMEM limit that xla_flags.py raises.
_LARGE_BLOCK, _TAKE_LARGE_BLOCKS = 2048, ("v5e", "v6e", "tpu7x")
_USUAL_BLOCK = 512


def obstacle(kernel: Kernel) -> str | None:
    chip, length, block = kernel.chip, kernel.seq_len, kernel.block or 128
    return unmet(
        {
            f"a TPU from v4 on, not a {chip.name}": (
                chip.platform == "tpu" and chip.name not in ("TPU v2", "TPU v3")
            ),
            f"a compute.attention_block that is a multiple of 128, not {block}": block % 128 == 0,
            f"a data.seq_len that is a multiple of {block}, not {length}": length % block == 0,
        }
    )


def settings(kernel: Kernel) -> tuple[int, bool]:
    """The block size, and whether one backward kernel gives all three gradients."""
    # A causal row of one block has nothing to skip.
    is_long = kernel.seq_len > _LARGE_BLOCK and kernel.seq_len % _LARGE_BLOCK == 0
    is_large = is_long and kernel.chip.name in _TAKE_LARGE_BLOCKS
    block = kernel.block or math.gcd(kernel.seq_len, _LARGE_BLOCK if is_large else _USUAL_BLOCK)
    return block, block >= _LARGE_BLOCK if kernel.fused_backward is None else kernel.fused_backward


def workspace(kernel: Kernel, rows: int, heads: int) -> int:
    block, fused = settings(kernel)
    copies_of_dq = kernel.seq_len // block if fused else 1
    statistics = 2 * 128 * 4  # Two float32 numbers a query, each spread over 128 lanes.
    return rows * heads * kernel.seq_len * (2 * kernel.head_size * copies_of_dq + statistics)


def attend(
    q: Array, k: Array, v: Array, mask: Mask, kernel: Kernel, *, interpret: bool = False
) -> Array:
    _, length, heads, size = q.shape
    block, fused = settings(kernel)
    names = ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv"]
    names += [] if fused else ["block_q_dq", "block_kv_dq"]
    sizes: dict[str, Any] = dict.fromkeys(names, block)
    reach: splash.Mask = (splash.CausalMask if mask.causal else splash.FullMask)((length, length))
    if mask.window:
        reach = splash.LocalMask((length, length), (mask.window - 1, 0), offset=0)
    one_row = splash.make_splash_mha(
        splash.MultiHeadMask([reach] * heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=fused),
        head_shards=1,
        q_seq_shards=1,
        residual_checkpoint_name=RESIDUALS,
        interpret=interpret,
    )
    ids = None if mask.segments is None else splash.SegmentIds(mask.segments, mask.segments)
    q, k, v = (x.swapaxes(1, 2) for x in (q * size**-0.5, k, v))  # Splash does not scale.
    return jax.vmap(one_row)(q, k, v, ids).swapaxes(1, 2)
