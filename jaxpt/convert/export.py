"""Exporting a model so that the result is whole or absent, and replaces only what jaxpt wrote."""

import errno
import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash
from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert import gguf, hf_weights
from jaxpt.convert.hf_config import why_config_unsupported
from jaxpt.convert.hf_tokenizer import exported_config, why_tokenizer_unsupported
from jaxpt.convert.hf_weights import DTYPES, WEIGHTS_FILE, Pretrained
from jaxpt.errors import RunError, UserError
from jaxpt.families import FAMILIES
from jaxpt.system import files
from jaxpt.system.console import log
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.huggingface import CONFIG, find_files
from jaxpt.tokenizer.tokenizer import ROLES_FILE

_PARTIAL = ".jaxpt-partial-"
_RECORD = "jaxpt_export.json"  # Which model and step a folder holds, and a hash of each small file.


def why_unexportable(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Why this model cannot be exported, for each format that its family has and it cannot."""
    for kind, name in config.plugins:  # An export might load, but as another model.
        return dict.fromkeys(("hf", "gguf"), f"its {kind}, {name}, is a plug-in")
    either = why_config_unsupported(config) + why_tokenizer_unsupported(tokenizer)
    found = {"hf": either}
    if not either and (other := exported_config(config, tokenizer)) is not config:
        why = f"transformers takes its tokenizer only with a {other.family}, not a {config.family}"
        found["hf"] = [f"{why}, and {each}" for each in why_config_unsupported(other)]
    if FAMILIES[config.family].gguf:
        found["gguf"] = either or gguf.why_unsupported(config, tokenizer)
    return {format: "; ".join(reasons) for format, reasons in found.items() if reasons}


def export(model: Pretrained, format: str, out: UPath, dtype: str) -> None:
    """Write a Hugging Face folder ("hf") or a GGUF file ("gguf")."""
    if format == "gguf" and not FAMILIES[family := model.config.family].gguf:
        raise UserError(f"{model.name}: GGUF is not written for {family}. Use --format hf.")
    if reason := why_unexportable(model.config, model.tokenizer).get(format):
        raise UserError(f"{model.name}: cannot be exported as {format}: {reason}.")
    if format == "hf" and dtype not in DTYPES:
        raise UserError(f"--dtype {dtype} is for GGUF. For hf, use one of {', '.join(DTYPES)}.")
    log.info("Converting %s to %s.", model.name, format)
    (_export_folder if format == "hf" else _export_file)(model, out, dtype)
    log.info("Exported %s.", model.name)


def _export_file(model: Pretrained, out: UPath, dtype: str) -> None:
    if out.exists() and not (out.is_file() and gguf.is_export(out)):
        raise UserError(f"{out}: exists, and is not a GGUF export. Give --out a new file name.")
    with _staging(out.parent) as staged:
        gguf.write_gguf(model, staged / out.name, dtype)
        _move(staged / out.name, out)


def _export_folder(model: Pretrained, out: UPath, dtype: str) -> None:
    taken = out.is_file() or (out.exists() and any(_PARTIAL not in p.name for p in out.iterdir()))
    if taken and not hf_weights.is_export(out / WEIGHTS_FILE):
        raise UserError(
            f"{out}: exists, and is not an hf export. Give --out a new or empty folder."
        )
    with _staging(out) as staged:
        hf_weights.write_model(model, folder := files.locate(staged), dtype)
        hashes = {name: _hash(path) for name, path in find_files(folder).items()}
        files.write_json(folder / _RECORD, {"model": Path(model.name).name, "files": hashes})
        if taken:
            _clear(out)
        # The folder does not load between the old config's going and the new one's coming.
        for name in [WEIGHTS_FILE, _RECORD, *sorted(hashes, key=CONFIG.__eq__)]:
            _move(staged / name, out / name)


def _clear(out: UPath) -> None:
    """Leave nothing that transformers would read with the new weights, and lose nobody's work."""
    found = find_files(out)
    if (out / ROLES_FILE).exists():  # jaxpt would read it.
        found[ROLES_FILE] = out / ROLES_FILE
    written = files.read_json(out / _RECORD).get("files", {}) if (out / _RECORD).exists() else {}
    for name in sorted(found, key=CONFIG.__ne__):
        if written.get(name) != _hash(path := found[name]):
            backups = (path.with_name(f"{path.name}.bak{n or ''}") for n in itertools.count())
            backup = next(backup for backup in backups if not backup.exists())
            files.write_whole(backup, path.read_bytes())
            log.warning("%s is not as jaxpt left it. It is now %s.", path, backup.name)
        files.remove_file(path)


def _hash(path: UPath) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


@contextmanager
def _staging(folder: UPath) -> Iterator[Path]:
    """A local folder to write in: on the same disk if it can be, so that a move is a rename."""
    disk = str(folder) if files.is_local(folder) else tempfile.gettempdir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=disk)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written to: {error.strerror or error}.") from None
    try:
        with staging as name:
            yield Path(name)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        other = (
            "give --out another disk" if files.is_local(folder) else "set TMPDIR to another disk"
        )
        raise RunError(
            f"{disk}: has no room for the export ({error.strerror}). "
            f"Make room, {other}, or use a smaller --dtype."
        ) from None


def _move(source: Path, target: UPath) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not files.is_local(target):
        target.fs.put_file(str(source), target.path)
        return
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(str(target))
