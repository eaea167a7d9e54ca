"""From a nanotron YAML file to a jaxpt config that trains the same thing.

Every key of the file is accounted for: it is carried over, left out with a reason, or refused.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError
from upath import UPath

from jaxpt.config.model import MAX_LAYERS, is_nth, shortest_pattern
from jaxpt.config.run import Config
from jaxpt.config.section import Count, Name, NonNegative, Positive, Share, Whole
from jaxpt.config.yaml_file import config_text, parse_yaml
from jaxpt.convert.hf_config import ACTIVATION_ALIASES
from jaxpt.errors import UserError

_MODEL = "model.model_config."
_MOE = _MODEL + "moe_config."
_STAND_IN = "builtin:python"
_RATE = "optimizer.learning_rate_scheduler."
_ADAM = "optimizer.optimizer_factory."

# The first of these keys that a model has gives it the family that can export it.
_FAMILY_WITH = {"experts": "mixtral", "pattern": "smollm3", "bias": "qwen2", "window": "mistral"}

# Why a key is left out, and the patterns of such keys. None changes what is learned.
_LEFT_OUT = {
    "jaxpt arranges the devices that it finds; see mesh and compute.remat": (
        "parallelism.* model.ddp_bucket_cap_mb *.pretraining_tp optimizer.zero_stage"
    ),
    "jaxpt picks its own kernels": (
        "*._attn_implementation *._fused_* *._use_qkv_packed *.ring_attn_* *.torch_adam_is_fused "
        "*.token_dispatcher_type"
    ),
    "jaxpt always accumulates in float32": "optimizer.accumulate_grad_in_fp32",
    "it comes from the tokenizer": (
        "*.vocab_size *_token_id *.make_vocab_size_divisible_by tokenizer.tokenizer_max_length"
    ),
    "nanotron's training does not use it": "*.initializer_range *.use_cache",
    "it only reorders the rows of weights that start random": "*.rope_interleaved",
    "z_loss_enabled is off": "*.z_loss_coefficient",
    "enable_shared_expert is off": "*.shared_expert_intermediate_size",
    "it asks for random tokens, so builtin:python stands in": "data_stages.*.data.dataset",
    "the rate has no decay": "*.lr_decay_* *.min_decay_lr",
    "the token files say it themselves": "*.token_size_in_bytes *.dataset.tokenizer_name",
    "one seed, the run's, orders the data": "data_stages.*.seed",
    "jaxpt has its own loader, which reads dataset_folder in place": (
        "*.num_loading_workers *.dataset_read_path *.shuffle_files *.skip_in_stream "
        "*.use_old_brrr_dataloader *.pad_samples_to_global_batch_size"
    ),
    "jaxpt keeps the newest few checkpoints in run_dir, and resumes from them; see checkpoint": (
        "checkpoints.* s3_upload"
    ),
    "it only labels or debugs the run": "general.* data_stages.*.name",
    "jaxpt logs and profiles in its own way; see log": (
        "logging.* metrics_logging profiler *.log_attn_probs"
    ),
    "nanotron holds no data out; to do so here, set eval.holdout": (
        "tokens.val_check_interval tokens.limit_*_batches"
    ),
    "to run benchmarks here, set eval.tasks": "lighteval",
}

# What jaxpt lacks, by the key that asks for it, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[str, *tuple[Any, ...]]] = {
    "*.flex_attention_mask": ("a FlexAttention mask",),
    "*.attention_bias": ("a bias in nanotron's Llama", False),
    "*.rope_scaling": ("nanotron's rotary scaling",),
    "*.rope_seq_len_interpolation_factor": ("interpolating positions", 1),
    "*.init_method.scaling_method": ("any scaling but NUM_LAYERS", "NUM_LAYERS"),
    "*.init_method.use_mup": ("muP",),
    "*.init_method.path": ("a nanotron checkpoint (init_from takes a Hugging Face one)",),
    "*.dataset_max_tokens": ("a cap on a source's tokens",),
    "*.return_positions": ("scoring the first token of each document", True),
    "data_stages.*.sequence_length": ("a sequence length for one stage",),
    "tokenizer.tokenizer_revision": ("a revision (download it, and name the folder)", "main"),
}


@dataclass(frozen=True)
class Conversion:
    config: dict[str, Any]
    left_out: dict[str, list[str]]  # The keys that have no counterpart, by why.


def convert_nanotron(path: UPath) -> Conversion:
    """Convert a file, or raise one UserError that names everything unsupported in it."""
    keys = _Keys(path)
    model = _model(keys)
    steps = keys.take("tokens.train_steps", Count)
    config = {
        "run_dir": f"runs/{_run_name(keys)}",
        "seed": keys.take("general.seed", Whole, 42),
        "tokenizer": {"path": keys.take("tokenizer.tokenizer_name_or_path", Name)},
        "model": model,
        "data": {
            "seq_len": keys.take("tokens.sequence_length", Count),
            "mask_documents": keys.take(_MODEL + "_use_doc_masking", bool, False),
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
    if keys.peek("parallelism.pp") not in (None, 1):
        config["mesh"] = {"pipeline": keys.take("parallelism.pp", Count)}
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


class _Keys:
    """A nanotron file. Keys are dotted paths, and the file remembers which were taken."""

    def __init__(self, path: UPath):
        parsed = parse_yaml(config_text(path), str(path), duplicate_keys=True)
        self._path, self._root = path, parsed.value
        self._lines = {".".join(key): line for key, line in parsed.lines.items()}
        self._taken: set[str] = set()
        self._refusals: list[tuple[int, str]] = []
        if self.peek("model.model_config") is None:
            raise UserError(f"{path}: not a nanotron config: it has no model.model_config.")

    def peek(self, key: str) -> Any:
        """A key's value, or None if it is absent. The key is not taken."""
        value = self._root
        for name in key.split("."):
            value = _children(value).get(name)
        return value

    def take(self, key: str, kind: Any, default: Any = ...) -> Any:
        """A value of the type `kind`. An absent or null one is `default`, if there is one."""
        self._taken.add(key)
        if (value := self.peek(key)) is None:
            if default is ...:
                raise UserError(f"{self._place(key)}: missing. nanotron needs it too; add it.")
            return default
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
            raise UserError(f"{self._place(key)}: {problem}. It is {value!r:.60}.") from None

    def choose(self, key: str, **ours: str) -> str:
        """Our name for one of nanotron's choices. The first is nanotron's default."""
        default = next(iter(ours))
        if (theirs := self.take(key, str, default)).lower() not in ours:
            self.refuse(key, f"{theirs} is not supported, only {', '.join(ours)}.")
        return ours.get(theirs.lower(), ours[default])

    def refuse(self, key: str, message: str) -> None:
        self._taken.add(key)
        self._refusals.append((self._line(key), f"{self._place(key)}: {message}"))

    def account(self) -> dict[str, list[str]]:
        """The keys that were not taken, by why. Raises if any of them would change the run."""
        left_out: dict[str, list[str]] = {}
        for key, why in self._remaining(self._root, ""):
            left_out.setdefault(why, []).append(key)
        if self._refusals:
            lines = [message for _, message in sorted(self._refusals)]
            advice = "To convert the rest, which then trains something else, change these keys."
            raise UserError("\n".join([*lines, advice]))
        return left_out

    def _remaining(self, parent: Any, prefix: str) -> Iterator[tuple[str, str]]:
        for name, value in _children(parent).items():
            if (key := prefix + name) in self._taken:
                continue
            if rule := next((r for p, r in _UNSUPPORTED.items() if fnmatchcase(key, p)), None):
                if value is None or value in rule[1:]:
                    yield key, "it asks for nothing that jaxpt does not do anyway"
                else:
                    self.refuse(key, f"{rule[0]} is not supported.")
            elif (why := _why_left_out(key)) and not (value and key.endswith(".dataset")):
                yield key, why
            elif isinstance(value, dict) or key == "data_stages":
                yield from self._remaining(value, f"{key}.")
            elif value is None:
                yield key, "it is not set"
            else:
                self.refuse(key, "unknown key, so its effect cannot be carried over.")

    def _line(self, key: str) -> int:
        while key and key not in self._lines:
            key = key.rpartition(".")[0]
        return self._lines.get(key, 1)

    def _place(self, key: str) -> str:
        return f"{self._path}:{self._line(key)}: {key}"


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {str(name): child for name, child in value.items()}
    return {str(i): child for i, child in enumerate(value)} if isinstance(value, list) else {}


def _why_left_out(key: str) -> str | None:
    for why, patterns in _LEFT_OUT.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return why
    return None


def _model(keys: _Keys) -> dict[str, Any]:
    # Without its options, nanotron's Qwen2 is a Llama.
    for key in ("is_llama_config", "is_qwen2_config"):
        keys.take(_MODEL + key, bool, False)
    if keys.peek(_MODEL + "is_starcoder2_config"):
        keys.refuse(_MODEL + "is_starcoder2_config", "StarCoder2 is not supported.")
    layers = keys.take(_MODEL + "num_hidden_layers", Count, 32)
    heads = keys.take(_MODEL + "num_attention_heads", Count, 32)
    is_random = not any(keys.peek(f"model.init_method.{key}") for key in ("use_mup", "path"))
    activations = {name: name for name in ("silu", "gelu", "relu", "relu2")} | ACTIVATION_ALIASES
    options = _options(keys, min(layers, MAX_LAYERS))
    return {
        "family": next((family for key, family in _FAMILY_WITH.items() if key in options), "llama"),
        "layers": layers,
        "width": keys.take(_MODEL + "hidden_size", Count, 4096),
        "heads": heads,
        "kv_heads": keys.take(_MODEL + "num_key_value_heads", Count, heads),
        "mlp_width": keys.take(_MODEL + "intermediate_size", Count, 11008),
        "activation": keys.choose(_MODEL + "hidden_act", **activations),
        "norm_eps": keys.take(_MODEL + "rms_norm_eps", Positive, 1e-6),
        "rope_theta": keys.take(_MODEL + "rope_theta", Positive, 10_000.0),
        "max_positions": keys.take(_MODEL + "max_position_embeddings", Count, 2048),
        "tie_embeddings": keys.take(_MODEL + "tie_word_embeddings", bool, False),
        "init_std": keys.take("model.init_method.std", Positive, ... if is_random else None),
        **options,
    }


def _options(keys: _Keys, layers: int) -> dict[str, Any]:
    """What a Llama does not have."""
    is_qwen2 = keys.peek(_MODEL + "is_qwen2_config")
    experts = None if keys.peek(_MODEL + "moe_config") is None else _experts(keys)
    sparse = keys.take(_MOE + "layers", list[int], [-1])
    interval = keys.take(_MODEL + "no_rope_layer", Count, None)

    def own(n: int) -> dict[str, None]:
        lacks = {"rope_theta": is_nth(n, interval), "experts": sparse != [-1] and n not in sparse}
        return {key: None for key in lacks if lacks[key]}

    pattern = [own(n) for n in range(layers)]
    options = {
        "bias": is_qwen2 and keys.take(_MODEL + "attention_bias", bool, False) and "qkv",
        "window": keys.take(_MODEL + "sliding_window_size", Count, None),
        "experts": experts,
        "pattern": any(pattern) and shortest_pattern(pattern),
    }
    return {key: value for key, value in options.items() if value}


def _experts(keys: _Keys) -> dict[str, Any]:
    active = keys.take(_MOE + "top_k", Count, 2)
    experts = {
        "count": keys.take(_MOE + "num_experts", Count, 8),
        "active": active,
        "mlp_width": keys.take(_MOE + "moe_intermediate_size", Count, 1408),
        "renormalize": False,
        "balance": keys.take(_MOE + "router_aux_loss_coef", NonNegative, 0.01),
    }
    if not keys.take(_MOE + "enable_shared_expert", bool, False):
        return experts
    width = keys.take(_MOE + "shared_expert_intermediate_size", Count, 5632)
    return experts | {"shared_width": width, "shared_gate": True}


def _run_name(keys: _Keys) -> str:
    # nanotron fills in the date and the job, but here the same name must find the same run.
    name = re.sub(r"%date|%jobid", "", str(keys.take("general.run", str | int, "")))
    return re.sub(r"[^\w.-]+", "-", name).strip("_.-") or "nanotron"


def _batch_size(keys: _Keys) -> int:
    sequences = keys.take("tokens.micro_batch_size", Count)
    micro_batches = keys.take("tokens.batch_accumulation_per_replica", Count)
    return sequences * micro_batches * keys.take("parallelism.dp", Count)


def _z_loss(keys: _Keys) -> float:
    if not keys.take(_MODEL + "z_loss_enabled", bool, False):
        return 0.0
    return keys.take(_MODEL + "z_loss_coefficient", NonNegative, 1e-4)


def _sources_and_stages(keys: _Keys) -> dict[str, Any]:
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


def _mixture(keys: _Keys, dataset: str) -> dict[str, float]:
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


def _optimizer(keys: _Keys, model: dict[str, Any]) -> dict[str, Any]:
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


def _decayed_kinds(keys: _Keys, model: dict[str, Any]) -> list[str]:
    """nanotron decays every weight whose name no pattern matches."""
    key = "optimizer.weight_decay_exclude_named_params"
    patterns = keys.take(key, list[re.Pattern[str]], [])
    decayed = []
    for kind, names in _weight_names(model).items():
        spared = [name for name in names if any(pattern.match(name) for pattern in patterns)]
        if not spared:
            decayed.append(kind)
        elif other := next((name for name in names if name not in spared), None):
            keys.refuse(key, f"sparing {spared[0]} but not {other} is not supported.")
    return decayed


def _weight_names(model: dict[str, Any]) -> dict[str, list[str]]:
    """nanotron's names for the weights, by our kinds."""
    layers = range(min(model["layers"], 1000))

    def in_blocks(*parts: str) -> list[str]:
        return [f"model.decoder.{i}.pp_block.{part}" for i in layers for part in parts]

    matrices = ["attn.qkv_proj", "attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
    experts = ["router.weight", "experts.merged_gate_up_proj", "experts.merged_down_proj"]
    matrices = [f"{name}.weight" for name in matrices]
    matrices += [f"mlp.{name}" for name in experts if "experts" in model]
    table = "model.token_position_embeddings.pp_block.token_embedding.weight"
    head = [] if model["tie_embeddings"] else ["model.lm_head.pp_block.weight"]
    vectors = ["input_layernorm.weight", "post_attention_layernorm.weight"]
    if "bias" in model:
        vectors.append("attn.qkv_proj.bias")
    return {
        "matrices": in_blocks(*matrices),
        "embeddings": [table, *head],
        "vectors": [*in_blocks(*vectors), "model.final_layer_norm.pp_block.weight"],
    }


def _schedule(keys: _Keys, steps: int) -> dict[str, Any]:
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


def _refuse_a_start_from_elsewhere(keys: _Keys) -> None:
    key = "checkpoints.resume_checkpoint_path"
    own = (None, keys.peek("checkpoints.checkpoints_path"), keys.peek("s3_upload.upload_s3_path"))
    if keys.peek(key) not in own:
        keys.refuse(
            key, "a nanotron checkpoint cannot be read; init_from takes a Hugging Face one."
        )
