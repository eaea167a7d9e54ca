"""Data that can be trained on, but would give figures that mislead."""

import math
from collections.abc import Iterator

from jaxpt.config.run import Config
from jaxpt.data.batches import Batches

_MOST_EPOCHS = 100


def warnings_about_data(config: Config, batches: Batches) -> Iterator[str]:
    used = batches.mixture.rows_used(config.train.steps)
    for name, rows in batches.sources.items():
        if (epochs := rows.epochs(used[name])) > _MOST_EPOCHS:
            yield (
                f"data.sources.{name} is read {epochs:,.0f} times over, so the model may learn its "
                f"{rows.tokens:,} tokens by heart. Add text, or lower train.steps or its weight."
            )
        if (
            declared := config.data.sources[name].tokens
        ) and not 0.9 < declared / rows.store.tokens < 1.1:
            yield f"data.sources.{name}.tokens is {declared:,}, but it has {rows.store.tokens:,}."
        if config.eval.holdout and rows.held_out < rows.window:
            enough = math.ceil(1000 * (rows.window + 1) / rows.store.tokens) / 1000
            fix = f" For a whole row, add: eval.holdout={enough}" if enough < 0.5 else " Add text."
            yield (
                f"data.sources.{name} has {rows.held_out} held-out tokens, and a row has "
                f"{rows.window}, so its held-out loss says little.{fix}"
            )
