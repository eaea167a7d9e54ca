"""The tokenizer and the tokens of a run: made if need be, and checked against what it has seen."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from upath import UPath

from jaxpt.config.data import SourceConfig, Timeline
from jaxpt.config.load import validated
from jaxpt.config.resume import typed
from jaxpt.config.run import Config
from jaxpt.corpus.files import DEFAULT_RULES, Rules
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.corpus.store import TokenStore, shared_files
from jaxpt.data.held_out import divide, division_of, is_by_content
from jaxpt.data.mixture import Mixture
from jaxpt.data.objectives import TokenIds, cut_of
from jaxpt.data.pipeline import Batches, rows_of
from jaxpt.data.sequences import Division, Position, derive
from jaxpt.errors import UserError
from jaxpt.infer.model import prompt_ids, require_masks
from jaxpt.infer.stored import find_model
from jaxpt.runs.folder import RunDir, split_step
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import is_local, locate, user_cache
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.tokenizer import with_tokens

# MERGED job.inputs

# These give no weight another shape or meaning. The rotary ones are how a context is extended.
_FREE_AFTER_INIT: dict[str, Any] = dict.fromkeys(
    ["dropout", "init", "init_std", "rope_theta", "rope_scaling", "window"], True
) | {"experts": {"balance", "z_loss"}}

Recorded = dict[str, Any]
"""A source as run.json has it."""


class Shared(NamedTuple):
    """What the first host hands to the others, so that it alone asks a bucket or the Hub."""

    tokenizer: Tokenizer
    stores: dict[str, TokenStore]
    divisions: dict[str, Division]
    starts: dict[str, Position]


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    batches: Batches
    rules: dict[str, list[str]]
    """By source, the rules of reading that differ from the default."""
    predicts_first_token: bool
    fills_epoch_at: list[int]

    def shared(self) -> Shared:
        sources = self.batches.sources.items()
        return Shared(
            self.tokenizer,
            remote_only({name: rows.store for name, rows in sources}),
            {name: rows.division for name, rows in sources},
            {name: rows.start for name, rows in sources},
        )

    def record(self) -> dict[str, Any]:
        """What run.json must hold for a later start to see the same batches."""
        sources = {
            name: {
                "fingerprint": rows.store.fingerprint,
                "tokens": rows.store.tokens,
                "rules": self.rules.get(name, []),
                "start": rows.start._asdict(),
                "held_out": rows.division.settings,
            }
            for name, rows in self.batches.sources.items()
        }
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "sources": sources,
            "predicts_first_token": self.predicts_first_token,
            "fills_epoch_at": self.fills_epoch_at,
        }


def remote_only(stores: dict[str, TokenStore]) -> dict[str, TokenStore]:
    """Each host opens the local ones itself, which shows that it has the same ones."""
    return {name: store for name, store in stores.items() if store.remote}


def open_inputs(
    config: Config,
    earlier: RunDir | None = None,
    step: int = 0,
    *,
    compare: bool = True,
    timeline: Timeline | None = None,
    shared: Shared | None = None,
) -> Inputs:
    """As the run `earlier` settled them. If `compare`, with its tokenizer and its text so far."""
    record = earlier.record() if earlier else {}
    compared = earlier if compare else None
    keeps_tokenizer = earlier and (compare or earlier.config().tokenizer == config.tokenizer)
    own = earlier if keeps_tokenizer else None
    tokenizer = shared.tokenizer if shared else _tokenizer_of(config, own)
    if compared:  # Before the text is tokenized for nothing.
        _require_same(compared, step, config, tokenizer, {})
    if config.init_from and not (earlier or shared):
        _require_same_model(config.init_from, config, tokenizer)
    stores, settled = _open_stores(config, tokenizer, earlier, step, shared)
    if compared:
        _require_same(compared, step, config, tokenizer, stores)
    if shared:
        divisions, starts = shared.divisions, shared.starts
    else:
        parent = None if earlier else _parent_of(config)
        divisions, starts = _settle(config, stores, settled, parent)

    is_own = earlier and earlier.path == locate(config.run_dir)
    fills_epoch_at = [each for each in record.get("fills_epoch_at", []) if is_own or each <= step]
    predicts_first_token = record.get("predicts_first_token", True)
    batches = Batches(
        config.data,
        stores,
        TokenIds(*(getattr(tokenizer, name) for name in TokenIds._fields)),
        batch_size=config.train.batch_size,
        seed=config.seed,
        timeline=timeline or Timeline.of(config.data, config.train.batch_size),
        divisions=divisions,
        starts=starts,
        predicts_first_token=predicts_first_token,
        fills_epoch_at=fills_epoch_at,
    )
    used = batches.mixture.rows_used(step)
    for name, rows in batches.sources.items():
        if rows.is_filling(used[name]):
            log.warning(
                "data.sources.%s: when its context changed, this run began to piece sequences "
                "together from fragments. It goes on with whole ones.",
                name,
            )
    if not config.model.causal:
        _check_masked_prompts(config, tokenizer)
    rules = {name: source["rules"] for name, source in settled.items()}
    return Inputs(tokenizer, batches, rules, predicts_first_token, fills_epoch_at)


def _tokenizer_of(config: Config, earlier: RunDir | None) -> Tokenizer:
    if given := given_tokenizer(config, earlier):
        return given
    sources = list(config.data.sources.values())
    trained = tokenizer_for(sources, config.tokenizer.vocab_size or 0, token_cache(config))
    return with_added_tokens(trained, config)


def _open_stores(
    config: Config, tokenizer: Tokenizer, earlier: RunDir | None, step: int, shared: Shared | None
) -> tuple[dict[str, TokenStore], dict[str, Recorded]]:
    """Each source's tokens, and the record of those that `earlier` had too. The others are new."""

    def opened(name: str, source: SourceConfig, rules: Rules) -> TokenStore:
        given = shared and shared.stores.get(name)
        return given or open_source(source, tokenizer, token_cache(config), rules)

    recorded = earlier.record()["sources"] if earlier else {}
    paths = {n: each.path for n, each in earlier.config().data.sources.items()} if earlier else {}
    stores, settled = {}, {}
    for name, source in config.data.sources.items():
        was_read = _was_read(config, name, step)
        is_same = was_read or paths.get(name) == without_secrets(source.path)
        old = recorded.get(name) if is_same else None
        rules = Rules(**dict.fromkeys(old["rules"], True)) if old else DEFAULT_RULES
        stores[name] = opened(name, source, rules)
        if old and old["fingerprint"] == stores[name].fingerprint:
            settled[name] = old
        elif rules != DEFAULT_RULES and not was_read:
            stores[name] = opened(name, source, DEFAULT_RULES)
    return stores, settled


def _was_read(config: Config, name: str, step: int) -> bool:
    stages = config.data.weights_by_stage().items()
    return any(weights.get(name) for start, weights in stages if start <= step)


def _parent_of(config: Config) -> tuple[RunDir, int] | None:
    """The run and the step that `init_from` names, if it names a run."""
    if not config.init_from:
        return None
    folder, step = split_step(config.init_from)
    run = RunDir(locate(folder))
    return (run, step or run.newest_checkpoint() or 0) if run.started else None


def _settle(
    config: Config,
    stores: dict[str, TokenStore],
    settled: dict[str, Recorded],
    parent: tuple[RunDir, int] | None,
) -> tuple[dict[str, Division], dict[str, Position]]:
    """What each source holds out, and where in its order it starts."""
    holdout = config.eval.holdout
    settings = {name: source["held_out"] for name, source in settled.items()}
    starts = {name: Position(**old["start"]) for name, old in settled.items() if "start" in old}
    for name, store in stores.items():
        if is_by_content(settings.get(name, {})) and not store.stretches:
            raise UserError(
                f"data.sources.{name}: these tokens have no list of stretches, by which the run "
                "finds its held-out text. Give the text, or prepare it again."
            )
    inherited = []
    if parent:
        inherited = [source["held_out"] for source in parent[0].record()["sources"].values()]
        for name, store in stores.items():
            if left := _as_left(*parent, store, config):
                division, start = left
                starts |= {name: start} if start else {}
                if holdout and division.held_out.tokens:
                    settings[name] = division.settings
                elif holdout:
                    log.warning(
                        "%s held out none of data.sources.%s, so it may have trained on the text "
                        "that this run holds out. For a fair figure, give eval.sets.",
                        *(parent[0].path, name),
                    )
    divisions = divide(stores, holdout, config.eval.max_tokens, settings, inherited)
    if holdout:
        _check_overlaps(stores, divisions, settled)
    return divisions, starts


def _as_left(
    run: RunDir, step: int, store: TokenStore, config: Config
) -> tuple[Division, Position | None] | None:
    """How a run divided these very tokens, and where one that follows it goes on in them.

    Another seed asks for another order.
    """
    record, old = run.record(), run.config()
    same = [n for n, each in record["sources"].items() if each["fingerprint"] == store.fingerprint]
    mixture = Mixture(old.data.weights_by_stage(), run.timeline())
    used = mixture.rows_used(step)
    if (name := max(same, key=lambda each: used[each], default=None)) is None:
        return None
    source = record["sources"][name]
    if is_by_content(source["held_out"]) and not store.stretches:
        return None
    division = division_of(store, source["held_out"], old.eval.holdout)
    if config.seed != old.seed:
        return division, None
    start = Position(**source.get("start", {"seed": derive(old.seed, name)}))
    rows = rows_of(old.data, mixture, name, store, division, start, record["fills_epoch_at"])
    seed, epoch, turn = position = rows.position(used[name])
    lengths = [(mixture.timeline.at(step).seq_len, old), (config.data.seq_len, config)]
    was, now = (cut_of(n, masked=each.data.mask_rate is not None) for n, each in lengths)
    is_cut_alike = was == now and bool(config.eval.holdout) == bool(division.held_out.tokens)
    return division, position if is_cut_alike else Position(seed, epoch + bool(turn))


def _check_overlaps(
    stores: dict[str, TokenStore], divisions: dict[str, Division], settled: dict[str, Recorded]
) -> None:
    """Sources may share text if both know it by its content, or if they are divided alike."""
    if all(is_by_content(division.settings) for division in divisions.values()):
        return
    for pair, file in shared_files(stores).items():
        one, other = ((stores[name].fingerprint, divisions[name].settings) for name in pair)
        if one == other or (is_by_content(one[1]) and is_by_content(other[1])):
            continue
        message = (
            f"the sources {pair[0]} and {pair[1]} overlap: both read {file}. What one holds out, "
            "the other would train on."
        )
        if not all(name in settled for name in pair):
            raise UserError(f"data.sources: {message} Give each file to one source.")
        log.warning("%s That flatters the held-out loss: go by eval.sets.", message)


def token_cache(config: Config) -> UPath:
    if config.data.cache_dir:
        return locate(config.data.cache_dir)
    run = RunDir(locate(config.run_dir))
    return user_cache() if is_local(run.path) else run.cache


def given_tokenizer(config: Config, earlier: RunDir | None) -> Tokenizer | None:
    """The run's tokenizer, unless it has yet to be trained."""
    path = config.tokenizer.path
    if earlier and (not path or earlier.config().tokenizer == config.tokenizer):
        return earlier.load_tokenizer()
    try:
        loaded = load_tokenizer(path, config.tokenizer.end_token) if path else None
    except UserError as error:
        raise UserError(f"tokenizer.path: {error}") from None
    if loaded and _borrows_tokenizer(config, earlier):
        loaded = loaded.borrowed()
    return loaded and with_added_tokens(loaded, config)


def _borrows_tokenizer(config: Config, earlier: RunDir | None) -> bool:
    """Whether the weights began at random, in this run or in one that it continues."""
    if not earlier and config.init_from:
        earlier = RunDir(locate(split_step(config.init_from)[0]))
    if earlier and earlier.started:
        return not earlier.load_tokenizer().source.config
    return config.starts_from_scratch


def with_added_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    try:
        return with_tokens(tokenizer, config.tokenizer.add_tokens)
    except UserError as error:
        raise UserError(f"tokenizer.add_tokens: {error}") from None


def _require_same(
    run: RunDir, step: int, config: Config, tokenizer: Tokenizer, stores: dict[str, TokenStore]
) -> None:
    record, changes = run.record(), []
    anew = "or start afresh in a new run_dir."
    if tokenizer.fingerprint != record["tokenizer"]:
        changes.append(
            f"tokenizer: was {record['tokenizer'][:6]}, is now {tokenizer.fingerprint[:6]} "
            f"({tokenizer.name}).\n    Set tokenizer.path to {run.tokenizer}, {anew}"
        )
    for name, store in stores.items():
        old = record["sources"].get(name)
        if _was_read(config, name, step) and old["fingerprint"] != store.fingerprint:
            changes.append(
                f"data.sources.{name}: the corpus was {old['fingerprint'][:6]} ({old['tokens']:,} "
                f"tokens), and {config.data.sources[name].path} is now {store.fingerprint[:6]} "
                f"({store.tokens:,} tokens).\n    Put the text back as it was, {anew} "
                "New text can join as another source, by data.stages."
            )
    if changes:
        raise rewritten_history(run, step, changes)


def _require_same_model(name: str, config: Config, tokenizer: Tokenizer) -> None:
    """The weights of `init_from` suit only their own shape and tokenizer."""
    stored, model = find_model(name), config.whole_model
    free = _FREE_AFTER_INIT | ({"max_positions": True} if model.positions == "rope" else {})
    theirs, ours = stored.config.model_dump(exclude=free), model.model_dump(exclude=free)
    mistakes = [
        f"model.{key}: is {ours[key]}, but {name} has {theirs[key]}. Remove the key."
        for key in ours
        if ours[key] != theirs[key]
    ]
    own = with_added_tokens(load_tokenizer(stored.tokenizer_path), config)
    if tokenizer.fingerprint != own.fingerprint:
        mistakes.append(f"tokenizer: {tokenizer.name} is not the one of {name}. Remove the key.")
    if mistakes:
        raise UserError("\n".join(mistakes))


def rewritten_history(run: RunDir, step: int, changes: list[str]) -> UserError:
    """Each of the `changes` carries its own advice."""
    heading = f"{run.path} has trained to step {step}, and this would rewrite its past:"
    return UserError("\n  ".join([heading, *changes]))


def _check_masked_prompts(config: Config, tokenizer: Tokenizer) -> None:
    for prompt in filter(None, config.eval.prompts):
        try:
            require_masks(prompt, tokenizer)
        except UserError as error:
            raise UserError(f"eval.prompts: {error}") from None
        if len(prompt_ids(prompt, tokenizer, causal=False)) > config.data.seq_len:
            raise UserError(f"eval.prompts: {prompt!r} is longer than data.seq_len. Shorten it.")


# MERGED job.budget
# How many steps `train.tokens` or `train.epochs` comes to.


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


# MERGED job.sanity_checks
# Data that can be trained on, but would give figures that mislead.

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
