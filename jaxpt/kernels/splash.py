"""Splash, the Pallas flash attention for TPUs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxpt.kernels.attention import KEPT_FOR_BACKWARD, AttentionCall, Kernel, unmet

# As MaxText's tuned runs have it on these chips, with the VMEM limit that `xla_flags` raises.
_LARGE_BLOCK, _TAKE_LARGE_BLOCKS = 2048, ("v5e", "v6e", "tpu7x")
_USUAL_BLOCK = 512


def why_unsupported(kernel: Kernel, call: AttentionCall) -> str | None:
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


def tuned(kernel: Kernel, calls: Sequence[AttentionCall]) -> Kernel:
    block, fused = _settings(kernel)
    return replace(kernel, reason=f"fused, in blocks of {block}{', backward too' if fused else ''}")


def _settings(kernel: Kernel) -> tuple[int, bool]:
    """The block size, and whether one backward kernel gives all three gradients."""
    # A causal sequence of one block has nothing to skip.
    is_long = kernel.seq_len > _LARGE_BLOCK and kernel.seq_len % _LARGE_BLOCK == 0
    is_large = is_long and kernel.chip.name in _TAKE_LARGE_BLOCKS
    block = kernel.block or math.gcd(kernel.seq_len, _LARGE_BLOCK if is_large else _USUAL_BLOCK)
    return block, block >= _LARGE_BLOCK if kernel.fused_backward is None else kernel.fused_backward


def workspace(kernel: Kernel, sequences: int, heads: int) -> int:
    block, fused = _settings(kernel)
    copies_of_dq = kernel.seq_len // block if fused else 1
    statistics = 2 * 128 * 4  # Two float32 numbers a query, each spread over 128 lanes.
    return sequences * heads * kernel.seq_len * (2 * kernel.head_size * copies_of_dq + statistics)


def attend(
    q: Array, k: Array, v: Array, call: AttentionCall, kernel: Kernel, *, interpret: bool = False
) -> Array:
    _, length, heads, _ = q.shape
    block, fused = _settings(kernel)
    names = ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv"]
    names += [] if fused else ["block_q_dq", "block_kv_dq"]
    sizes: dict[str, Any] = dict.fromkeys(names, block)
    reach: splash.Mask = splash.LocalMask((length, length), (call.left, call.right), offset=0)
    if call.left is None and not call.right:
        reach = (splash.CausalMask if call.right == 0 else splash.FullMask)((length, length))
    one_sequence = splash.make_splash_mha(
        splash.MultiHeadMask([reach] * heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=fused),
        head_shards=1,
        q_seq_shards=1,
        residual_checkpoint_name=KEPT_FOR_BACKWARD,
        interpret=interpret,
    )
    ids = None if call.segments is None else splash.SegmentIds(call.segments, call.segments)
    q, k, v = (x.swapaxes(1, 2) for x in (q * call.scale_for(q), k, v))  # Splash does not scale.
    with_sinks = functools.partial(one_sequence, sinks=call.sinks)
    return jax.vmap(with_sinks)(q, k, v, ids).swapaxes(1, 2)
