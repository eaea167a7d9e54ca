"""The text of any step, and where it came from. No device is opened."""

import textwrap
from typing import Any

import numpy as np

from jaxpt.config.run import Config
from jaxpt.errors import UserError
from jaxpt.job.inputs import open_inputs, with_steps
from jaxpt.job.origin import last_step_before, timeline_of
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.files import locate


def rows_of_step(config: Config, step: int) -> list[dict[str, Any]]:
    run = RunDir(locate(config.run_dir))
    if not run.started and config.branch_from:
        run = RunDir.open(split_step(config.branch_from)[0])
    _, timeline = timeline_of(config, last_step_before(config))
    # A run's text is shown only if it is still the text that the run saw.
    saved = run.config() if run.started else None
    same = saved and (saved.data.sources, saved.tokenizer) == (
        config.data.sources,
        config.tokenizer,
    )
    inputs = open_inputs(
        config, run if saved else None, step, compare=bool(same), timeline=timeline
    )
    if step > (steps := with_steps(config, timeline, lambda: inputs).train.steps):
        raise UserError(f"--step {step}: the run has only {steps} steps.")
    shown = []
    for name, index in inputs.batches.mixture.draws(step):
        source = inputs.batches.sources[name]
        row = source[index]
        places = [place for span in source.spans(index) for place in source.store.locations(*span)]
        tokens, starts = row.tokens, row.starts
        if inputs.batches.plugin:
            [seen] = inputs.batches.rows([(name, index)])
            if not np.array_equal(seen.inputs, inputs.batches.objective(row).inputs):
                tokens = np.append(seen.inputs, seen.targets[-1])
                starts = np.flatnonzero(np.diff(seen.segments)) + 1
                if len(places) != len(starts) + 1:  # Its segments are no longer those documents.
                    places, starts = places[:1], starts[:0]
        documents = [
            {"file": place.file, "line": place.line, "text": inputs.tokenizer.decode(part)}
            for place, part in zip(places, np.split(tokens, starts), strict=True)
        ]
        shown.append({"source": name, "tokens": tokens.tolist(), "documents": documents})
    return shown


def describe_rows(rows: list[dict[str, Any]]) -> str:
    lines = []
    for number, row in enumerate(rows, start=1):
        for document in row["documents"]:
            place = document["file"] + (f":{document['line']}" if document["line"] else "")
            lines.append(f"row {number}, source {row['source']}, {place}")
            lines.append(textwrap.indent(document["text"], "  | ", lambda _: True))
    return "\n".join(lines)
