"""The whole config of a run, the rules that span its sections, and what it expects at a key."""

from typing import Annotated, Any, get_args, get_origin

from pydantic import ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from jaxpt.config import plugins
from jaxpt.config.data import DataConfig, EvalConfig, TokenizerConfig
from jaxpt.config.model import ModelConfig
from jaxpt.config.section import MayChange, Name, Section, Whole
from jaxpt.config.training import (
    CheckpointConfig,
    ComputeConfig,
    DistillConfig,
    LogConfig,
    LoraConfig,
    MeshConfig,
    OptimizerConfig,
    ScheduleConfig,
    SpikeConfig,
    TrainConfig,
    WatchdogConfig,
)
from jaxpt.config.yaml_file import Key


def _mistake(key: str, message: str) -> PydanticCustomError:
    """A mistake in one key of the section that is being validated."""
    return PydanticCustomError("in_key", "{message}", {"key": key, "message": message})


class Config(Section):
    """A pretraining run."""

    run_dir: Annotated[Name, MayChange.ON_RESUME]
    """The run's folder, local or `gs://`. If it holds a run already, that run continues."""
    seed: Whole = 0
    """Seeds the weights, the data order, the masks and dropout."""
    init_from: Annotated[Name | None, MayChange.AT_THE_START] = None
    """A run, one of its `checkpoints/STEP`, a Hugging Face folder or a Hub name: start from its
    weights, shape and tokenizer, with a new optimizer. From a run with the same source and seed,
    the data goes on where that run was. A first `model.rope_scaling` stretches its context."""
    branch_from: Annotated[Name | None, MayChange.AT_THE_START] = None
    """Another run's `checkpoints/STEP`: carry on from there in this folder, with its optimizer
    state and data position. The optimizer's settings, the schedule, the batch size, the context and
    the rotary settings may differ."""
    plugins: Annotated[tuple[Name, ...], MayChange.ON_RESUME] = ()
    """Python files or modules to import, which call `jaxpt.register`."""
    tokenizer: Annotated[TokenizerConfig, MayChange.IF_SAME_CONTENT]
    model: ModelConfig
    lora: LoraConfig | None = None
    """Give it a `rank` to train low-rank changes in place of the weights."""
    data: DataConfig
    train: TrainConfig
    distill: Annotated[DistillConfig | None, MayChange.IN_A_BRANCH] = None
    """Give it a `teacher` to learn from that model's probabilities too."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: Annotated[ScheduleConfig, MayChange.IN_A_BRANCH] = ScheduleConfig()
    spikes: Annotated[SpikeConfig, MayChange.ON_RESUME] = SpikeConfig()
    mesh: Annotated[MeshConfig, MayChange.ON_RESUME] = MeshConfig()
    compute: Annotated[ComputeConfig, MayChange.ON_RESUME] = ComputeConfig()
    checkpoint: Annotated[CheckpointConfig, MayChange.ON_RESUME] = CheckpointConfig()
    watchdog: Annotated[WatchdogConfig, MayChange.ON_RESUME] = WatchdogConfig()
    eval: EvalConfig = EvalConfig()
    log: Annotated[LogConfig, MayChange.ON_RESUME] = LogConfig()

    @property
    def starts_from_scratch(self) -> bool:
        return not (self.init_from or self.branch_from)

    @property
    def given(self) -> dict[str, Any]:
        """The keys that somebody chose. The others are defaults, or came with `init_from`."""
        return self.model_dump(mode="json", exclude_unset=True)

    @property
    def whole_model(self) -> ModelConfig:
        """`model` with its context filled in, so that it stands without the rest."""
        context = self.model.max_positions or self.data.seq_len
        return self.model.model_copy(update={"max_positions": context})

    @field_validator("lora")
    @classmethod
    def _rank_is_low(cls, lora: LoraConfig | None, info: ValidationInfo) -> LoraConfig | None:
        if lora and (model := info.data.get("model")) and lora.rank > model.width:
            raise _mistake("rank", f"it is above model.width ({model.width}). 8 to 64 is usual.")
        return lora

    @field_validator("data", mode="before")
    @classmethod
    def _objective_follows_the_model(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and "model" in info.data:
            return {"objective": "causal" if info.data["model"].causal else "masked", **data}
        return data

    @field_validator("data")
    @classmethod
    def _sequences_fit_the_model(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        if not (model := info.data.get("model")):
            return data
        if model.causal == (data.objective == "masked"):
            why = "cannot look right of a mask" if model.causal else "would see the next token"
            fix = "causal" if model.causal else "masked"
            raise _mistake("objective", f"this model's attention {why}. Use {fix}.")
        if data.seq_len > (model.max_positions or data.seq_len):
            raise _mistake(
                "seq_len",
                f"{data.seq_len} is more than model.max_positions ({model.max_positions}). "
                "Shorten the sequences, or raise that.",
            )
        return data

    @field_validator("train")
    @classmethod
    def _stages_split_too(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        micro, data = train.micro_batch_size, info.data.get("data")
        for stage in data.stages if data else ():
            if isinstance(micro, int) and (stage.batch_size or 0) % micro:
                raise _mistake(
                    "micro_batch_size",
                    f"the batch of {stage.batch_size} from step {stage.start_step} does not split "
                    f"into micro-batches of {micro}. Use auto, or change either.",
                )
        return train

    @field_validator("distill")
    @classmethod
    def _has_every_logit(cls, distill: DistillConfig | None, info: ValidationInfo) -> Any:
        if distill and (train := info.data.get("train")) and train.sampled_softmax:
            fix = "Set train.sampled_softmax=null."
            raise _mistake("teacher", f"its divergence is over the whole vocabulary. {fix}")
        return distill

    @field_validator("optimizer")
    @classmethod
    def _scales_with_mup(cls, optimizer: OptimizerConfig, info: ValidationInfo) -> OptimizerConfig:
        if optimizer.base_width and (model := info.data.get("model")) and model.init != "mup":
            raise _mistake("base_width", "it needs model.init=mup. Set that, or set this to null.")
        return optimizer

    @field_validator("schedule")
    @classmethod
    def _decay_fits_the_run(cls, schedule: ScheduleConfig, info: ValidationInfo) -> ScheduleConfig:
        optimizer, train = info.data.get("optimizer"), info.data.get("train")
        if optimizer and schedule.min_lr > optimizer.lr:
            raise _mistake("min_lr", f"it is above optimizer.lr ({optimizer.lr}). Lower it.")
        steps = train and train.steps
        if steps and schedule.decay_length(steps) > (end := schedule.end(steps)):
            raise _mistake("decay_steps", f"the decay ends at step {end}. Use at most {end}.")
        return schedule

    @field_validator("eval")
    @classmethod
    def _gives_patience_a_loss(cls, settings: EvalConfig, info: ValidationInfo) -> EvalConfig:
        train = info.data.get("train")
        if train and train.patience and not (settings.holdout or settings.sets):
            fix = "Raise this above 0, give eval.sets, or set train.patience=null."
            raise _mistake("holdout", f"train.patience needs a held-out loss. {fix}")
        return settings


CORPORA = (("data", "sources"), ("eval", "sets"))
"""The keys that hold corpora by name, where a bare path will do for one."""


def valid_config(keys: dict[str, Any]) -> Config | None:
    """What the keys amount to, if they are valid. No plug-in that they name need be registered."""
    try:
        with plugins.unchecked():
            return Config.model_validate(keys)
    except ValidationError:
        return None


def type_at(key: Key) -> Any:
    """The type of a key's value, leaving null aside. None if there is no such key."""
    kind: Any = Config
    for name in key:
        if get_origin(kind) in (dict, tuple):  # `name` is a source's name, or an index.
            kind = get_args(kind)[1 if get_origin(kind) is dict else 0]
        else:
            field = getattr(kind, "model_fields", {}).get(name)
            kind = field and field.annotation
        while type(None) in get_args(kind) or get_origin(kind) is Annotated:
            kind = get_args(kind)[0]
    return kind


def fields_at(key: Key) -> dict[str, FieldInfo]:
    """The keys of the section at `key`. Anything else has none."""
    return getattr(type_at(key), "model_fields", {})


def is_text(key: Key) -> bool:
    """Whether a lone value here is a name, a path or a prompt, even if it looks like a number."""
    return type_at(key) is str or key in (("extends",), *CORPORA) or key[:-1] in CORPORA
