"""How the model's function is computed. No choice here changes it, beyond rounding."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh

from jaxpt.kernels.choice import Kernel


@dataclass(frozen=True)
class Compute:
    dtype: str = "float32"
    kernel: Kernel = field(default_factory=Kernel)
    remat: bool = False
    unroll: bool = False
    """Compile each layer apart: slower to compile than a loop, but faster to run."""
    logits_at_once: int = 2**23
    """How many logits a device holds at a time in the loss."""
    compiler_options: tuple[tuple[str, bool | int | str], ...] = ()

    def recomputed(self, function: Callable[..., Any]) -> Any:
        """`function`, keeping only its arguments for the backward pass."""
        # Outside a loop, the compiler would see that it has done this work, and keep the results.
        return jax.checkpoint(function, prevent_cse=self.unroll)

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
