"""How many steps `train.tokens` or `train.epochs` comes to."""

from collections.abc import Callable

from jaxpt.config.load import validated
from jaxpt.config.resume import typed
from jaxpt.config.run import Config
from jaxpt.config.timeline import Timeline
from jaxpt.errors import UserError
from jaxpt.job.inputs import Inputs
from jaxpt.runs.folder import RunDir
from jaxpt.system.files import locate


def with_steps(config: Config, timeline: Timeline, data: Callable[[], Inputs | None]) -> Config:
    """The same run, by `train.steps`. Only epochs need the `data`."""
    train = config.train
    if train.steps:
        return config
    if train.tokens:
        steps = timeline.steps_within(train.tokens - 1) + 1
    else:
        tokens = _tokens_in_epochs(config, timeline, data())
        if not (steps := timeline.steps_within(tokens)):
            raise UserError(
                f"train.epochs: {train.epochs:g} comes to {tokens:,} tokens, but one step takes "
                f"{timeline.at(1).tokens:,}. Raise it, add text, or lower train.batch_size."
            )
    train = train.model_copy(update={"steps": steps, "tokens": None, "epochs": None})
    return validated(config.model_copy(update={"train": train}))


def declared_sizes(config: Config) -> dict[str, int]:
    """The training tokens of each source that says how many it has."""
    sizes = {name: each.tokens for name, each in config.data.sources.items() if each.tokens}
    holdout, most = config.eval.holdout, config.eval.max_tokens
    return {name: size - min(int(size * holdout), most) for name, size in sizes.items()}


def is_declared_elsewhere(config: Config) -> bool:
    """Whether a remote source gives its size, so that `check` need not reach it."""
    return any(each.tokens and "://" in each.path for each in config.data.sources.values())


def _tokens_in_epochs(config: Config, timeline: Timeline, inputs: Inputs | None) -> int:
    """A later stage's sources count only if the run reaches that stage without them."""
    sizes = declared_sizes(config)
    if inputs:  # A masked sequence takes a little less of the text than its length.
        sources = inputs.batches.sources
        sizes = {name: rows.per_epoch * config.data.seq_len for name, rows in sources.items()}
    read: dict[str, int] = {}
    tokens = 0
    for start, weights in config.data.weights_by_stage().items():
        if start > max(1, timeline.steps_within(tokens) + 1):
            break
        for name in filter(weights.get, weights):
            if name not in sizes:
                raise UserError(
                    f"train.epochs: the size of the source {name} is not known here. Declare it, "
                    f"as in data.sources.{name}.tokens=20B, or set train.steps or train.tokens."
                )
            read[name] = sizes[name]
        tokens = int((config.train.epochs or 0) * sum(read.values()))
    if not (config.branch_from or RunDir(locate(config.run_dir)).started):
        _require_weights(config, read, tokens)
    return tokens


def _require_weights(config: Config, sizes: dict[str, int], tokens: int) -> None:
    """By default sources have equal shares, and then unequal ones cannot each be read alike."""
    stages = list(config.data.weights_by_stage().values())
    are_chosen = len(stages) > 1 or any(stages[0][name] != 1 for name in sizes)
    smallest, largest = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if are_chosen or sizes[largest] <= 1.1 * sizes[smallest]:
        return
    share, seq_len = tokens / len(sizes), config.data.seq_len
    weights = {f"data.sources.{name}.weight": size // seq_len for name, size in sizes.items()}
    raise UserError(
        f"train.epochs: at equal weights, {smallest} would be read {share / sizes[smallest]:.3g} "
        f"times and {largest} {share / sizes[largest]:.2g} times. To read them "
        f"equally often, add: {typed(weights)}\n"
        f"For equal shares, add: {typed({'train.tokens': tokens})}"
    )
