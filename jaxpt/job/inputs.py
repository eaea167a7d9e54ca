"""The tokenizer and the tokens of a run: made if need be, and checked against its past."""

from dataclasses import dataclass

from jaxpt.config.load import load
from jaxpt.config.run import Config
from jaxpt.corpus.sources import open_source, tokenizer_for
from jaxpt.data.batches import Batches
from jaxpt.data.objectives import TokenIds
from jaxpt.errors import UserError
from jaxpt.infer.model import prompt_ids, require_masks
from jaxpt.job.origin import require_same_inputs
from jaxpt.runs.folder import Past
from jaxpt.system.console import log
from jaxpt.system.files import is_local, locate, user_cache
from jaxpt.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    batches: Batches


def open_inputs(config: Config, past: Past | None) -> Inputs:
    run_dir = locate(config.run_dir)
    cache = user_cache() if is_local(run_dir) else run_dir / "cache"
    cache = locate(config.data.cache_dir) if config.data.cache_dir else cache

    if not (tokenizer := given_tokenizer(config, past)):
        sources = list(config.data.sources.values())
        tokenizer = tokenizer_for(sources, config.tokenizer.vocab_size or 0, cache)
    if past:  # Before the text is tokenized for nothing.
        require_same_inputs(past, config, tokenizer, {})
    stores = {
        name: open_source(source, tokenizer, cache) for name, source in config.data.sources.items()
    }
    if past:
        require_same_inputs(past, config, tokenizer, stores)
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


def given_tokenizer(config: Config, past: Past | None) -> Tokenizer | None:
    """The run's tokenizer, unless it has yet to be trained."""
    if not config.tokenizer.path:
        return past.run.load_tokenizer() if past else None
    try:
        return load_tokenizer(config.tokenizer.path, config.tokenizer.end_token)
    except UserError as error:
        if not past or load(str(past.run.config_file)).tokenizer != config.tokenizer:
            raise UserError(f"tokenizer.path: {error}") from None
        log.info("%s is not at hand, so the run's own copy is used.", config.tokenizer.path)
        return past.run.load_tokenizer()


def _check_masked_prompts(config: Config, tokenizer: Tokenizer) -> None:
    for prompt in filter(None, config.eval.prompts):
        try:
            require_masks(prompt, tokenizer)
        except UserError as error:
            raise UserError(f"eval.prompts: {error}") from None
        if len(prompt_ids(prompt, tokenizer, causal=False)) > config.data.seq_len:
            raise UserError(f"eval.prompts: {prompt!r} is longer than data.seq_len. Shorten it.")
