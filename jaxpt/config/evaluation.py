"""What is measured during a run."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from jaxpt.config.data import ReadOptions
from jaxpt.config.section import Count, MayChange, Name, Section, Share


class SetConfig(ReadOptions):
    """Validation text, read as a source is. A bare path stands for `{path: PATH}`."""

    path: Name
    """A file, folder, glob or URL of text or of prepared tokens."""


class EvalConfig(Section):
    """Validation (held-out) loss, benchmarks and samples, during the run and at its end."""

    every: Annotated[Count, MayChange.ON_RESUME] = 1000
    """Steps between evaluations."""
    at_start: Annotated[bool, MayChange.ON_RESUME] = False
    """Also evaluate before step 1, as step 0: the baseline of a run that continues a model. A
    branch has no step 1 of its own, and keeps its parent's figures."""
    holdout: Share = 0.01
    """The share of each source that is held out, up to about `max_tokens` as the run first reads
    it. 0 turns the loss off."""
    sets: Annotated[dict[str, SetConfig], MayChange.ON_RESUME] = Field(default={})
    """Validation texts by name, each with a loss of its own. They are never trained on."""
    max_tokens: Annotated[Count, MayChange.ON_RESUME] = 1_000_000
    """About the most held-out tokens scored per source or set, in evenly spaced sequences."""
    tasks: Annotated[tuple[Name, ...], MayChange.ON_RESUME] = ()
    """Benchmarks: JSONL files of `{query, choices, gold}`, or lm-eval's names or task YAML."""
    task_limit: Annotated[Count | None, MayChange.ON_RESUME] = None
    """Score only the first so many items of each task. Default: all."""
    prompts: Annotated[tuple[str, ...], MayChange.ON_RESUME] = ()
    """Texts to continue, or with masks to fill, at each evaluation."""
    sample_tokens: Annotated[Count, MayChange.ON_RESUME] = 64
    """Length of each sample."""

    @field_validator("sets", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _have_names(cls, sets: Any) -> Any:
        if isinstance(sets, list):
            raise ValueError("give each set a name: {wiki: val_wiki.txt, code: val_code.jsonl}.")
        return sets
