"""What a run starts from, and whether this config may start from it."""

from collections.abc import Mapping

from jaxpt.config.load import load
from jaxpt.config.model import ModelConfig
from jaxpt.config.resume import rewrites
from jaxpt.config.run import Config
from jaxpt.convert.pretrained import Pretrained
from jaxpt.corpus.store import TokenStore
from jaxpt.errors import UserError
from jaxpt.infer.stored import open_model
from jaxpt.optim.schedule import learning_rate
from jaxpt.runs.checkpoints import Checkpoints
from jaxpt.runs.folder import Past, RunDir, split_step
from jaxpt.system.console import log
from jaxpt.system.files import locate
from jaxpt.tokenizer import Tokenizer

# These give no weight another shape or meaning. The rotary ones are how a context is extended.
_FREE_AFTER_INIT = {"dropout", "init_std", "rope_theta", "rope_scaling"}


def find_past(config: Config) -> Past | None:
    """The checkpoint that this run would continue from. A change to its past is refused."""
    run = RunDir(locate(config.run_dir))
    if run.started and (steps := Checkpoints(run.checkpoints).steps()):
        past = Past(RunDir.open(run.path), steps[-1], is_branch=False)
    elif config.branch_from:
        past = _branch_point(config.branch_from)
    else:
        return None
    old = load(str(past.run.config_file))
    if changes := rewrites(old, config, past.step, branching=past.is_branch):
        raise _refusal(past, changes)
    if config.train.steps < past.step + past.is_branch:
        raise UserError(
            f"train.steps: {config.train.steps} is not past step {past.step}, which "
            f"{past.run.path} has reached. Raise it, or branch from an earlier step."
        )
    _explain_new_rates(old, config, past.step + 1)
    return past


def _branch_point(name: str) -> Past:
    folder, step = split_step(name)
    run = RunDir.open(folder)
    if step not in (steps := Checkpoints(run.checkpoints).steps()):
        raise UserError(
            f"branch_from: {name} is not a kept checkpoint. Write {run.checkpoints}/STEP "
            f"with one of these steps: {', '.join(map(str, steps)) or 'none yet'}."
        )
    return Past(run, step, is_branch=True)


def _refusal(past: Past, changes: list[str]) -> UserError:
    return UserError(
        f"{past.run.path} has trained to step {past.step}, and this would rewrite its past:\n"
        + "".join(f"  {change}\n" for change in changes)
        + "Undo that, or start a new run with another run_dir. With branch_from, a new run can "
        "go on from here under another schedule or learning rate."
    )


def _explain_new_rates(old: Config, new: Config, step: int) -> None:
    was, now = (learning_rate(step, c.optimizer.lr, c.schedule, c.train.steps) for c in (old, new))
    if old.train.steps != new.train.steps:
        log.info(
            "train.steps was %d and is now %d. The schedule is laid over the new length: "
            "step %d has a learning rate of %.3g rather than %.3g.",
            *(old.train.steps, new.train.steps, step, now, was),
        )


def require_same_inputs(
    past: Past, config: Config, tokenizer: Tokenizer, stores: Mapping[str, TokenStore]
) -> None:
    """The tokenizer, and each source that has been read from, must be what they were."""
    record = past.run.record()
    changes = []
    if tokenizer.fingerprint != record["tokenizer"]:
        was, now = record["tokenizer"][:6], tokenizer.fingerprint[:6]
        changes.append(f"tokenizer: was {was}, is now {now} ({tokenizer.name}).")
    stages = [w for start, w in config.data.weights_by_stage().items() if start <= past.step]
    for name, store in stores.items():
        old = record["sources"].get(name)
        if any(weights.get(name) for weights in stages) and old["fingerprint"] != store.fingerprint:
            changes.append(
                f"data.sources.{name}: the corpus was {old['fingerprint'][:6]} ({old['tokens']:,} "
                f"tokens), and {config.data.sources[name].path} is now {store.fingerprint[:6]} "
                f"({store.tokens:,} tokens)."
            )
    if changes:
        raise _refusal(past, changes)


def open_start(name: str, model: ModelConfig, tokenizer: Tokenizer) -> Pretrained:
    """The model that `init_from` names, if the config has its shape and its tokenizer."""
    start = open_model(name)
    free = _FREE_AFTER_INIT | ({"max_positions"} if model.positions == "rope" else set())
    theirs, ours = start.config.model_dump(exclude=free), model.model_dump(exclude=free)
    mistakes = [
        f"model.{key}: is {ours[key]}, but {name} has {theirs[key]}. Remove the key."
        for key in ours
        if ours[key] != theirs[key]
    ]
    if tokenizer.fingerprint != start.tokenizer.fingerprint:
        mistakes.append(f"tokenizer: {tokenizer.name} is not the one of {name}. Remove the key.")
    if mistakes:
        raise UserError("\n".join(mistakes))
    return start
