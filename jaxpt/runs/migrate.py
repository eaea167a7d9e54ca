"""The record of a run of any format, as today's code reads it."""

from typing import Any

from upath import UPath

from jaxpt.corpus.inputs import RUN_FORMAT
from jaxpt.system.files import require_format

FORMAT_VERSION = RUN_FORMAT


def migrated(record: dict[str, Any], folder: UPath) -> dict[str, Any]:
    """`record` is the run.json of the run in `folder`."""
    require_format(folder / "run.json", record.get("format_version"), FORMAT_VERSION)
    return record
