"""The tokenizer and the tokens of a run: made if need be, checked against what it has seen, and
counted, to say how many steps a budget comes to."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxpt.config.data import SourceConfig, Timeline
from jaxpt.config.load import validated
from jaxpt.config.resume import typed
from jaxpt.config.run import Config
from jaxpt.convert.stored import find_model
from jaxpt.corpus.listing import MissingSource
from jaxpt.corpus.sources import extended_for, holds_conversations, tokenizer_for
from jaxpt.corpus.store import TokenStore
from jaxpt.data.infilling import Infilling
from jaxpt.data.objectives import TokenIds
from jaxpt.data.packing import PackedSequences
from jaxpt.data.pipeline import Batches
from jaxpt.data.sequences import Division, Position
from jaxpt.errors import UserError, under
from jaxpt.infer import prompt_ids, require_masks
from jaxpt.job.source_records import (
    Recorded,
    open_recorded,
    open_stores,
    parent_of,
    require_same_text,
    rewritten_history,
    settle,
    token_cache,
)
from jaxpt.job.teacher import Teacher
from jaxpt.runs.folder import RunDir, Snapshot, run_named
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.chat import with_chat
from jaxpt.tokenizer.tokenizer import sentinels_of, with_sentinels, with_tokens

# These give no weight another shape or meaning. The rotary ones are how a context is extended.
_FREE_AFTER_INIT: dict[str, Any] = dict.fromkeys(
    ["dropout", "init", "init_std", "rope_theta", "rope_scaling", "window"], True
) | {"experts": {"balance", "bias_rate", "z_loss"}}
_MOST_EPOCHS = 100


class Shared(NamedTuple):
    """What the first host hands to the others, so that it alone asks a bucket or the Hub."""

    tokenizer: Tokenizer
    stores: dict[str, TokenStore]
    divisions: dict[str, Division]
    sources: dict[str, Recorded]


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    batches: Batches
    sources: dict[str, Recorded]
    predicts_first_token: bool
    fills_epoch_at: list[int]

    def shared(self) -> Shared:
        stores = {name: each.store for name, each in self.batches.sources.items()}
        divisions = {name: each.division for name, each in self.batches.sources.items()}
        return Shared(self.tokenizer, remote_only(stores), divisions, self.sources)

    def record(self) -> dict[str, Any]:
        """What run.json must hold for a later start to see the same batches."""
        return {
            "tokenizer": self.tokenizer.fingerprint,
            "sources": self.sources,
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
    trained_to: int | None = None,
) -> Inputs:
    """As the run `earlier` settled them. If `compare`, with its tokenizer and its text to `step`.

    To look at `step` rather than go on from it, give the step that the run has `trained_to`.
    """
    earlier = earlier and Snapshot(earlier.path)
    if shared:
        tokenizer, remote, divisions, sources = shared
        stores = {
            name: remote.get(name)
            or open_recorded(config, name, tokenizer, sources[name], may_download=False)
            for name in config.data.sources
        }
    else:
        tokenizer = _tokenizer_of(config, earlier, step, compare=compare)
        stores, kept = open_stores(config, tokenizer, earlier, step, trained_to)
        if earlier and compare:
            changed = {name: store for name, store in stores.items() if name not in kept}
            require_same_text(earlier, step, config, changed)
        parent = None if earlier else parent_of(config, tokenizer, stores)
        divisions, sources = settle(config, stores, kept, parent)

    record = earlier.record() if earlier else {}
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
        starts={name: Position(**source["start"]) for name, source in sources.items()},
        predicts_first_token=predicts_first_token,
        fills_epoch_at=fills_epoch_at,
    )
    used = batches.mixture.sequences_used(step)
    for name, sequences in batches.sources.items():
        if (rate := config.data.sources[name].fim) and (sentinels := sentinels_of(tokenizer)):
            sequences.infilling = Infilling(tokenizer, sentinels, rate)
        if sequences.is_filling(used[name]):
            log.warning(
                "data.sources.%s: when its context changed, this run began to piece sequences "
                "together from fragments. It goes on with whole ones.",
                name,
            )
    if not config.model.causal:
        _check_masked_prompts(config, tokenizer)
    return Inputs(tokenizer, batches, sources, predicts_first_token, fills_epoch_at)


# The tokenizer


def _tokenizer_of(config: Config, earlier: RunDir | None, step: int, *, compare: bool) -> Tokenizer:
    """A wrong one is refused here, before the text is tokenized for nothing."""
    keeps_own = earlier and (compare or earlier.config().tokenizer == config.tokenizer)
    sources, cache = list(config.data.sources.values()), token_cache(config)
    own = earlier.load_tokenizer() if earlier and keeps_own else None

    def has_chat() -> bool:
        return bool(own.chat_day if own else _chat_among(config, None))

    if not (tokenizer := _given_tokenizer(config, earlier if keeps_own else None, has_chat)):
        trained = tokenizer_for(sources, config.tokenizer.vocab_size or 0, cache)
        tokenizer = _with_added_tokens(trained, config, has_chat())
    if config.init_from and not earlier:
        _require_same_model(config.init_from, config, tokenizer)
    if (count := config.tokenizer.extend) and not _is_extended(tokenizer, count, earlier):
        try:
            tokenizer = extended_for(sources, tokenizer, count, cache)
        except MissingSource:  # That is no fault of this key's.
            raise
        except UserError as error:
            raise UserError(f"tokenizer.extend: {error}") from None
    if earlier and compare and tokenizer.fingerprint != (was := earlier.record()["tokenizer"]):
        change = (
            f"tokenizer: was {was[:6]}, is now {tokenizer.fingerprint[:6]} ({tokenizer.name}).\n"
            f"    Set tokenizer.path to {earlier.tokenizer}, or start afresh in a new run_dir."
        )
        raise rewritten_history(earlier, step, [change])
    if teacher := Teacher.of(config, earlier):
        teacher.require_vocabulary(tokenizer)
    if earlier and own and own.fingerprint == tokenizer.fingerprint:
        return _as_sources_need(own if own.chat_day else tokenizer, config, earlier)
    return tokenizer


def _is_extended(tokenizer: Tokenizer, count: int, earlier: RunDir | None) -> bool:
    """Whether it is the one that `earlier` learned so many tokens for."""
    if not earlier or earlier.config().tokenizer.extend != count:
        return False
    return tokenizer.fingerprint == earlier.record()["tokenizer"]


def given_tokenizer(config: Config, earlier: RunDir | None) -> Tokenizer | None:
    """The run's tokenizer, unless it has yet to be trained. No source is looked into for this."""
    corpora = _corpora_of(config).values()
    return _given_tokenizer(config, earlier, lambda: any(each.asks_for_chat for each in corpora))


def _given_tokenizer(
    config: Config, earlier: RunDir | None, has_chat: Callable[[], bool]
) -> Tokenizer | None:
    path = config.tokenizer.path
    if earlier and (not path or earlier.config().tokenizer == config.tokenizer):
        return earlier.load_tokenizer()
    if not path:
        return None
    with under("tokenizer.path"):
        loaded = load_tokenizer(path, config.tokenizer.end_token)
    loaded = _with_added_tokens(loaded, config, has_chat())
    return loaded.borrowed() if _borrows_tokenizer(config, earlier) else loaded


def _borrows_tokenizer(config: Config, earlier: RunDir | None) -> bool:
    """Whether the weights began at random, in this run or in one that it continues."""
    if not earlier and config.init_from:
        earlier = run_named(config.init_from)
    if earlier:
        return not earlier.load_tokenizer().source.config
    return config.starts_from_scratch


def _with_added_tokens(tokenizer: Tokenizer, config: Config, has_chat: bool) -> Tokenizer:
    """Those that the config names, and then those that its sources need."""
    with under("tokenizer.add_tokens"):
        tokenizer = with_tokens(tokenizer, config.tokenizer.add_tokens)
    if any(source.fim for source in config.data.sources.values()):
        tokenizer = with_sentinels(tokenizer)
    if has_chat and not config.model.causal:
        raise UserError("data: conversations need a causal model. Give this one only text.")
    return with_chat(tokenizer) if has_chat else tokenizer


def _corpora_of(config: Config) -> dict[str, SourceConfig]:
    """Its sources and its validation sets, by their keys."""
    sets = {f"eval.sets.{n}": SourceConfig(**dict(each)) for n, each in config.eval.sets.items()}
    return {f"data.sources.{name}": each for name, each in config.data.sources.items()} | sets


def _chat_among(config: Config, known: Config | None) -> str | None:
    """The key of a source or a set that holds conversations, and that `known` does not have."""
    seen = {each.path for each in _corpora_of(known).values()} if known else set()
    for key, source in _corpora_of(config).items():
        if without_secrets(source.path) not in seen:
            with suppress(UserError):  # Opening it will say what is wrong.
                if holds_conversations(source, scored=key.startswith("eval")):
                    return key
    return None


def _as_sources_need(tokenizer: Tokenizer, config: Config, run: RunDir) -> Tokenizer:
    """A run's tokenizer cannot grow. A branch's may take up a template that it has tokens for."""
    fix = f"Start a new run from its weights, which adds them: init_from={run.path}"
    for name, source in config.data.sources.items():
        if source.fim and not sentinels_of(tokenizer):
            raise UserError(f"data.sources.{name}.fim: {run.path} has no tokens for it. {fix}")
    if tokenizer.chat_day or not (key := _chat_among(config, run.config())):
        return tokenizer
    is_branch = run.path != locate(config.run_dir)
    if is_branch and (chatting := with_chat(tokenizer)).fingerprint == tokenizer.fingerprint:
        return chatting
    raise UserError(
        f"{key}: holds conversations, and {run.path} began without a chat template and its "
        f"tokens. {fix}"
    )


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
    own = _with_added_tokens(
        load_tokenizer(stored.tokenizer_path), config, bool(tokenizer.chat_day)
    )
    if tokenizer.fingerprint != own.fingerprint:
        mistakes.append(f"tokenizer: {tokenizer.name} is not the one of {name}. Remove the key.")
    if mistakes:
        raise UserError("\n".join(mistakes))


def _check_masked_prompts(config: Config, tokenizer: Tokenizer) -> None:
    for prompt in filter(None, config.eval.prompts):
        with under("eval.prompts"):
            require_masks(prompt, tokenizer)
        if len(prompt_ids(prompt, tokenizer, causal=False)) > config.data.seq_len:
            raise UserError(f"eval.prompts: {prompt!r} is longer than data.seq_len. Shorten it.")


# The budget


def with_steps(config: Config, timeline: Timeline, data: Callable[[], Inputs | None]) -> Config:
    """The same run, by `train.steps`. Only epochs need the `data`."""
    train = config.train
    if train.steps:
        return config
    if train.tokens:
        steps = timeline.steps_within(train.tokens - 1) + 1
    else:
        inputs = data()
        tokens = _tokens_in_epochs(config, timeline, inputs)
        if not (steps := timeline.steps_within(tokens)):
            raise UserError(
                f"train.epochs: {train.epochs:g} comes to {tokens:,} tokens, but one step takes "
                f"{timeline.at(1).tokens:,}. Raise it, add text, or lower train.batch_size."
            )
        run = RunDir(locate(config.run_dir))
        if inputs and run.started and any("misread" in each for each in inputs.sources.values()):
            steps = max(steps, run.config().train.steps)  # Less text must not undo its past.
    train = train.model_copy(update={"steps": steps, "tokens": None, "epochs": None})
    return validated(config.model_copy(update={"train": train}))


def declared_sizes(config: Config) -> dict[str, int]:
    """The training tokens of each source that says how many it has."""
    sources = config.data.sources.items()
    sizes = {
        n: min(each.tokens, each.max_tokens or each.tokens) for n, each in sources if each.tokens
    }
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
        sizes = {name: each.per_epoch * config.data.seq_len for name, each in sources.items()}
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


def warnings_about_data(config: Config, batches: Batches) -> Iterator[str]:
    used = batches.mixture.sequences_used(config.train.steps)
    for name, source in batches.sources.items():
        if (epochs := source.epochs(used[name])) > _MOST_EPOCHS:
            tokens = source.packing.tokens if isinstance(source, PackedSequences) else source.tokens
            yield (
                f"data.sources.{name} is read {epochs:,.0f} times over, so the model may learn its "
                f"{tokens:,} tokens by heart. Add text, or lower train.steps or its weight."
            )
        if isinstance(source, PackedSequences) and source.packing.too_long:
            yield f"data.sources.{name}: {source.packing.left_out()}"
        declared, most = config.data.sources[name].tokens, config.data.sources[name].max_tokens
        tokens = source.store.tokens
        if declared and not 0.9 < min(declared, most or declared) / tokens < 1.1:
            yield f"data.sources.{name}.tokens is {declared:,}, but it has {tokens:,}."
        if config.eval.holdout and not source.held_out:
            yield (
                f"data.sources.{name} has no held-out text, being too short or having all been "
                "trained on. For a loss, give eval.sets."
            )
        elif 0 < source.held_out < source.window:
            enough = math.ceil(1000 * (source.window + 1) / tokens) / 1000
            fix = f"For a whole one, add: eval.holdout={enough}" if enough < 0.5 else "Add text."
            yield (
                f"data.sources.{name} has {source.held_out} held-out tokens, and a sequence has "
                f"{source.window}, so its held-out loss says little. {fix}"
            )
