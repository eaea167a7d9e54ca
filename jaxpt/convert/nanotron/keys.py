"""The keys of a nanotron file, and the account of each: carried over, left out or unsupported."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError
from upath import UPath

from jaxpt.config.yaml_file import config_text, parse_yaml
from jaxpt.errors import UserError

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
    "data_stages.*.sequence_length": ("a row length for one stage",),
    "tokenizer.tokenizer_revision": ("a revision (download it, and name the folder)", "main"),
}


class NanotronKeys:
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
