"""Which attention kernel runs, and why. It is chosen before step 1, and printed with its reason."""

from dataclasses import replace

from jaxpt.errors import UserError
from jaxpt.kernels.kernel import Kernel

_FUSED = {"gpu": "cudnn", "tpu": "splash"}


def choose_kernel(request: str, work: Kernel) -> Kernel:
    """For `auto`, the fastest kernel for `work`. A request that cannot be met is an error."""
    name = _FUSED.get(work.chip.platform, "xla") if request == "auto" else request
    kernel = replace(work, name=name)
    obstacle = kernel.module.obstacle(kernel)
    if obstacle and request == "auto" and name != "xla":
        return replace(choose_kernel("xla", work), reason=f"{name} {obstacle}")
    if obstacle:
        raise UserError(f"compute.attention: {name} {obstacle}. Change that, or the kernel.")
    if name == "cudnn":
        return _cudnn_variants(kernel)
    if name == "splash":
        block, fused = kernel.module.settings(kernel)
        return replace(kernel, reason=f"fused, in blocks of {block}{', backward too' * fused}")
    why = "no fused kernel runs on a CPU" if request == "auto" else "as requested"
    return replace(kernel, reason=why)


def _cudnn_variants(kernel: Kernel) -> Kernel:
    if not kernel.masks_documents:
        return replace(kernel, reason="fused, with no document mask")
    dense = "fused, with a dense document mask"
    if kernel.deterministic:
        return replace(kernel, reason=f"{dense}, for the same bits every run")
    if kernel.chip.capability < 9:
        return replace(kernel, reason=f"{dense}, as packing needs Hopper or later")
    capacities = kernel.module.capacities(kernel)
    above = "a dense mask" if kernel.dense_mask else "the xla kernel"
    why = f"fused, packed for up to {capacities[-1]} documents a row and with {above} above"
    return replace(kernel, capacities=capacities, reason=why)
