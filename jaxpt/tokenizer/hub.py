"""Telling a path from a name on the Hugging Face Hub, and fetching files by such a name."""

import logging
import re
import textwrap

from upath import UPath

from jaxpt.errors import TransientError, UserError
from jaxpt.system import files
from jaxpt.system.console import stderr
from jaxpt.system.exits import is_restarted_on_failure
from jaxpt.system.retries import retrying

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
    download = retrying("The Hugging Face Hub", _is_outage)(huggingface_hub.snapshot_download)
    try:
        return files.locate(download(str(name), allow_patterns=patterns))
    except TransientError:
        raise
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


def _is_outage(error: BaseException | None) -> bool:
    """On a laptop, no answer at all more likely means no network and a misspelt folder."""
    if error is None:
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status in (408, 429) or status >= 500
    unanswered = re.search(r"Connect(ion)?Error|Timeout|ReadError", type(error).__name__)
    return bool(unanswered and is_restarted_on_failure()) or _is_outage(error.__cause__)
