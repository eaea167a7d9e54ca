"""A run's sources as run.json has them: their tokens, what they hold out, and where in them it
starts. A resume and a branch must find them as they were."""

from contextlib import suppress
from typing import Any, NamedTuple

from upath import UPath

from jaxpt.config.run import Config
from jaxpt.corpus.files import Rules
from jaxpt.corpus.sources import open_source
from jaxpt.corpus.store import TokenStore, shared_files
from jaxpt.data.held_out import Settings, divide, division_of, end_moved, is_by_content
from jaxpt.data.mixture import Mixture
from jaxpt.data.objectives import cut_of
from jaxpt.data.pipeline import sequences_of
from jaxpt.data.sequences import Division, Position, derive
from jaxpt.errors import UserError
from jaxpt.runs.folder import RunDir, run_named, split_step
from jaxpt.system.console import log, without_secrets
from jaxpt.system.files import is_local, locate, user_cache
from jaxpt.tokenizer import Tokenizer

Recorded = dict[str, Any]
"""A source as run.json has it."""


def token_cache(config: Config) -> UPath:
    if config.data.cache_dir:
        return locate(config.data.cache_dir)
    run = RunDir(locate(config.run_dir))
    return user_cache() if is_local(run.path) else run.cache


def rewritten_history(run: RunDir, step: int, changes: list[str]) -> UserError:
    """Each of the `changes` carries its own advice."""
    heading = f"{run.path} has trained to step {step}, and this would rewrite its past:"
    return UserError("\n  ".join([heading, *changes]))


def _recorded_by(run: RunDir) -> dict[str, Recorded]:
    """Its sources, with what a record may leave to the config."""
    config, sources = run.config(), {}
    for name, source in run.record()["sources"].items():
        sources[name] = {"start": Position(derive(config.seed, name))._asdict()} | source
        if source["held_out"] == {"end": None}:
            sources[name]["held_out"] = {"end": int(source["tokens"] * config.eval.holdout)}
    return sources


def open_recorded(
    config: Config,
    name: str,
    tokenizer: Tokenizer,
    recorded: Recorded | None = None,
    *,
    may_download: bool = True,
) -> TokenStore:
    """By the rules, and at the Hub's commit, that a run has `recorded`."""
    recorded = recorded or {}
    return open_source(
        config.data.sources[name],
        tokenizer,
        token_cache(config),
        Rules.named(recorded.get("rules", ())),
        data_set=recorded.get("data_set"),
        may_download=may_download,
    )


def open_stores(
    config: Config, tokenizer: Tokenizer, earlier: RunDir | None, step: int, trained_to: int | None
) -> tuple[dict[str, TokenStore], dict[str, Recorded]]:
    """Each source's tokens, and the record of those that `earlier` had too. The others are new."""
    recorded = _recorded_by(earlier) if earlier else {}
    paths = {n: each.path for n, each in earlier.config().data.sources.items()} if earlier else {}
    stores, kept = {}, {}
    for name, source in config.data.sources.items():
        is_same = _was_read(config, name, step) or paths.get(name) == without_secrets(source.path)
        if not (old := recorded.get(name) if is_same else None):
            stores[name] = open_recorded(config, name, tokenizer)
            continue
        as_trained = old.get("misread", old)
        if trained_to is not None and step <= min(trained_to, as_trained.get("until", step)):
            stores[name], old = open_recorded(config, name, tokenizer, as_trained), as_trained
        else:
            stores[name], old = _reopen(config, name, tokenizer, old, trained_to or step)
        if old["fingerprint"] == stores[name].fingerprint:
            kept[name] = old
        elif old["rules"] and not _was_read(config, name, step):
            stores[name] = open_recorded(config, name, tokenizer)  # It is recorded as a new source.
    return stores, kept


def _reopen(
    config: Config, name: str, tokenizer: Tokenizer, old: Recorded, done: int
) -> tuple[TokenStore, Recorded]:
    """A source that a run has had for `done` steps, as it is read today, and its new record."""
    lasting = Rules.named(old["rules"]).lasting().names()
    try:
        store = open_recorded(config, name, tokenizer, old | {"rules": lasting})
    except UserError as error:
        if old["rules"] == lasting:
            raise
        store = open_recorded(config, name, tokenizer, old)  # There is no right reading to take.
        log.warning(
            "this run goes on with a source that a new one would refuse: %s\nTo read no more of "
            "it, leave %s out of the weights of a later item of data.stages.",
            error,
            name,
        )
        return store, old
    if misread := old.get("misread"):
        return store, old | {"misread": misread | {"until": min(misread["until"], done)}}
    moved = old["rules"] != lasting and _as_read_today(config, name, tokenizer, old, store)
    if not moved:
        return store, old | {"rules": lasting}
    log.warning(
        "data.sources.%s: an earlier release misread it, as %s tokens. After step %d, this run "
        "reads it rightly, as %s. What it held out stays held out.",
        name,
        f"{old['tokens']:,}",
        done,
        f"{store.tokens:,}",
    )
    return store, moved | {"rules": lasting, "misread": old | {"until": done}}


def _as_read_today(
    config: Config, name: str, tokenizer: Tokenizer, old: Recorded, store: TokenStore
) -> Recorded | None:
    """The record for `store`, if `old` is that of a misreading of the same files.

    Only reading them once more by the old rules tells that from a change to the files, and shows
    what was held out.
    """
    if not old["rules"] or "end" not in old["held_out"] or old["fingerprint"] == store.fingerprint:
        return None
    with suppress(UserError):
        misread = open_recorded(config, name, tokenizer, old)
        if misread.fingerprint == old["fingerprint"]:
            held_out = end_moved(misread, old["held_out"]["end"], store)
            return old | _identity(store) | {"rules": [], "held_out": held_out}
    return None


def _identity(store: TokenStore) -> Recorded:
    return {"fingerprint": store.fingerprint, "tokens": store.tokens}


def _was_read(config: Config, name: str, step: int) -> bool:
    stages = config.data.weights_by_stage().items()
    return any(weights.get(name) for start, weights in stages if start <= step)


class Parent(NamedTuple):
    """The run that `init_from` names."""

    run: RunDir
    step: int
    sources: dict[str, Recorded]


def parent_of(config: Config, tokenizer: Tokenizer, stores: dict[str, TokenStore]) -> Parent | None:
    if not (config.init_from and (run := run_named(config.init_from))):
        return None
    sources, names = _recorded_by(run), {s.path: n for n, s in config.data.sources.items()}
    for theirs, source in run.config().data.sources.items():
        if name := names.get(source.path):
            old = sources[theirs]
            sources[theirs] = _as_read_today(config, name, tokenizer, old, stores[name]) or old
    step = split_step(config.init_from)[1] or run.newest_checkpoint() or 0
    return Parent(run, step, sources)


def settle(
    config: Config, stores: dict[str, TokenStore], kept: dict[str, Recorded], parent: Parent | None
) -> tuple[dict[str, Division], dict[str, Recorded]]:
    """What each source holds out, and its record, which says where in its order it starts too."""
    holdout = config.eval.holdout
    settings = {name: source["held_out"] for name, source in kept.items()}
    starts = {name: Position(derive(config.seed, name)) for name in stores}
    for name, store in stores.items():
        source = config.data.sources[name]
        if parent and (left := _as_left(parent, store, config, source.fim)):
            division, start = left
            starts[name] = start or starts[name]
            if holdout:  # Even if it is none, since the parent has trained on all the rest.
                settings[name] = division.settings
        elif parent and holdout and (end := _unseen_end(parent, source.path, store)):
            settings[name] = end
            log.warning(
                "data.sources.%s has changed since %s held out its end. This run holds out the end "
                "too, which is unseen text unless the last files were removed or renamed.",
                name,
                parent.run.path,
            )
    inherited = [source["held_out"] for source in parent.sources.values()] if parent else []
    divisions = divide(stores, holdout, config.eval.max_tokens, settings, inherited)
    if holdout:
        _check_overlaps(stores, divisions, kept)
    sources = {}
    for name, store in stores.items():
        new = _identity(store) | {"rules": [], "start": starts[name]._asdict()}
        sources[name] = new | kept.get(name, {}) | {"held_out": divisions[name].settings}
        sources[name] |= {"data_set": store.data_set} if store.data_set else {}
    return divisions, sources


def _unseen_end(parent: Parent, path: str, store: TokenStore) -> Settings | None:
    """What to hold out of a source that has changed since the parent held out its end.

    Whatever text was added, an end that is no longer than the old one has only that and new text.
    """
    for name, source in parent.run.config().data.sources.items():
        old = parent.sources[name]
        spans = old["held_out"].get("scored_spans", ())
        end = old["held_out"].get("end") or sum(stop - start for start, stop in spans)
        if end and source.path == path:
            return {"end": min(end, end * store.tokens // old["tokens"])}
    return None


def _as_left(
    parent: Parent, store: TokenStore, config: Config, fim: float
) -> tuple[Division, Position | None] | None:
    """How a run divided these very tokens, and where one that follows it goes on in them.

    Another seed asks for another order.
    """
    old = parent.run.config()
    mixture = Mixture(old.data.weights_by_stage(), parent.run.timeline())
    used = mixture.sequences_used(parent.step)
    same = [n for n, each in parent.sources.items() if each["fingerprint"] == store.fingerprint]
    if (name := max(same, key=lambda each: used[each], default=None)) is None:
        return None
    source = parent.sources[name]
    try:
        division = division_of(store, source["held_out"])
    except UserError:  # They do not list its stretches.
        return None
    if not (used[name] or division.held_out.tokens):  # All of it is unseen.
        return None
    if config.seed != old.seed:
        return division, None
    start = Position(**source["start"])
    fills_epoch_at = parent.run.record()["fills_epoch_at"]
    sequences = sequences_of(old.data, mixture, name, store, division, start, fills_epoch_at)
    seed, epoch, turn = position = sequences.position(used[name])
    was = cut_of(mixture.timeline.at(parent.step).seq_len, masked=old.data.mask_rate is not None)
    now = cut_of(config.data.seq_len, masked=config.data.mask_rate is not None)
    is_same_text = config.eval.holdout or not division.held_out.tokens
    is_cut_alike = is_same_text and was == now and old.data.sources[name].fim == fim
    return division, position if is_cut_alike else Position(seed, epoch + bool(turn))


def _check_overlaps(
    stores: dict[str, TokenStore], divisions: dict[str, Division], kept: dict[str, Recorded]
) -> None:
    """Sources may share text if both know it by its content, or if they are divided alike."""
    if len(stores) == 1 or all(is_by_content(each.settings) for each in divisions.values()):
        return
    for pair, file in shared_files(stores).items():
        one, other = ((stores[name].fingerprint, divisions[name].settings) for name in pair)
        if one == other or (is_by_content(one[1]) and is_by_content(other[1])):
            continue
        message = (
            f"the sources {pair[0]} and {pair[1]} overlap: both read {file}. What one holds out, "
            "the other would train on."
        )
        if not all(name in kept for name in pair):
            raise UserError(f"data.sources: {message} Give each file to one source.")
        log.warning("%s That flatters the held-out loss: go by eval.sets.", message)


def require_same_text(
    run: RunDir, step: int, config: Config, changed: dict[str, TokenStore]
) -> None:
    record, changes = run.record(), []
    for name, was in run.config().data.sources.items():
        if _was_read(config, name, step) and (now := config.data.sources[name].fim) != was.fim:
            changes.append(
                f"data.sources.{name}.fim: was {was.fim:g}, is now {now:g}.\n    Set it back. The "
                "same text can join as another source, with its own fim, by data.stages."
            )
    for name, store in changed.items():
        # One that is new, yet has a weight from the start, is refused with the config's changes.
        if _was_read(config, name, step) and (old := record["sources"].get(name)):
            changes.append(
                f"data.sources.{name}: the corpus was {old['fingerprint'][:6]} ({old['tokens']:,} "
                f"tokens), and {config.data.sources[name].path} is now {store.fingerprint[:6]} "
                f"({store.tokens:,} tokens).\n    Put the text back as it was, or start afresh in "
                "a new run_dir. New text can join as another source, by data.stages."
            )
    if changes:
        raise rewritten_history(run, step, changes)
