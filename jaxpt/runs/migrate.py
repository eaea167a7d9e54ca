"""The one place that knows a run's format. It spells out what an older one took for granted."""

from typing import Any

from upath import UPath

from jaxpt.config.run import valid_config
from jaxpt.system.files import require_format

FORMAT_VERSION = 3

# By the last format that read sources by them. `Rules`, in `corpus/files.py`, says what each means.
_RULES = {
    1: ["lists_every_file", "tables_as_text", "any_content_as_text", "strict_json", "narrow_ids"],
    2: [
        "lists_by_name",
        "tsv_quotes_join_rows",
        "first_arrow_stream_only",
        "separators_as_text",
        "any_tokenizer",
        "plain_formats_only",
    ],
}


def migrated(record: dict[str, Any], folder: UPath) -> dict[str, Any]:
    """The run.json of the run in `folder`, in today's format."""
    require_format(folder / "run.json", record.get("format_version"), FORMAT_VERSION)
    if (version := record["format_version"]) == FORMAT_VERSION:
        return record
    rules = [rule for last, each in _RULES.items() if version <= last for rule in each]
    sources = {
        name: source | {"rules": rules, "held_out": {"end": None}}
        for name, source in record.get("sources", {}).items()
    }
    return record | {
        "format_version": FORMAT_VERSION,
        "sources": sources,
        "predicts_first_token": version > 1,
        "fills_epoch_at": [shape["start_step"] for shape in record.get("shapes", [])[1:]],
    }


def infer_given(config: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config.yaml that somebody chose, which formats 1 and 2 did not record.

    A key that comes back with the same value when it is left out is taken for a default. So is
    the experts' `balance`, whose default has changed since, and all that `init_from` supplied.
    """
    model = {} if config["init_from"] else dict(config["model"])
    whole = valid_config(config)
    for key in list(model):
        rest = {name: value for name, value in model.items() if name != key}
        if valid_config(config | {"model": rest}) == whole:
            model = rest
    if experts := model.get("experts"):
        model["experts"] = {key: value for key, value in experts.items() if key != "balance"}
    data = {key: value for key, value in config["data"].items() if key != "objective"}
    if data["mask_rate"] in (None, 0.15):
        del data["mask_rate"]
    return config | {"model": model, "data": data}
