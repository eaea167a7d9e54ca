"""How the model is trained, and what is kept and shown along the way."""

from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from jaxpt.config.plugins import only_registered, or_registered
from jaxpt.config.section import (
    DERIVED,
    Count,
    CountOrAuto,
    MayChange,
    Name,
    NonNegative,
    Positive,
    Section,
    Share,
    Steps,
    StepsOrAuto,
    SwitchOrAuto,
    Tokens,
    a_divisor_of,
    as_typed,
    steps_in,
)

WeightKind = Literal["matrices", "embeddings", "vectors"]
WeightKinds = tuple[WeightKind, ...]
GIVEN_OPTIMIZER: Final = "optax"
"""The `optimizer.name` of a run that `jaxpt.train` was given an optimizer for."""


class SampledSoftmaxConfig(Section):
    """Early steps sample the vocabulary, so their loss is an estimate. Held-out ones are exact."""

    size: Annotated[Count, Field(multiple_of=128)]
    """The logits for each token: a multiple of 128, such as a sixteenth of the vocabulary."""
    until: Steps = "80%"
    """The last step that samples, or a share of the steps. The later ones are exact."""


class TrainConfig(Section):
    """The length of the run and the size of a step."""

    tokens: Annotated[Tokens | None, MayChange.ON_RESUME] = None
    """In place of `steps`: train until so many tokens, such as `10B`, have been read. Of `steps`,
    `tokens` and `epochs`, the one that is set last drops the others."""
    epochs: Annotated[Positive | None, MayChange.ON_RESUME] = None
    """In place of `steps`: read at most so many times the training tokens of all the sources."""
    steps: Annotated[Count, MayChange.ON_RESUME] = DERIVED
    """Optimizer steps in the whole run. Default: what `tokens` or `epochs` comes to, which is
    what the run's own config then holds."""
    batch_size: Annotated[Count, MayChange.IN_A_BRANCH]
    """The global batch size: sequences in one optimizer step, over all devices."""
    micro_batch_size: Annotated[CountOrAuto, MayChange.ON_RESUME] = "auto"
    """Sequences in one forward and backward pass on one device. Gradient accumulation makes up
    the rest of the batch. `auto` takes the most that fit."""
    loss: Annotated[Literal["cross_entropy"], or_registered("loss")] = "cross_entropy"
    """What training minimises, which may be a plug-in. Held-out text is always scored by its
    cross-entropy."""
    z_loss: Annotated[NonNegative, MayChange.IN_A_BRANCH] = 0.0
    """Weight of the z-loss, the squared log-sum-exp of the logits. The logged loss omits it."""
    sampled_softmax: Annotated[SampledSoftmaxConfig | None, MayChange.IN_A_BRANCH] = None
    """Give it a `size` to save time where the output matrix is most of the work."""
    skip_steps: Annotated[tuple[Count, ...], MayChange.FOR_LATER_STEPS] = ()
    """Steps whose batches are passed over without an update."""
    patience: Annotated[Count | None, MayChange.ON_RESUME] = None
    """Early stopping: finish once this many evaluations in a row have brought no lower held-out
    loss than the best. Default: never."""

    @property
    def sampled_steps(self) -> int:
        """How many steps, from the first on, sample the softmax."""
        return steps_in(self.sampled_softmax.until, self.steps) if self.sampled_softmax else 0

    @field_validator("steps", mode="wrap")
    @classmethod
    def _is_the_only_budget(cls, steps: Any, validate: Any, info: ValidationInfo) -> Any:
        budgets = {key: info.data.get(key, "a wrong value") for key in ("tokens", "epochs")}
        given = [key for key, value in ({"steps": steps} | budgets).items() if value is not None]
        if not given:
            raise ValueError("missing. Add it, or train.tokens or train.epochs.")
        if len(given) > 1:
            raise ValueError(f"train.{given[0]} and train.{given[1]} are both set. Keep one.")
        return None if steps is None else validate(steps)

    @field_validator("micro_batch_size")
    @classmethod
    def _divides_the_batch(cls, size: int | str, info: ValidationInfo) -> int | str:
        if isinstance(size, int) and (batch := info.data.get("batch_size", size)) % size:
            raise ValueError(
                f"a batch of {batch} sequences does not split into micro-batches of {size}. "
                f"Use auto or {a_divisor_of(batch)}."
            )
        return size


class GroupConfig(Section):
    """The settings of the weights whose names match a pattern."""

    lr_scale: NonNegative | None = None
    """Multiplies their learning rate, and so their decay. 0 freezes them. Default: 1."""
    weight_decay: NonNegative | None = None
    """Their weight decay, whatever `weight_decay_on` says. Default: the optimizer's."""


class OptimizerConfig(Section):
    """The update rule."""

    name: Annotated[Literal["adamw", "muon", "optax"], or_registered("optimizer")] = "adamw"
    """AdamW, Muon for the blocks' matrices with AdamW for the rest, or a plug-in. `optax` stands
    for the `optimizer` that `jaxpt.train` was given."""
    options: Annotated[dict[str, Any], MayChange.IN_A_BRANCH] = Field(default={})
    """The arguments of a plug-in optimizer."""
    lr: Annotated[Positive, MayChange.IN_A_BRANCH] = 1e-3
    """Peak learning rate. Muon's updates are scaled to AdamW's size, so one rate serves both."""
    beta1: Annotated[Share, MayChange.IN_A_BRANCH] = 0.9
    """AdamW's decay rate of the first moment. Muon's momentum is always 0.95."""
    beta2: Annotated[Share, MayChange.IN_A_BRANCH] = 0.95
    """AdamW's decay rate of the second moment."""
    eps: Annotated[Positive, MayChange.IN_A_BRANCH] = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: Annotated[NonNegative, MayChange.IN_A_BRANCH] = 0.1
    """Each step shrinks the weights by this times the learning rate."""
    weight_decay_on: Annotated[WeightKinds, MayChange.IN_A_BRANCH] = ("matrices", "embeddings")
    """Which weights decay. `embeddings` includes the output matrix; `vectors` are norm scales
    and biases."""
    clip: Annotated[Positive | None, MayChange.IN_A_BRANCH] = 1.0
    """Gradient clipping: the largest global norm. null turns it off."""
    groups: Annotated[dict[str, GroupConfig], MayChange.IN_A_BRANCH] = Field(default={})
    """Parameter groups, by a pattern such as `embed.*` for the weights' names. Where two match
    and set the same key, the later one counts."""
    base_width: Annotated[Count | None, MayChange.IN_A_BRANCH] = None
    """The `model.width` that `lr` was tuned at. The matrices' updates are scaled from there to this
    model's width, as in muP, so that one `lr` serves all widths. It needs `model.init: mup`."""
    base_batch_tokens: Annotated[Tokens | None, MayChange.IN_A_BRANCH] = None
    """The tokens in a step that `lr` and `weight_decay` were tuned at. With k times as many, each
    is multiplied by sqrt(k)."""
    state_dtype: Annotated[Literal["float32", "bfloat16"], MayChange.ON_RESUME] = "float32"
    """Precision in which the optimizer's state is kept. `bfloat16` halves it, and is rounded
    stochastically, so that a slow average still moves."""
    offload: Annotated[SwitchOrAuto, MayChange.ON_RESUME] = "auto"
    """Keep the optimizer's state in the host's memory between updates. It costs time, and changes
    no number. `auto` does so when nothing else fits."""

    @field_validator("options")
    @classmethod
    def _are_a_plugins(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if options and info.data.get("name") in ("adamw", "muon"):
            raise ValueError("only a plug-in takes options. Use beta1, beta2 and eps.")
        return {key: as_typed(value) for key, value in options.items()}

    @field_validator("beta1", "beta2", "eps")
    @classmethod
    def _are_not_a_plugins(cls, value: float, info: ValidationInfo) -> float:
        is_changed = value != cls.model_fields[str(info.field_name)].default
        if is_changed and info.data.get("name", "adamw") not in ("adamw", "muon"):
            raise ValueError("a plug-in does not get this. Remove it, and use optimizer.options.")
        return value


class LoraConfig(Section):
    """LoRA: the model is frozen, and a low-rank change to each projection is trained, with the
    rows of any new tokens, and for conversations those of the special tokens. An export
    has them merged in."""

    rank: Count
    """The rank of each change."""
    alpha: Positive | None = None
    """Each change is multiplied by alpha / rank. Default: the rank."""
    targets: Annotated[tuple[Name, ...], Field(min_length=1)] = ("blocks.*",)
    """Patterns such as `blocks.attention.*` for the projections that get one. Routed experts never
    do."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class DistillConfig(Section):
    """Distillation: learn from a teacher's probabilities, as well as from the text."""

    teacher: Name
    """A run, one of its `checkpoints/STEP`, a Hugging Face folder or a Hub name, with this run's
    vocabulary. The run keeps a copy."""
    weight: Annotated[Positive, Field(le=1)] = 0.5
    """The share of the loss that is the KL divergence from the teacher. The rest is the
    cross-entropy, which is what is logged as `loss`."""
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] = 1.0
    """Divides both models' logits in the divergence, which is multiplied by its square."""


class ScheduleConfig(Section):
    """The learning rate over the run: warm-up, then the peak, then decay. Each length may be
    a share of the steps, such as `1%`."""

    warmup_steps: StepsOrAuto = "auto"
    """Steps of linear warm-up. `auto` is a tenth of the run, up to 2000. In a branch, if this is
    past the branch point, the learning rate warms up from the parent's until this step."""
    decay: Literal["cosine", "linear", "1-sqrt", "constant"] = "cosine"
    """The shape of the decay."""
    decay_steps: Steps | None = None
    """Length of the decay. Until then the rate stays at its peak, as in warmup-stable-decay
    (WSD). Default: all after warm-up."""
    decay_end: Steps | None = None
    """The step at which the decay reaches `min_lr`. Default: the last."""
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""

    def warmup(self, steps: int) -> int:
        """The length of the warm-up in a run of `steps` steps."""
        if self.warmup_steps == "auto":
            return min(steps // 10, 2000)
        return steps_in(self.warmup_steps, steps)

    def decay_length(self, steps: int) -> int:
        """0 if it is left open."""
        return steps_in(self.decay_steps or 0, steps)

    def end(self, steps: int) -> int:
        return steps_in(self.decay_end or steps, steps)

    @field_validator("decay_steps", "decay_end", "min_lr")
    @classmethod
    def _need_a_decay(cls, value: Any, info: ValidationInfo) -> Any:
        if value == "0%":
            raise ValueError("a decay cannot be 0% of the run. For none, set decay to constant.")
        if value and info.data.get("decay") == "constant":
            raise ValueError("a constant rate has no decay. Remove the key, or change decay.")
        return value


class SpikeConfig(Section):
    """Steps that are skipped because they look wrong. One that is not finite always is."""

    threshold: Positive | None = None
    """Also skip a step whose loss or gradient norm is this many standard deviations above its
    recent mean, on a log scale. 6 is a fair start; null turns it off."""
    max_in_a_row: Count = 10
    """This many steps in a row that are skipped, or whose loss has blown up, stop the run."""


class CheckpointConfig(Section):
    """When the run is saved. It is also saved at its end, and before a signal or error ends it."""

    every: Count = 1000
    """Steps between checkpoints."""
    every_minutes: Positive | None = 30.0
    """Also save once this much time has passed since the last checkpoint."""
    keep: Count = 3
    """How many of the newest checkpoints are kept."""
    keep_every: Count | None = None
    """Also save every step that is a multiple of this, and keep it for good."""
    keep_best: bool = True
    """Also save a step whose held-out loss is the best so far, and keep it until it is beaten."""


class WatchdogConfig(Section):
    """When a run is taken to hang. It then logs every thread's stack, and exits with status 75."""

    step_minutes: Positive | None = 10.0
    """The longest wait for a training step, unless ten times the slowest one so far is longer.
    null waits for ever."""
    other_minutes: Positive | None = 120.0
    """The longest wait for anything else: a compile, a save, a batch of an evaluation or another
    host. Tokenizing has no limit. null waits for ever."""


class LogConfig(Section):
    """Where the metrics go, beside `metrics.jsonl`."""

    every: Count = 10
    """Steps between logged lines."""
    norms: bool = False
    """Also log the norm of each layer's weights, gradients and updates."""
    metrics: tuple[Annotated[Name, only_registered("metric")], ...] = ()
    """Plug-in metrics, worked out inside each step."""
    tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in the run folder."""
    wandb: Name | None = None
    """A Weights & Biases project to log to; `true` stands for the project `jaxpt`, and `false` for
    none. Needs the `wandb` extra."""
    profile_steps: tuple[Count, Count] | None = None
    """The first and last step of a profiler trace, written to `profile/` in the run folder."""

    @field_validator("wandb", mode="before", json_schema_input_type=str | bool | None)
    @classmethod
    def _may_be_a_switch(cls, project: object) -> object:
        if (word := str(project).lower()) in ("false", "no", "off", "0", "none", "disabled"):
            return None
        return "jaxpt" if word in ("true", "yes", "on", "1") else project

    @field_validator("profile_steps")
    @classmethod
    def _are_in_order(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and steps[0] > steps[1]:
            raise ValueError(f"give the first step, then the last: [{steps[1]}, {steps[0]}].")
        return steps


Flag = Annotated[bool | int | float | str, BeforeValidator(as_typed)]


class MeshConfig(Section):
    """How the devices are arranged. The sizes multiply to the number of devices."""

    data: CountOrAuto = "auto"
    """Data parallelism: copies of the model. `auto` takes the devices that are left, or for a
    small model on a CPU, its cores."""
    fsdp: CountOrAuto = "auto"
    """FSDP (ZeRO-3): devices over which each copy's weights and optimizer state are split. `auto`
    takes as many as divide `model.width`, within one slice, or one node if that is faster."""
    tensor: Count = 1
    """Tensor parallelism: devices over which heads, feed-forward width and vocabulary are split."""
    expert: CountOrAuto = "auto"
    """Expert parallelism: devices over which the experts are spread. Tokens travel to them. `auto`
    takes up to 8 neighbouring accelerators, or more to fit, and is 1 for a dense model."""
    context: CountOrAuto = "auto"
    """Context parallelism: devices over which each sequence is spread. It must divide the heads.
    `auto` is 1, unless a sequence does not fit on one device."""
    pipeline: CountOrAuto = "auto"
    """Pipeline parallelism: stages over which the layers are spread. `auto` is 1, unless the state
    does not fit in one node and stages are faster than FSDP over the links."""
    link_gbps: Positive = 100.0
    """Gigabits a second that one host can send to other nodes, by which `auto` chooses and `check`
    counts time. With InfiniBand, that is often 1600 or 3200."""


class ComputeConfig(Section):
    """How the step is computed. None of it changes the function, beyond rounding."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the activations and of frozen weights; trained weights stay float32. `auto` is
    float32 on a CPU, float16 with loss scaling on a T4 or a V100, and bfloat16 on later chips."""
    matmul: Literal["auto", "fp8"] = "auto"
    """Precision of the blocks' matrix products. `auto` is `dtype`. `fp8` rounds both factors to 8
    bits, forward and backward. It needs Ada, Hopper or later, or a TPU7x; a CPU emulates it."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The attention kernel. `auto` takes the fastest that can run, and says why."""
    attention_block: CountOrAuto = "auto"
    """Tokens in a block of the `splash` or `xla` kernel. `auto` suits the chip and the length."""
    fused_backward: SwitchOrAuto = "auto"
    """Whether Splash's backward pass is one kernel. `auto` fuses it for blocks from 2,048 up."""
    experts: Literal["auto", "loop", "batched", "megablox"] = "auto"
    """The experts' grouped matmul. `auto` suits the chip, and says why."""
    embedding: Literal["auto", "gather", "one_hot"] = "auto"
    """How a token's vector is looked up. `auto` is a one-hot matmul on TPUs only."""
    remat: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation checkpointing. The backward pass recomputes each feed-forward (`selective`), or
    each whole block (`full`). `auto` recomputes the least that fits."""
    unroll: SwitchOrAuto = "auto"
    """Compile each layer apart, which runs faster and compiles slower than a loop over them.
    `auto` does so for 3 to 48 layers, except on TPUs, and for 2 on a CPU's cores."""
    interleave: CountOrAuto = "auto"
    """Runs of layers that each stage of `mesh.pipeline` holds. More shrink the bubble, and send
    more between the stages. `auto` takes the fastest."""
    xla_flags: dict[Name, Flag | None] = {}  # noqa: RUF012
    """Compiler flags for the step, by name, over jaxpt's own. null takes one of those away."""
    deterministic: bool = False
    """Give the same bits on every GPU run, at a cost in speed. CPUs and TPUs need no setting."""
