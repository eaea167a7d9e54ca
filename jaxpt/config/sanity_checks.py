"""Settings that are valid, yet would not do what they seem to say.

These are no part of the schema, because a run that was started with one must still open.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from jaxpt.config.draft import Draft
from jaxpt.config.run import Config
from jaxpt.config.yaml_file import flatten
from jaxpt.families import FAMILIES
from jaxpt.system.console import log
from jaxpt.system.files import locate

_NAMES_A_PLACE = ("_dir", "_from", ".path", ".wandb")
_VARIABLE = re.compile(r"(\$\{[^}]*\}?|\$\([^)]*\)?|\$[A-Z_]\w+)[^/]*")


def unexpanded_variables(draft: Draft) -> Iterator[str]:
    """`$HOME` or `${optimizer.lr}` in a path, unless something really has that name."""
    for key, value in flatten(draft.keys).items():
        found = key.endswith(_NAMES_A_PLACE) and _VARIABLE.search(str(value))
        if found and not _exists(found.string[: found.end()]):
            yield draft.mistake(
                tuple(key.split(".")),
                f"jaxpt does not expand {found[1]}. Write its value out, or give {key}=... on the "
                "command line, where the shell expands its own variables.",
            )


def _exists(name: str) -> bool:
    with suppress(Exception):  # Whatever a bucket's client raises for such a name.
        return locate(name).exists()
    return False


def ineffective(config: Config, draft: Draft) -> Iterator[str]:
    """Mistakes in a new run. One that has begun with them goes on."""
    yield from _lost_decay(config, draft)
    yield from _replaced_in_every_layer(config, draft)


def _lost_decay(config: Config, draft: Draft) -> Iterator[str]:
    """A decay that is over before it starts, so that the rest of the run learns next to nothing."""
    if not (steps := config.train.steps):
        return
    end, warmup = config.schedule.end(steps), config.schedule.warmup(steps)
    if end <= warmup < steps:
        yield draft.mistake(
            ("schedule", "decay_end"),
            f"step {end} is within the {warmup} steps of warm-up, so the rate would drop from its "
            f"peak straight to min_lr. Use a step after {warmup}, or a shorter warm-up.",
        )


def _replaced_in_every_layer(config: Config, draft: Draft) -> Iterator[str]:
    """Keys of the model that were chosen, though its pattern leaves no layer to inherit them."""
    model = config.model
    defaults = {"rope_theta": 10_000.0} | FAMILIES[model.family].preset
    for key in ("window", "rope_theta", "rope_scaling"):
        value = getattr(model, key)
        is_inherited = (config.init_from or config.branch_from) and (
            "model",
            key,
        ) not in draft.places
        is_chosen = value and value != defaults.get(key) and not is_inherited
        if is_chosen and all(getattr(spec, key) != value for spec in model.layer_specs):
            yield draft.mistake(
                ("model", key),
                "no layer would use it, since each layer of model.pattern has its own. "
                "Remove it, or set it there.",
            )


def with_room_to_learn(config: Config, earlier: Callable[[], Config | None]) -> Config:
    """A recipe that is shortened to less than its warm-up gets the warm-up of a run that short.

    A few steps only try a recipe out, and a run that has begun keeps the warm-up that it has.
    """
    steps, schedule = config.train.steps or 0, config.schedule
    shorter = schedule.model_copy(update={"warmup_steps": "auto"})
    if not shorter.warmup(steps) or schedule.warmup(steps) <= steps:
        return config
    if (run := earlier()) and run.schedule.warmup_steps != "auto":
        return config
    log.info(
        "The run has %d steps, so its warm-up takes %d and not %d.",
        *(steps, shorter.warmup(steps), schedule.warmup(steps)),
    )
    return config.model_copy(update={"schedule": shorter})


def cut_short(config: Config) -> Iterator[str]:
    """What the run is too short for. That is as meant when a long recipe is only tried out."""
    if not (steps := config.train.steps):
        return  # The config is checked again once its budget has been turned into steps.
    schedule = config.schedule
    warmup, end = schedule.warmup(steps), schedule.end(steps)
    if warmup > steps:
        yield (
            f"schedule.warmup_steps ({warmup}) is above train.steps ({steps}), so the rate rises "
            f"only to {config.optimizer.lr * steps / warmup:.3g}. For a new run of this length, "
            "set schedule.warmup_steps=auto."
        )
    elif 0 <= end - warmup < schedule.decay_length(steps):
        yield (
            f"schedule.decay_steps ({schedule.decay_steps}) reaches into the warm-up, so the decay "
            f"takes {end - warmup} steps."
        )
    for key, named in {
        "data.stages": [stage.start_step for stage in config.data.stages],
        "train.skip_steps": config.train.skip_steps,
        "log.profile_steps": (config.log.profile_steps or ())[:1],
    }.items():
        if late := [step for step in named if step > steps]:
            yield f"{key} names step {late[0]}, but the run ends at train.steps ({steps})."
