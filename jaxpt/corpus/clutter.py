"""What lies in a folder beside a corpus, and is not part of it."""

import re
from collections.abc import Collection

from upath import UPath

from jaxpt.corpus.inputs import MANIFEST, REJECTED, UNFINISHED
from jaxpt.system.files import read_text
from jaxpt.tokenizer.tokenizer import ROLES_FILE

# Where a name could also be a document's (license_to_kill.txt), only capitals count.
_NAMES = re.compile(
    r"""
    \..*                                                        # Hidden, as macOS's ._a.txt is.
    # Notes on the corpus.
    | (?i: (readme|licen[cs]e) (\.\w+)? )
    | (?i: readme [-_.] [a-z]{2} ([-_][a-z]{2,4})? \. (md|txt|rst) )
    | (?i: licen[cs]e [-_.] (apache|bsd|cc|gpl|mit) ([-_.].*)? )
    | (README|LICEN[CS]E|COPYING) [-_. ] (?! .*\.(jsonl?|parquet|arrow|csv) ) .*
    | (COPYING|NOTICE|CITATION|CHANGELOG|CONTRIBUTING|CODE_OF_CONDUCT) (\.(md|txt|rst))?
    | (?i: ((.*[-_.])? (md5|sha\d+)sums? | b2sums | checksums) (\.txt)? )
    # Left by Spark, Hadoop, datasets and Kaggle.
    | (?i: _success (\.\w+)? ) | _(common_)?metadata | _(committed|started)_.* | _temporary
    | _delta_log | _spark_metadata | .*_\$folder\$
    | (?i: dataset_infos? | dataset_dict | dataset-metadata | croissant ) \.json
    | cache-[0-9a-f]{16} .* \.arrow
    # Left by systems and editors.
    | __MACOSX | __pycache__ | node_modules | @eaDir | lost\+found | \$RECYCLE\.BIN | Icon\r
    | System\ Volume\ Information | Thumbs\.db | desktop\.ini | ~\$.* | .*~ | \#.*\#
    # Tokenizers and models.
    | (tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json | merges\.txt
    | .*\.gguf
    """,
    re.VERBOSE | re.DOTALL,
)
_COMPILED = re.compile(r".*-[0-9a-f]{64}-(cache|atime)")
_RUN = {"run.json", "config.yaml", "metrics.jsonl", "checkpoints", "tokenizer"}
_OPTIONAL = {"log.txt", "tensorboard", "wandb", "profile"}


def among(folder: UPath, names: Collection[str]) -> set[str]:
    """The entries of a folder that are not to be read."""
    found = set(filter(_NAMES.fullmatch, names)) | own_files(names)
    if "dataset_info.json" in names:
        found.add("state.json")
    # The Hub's cache has each file among `blobs`, and again in a snapshot of each revision.
    if "snapshots" in names and ("blobs" in names or "refs" in names):
        found |= set(names) - {"snapshots"}
    if folder.name == "snapshots" and (main := folder.parent / "refs" / "main").is_file():
        found |= set(names) - {read_text(main).strip()}
    return found


def own_files(names: Collection[str]) -> set[str]:
    """The files of a run that was started in its corpus's own folder."""
    return _RUN | _OPTIONAL if _is_run(names) else set()


def is_tokens(names: Collection[str]) -> bool:
    return UNFINISHED in names or (MANIFEST in names and REJECTED in names)


def is_output(names: Collection[str]) -> bool:
    """Whether these are the entries of a run, a model, a tokenizer, tokens or programs."""
    model = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    compiled = any(map(_COMPILED.fullmatch, names))
    return is_tokens(names) or model or compiled or ROLES_FILE in names or _is_run(names)


def is_other_folder(names: Collection[str]) -> bool:
    """Whether they are those of an output, a Python environment or some program's cache."""
    return is_output(names) or not {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}.isdisjoint(names)


def _is_run(names: Collection[str]) -> bool:
    return "run.json" in names and len(_RUN.intersection(names)) > 1
