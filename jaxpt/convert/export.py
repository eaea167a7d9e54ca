"""Exporting a model so that the result is whole or absent, and replaces only what jaxpt wrote.

The same holds for its repository on the Hub, which gets the finished export in one commit.
"""

import errno
import itertools
import os
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from upath import UPath

from jaxpt.config.model import ModelConfig
from jaxpt.convert import gguf, hf_weights
from jaxpt.convert.card import CARD, CURVE, in_place_of, model_card, signature
from jaxpt.convert.hf_config import why_config_unsupported
from jaxpt.convert.hf_tokenizer import exported_config, why_tokenizer_unsupported
from jaxpt.convert.hf_weights import DTYPES, WEIGHTS_FILE, Pretrained
from jaxpt.errors import RunError, Stop, TransientError, UserError
from jaxpt.families import FAMILIES
from jaxpt.system import files
from jaxpt.system.console import log, stderr
from jaxpt.tokenizer import Tokenizer
from jaxpt.tokenizer.huggingface import CONFIG, NAMES, TEMPLATES, find_files, is_outage, status_of
from jaxpt.tokenizer.tokenizer import ROLES_FILE

_PARTIAL = ".jaxpt-partial-"
_RECORD = "jaxpt_export.json"  # Which model and step a folder holds, and a hash of each small file.
_SPARE_CARD = "README.jaxpt.md"  # Where the card goes if README.md is the user's.


def why_unexportable(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, str]:
    """Why this model cannot be exported, for each format that its family has and it cannot."""
    if config.plugins:  # An export might load, but as another model.
        kind, name = next(iter(config.plugins))
        return dict.fromkeys(("hf", "gguf"), f"its {kind}, {name}, is a plug-in")
    either = why_config_unsupported(config) + why_tokenizer_unsupported(tokenizer)
    found = {"hf": either}
    if not either and (other := exported_config(config, tokenizer)) is not config:
        why = f"transformers takes its tokenizer only with a {other.family}, not a {config.family}"
        found["hf"] = [f"{why}, and {each}" for each in why_config_unsupported(other)]
    if FAMILIES[config.family].gguf:
        found["gguf"] = either or gguf.why_unsupported(config, tokenizer)
    return {format: "; ".join(reasons) for format, reasons in found.items() if reasons}


def export(
    model: Pretrained,
    format: str,
    out: UPath,
    dtype: str,
    *,
    push: str | None = None,
    public: bool = False,
) -> None:
    """Write a Hugging Face folder ("hf") or a GGUF file ("gguf"). `push` names a Hub repository."""
    if format == "gguf" and not FAMILIES[family := model.config.family].gguf:
        raise UserError(f"{model.name}: GGUF is not written for {family}. Use --format hf.")
    if reason := why_unexportable(model.config, model.tokenizer).get(format):
        raise UserError(f"{model.name}: cannot be exported as {format}: {reason}.")
    if format == "hf" and dtype not in DTYPES:
        raise UserError(f"--dtype {dtype} is for GGUF. For hf, use one of {', '.join(DTYPES)}.")
    if public and push is None:
        raise UserError("--public applies to --push. Add that, or leave it out.")
    repository = None if push is None else _repository(push, format, out)
    model.require_head()
    log.info("Converting %s to %s.", model.name, format)
    if format == "gguf":
        _export_file(model, out, dtype)
    else:
        names = _export_folder(model, out, dtype, repository or out.resolve().name)
    log.info("Exported %s.", model.name)
    if repository:
        upload = files.retrying("The Hugging Face Hub", is_outage)(_push)
        with _hub_errors(repository, out):
            upload(out, names, repository, public=public)


def _export_file(model: Pretrained, out: UPath, dtype: str) -> None:
    if out.exists() and not (out.is_file() and gguf.is_export(out)):
        raise UserError(f"{out}: exists, and is not a GGUF export. Give --out a new file name.")
    with _staging(out.parent) as staged:
        gguf.write_gguf(model, staged / out.name, dtype)
        _move(staged / out.name, out)


def _export_folder(model: Pretrained, out: UPath, dtype: str, title: str) -> list[str]:
    """Returns the names of the files that make up the export."""
    taken = out.is_file() or (out.exists() and any(_PARTIAL not in p.name for p in out.iterdir()))
    if taken and not hf_weights.is_export(out / WEIGHTS_FILE):
        raise UserError(
            f"{out}: exists, and is not an hf export. Give --out a new or empty folder."
        )
    with _staging(out) as staged:
        hf_weights.write_model(model, folder := files.locate(staged), dtype)
        card = model_card(model, folder, title)
        record = {"model": Path(model.name).name, "card": signature(card[CARD])}
        card |= _card_beside(out, card.pop(CARD), str(out / CARD))
        for name, text in card.items():
            (staged / name).write_text(text, "utf-8")
        hashes = {name: _hash(folder / name) for name in [*find_files(folder), *card]}
        files.write_json(folder / _RECORD, record | {"files": hashes})
        if taken:
            _clear(out, list(card))
        # The folder does not load between the old config's going and the new one's coming.
        for name in [WEIGHTS_FILE, _RECORD, *sorted(hashes, key=CONFIG.__eq__)]:
            _move(staged / name, out / name)
    return sorted({WEIGHTS_FILE, _RECORD, CARD, *hashes} - {_SPARE_CARD})


def _card_beside(folder: UPath, card: str, place: str) -> dict[str, str]:
    """The card under the name that it is to have, so that nothing the user wrote there is lost."""
    if not (folder / CARD).is_file():
        return {CARD: card}
    old = (folder / CARD).read_bytes().decode("utf-8-sig", "replace")
    if renewed := in_place_of(old, _record_in(folder).get("card", {}), card):
        return {CARD: renewed}
    log.warning("%s is yours, so it stays. The new card is %s.", place, _SPARE_CARD)
    return {_SPARE_CARD: card}


def _record_in(folder: UPath) -> dict[str, Any]:
    return files.read_json(folder / _RECORD) if (folder / _RECORD).exists() else {}


def _is_the_users(out: UPath, name: str) -> bool:
    """Whether a file is there, and is not as the last export left it."""
    written = _record_in(out).get("files", {})
    return (out / name).is_file() and written.get(name) != _hash(out / name)


def _clear(out: UPath, card: Sequence[str]) -> None:
    """Leave nothing that transformers would read with the new weights, and lose nobody's work."""
    found = find_files(out)
    if (out / ROLES_FILE).exists():  # jaxpt would read it.
        found[ROLES_FILE] = out / ROLES_FILE
    for name in (CARD, _SPARE_CARD, CURVE):
        if (out / name).is_file() and (name in card or not _is_the_users(out, name)):
            found[name] = out / name
    for name in sorted(found, key=CONFIG.__ne__):
        path = found[name]
        if _is_the_users(out, path.relative_to(out).as_posix()):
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


# The Hub


def _repository(name: str, format: str, out: UPath) -> str:
    """The whole name, with its owner. What only the Hub can refuse waits until after the export."""
    import huggingface_hub  # Slow to import, and most exports never need it.

    if format != "hf":
        raise UserError("--push uploads a folder for transformers. Use --format hf.")
    if not files.is_local(out):
        raise UserError(f"--push uploads from this machine, and {out} is not on it. Change --out.")
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        raise UserError(
            f"--push {name}: give NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        ) from None
    if "/" not in name:
        with suppress(Exception):  # The upload will fail in the same way, and say why.
            return f"{huggingface_hub.HfApi().whoami()['name']}/{name}"
    return name


def _push(out: UPath, names: Sequence[str], repository: str, *, public: bool) -> None:
    import huggingface_hub as hub

    if not hub.get_token():
        raise UserError("there is no token. Run `hf auth login`, or set HF_TOKEN.")
    if not stderr.is_terminal:
        hub.utils.disable_progress_bars()
    api = hub.HfApi()
    try:
        found = api.model_info(repository)
    except hub.errors.HfHubHTTPError as error:
        if status_of(error) != 404:
            raise
        # This fails if somebody has just made it, and so perhaps made it public.
        repository, there = api.create_repo(repository, private=not public).repo_id, []
    else:
        there = [each.rfilename for each in found.siblings or ()]
        _require_replaceable(there, is_public=not found.private, public=public)
    uploads: dict[str, str | bytes] = {name: str(out / name) for name in names}
    if CARD in there and not _is_the_users(out, CARD):
        del uploads[CARD]
        with tempfile.TemporaryDirectory() as copy:
            for name in {CARD, _RECORD} & set(there):
                api.hf_hub_download(repository, name, local_dir=copy)
            card, place = (out / CARD).read_text("utf-8"), f"the {CARD} of {repository}"
            for name, text in _card_beside(files.locate(copy), card, place).items():
                uploads[name] = text.encode()
    small = (*NAMES, CURVE, _SPARE_CARD)
    ours = [name for name in there if name in small or name.startswith(f"{TEMPLATES}/")]
    operations: list[hub.CommitOperation] = [
        *(hub.CommitOperationAdd(name, content) for name, content in uploads.items()),
        *(hub.CommitOperationDelete(name) for name in ours if name not in uploads),
    ]
    log.info("Uploading it to %s.", repository)
    api.create_commit(repository, operations, commit_message="Upload an export from jaxpt")
    log.info(
        "It is at %s/%s, and is %s.", api.endpoint, repository, "public" if public else "private"
    )


def _require_replaceable(there: Sequence[str], *, is_public: bool, public: bool) -> None:
    """No push changes who can see a repository, since that would also show its earlier commits."""
    if is_public and not public:
        raise UserError("it exists, and is public. Add --public, or give another name.")
    if public and not is_public:
        raise UserError(
            "it exists, and is private. Leave out --public, or make it public in its settings."
        )
    if _RECORD not in there and set(there) - {".gitattributes", CARD, "LICENSE"}:
        raise UserError("it holds files that are not an export of jaxpt's. Give another name.")


@contextmanager
def _hub_errors(repository: str, out: UPath) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors are those of whichever HTTP library it is built on.
        status = status_of(error)
        said = textwrap.shorten(getattr(error, "server_message", None) or str(error), 300)
        if isinstance(error, Stop):
            stop = error
        elif status in (401, 403):
            stop = UserError(f"the Hub refused ({said}). Use a token that may write there.")
        elif status:
            stop = UserError(f"the Hub refused ({said}).")
        else:
            stop = TransientError(f"the upload failed ({said}). Check the network, and try again.")
        raise type(stop)(f"--push {repository}: {stop} The export is whole, in {out}.") from None
