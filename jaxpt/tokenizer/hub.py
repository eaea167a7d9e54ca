"""Telling a path from a name on the Hugging Face Hub, and fetching files by such a name."""

import logging
import re
import textwrap

from upath import UPath

from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.system.console import stderr

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".gguf", ".json", ".model", ".safetensors", ".txt"}


def fetch(name: str | UPath, patterns: list[str]) -> UPath:
    """The path `name` if it exists; or else a folder with that Hub model's matching files."""
    path = files.locate(name)
    if path.exists():
        return path
    in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    if not _HUB_NAME.fullmatch(str(name)) or in_a_folder or path.suffix.lower() in _FILE_SUFFIXES:
        raise UserError(f"{name}: no such file or folder.")

    import huggingface_hub.utils  # Slow to import, and most runs never need it.

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not stderr.is_terminal:
        huggingface_hub.utils.disable_progress_bars()
    try:
        return files.locate(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns))
    except Exception as error:  # Its errors are those of whichever HTTP library it is built on.
        if isinstance(error, OSError) and error.errno:
            raise  # The fault is here, such as a full disk.
        # A failure to reach the Hub is wrapped in one about the cache.
        wraps = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
        cause = (wraps and error.__cause__) or error
        raise UserError(
            f"{name}: no such file or folder, and the Hugging Face Hub did not give it. "
            f"{type(cause).__name__}: {textwrap.shorten(str(cause), 400)}\n"
            "Check the spelling and the network; a private or gated model needs HF_TOKEN."
        ) from None
