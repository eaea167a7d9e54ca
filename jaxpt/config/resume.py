"""Which keys may differ when a run continues, and which would rewrite its past."""

from typing import Any

from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten

# Paths and read options are free because the content behind them is compared by fingerprint.
_FREE = (
    "run_dir",
    "branch_from",
    "init_from",
    "tokenizer",
    "data.cache_dir",
    "data.sources",
    "data.stages",
    "train.steps",
    "train.micro_batch_size",
    "train.skip_steps",
    "spikes",
    "mesh",
    "compute",
    "checkpoint",
    "eval.every",
    "eval.max_tokens",
    "eval.prompts",
    "eval.sample_tokens",
    "log",
)
_FREE_IN_A_BRANCH = (
    "schedule",
    "train.z_loss",
    *(f"optimizer.{key}" for key in ("lr", "beta1", "beta2", "eps", "clip")),
    *(f"optimizer.{key}" for key in ("weight_decay", "weight_decay_on")),
)


def rewrites(old: Config, new: Config, step: int, *, branching: bool) -> list[str]:
    """Each difference that contradicts what the run did up to `step`, with both values."""
    free = _FREE + _FREE_IN_A_BRANCH if branching else _FREE
    was, now = _past(old, step, free), _past(new, step, free)
    if old.tokenizer.vocab_size and new.tokenizer.vocab_size:
        was["tokenizer.vocab_size"] = old.tokenizer.vocab_size
        now["tokenizer.vocab_size"] = new.tokenizer.vocab_size
    if not branching and new.init_from:
        was["init_from"], now["init_from"] = old.init_from, new.init_from
    return [
        f"{key}: was {was.get(key)}, is now {now.get(key)}."
        for key in was | now
        if was.get(key) != now.get(key)
    ]


def _past(config: Config, step: int, free: tuple[str, ...]) -> dict[str, Any]:
    keys = flatten(config.model_dump(mode="json"))
    sections = tuple(f"{name}." for name in free)
    past = {key: value for key, value in keys.items() if not f"{key}.".startswith(sections)}
    for start, weights in config.data.weights_by_stage().items():
        if start <= step:
            name = "data.sources (weights)" if start == 1 else f"data.stages (at step {start})"
            past[name] = {source: weight for source, weight in weights.items() if weight}
    past["train.skip_steps"] = sorted({n for n in config.train.skip_steps if n <= step})
    return past
