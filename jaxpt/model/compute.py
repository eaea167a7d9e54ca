"""How the model's function is computed. No choice here changes it, beyond rounding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpt.kernels.grouped.product import Grouped
from jaxpt.kernels.kernel import RESIDUALS, Kernel


def _is_attention(primitive: Any, *_: Any, **parameters: Any) -> bool:
    # cuDNN's kernel takes no checkpoint name, so it is known by its own.
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or (primitive.name == "name" and parameters["name"] == RESIDUALS)


# What a block keeps for the backward pass beside its input, from the fastest to the leanest.
REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "selective": _is_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}


@dataclass(frozen=True)
class Compute:
    dtype: str = "float32"
    kernel: Kernel = field(default_factory=Kernel)
    remat: str = "none"
    unroll: bool = False
    """Compile each layer apart: slower to compile than a loop, but faster to run."""
    one_hot_embedding: bool = False
    logits_at_once: int = 2**23
    """The most logits that a device holds at a time in the loss."""
    compiler_options: tuple[tuple[str, bool | int | float | str], ...] = ()
    fp8: bool = False
    """For the blocks' projections. The experts' products have their own say."""
    grouped: Grouped = field(default_factory=Grouped)

    def checkpointed(self, block: Callable[..., Any], in_a_loop: bool) -> Any:
        """`block`, recomputing in the backward pass what the remat policy does not keep."""
        policy = REMAT_POLICIES[self.remat]
        # Outside a loop, the compiler would see that it has done this work, and keep the results.
        return jax.checkpoint(block, policy=policy, prevent_cse=not in_a_loop) if policy else block

    def jit(self, mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` with these settings, and with `mesh` as the current one while tracing."""
        # Left to themselves, accelerators would round the factors of a float32 product.
        precision = "highest" if self.dtype == "float32" else "default"

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with (
                jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
                jax.default_matmul_precision(precision),
            ):
                return function(*arguments)

        return jax.jit(traced, compiler_options=dict(self.compiler_options), **options)
