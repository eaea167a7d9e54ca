"""Pretrain a transformer in JAX: from a folder of text to transformers and llama.cpp."""

import platform
import sys

_OLDEST, _NEWEST = (3, 11), (3, 14)


def require_supported() -> None:
    """Elsewhere a dependency would fail, with a message that names neither the cause nor a fix."""
    if sys.platform == "win32":
        sys.exit("jaxpt does not run on Windows itself. Install it in WSL: see `wsl --install`.")
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit(
            "jaxpt does not run on an Intel Mac, for which JAX and grain are not built. Use Linux, "
            "as in a container. On Apple silicon, use an arm64 Python."
        )
    if not _OLDEST <= sys.version_info[:2] <= _NEWEST:
        oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST))
        sys.exit(
            f"jaxpt needs Python {oldest} to {newest}, and this is {platform.python_version()}. "
            f"Use one of those, as in `make demo PYTHON=python{newest}`."
        )


require_supported()  # First, since an old Python parses this file but not those below.

from jaxpt.api import batches, cross_entropy, load, load_config, metrics, prepare, register, train
from jaxpt.errors import UserError

__all__ = [
    "UserError",
    "batches",
    "cross_entropy",
    "load",
    "load_config",
    "metrics",
    "prepare",
    "register",
    "train",
]
__version__ = "0.3.0"
