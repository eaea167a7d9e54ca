"""Pretrain a transformer in JAX: from a folder of text to transformers and llama.cpp."""

from jaxpt.system.platforms import require_supported

require_supported()  # First, since an old Python would fail in the imports below.

from jaxpt.api import load, load_config, metrics, prepare, register, train
from jaxpt.errors import UserError

__all__ = ["UserError", "load", "load_config", "metrics", "prepare", "register", "train"]
__version__ = "0.2.0"
