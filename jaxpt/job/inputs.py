"""The tokenizer and the tokens of a run: made if need be, and checked against what it has seen."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from upath import UPath

from jaxpt.config.resume import afresh, typed
from jaxpt.config.run import Config
from jaxpt.config.timeline import Timeline
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batches import Batches
from jaxpt.data.objectives import TokenIds
from jaxpt.errors import UserError
from jaxpt.infer.model import prompt_ids, require_masks
from jaxpt.infer.stored import find_model
from jaxpt.runs.folder import RunDir
from jaxpt.runs.migrate import FORMAT_VERSION
from jaxpt.system.files import is_local, locate, user_cache
from jaxpt.tokenizer import Tokenizer, load_tokenizer
from jaxpt.tokenizer.additions import with_tokens

# These give no weight another shape or meaning. The rotary ones are how a context is extended.
_FREE_AFTER_INIT: dict[str, Any] = dict.fromkeys(
    ["dropout", "init", "init_std", "rope_theta", "rope_scaling", "window"], True
) | {"experts": {"balance", "z_loss"}}


class Shared(NamedTuple):
    """What the first host hands to the others, so that it alone asks a bucket or the Hub."""

    tokenizer: Tokenizer
    stores: dict[str, TokenStore]


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    batches: Batches
    run_format: int

    def shared(self) -> Shared:
        stores = {name: rows.store for name, rows in self.batches.sources.items()}
        return Shared(self.tokenizer, remote_only(stores))

    def record(self) -> dict[str, Any]:
        """What run.json must hold for a later start to see the same batches."""
        sources = {
            name: {"fingerprint": rows.store.fingerprint, "tokens": rows.store.tokens}
            for name, rows in self.batches.sources.items()
        }
        tokenizer = self.tokenizer.fingerprint
        return {"format_version": self.run_format, "tokenizer": tokenizer, "sources": sources}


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
    """In the format of the run `earlier`. If `compare`, with its tokenizer and its text so far."""
    run_format = earlier.format_version if earlier else FORMAT_VERSION
    init_from = None if earlier or shared else config.init_from
    earlier = earlier if compare else None
    cache = token_cache(config)

    tokenizer, stores = shared or (given_tokenizer(config, earlier), {})
    if not tokenizer:
        sources = list(config.data.sources.values())
        tokenizer = tokenizer_for(
            sources, config.tokenizer.vocab_size or 0, cache, run_format=run_format
        )
        tokenizer = with_added_tokens(tokenizer, config)
    if earlier:  # Before the text is tokenized for nothing.
        _require_same(earlier, step, config, tokenizer, {})
    if init_from:
        _require_same_model(init_from, config, tokenizer)
    stores = {
        name: stores.get(name) or open_source(source, tokenizer, cache, run_format=run_format)
        for name, source in config.data.sources.items()
    }
    if earlier:
        _require_same(earlier, step, config, tokenizer, stores)
    batches = Batches(
        config.data,
        stores,
        TokenIds(*(getattr(tokenizer, name) for name in TokenIds._fields)),
        batch_size=config.train.batch_size,
        holdout=config.eval.holdout,
        seed=config.seed,
        run_format=run_format,
        timeline=timeline or Timeline.of(config.data, config.train.batch_size),
    )
    if not config.model.causal:
        _check_masked_prompts(config, tokenizer)
    return Inputs(tokenizer, batches, run_format)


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
    return loaded and with_added_tokens(loaded, config)


def with_added_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    try:
        return with_tokens(tokenizer, config.tokenizer.add_tokens)
    except UserError as error:
        raise UserError(f"tokenizer.add_tokens: {error}") from None


def _require_same(
    run: RunDir, step: int, config: Config, tokenizer: Tokenizer, stores: dict[str, TokenStore]
) -> None:
    record, changes = run.record(), []
    anew = afresh(config, branching=run.path != locate(config.run_dir))
    if tokenizer.fingerprint != record["tokenizer"]:
        own = typed({"tokenizer": str(run.tokenizer)})
        changes.append(
            f"tokenizer: was {record['tokenizer'][:6]}, is now {tokenizer.fingerprint[:6]} "
            f"({tokenizer.name}).\n    To go on as before, add: {own}\n    {anew}"
        )
    stages = [w for start, w in config.data.weights_by_stage().items() if start <= step]
    for name, store in stores.items():
        old = record["sources"].get(name)
        if any(weights.get(name) for weights in stages) and old["fingerprint"] != store.fingerprint:
            changes.append(
                f"data.sources.{name}: the corpus was {old['fingerprint'][:6]} ({old['tokens']:,} "
                f"tokens), and {config.data.sources[name].path} is now {store.fingerprint[:6]} "
                f"({store.tokens:,} tokens).\n    To go on as before, put the text back as it was. "
                f"New text can join as another source, by data.stages.\n    {anew}"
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
