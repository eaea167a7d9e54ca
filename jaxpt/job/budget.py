"""How many steps `train.tokens` or `train.epochs` comes to."""

from collections.abc import Callable

from jaxpt.config.load import validated
from jaxpt.config.run import Config
from jaxpt.config.timeline import Timeline
from jaxpt.errors import UserError
from jaxpt.job.inputs import Inputs


def with_steps(config: Config, timeline: Timeline, data: Callable[[], Inputs | None]) -> Config:
    """The same run, by `train.steps`. Only epochs need the `data`."""
    train = config.train
    if train.steps:
        return config
    if train.tokens:
        steps = timeline.steps_within(train.tokens - 1) + 1
    else:
        tokens = int((train.epochs or 0) * _tokens_in_an_epoch(config, data()))
        if not (steps := timeline.steps_within(tokens)):
            raise UserError(
                f"train.epochs: {train.epochs:g} comes to {tokens:,} tokens, but one step takes "
                f"{timeline.at(1).tokens:,}. Raise it, add text, or lower train.batch_size."
            )
    train = train.model_copy(update={"steps": steps, "tokens": None, "epochs": None})
    return validated(config.model_copy(update={"train": train}))


def declared_sizes(config: Config) -> dict[str, int]:
    """The training tokens of each source that says how many it has."""
    sources, share = config.data.sources, 1 - config.eval.holdout
    return {name: int(each.tokens * share) for name, each in sources.items() if each.tokens}


def is_declared_elsewhere(config: Config) -> bool:
    """Whether a remote source gives its size, so that `check` need not reach it."""
    return any(each.tokens and "://" in each.path for each in config.data.sources.values())


def _tokens_in_an_epoch(config: Config, inputs: Inputs | None) -> int:
    stages, sizes = config.data.weights_by_stage().values(), declared_sizes(config)
    if inputs:
        sizes = {
            name: rows.per_epoch * rows.stride for name, rows in inputs.batches.sources.items()
        }
    read = [name for name in config.data.sources if any(weights.get(name) for weights in stages)]
    if unknown := [name for name in read if name not in sizes]:
        raise UserError(
            f"train.epochs: the size of the source {unknown[0]} is not known here. Declare it, as "
            f"in data.sources.{unknown[0]}.tokens=20B, or set train.steps or train.tokens."
        )
    return sum(sizes[name] for name in read)
