"""Exporting a model so that the result is whole or absent, and replaces only another export."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert import huggingface, llama_cpp
from jaxpt.convert.huggingface_config import CONFIG_FILE, config_obstacles
from jaxpt.convert.huggingface_tokenizer import tokenizer_obstacles
from jaxpt.convert.pretrained import Pretrained
from jaxpt.convert.safetensors_files import WEIGHTS_FILE
from jaxpt.convert.tensors import DTYPES, MARK
from jaxpt.errors import UserError
from jaxpt.system import files
from jaxpt.tokenizer import Tokenizer

_PARTIAL = ".jaxpt-partial-"


def export_obstacles(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Why this model cannot be exported, for each format in which it cannot."""
    shared = config_obstacles(config) + tokenizer_obstacles(tokenizer)
    found = {"hf": shared, "gguf": shared + llama_cpp.obstacles(config, tokenizer)}
    return {format: "; ".join(reasons) for format, reasons in found.items() if reasons}


def export(model: Pretrained, format: str, out: UPath, dtype: str) -> None:
    """Write a Hugging Face folder ("hf") or a GGUF file ("gguf")."""
    if obstacle := export_obstacles(model.config, model.tokenizer).get(format):
        raise UserError(f"{model.name}: cannot be exported as {format}: {obstacle}.")
    if format == "hf" and dtype not in DTYPES:
        raise UserError(f"--dtype {dtype} is for GGUF. For hf, use one of {', '.join(DTYPES)}.")
    (_export_folder if format == "hf" else _export_file)(model, out, dtype)


def _export_file(model: Pretrained, out: UPath, dtype: str) -> None:
    if out.exists() and not _is_ours(out):
        raise UserError(f"{out}: exists, and is not a GGUF export. Give --out a new file name.")
    with _staging(out.parent) as staged:
        llama_cpp.write_gguf(model, staged / out.name, dtype)
        _move(staged / out.name, out)


def _export_folder(model: Pretrained, out: UPath, dtype: str) -> None:
    taken = out.is_file() or (out.exists() and any(_PARTIAL not in p.name for p in out.iterdir()))
    if taken and not _is_ours(out / WEIGHTS_FILE):
        raise UserError(
            f"{out}: exists, and is not an hf export. Give --out a new or empty folder."
        )
    with _staging(out) as staged:
        huggingface.write_model(model, files.locate(staged), dtype)
        # The folder does not load between the old config's going and the new one's coming.
        for name in (CONFIG_FILE, "tokenizer.model"):
            (out / name).unlink(missing_ok=True)
        order = {WEIGHTS_FILE: -1, CONFIG_FILE: 1}
        for path in sorted(staged.iterdir(), key=lambda path: order.get(path.name, 0)):
            _move(path, out / path.name)


def _is_ours(weights: UPath) -> bool:
    if not weights.is_file():
        return False
    with weights.open("rb") as file:
        return MARK.encode() in file.read(256)


@contextmanager
def _staging(folder: UPath) -> Iterator[Path]:
    """A local folder to write in: on the same disk if it can be, so that a move is a rename."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        beside = str(folder) if files.is_local(folder) else None
        staging = tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=beside)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written to: {error.strerror or error}.") from None
    with staging as name:
        yield Path(name)


def _move(source: Path, target: UPath) -> None:
    if not files.is_local(target):
        target.fs.put_file(str(source), target.path)
        return
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(str(target))
