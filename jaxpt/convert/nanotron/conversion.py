"""From a nanotron YAML file to a jaxpt config that trains the same thing."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from upath import UPath

from jaxpt.config.run import Config
from jaxpt.config.section import Count, Name, NonNegative, Positive, Share, Whole
from jaxpt.convert.nanotron.keys import NanotronKeys
from jaxpt.convert.nanotron.model import MODEL, convert_model, weight_names
from jaxpt.errors import UserError

_STAND_IN = "builtin:python"
_RATE = "optimizer.learning_rate_scheduler."
_ADAM = "optimizer.optimizer_factory."


@dataclass(frozen=True)
class Conversion:
    config: dict[str, Any]
    left_out: dict[str, list[str]]  # The keys that have no counterpart, by why.


def convert_nanotron(path: UPath) -> Conversion:
    """Convert a file, or raise one UserError that names everything unsupported in it."""
    keys = NanotronKeys(path)
    model = convert_model(keys)
    steps = keys.take("tokens.train_steps", Count)
    config = {
        "run_dir": f"runs/{_run_name(keys)}",
        "seed": keys.take("general.seed", Whole, 42),
        "tokenizer": {"path": keys.take("tokenizer.tokenizer_name_or_path", Name)},
        "model": model,
        "data": {
            "seq_len": keys.take("tokens.sequence_length", Count),
            "mask_documents": keys.take(MODEL + "_use_doc_masking", bool, False),
            **_sources_and_stages(keys),
        },
        "train": {"steps": steps, "batch_size": _batch_size(keys), "z_loss": _z_loss(keys)},
        "optimizer": _optimizer(keys, model),
        "schedule": _schedule(keys, steps),
        "compute": {"dtype": keys.choose("model.dtype", bfloat16="auto", float32="float32")},
        "checkpoint": {"every": keys.take("checkpoints.checkpoint_interval", Count, 1000)},
        "eval": {"holdout": 0},
        "log": {"every": keys.take("logging.iteration_step_info_interval", Count, 1)},
    }
    _refuse_a_start_from_elsewhere(keys)
    left_out = keys.account()
    try:
        Config.model_validate(config)
    except ValidationError as error:
        raise UserError("\n".join(_describe(path, found) for found in error.errors())) from None
    return Conversion(config, left_out)


def _describe(path: UPath, mistake: Any) -> str:
    key = ".".join(map(str, mistake["loc"]))
    return f"{path}: converts to an invalid {key}: {mistake['msg'].removeprefix('Value error, ')}"


def _run_name(keys: NanotronKeys) -> str:
    # nanotron fills in the date and the job, but here the same name must find the same run.
    name = re.sub(r"%date|%jobid", "", str(keys.take("general.run", str | int, "")))
    return re.sub(r"[^\w.-]+", "-", name).strip("_.-") or "nanotron"


def _batch_size(keys: NanotronKeys) -> int:
    rows = keys.take("tokens.micro_batch_size", Count)
    passes = keys.take("tokens.batch_accumulation_per_replica", Count)
    return rows * passes * keys.take("parallelism.dp", Count)


def _z_loss(keys: NanotronKeys) -> float:
    if not keys.take(MODEL + "z_loss_enabled", bool, False):
        return 0.0
    return keys.take(MODEL + "z_loss_coefficient", NonNegative, 1e-4)


def _sources_and_stages(keys: NanotronKeys) -> dict[str, Any]:
    mixtures = {}
    for index in range(len(keys.peek("data_stages")) if keys.peek("data_stages.0") else 1):
        stage = f"data_stages.{index}."
        if (start := keys.take(stage + "start_training_step", Count)) in mixtures:
            keys.refuse(stage + "start_training_step", f"two stages start at step {start}.")
        mixtures[start] = _mixture(keys, stage + "data.dataset")
    if (first := mixtures.pop(1, None)) is None:
        keys.refuse("data_stages.0.start_training_step", "no stage starts at step 1.")
        return {}
    names = _names([*first, *(folder for later in mixtures.values() for folder in later)])
    return {
        "sources": {
            name: {"path": folder, "weight": first.get(folder, 0.0)}
            | ({} if folder == _STAND_IN else {"format": "datatrove"})
            for folder, name in names.items()
        },
        "stages": [
            {"start_step": start, "weights": {names[f]: weight for f, weight in later.items()}}
            for start, later in sorted(mixtures.items())
        ],
    }


def _mixture(keys: NanotronKeys, dataset: str) -> dict[str, float]:
    """The weight of each folder in one stage."""
    if keys.peek(dataset) is None:
        return {_STAND_IN: 1.0}
    if keys.peek(f"{dataset}.dataset_folder") is None:
        keys.refuse(dataset, "a Hub data set is not supported. Give it a dataset_folder.")
        return {}
    folders = keys.take(f"{dataset}.dataset_folder", Name | list[Name] | dict[Name, NonNegative])
    if isinstance(folders, dict):
        weights = list(folders.values())
    else:
        folders = [folders] if isinstance(folders, str) else folders
        weights = keys.take(f"{dataset}.dataset_weights", list[NonNegative], [1.0] * len(folders))
    if len(weights) != len(folders):
        problem = f"has {len(weights)} weights for {len(folders)} folders."
        keys.refuse(f"{dataset}.dataset_weights", problem)
    mixture: dict[str, float] = {}
    for folder, weight in zip((folder.rstrip("/") for folder in folders), weights, strict=False):
        mixture[folder] = mixture.get(folder, 0.0) + weight
    return mixture


def _names(folders: list[str]) -> dict[str, str]:
    """A name for each folder: the last part of its path that tells it from the others."""
    parts = {folder: folder.split("/") for folder in folders}
    names: dict[str, str] = {}
    for folder, own in parts.items():
        shared = {part for other in parts if other != folder for part in parts[other]}
        telling = next((part for part in reversed(own) if part not in shared), own[-1])
        name = re.sub(r"[^\w-]+", "-", telling).strip("-") or "source"  # A dot would nest in KEY=.
        while name in names.values():
            name += "-2"
        names[folder] = name
    return names


def _optimizer(keys: NanotronKeys, model: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": keys.choose(_ADAM + "name", adamw="adamw"),
        "lr": keys.take(_RATE + "learning_rate", Positive),
        "beta1": keys.take(_ADAM + "adam_beta1", Share, 0.9),
        "beta2": keys.take(_ADAM + "adam_beta2", Share, 0.95),
        "eps": keys.take(_ADAM + "adam_eps", Positive, 1e-8),
        "weight_decay": keys.take("optimizer.weight_decay", NonNegative),
        "weight_decay_on": _decayed_kinds(keys, model),
        "clip": keys.take("optimizer.clip_grad", Positive, None),
    }


def _decayed_kinds(keys: NanotronKeys, model: dict[str, Any]) -> list[str]:
    """nanotron decays every weight whose name no pattern matches."""
    key = "optimizer.weight_decay_exclude_named_params"
    patterns = keys.take(key, list[re.Pattern[str]], [])
    decayed = []
    for kind, names in weight_names(model).items():
        spared = [name for name in names if any(pattern.match(name) for pattern in patterns)]
        if not spared:
            decayed.append(kind)
        elif other := next((name for name in names if name not in spared), None):
            keys.refuse(key, f"sparing {spared[0]} but not {other} is not supported.")
    return decayed


def _schedule(keys: NanotronKeys, steps: int) -> dict[str, Any]:
    held = keys.take(_RATE + "lr_warmup_steps", Whole, 0)
    style = keys.choose(_RATE + "lr_warmup_style", linear="linear", constant="constant")
    warmup = held if style == "linear" else 0
    if keys.peek(_RATE + "min_decay_lr") is None:  # nanotron then decays to the peak itself.
        return {"warmup_steps": warmup, "decay": "constant"}
    if (start := keys.take(_RATE + "lr_decay_starting_step", Whole, held)) < held:
        keys.refuse(_RATE + "lr_decay_starting_step", "a decay within warm-up is not supported.")
    # nanotron's default length takes no account of a later start.
    length = keys.take(_RATE + "lr_decay_steps", Whole, max(steps - held, 0))
    if length == 0 and (held == 0 or start >= steps):
        return {"warmup_steps": warmup, "decay": "constant"}
    shapes = {shape: shape for shape in ("linear", "cosine", "1-sqrt")}
    return {
        "warmup_steps": warmup,
        "decay": keys.choose(_RATE + "lr_decay_style", **shapes),
        "decay_steps": length,
        "decay_end": start + length,
        "min_lr": keys.take(_RATE + "min_decay_lr", NonNegative),
    }


def _refuse_a_start_from_elsewhere(keys: NanotronKeys) -> None:
    key = "checkpoints.resume_checkpoint_path"
    own = (None, keys.peek("checkpoints.checkpoints_path"), keys.peek("s3_upload.upload_s3_path"))
    if keys.peek(key) not in own:
        keys.refuse(
            key, "a nanotron checkpoint cannot be read; init_from takes a Hugging Face one."
        )
