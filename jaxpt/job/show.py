"""The text of any step, and where it came from. No device is opened."""

import textwrap
from typing import Any

import numpy as np

from jaxpt.config.load import load
from jaxpt.config.run import Config
from jaxpt.errors import UserError
from jaxpt.job.inputs import open_inputs
from jaxpt.runs.folder import Past, RunDir
from jaxpt.system.files import locate


def rows_of_step(config: Config, step: int) -> list[dict[str, Any]]:
    if step > config.train.steps:
        raise UserError(f"--step {step}: the run has only {config.train.steps} steps.")
    run = RunDir(locate(config.run_dir))
    # A run's text is shown only if it is still the text that the run saw.
    is_that_run = run.started and load(str(run.config_file)).data.sources == config.data.sources
    same_tokens = is_that_run and load(str(run.config_file)).tokenizer == config.tokenizer
    inputs = open_inputs(config, Past(run, step, is_branch=False) if same_tokens else None)
    shown = []
    for name, index in inputs.batches.mixture.draws(step):
        source = inputs.batches.sources[name]
        row = source[index]
        origins = [origin for span in source.spans(index) for origin in source.store.origins(*span)]
        documents = [
            {"file": origin.file, "line": origin.line, "text": inputs.tokenizer.decode(tokens)}
            for origin, tokens in zip(origins, np.split(row.tokens, row.starts), strict=True)
        ]
        shown.append({"source": name, "tokens": row.tokens.tolist(), "documents": documents})
    return shown


def describe_rows(rows: list[dict[str, Any]]) -> str:
    lines = []
    for number, row in enumerate(rows, start=1):
        for document in row["documents"]:
            place = document["file"] + (f":{document['line']}" if document["line"] else "")
            lines.append(f"row {number}, source {row['source']}, {place}")
            lines.append(textwrap.indent(document["text"], "  | ", lambda _: True))
    return "\n".join(lines)
