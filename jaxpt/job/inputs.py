"""The tokenizer and the tokens of a run: made if need be, and checked against what it has seen."""

from dataclasses import dataclass

from jaxpt.config.load import load
from jaxpt.config.run import Config
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.corpus.store import TokenStore
from jaxpt.data.batches import Batches
from jaxpt.data.objectives import TokenIds
from jaxpt.errors import UserError
from jaxpt.infer.model import prompt_ids, require_masks
from jaxpt.runs.folder import RunDir
from jaxpt.system.console import log
from jaxpt.system.files import is_local, locate, user_cache
from jaxpt.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    batches: Batches


def open_inputs(config: Config, earlier: RunDir | None = None, step: int = 0) -> Inputs:
    """The tokenizer, and the text up to `step`, must be those of the run `earlier`."""
    run_dir = locate(config.run_dir)
    cache = user_cache() if is_local(run_dir) else run_dir / "cache"
    cache = locate(config.data.cache_dir) if config.data.cache_dir else cache

    if not (tokenizer := given_tokenizer(config, earlier)):
        sources = list(config.data.sources.values())
        tokenizer = tokenizer_for(sources, config.tokenizer.vocab_size or 0, cache)
    if earlier:  # Before the text is tokenized for nothing.
        _require_same(earlier, step, config, tokenizer, {})
    stores = {
        name: open_source(source, tokenizer, cache) for name, source in config.data.sources.items()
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
    )
    if not config.model.causal:
        _check_masked_prompts(config, tokenizer)
    return Inputs(tokenizer, batches)


def given_tokenizer(config: Config, earlier: RunDir | None) -> Tokenizer | None:
    """The run's tokenizer, unless it has yet to be trained."""
    if not config.tokenizer.path:
        return earlier.load_tokenizer() if earlier else None
    try:
        return load_tokenizer(config.tokenizer.path, config.tokenizer.end_token)
    except UserError as error:
        if not earlier or load(str(earlier.config_file)).tokenizer != config.tokenizer:
            raise UserError(f"tokenizer.path: {error}") from None
        log.info("%s is not at hand, so the run's own copy is used.", config.tokenizer.path)
        return earlier.load_tokenizer()


def _require_same(
    run: RunDir, step: int, config: Config, tokenizer: Tokenizer, stores: dict[str, TokenStore]
) -> None:
    record, changes = run.record(), []
    if tokenizer.fingerprint != record["tokenizer"]:
        was, now = record["tokenizer"][:6], tokenizer.fingerprint[:6]
        changes.append(f"tokenizer: was {was}, is now {now} ({tokenizer.name}).")
    stages = [w for start, w in config.data.weights_by_stage().items() if start <= step]
    for name, store in stores.items():
        old = record["sources"].get(name)
        if any(weights.get(name) for weights in stages) and old["fingerprint"] != store.fingerprint:
            changes.append(
                f"data.sources.{name}: the corpus was {old['fingerprint'][:6]} ({old['tokens']:,} "
                f"tokens), and {config.data.sources[name].path} is now {store.fingerprint[:6]} "
                f"({store.tokens:,} tokens)."
            )
    if changes:
        raise rewritten_history(run, step, changes)


def rewritten_history(run: RunDir, step: int, changes: list[str]) -> UserError:
    return UserError(
        f"{run.path} has trained to step {step}, and this would rewrite its past:\n"
        + "".join(f"  {change}\n" for change in changes)
        + "Undo that, or start a new run with another run_dir. With branch_from, a new run can "
        "go on from here under another schedule or learning rate."
    )


def _check_masked_prompts(config: Config, tokenizer: Tokenizer) -> None:
    for prompt in filter(None, config.eval.prompts):
        try:
            require_masks(prompt, tokenizer)
        except UserError as error:
            raise UserError(f"eval.prompts: {error}") from None
        if len(prompt_ids(prompt, tokenizer, causal=False)) > config.data.seq_len:
            raise UserError(f"eval.prompts: {prompt!r} is longer than data.seq_len. Shorten it.")
