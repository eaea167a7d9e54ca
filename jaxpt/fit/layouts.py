"""The ways to lay a step out on a machine: its mesh, kernels, remat and micro-batch size."""

import gc
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxpt.config.data import DataConfig, Timeline
from jaxpt.config.section import a_divisor_of
from jaxpt.config.training import (
    ComputeConfig,
    DistillConfig,
    LogConfig,
    MeshConfig,
    OptimizerConfig,
    TrainConfig,
)
from jaxpt.data.objectives import masked_count
from jaxpt.devices.chips import Chip
from jaxpt.devices.machine import Machine, xla_flags
from jaxpt.devices.mesh import MeshShape, make_mesh, power_of_two_below
from jaxpt.errors import UserError
from jaxpt.families import FAMILIES
from jaxpt.kernels.attention import Kernel, choose_kernel
from jaxpt.kernels.grouped_matmul import Grouped, choose_grouped
from jaxpt.model.layers import REMAT_POLICIES, Compute
from jaxpt.model.network import Network
from jaxpt.model.pipeline import most_runs
from jaxpt.training.optimizer import Optimizer, OptimizerState
from jaxpt.training.step import Distillation, TrainStep


@dataclass(frozen=True)
class Layout:
    mesh: MeshShape
    compute: Compute
    micro_batch_size: int
    micro_batches: int
    offload: bool = False
    teacher: Compute | None = None
    in_flight: int = 1
    """Under `mesh.pipeline`, this many micro-batches flow through, `micro_batches` times a step."""

    @property
    def ticks(self) -> int:
        """In each, a stage takes one micro-batch through one of its runs of layers, or is idle."""
        return self.in_flight * self.compute.interleave + self.mesh.pipeline - 1

    @property
    def bubble(self) -> float:
        return (self.mesh.pipeline - 1) / self.ticks


@dataclass(frozen=True)
class Workload:
    network: Network
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    mesh: MeshConfig
    compute: ComputeConfig
    log: LogConfig = field(default_factory=LogConfig)
    missed_updates: dict[str, int] = field(default_factory=dict)
    distill: DistillConfig | None = None
    teacher: Network | None = None

    def __post_init__(self) -> None:
        if (sample := self.train.sampled_softmax) and sample.size >= self.network.vocab_size:
            raise UserError(
                f"train.sampled_softmax.size: {sample.size} is not below the vocabulary's "
                f"{self.network.vocab_size} tokens. Lower it, or set train.sampled_softmax=null."
            )

    @property
    def scored(self) -> int:
        """The most weighted targets in a sequence."""
        seq_len, rate = self.data.seq_len, self.data.mask_rate
        return masked_count(seq_len, rate) if rate else seq_len

    @cached_property
    def flops_per_token(self) -> float:
        """In the first step."""
        return self._flops_at(self.data.seq_len) - self._saved_by_sampling

    def total_flops(self, timeline: Timeline, steps: int) -> float:
        """Of a run's first `steps` steps, at the lengths that they had."""
        exact = sum(
            count * shape.tokens * self._flops_at(shape.seq_len)
            for shape, count in timeline.spans(steps)
        )
        sampled_tokens = timeline.tokens(min(steps, self.train.sampled_steps))
        return exact - sampled_tokens * self._saved_by_sampling

    @property
    def _saved_by_sampling(self) -> float:
        """The FLOPs of a token's logits that a sampled softmax leaves out."""
        if not (sample := self.train.sampled_softmax):
            return 0
        model = self.network.config
        is_frozen = ("embed.weight" if model.tie_embeddings else "head.weight") in self.rule.frozen
        logits = (self.network.vocab_size - sample.size) * self.scored / self.data.seq_len
        return (4 if is_frozen else 6) * model.width * logits

    def _flops_at(self, seq_len: int) -> float:
        """A frozen weight has no gradient, and a teacher no backward pass."""
        network, scored = self.network, self.scored * seq_len // self.data.seq_len
        spared = sum(network.gradient_flops(name, scored / seq_len) for name in self.rule.frozen)
        teachers = self.teacher.flops_per_token(seq_len, scored) / 3 if self.teacher else 0
        return network.flops_per_token(seq_len, scored) - spared + teachers

    @cached_property
    def rule(self) -> Optimizer:
        """For what no layout changes: which weights are trained, and the shapes of their state."""
        return Optimizer(self.optimizer, self.network.weights)

    @cached_property
    def optimizer_state(self) -> OptimizerState:
        weights = self.network.weights
        params = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}
        return jax.eval_shape(self.rule.init, params)

    @cached_property
    def of_teacher(self) -> "Workload | None":
        """As if the teacher were the model, to choose its kernels and to count its activations."""
        if not self.teacher:
            return None
        own = replace(self, network=self.teacher, distill=None, teacher=None)
        experts = self.compute.experts if self.teacher.config.experts else "auto"
        keys = {"compute.experts": experts, "compute.matmul": "auto", "compute.unroll": False}
        return own.but(keys)

    def but(self, keys: dict[str, Any]) -> "Workload":
        """With other values for some keys, such as `mesh.tensor`."""
        for key, value in keys.items():
            section, name = key.split(".")
            self = replace(
                self, **{section: getattr(self, section).model_copy(update={name: value})}
            )
        return self

    def step(self, layout: Layout, machine: Machine) -> TrainStep:
        """An equal step that was asked for lately is shared, so that a sweep compiles it once."""
        optimizer = self.optimizer.model_copy(update={"lr": None})  # The step is told each rate.
        batch_tokens = self.train.batch_size * self.data.seq_len
        weights, dtype = self.network.weights, layout.compute.dtype
        distillation = None
        if (distill := self.distill) and self.teacher and layout.teacher:
            parts = (self.teacher, layout.teacher, distill.weight, distill.temperature)
            distillation = Distillation(*parts)
        step = TrainStep(
            self.network,
            Optimizer(optimizer, weights, dtype, batch_tokens, self.missed_updates, layout.offload),
            layout.compute,
            make_mesh(layout.mesh, machine.devices),
            batch_shape=(self.train.batch_size, self.data.seq_len),
            max_targets=self.scored,
            micro_batches=layout.micro_batches,
            z_loss=self.train.z_loss,
            softmax_sample=sample.size if (sample := self.train.sampled_softmax) else None,
            logs_norms=self.log.norms,
            plugin_metrics=self.log.metrics,
            distillation=distillation,
            reduces_once=layout.micro_batches * layout.ticks > 1
            and layout.mesh.nodes_along(["data"], machine.node_size) > 1,
        )
        return _shared(step)


@lru_cache(maxsize=32)
def _shared(step: TrainStep) -> TrainStep:
    return step


_MOST_MAPPINGS = 30_000  # By default, Linux allows a process 65,530.


def make_room_for_programs() -> None:
    """A CPU's program maps memory for each of its kernels, and XLA aborts once it can map no more.

    So a process that has trained many models forgets their programs.
    """
    if psutil.LINUX and Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS:
        _shared.cache_clear()
        jax.clear_caches()
        gc.collect()


NEIGHBOURS = 8  # The GPUs of one host share the fast links. On a TPU, so few are a few hops apart.


def mesh_shape(work: Workload, machine: Machine) -> MeshShape:
    """`auto` is 1 here for `mesh.context` and `mesh.pipeline`. Only the search raises them."""
    data, fsdp, tensor = work.mesh.data, work.mesh.fsdp, work.mesh.tensor
    context = 1 if work.mesh.context == "auto" else work.mesh.context
    stages = _stages(work)
    expert = _expert(work, machine, context) if work.mesh.expert == "auto" else work.mesh.expert
    width, in_slice = _common_width(work), machine.count // machine.slices
    _check_context(work, context)
    _check_expert(work, expert, context)
    inner, width_left = tensor * context * expert * stages, width // (context * expert * stages)
    if fsdp == "auto":
        most = math.gcd(in_slice // inner, width_left)
        fsdp = most if data == "auto" else machine.count // data // inner
    if data == "auto":
        data = machine.count // max(1, fsdp * inner)
    if data * fsdp * inner != machine.count:
        asked = ", ".join(f"{key} {value}" for key, value in work.mesh if key in MeshShape._fields)
        raise UserError(
            f"mesh: {asked} cannot multiply to the {machine.count} devices there are. "
            f"Set each size to {a_divisor_of(machine.count)}, or leave it as auto."
        )
    if data % machine.slices:
        raise UserError(f"mesh.data: must be a multiple of the {machine.slices} slices, or auto.")
    if width % (fsdp * context * expert * stages):
        raise UserError(
            f"mesh.fsdp: a width of {_widths(work)} does not split over "
            f"{fsdp * context * expert * stages} devices. "
            f"Use {a_divisor_of(math.gcd(width_left, in_slice * tensor // inner))}, and set "
            "mesh.data to auto."
        )
    _check_tensor(work)
    if teacher := work.of_teacher:
        with _of_the_teacher():
            _check_context(teacher, context)
            _check_tensor(teacher)
            _stages(teacher)
            if teacher.network.config.experts:
                _check_expert(teacher, expert, context)
    return MeshShape(data, fsdp, tensor, expert, context, stages)


def _stages(work: Workload) -> int:
    stages, model = 1 if work.mesh.pipeline == "auto" else work.mesh.pipeline, work.network.config
    if (common := math.gcd(most_runs(model), _split_width(work))) % stages:
        alike = "" if most_runs(model) == model.layers else ", in runs that are all alike"
        raise UserError(
            f"mesh.pipeline: {stages} must divide the layers ({model.layers}{alike}) and the width "
            f"({_widths(work)}). Use {a_divisor_of(common)}."
        )
    if stages > 1 and work.compute.unroll is True:
        raise UserError("compute.unroll: the stages of mesh.pipeline are a loop. Set it to auto.")
    return stages


def _common_width(work: Workload) -> int:
    """A teacher's weights are split over the same devices."""
    return math.gcd(*(each.common_size("DC") for each in (work.network, work.teacher) if each))


@contextmanager
def _of_the_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"distill.teacher: it runs as the student does, and {error}") from None


def _split_width(work: Workload) -> int:
    """What the axes that shard weights must divide: the width, and that of any latent."""
    return work.network.common_size("DC")


def _widths(work: Workload) -> str:
    model = work.network.config
    ranks = filter(None, (model.latent.rank, model.latent.query_rank) if model.latent else ())
    return " and a latent of ".join(map(str, (model.width, *ranks)))


def largest_context(work: Workload) -> int:
    """The sizes that work are its divisors: a device attends for whole heads."""
    model = work.network.config
    heads = math.gcd(model.heads, model.delta.key_heads if model.delta else 0)
    return math.gcd(max(1, heads // work.mesh.tensor), work.data.seq_len, _split_width(work))


def _expert(work: Workload, machine: Machine, context: int) -> int:
    """As many neighbours as the faster axes leave, so that tokens travel on the fast links."""
    mesh, model = work.mesh, work.network.config
    if not model.experts or machine.chip.platform == "cpu":
        return 1
    data = machine.slices if mesh.data == "auto" else mesh.data
    faster, fsdp = mesh.tensor * context, 1 if mesh.fsdp == "auto" else mesh.fsdp
    splits = fsdp * _stages(work)
    limits = (NEIGHBOURS // faster, machine.count // (data * splits * faster))
    sizes = (*limits, model.experts.count, _common_width(work) // (context * splits))
    return math.gcd(*(max(1, size) for size in sizes))


def _and_delta_heads(work: Workload) -> str:
    delta = work.network.config.delta
    return f" and model.delta.key_heads {delta.key_heads}" if delta else ""


def _check_context(work: Workload, context: int) -> None:
    model, tensor = work.network.config, work.mesh.tensor
    if largest_context(work) % context:
        split = f" over mesh.tensor {tensor}" if tensor > 1 else ""
        heads = f"{model.heads}{_and_delta_heads(work)}{split}"
        raise UserError(
            f"mesh.context: {context} must divide the heads ({heads}), data.seq_len "
            f"({work.data.seq_len}) and the width ({_widths(work)}). "
            f"Use {a_divisor_of(largest_context(work))}."
        )


def _check_expert(work: Workload, expert: int, context: int) -> None:
    model = work.network.config
    if not model.experts and expert > 1:
        raise UserError("mesh.expert: this model has no experts. Remove it, or set model.experts.")
    count = model.experts.count if model.experts else 1
    if (common := math.gcd(count, _split_width(work) // context)) % expert:
        width = _widths(work) + f" over mesh.context {context}" * (context > 1)
        raise UserError(
            f"mesh.expert: {expert} must divide the experts ({count}) and the width ({width}). "
            f"Use {a_divisor_of(common)}."
        )


def _check_tensor(work: Workload) -> None:
    network, tensor = work.network, work.mesh.tensor
    if (common := network.common_size("HGFUWV")) % tensor:
        heads = f"{network.config.kv_heads}{_and_delta_heads(work)}"
        raise UserError(
            f"mesh.tensor: {tensor} must divide the key/value heads ({heads}), "
            f"the feed-forward width and the padded vocabulary. Use {a_divisor_of(common)}."
        )


# A CPU wants a chunk of logits that its cache can hold, and a GPU wants few, large products.
_LOGITS_AT_ONCE = {"cpu": 2**24, "gpu": 2**29, "tpu": 2**27}
_MOST_LAYERS_UNROLLED = 48  # Past this, the compile takes longer than the speed is worth.
_TOKENS_IN_A_TICK = 4096  # A device's. With more, the bubble grows and the products gain little.
_LONGEST_DENSE_MASK = 2**14  # For sequences that are spread: every device would hold all of it.


def layouts(work: Workload, machine: Machine) -> list[Layout]:
    """All that the config allows. Accumulating costs less than recomputing, so it comes first."""
    mesh, asked = mesh_shape(work, machine), work.compute.remat
    compute, teacher = _compute(work, machine, mesh), None
    if work.of_teacher:
        with _of_the_teacher():
            teacher = _compute(work.of_teacher.but({"compute.dtype": compute.dtype}), machine, mesh)
    sequences, offload = work.train.batch_size // mesh.batch_shards, work.optimizer.offload is True
    found = []
    for remat, (size, each), interleave in itertools.product(
        REMAT_POLICIES if asked == "auto" else [asked],
        _micro_batches_at_once(work, mesh),
        _interleavings(work, mesh),
    ):
        flow: Any = {"stage_batch_size": size} if mesh.pipeline > 1 else {}
        own = replace(compute, remat=remat, interleave=interleave, **flow)
        rest = (offload, teacher and replace(teacher, **flow), each * mesh.pipeline)
        found.append(Layout(mesh, own, size, sequences // size // each, *rest))
    return found


def _interleavings(work: Workload, mesh: MeshShape) -> list[int]:
    """Interleaved stages hold the layers in another order, which no plug-in or log must see."""
    is_seen = work.log.norms or work.log.metrics or work.network.loss != "cross_entropy"
    is_seen = is_seen or work.optimizer.name not in ("adamw", "muon")
    is_off = is_seen or work.optimizer.offload is True or mesh.pipeline == 1
    most = 1 if is_off else most_runs(work.network.config) // mesh.pipeline
    if (asked := work.compute.interleave) != "auto" and most % asked:
        raise UserError(
            f"compute.interleave: {asked} must divide a stage's layers. It needs mesh.pipeline, "
            "and no log.norms, offload, or plug-in loss, metric or optimizer. "
            f"Use {a_divisor_of(most)}."
        )
    return [n for n in range(1, most + 1) if most % n == 0 and asked in ("auto", n)]


def _compute(work: Workload, machine: Machine, mesh: MeshShape) -> Compute:
    def chosen(key: str, auto: Any) -> Any:
        return auto if (value := getattr(work.compute, key)) == "auto" else value

    chip, model, is_tpu = machine.chip, work.network.config, machine.chip.platform == "tpu"
    dtype = _dtype(work, chip)
    attention = Kernel(
        chip=chip,
        dtype=dtype,
        seq_len=work.data.seq_len,
        head_size=model.head_size,
        masks_documents=work.data.mask_documents,
        deterministic=work.compute.deterministic,
        block=chosen("attention_block", None),
        fused_backward=chosen("fused_backward", None),
        dense_mask=mesh.context == 1 or work.data.seq_len <= _LONGEST_DENSE_MASK,
    )
    fewest = 2 if machine.cores and machine.count > 1 else 3  # `over_cores` says why.
    unrolls = not is_tpu and mesh.pipeline == 1 and fewest <= model.layers <= _MOST_LAYERS_UNROLLED
    return Compute(
        dtype,
        choose_kernel(work.compute.attention, attention, work.network.attention_calls),
        unroll=chosen("unroll", unrolls),
        one_hot_embedding=chosen("embedding", "one_hot" if is_tpu else "gather") == "one_hot",
        logits_at_once=_LOGITS_AT_ONCE[chip.platform],
        compiler_options=tuple(xla_flags(machine, work.compute).items()),
        fp8=_is_fp8(work, chip),
        grouped=_grouped(work, chip, mesh),
    )


def _dtype(work: Workload, chip: Chip) -> str:
    asked = work.compute.dtype
    if asked == "float16" and (chip.platform == "tpu" or work.compute.matmul == "fp8"):
        what = "a TPU" if chip.platform == "tpu" else "fp8"
        raise UserError(f"compute.dtype: float16 does not go with {what}. Use auto or bfloat16.")
    if asked != "auto":
        return asked
    if chip.has_bfloat16:
        return "bfloat16"
    families = (FAMILIES[each.config.family] for each in (work.network, work.teacher) if each)
    return "float16" if chip.has_float16 and all(x.fits_float16 for x in families) else "float32"


def _is_fp8(work: Workload, chip: Chip) -> bool:
    if work.compute.matmul == "fp8" and not chip.has_fp8 and chip.platform != "cpu":
        raise UserError(
            f"compute.matmul: the {chip.name} has no fp8, which needs an NVIDIA GPU from Ada or "
            "Hopper on, or a TPU7x. Set it to auto."
        )
    return work.compute.matmul == "fp8"


def _grouped(work: Workload, chip: Chip, mesh: MeshShape) -> Grouped:
    model, request = work.network.config, work.compute.experts
    if not model.experts:
        if request != "auto":
            raise UserError("compute.experts: this model has no experts. Remove it.")
        return Grouped()
    matrix_size = model.width * model.expert_width // mesh.tensor
    return choose_grouped(request, chip, matrix_size, fp8=_is_fp8(work, chip))


def _micro_batches_at_once(work: Workload, mesh: MeshShape) -> list[tuple[int, int]]:
    """Each size, and how many such a device feeds a pipeline at once. The most come first."""
    batch, wanted = work.train.batch_size, work.train.micro_batch_size
    sequences, left_over = divmod(batch, mesh.batch_shards)
    if left_over:
        axes = "mesh.data × mesh.fsdp" + " × mesh.expert" * (mesh.expert > 1)
        axes += " × mesh.pipeline, which needs a micro-batch for each stage" * (mesh.pipeline > 1)
        raise UserError(
            f"train.batch_size: {batch} sequences do not split over {mesh.batch_shards} devices "
            f"({axes}). Use a multiple, such as {(sequences + 1) * mesh.batch_shards}."
        )
    if wanted != "auto" and sequences % wanted:
        for_each = f", as many for each of {mesh.pipeline} stages" * (mesh.pipeline > 1)
        raise UserError(
            f"train.micro_batch_size: each device has {sequences * mesh.pipeline} sequences a "
            f"step, which do not split into micro-batches of {wanted}{for_each}. "
            f"Use auto or {a_divisor_of(sequences)}."
        )
    at_once = [n for n in range(sequences, 0, -1) if sequences % n == 0]
    if mesh.pipeline == 1:
        return [(size, 1) for size in at_once if wanted in ("auto", size)]
    if wanted != "auto":
        return [(wanted, count // wanted) for count in at_once if count % wanted == 0]
    most = _TOKENS_IN_A_TICK * mesh.context // work.data.seq_len
    sizes = [math.gcd(count, power_of_two_below(min(most, count // 4))) for count in at_once]
    return [(size, count // size) for size, count in zip(sizes, at_once, strict=True)]


# At twice this size nothing is gained, and each device would hold a copy of its state.
_MOST_PARAMETERS = 2_000_000
_FEWEST_TOKENS = 256  # A device's, in a step.


def over_cores(work: Workload, machine: Machine) -> tuple[Workload, Machine]:
    """On the most cores that the batch splits over. XLA's own threads use any that are left.

    XLA splits every operation over the cores, and a small model's operations are too short to repay
    that. As data-parallel devices, the cores meet only to add up their gradients. They must not do
    so in a loop over the layers: XLA may start another collective beside it, and then hang.
    """
    is_loop = work.compute.unroll is False or work.network.config.layers > _MOST_LAYERS_UNROLLED
    tokens = work.train.batch_size * work.data.seq_len
    copies = work.but({"mesh.fsdp": 1}) if work.mesh.fsdp == "auto" else work
    for count in range(len(machine.cores), 1, -1):
        pays = work.network.parameters <= _MOST_PARAMETERS and tokens >= count * _FEWEST_TOKENS
        if (pays and not is_loop) or work.mesh.data != "auto":
            chip = machine.chip._replace(memory=machine.chip.memory // count)
            shared = replace(machine, chip=chip, count=count, devices=machine.cores[:count])
            with suppress(UserError):  # The batch, the micro-batch or the mesh rules it out.
                layouts(copies, shared)
                return copies, shared
    return work, machine
