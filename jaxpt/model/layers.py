"""What a model is made of: projections, norms, tables, the feed-forward, and their context.

A mixer or a feed-forward, built in or a user's, is an `nnx.Module` that is made as
`Part(config, rngs=rngs)` and called as `part(x_BTD, context)`. These methods are optional:

- `flops(seq_len, window)`: for a token, forward and backward. Default: the compiler's count;
- `saved_activations(remat)`: what the backward pass finds kept. Default: measured by tracing;
- `empty_cache(length, dtype)`: its `context.cache` before any token. Without this method, each
  token is sampled by running over the whole text again;
- `after_step(totals)`: changes its variables once the weights are updated, and returns metrics.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxpt.config import plugins
from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.devices.mesh import as_sequences, as_tokens, constrain, token_shards
from jaxpt.kernels.attention import KEPT_FOR_BACKWARD, STATIC, Kernel
from jaxpt.kernels.grouped_matmul import Grouped
from jaxpt.kernels.matmul import fp8_matmul, matmul


def is_attention(primitive: Any, *_: Any, **parameters: Any) -> bool:
    # cuDNN's kernel takes no checkpoint name, so it is known by its own.
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or (primitive.name == "name" and parameters["name"] == KEPT_FOR_BACKWARD)


# What a block keeps for the backward pass beside its input, from the fastest to the leanest.
REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "selective": is_attention,
    "full": jax.checkpoint_policies.nothing_saveable,
}

# For elementwise work: redo it in the backward pass rather than keep its float32 intermediates.
recomputed = jax.checkpoint


@dataclass(frozen=True)
class Compute:
    """How the model's function is computed. No choice here changes it, beyond rounding."""

    dtype: str = "float32"
    kernel: Kernel = field(default_factory=Kernel)
    remat: str = "none"
    unroll: bool = False
    """Compile each layer apart: slower to compile than a loop, but faster to run."""
    one_hot_embedding: bool = False
    logits_at_once: int = 2**23
    """The most logits that a device holds at a time in the loss."""
    compiler_options: tuple[tuple[str, bool | int | float | str], ...] = ()
    fp8: bool = False
    """Whether the blocks' projections are in fp8. `grouped` says so for the experts."""
    grouped: Grouped = field(default_factory=Grouped)
    stage_batch_size: int = 1
    """Under `mesh.pipeline`, a device's sequences in each micro-batch that flows through."""
    interleave: int = 1
    """How many runs of layers a stage holds. Above 1, the stacks have each stage's together."""

    @property
    def fuses(self) -> bool:
        """An accelerator fuses a reshaping into the work beside it. A CPU makes a copy."""
        return self.kernel.chip.platform != "cpu"

    def checkpointed(self, block: Callable[..., Any], in_a_loop: bool) -> Any:
        """`block`, recomputing in the backward pass what the remat policy does not keep."""
        policy = REMAT_POLICIES[self.remat]
        # Outside a loop, the compiler would see that it has done this work, and keep the results.
        return jax.checkpoint(block, policy=policy, prevent_cse=not in_a_loop) if policy else block

    def jit(self, mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` with these settings, and with `mesh` as the current one while tracing."""
        # Left to themselves, accelerators would round the factors of a float32 product.
        precision = "highest" if self.dtype == "float32" else "default"

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            with (
                jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
                jax.default_matmul_precision(precision),
            ):
                return function(*arguments)

        return jax.jit(traced, compiler_options=dict(self.compiler_options), **options)


class StackId(NamedTuple):
    """Names something that is stacked over the layers that have it."""

    kind: str
    """What goes into a layer: "weights", "index" or "cache". What comes out: "cache", "metric",
    "loss" or "total"."""
    part: str = ""
    name: str = ""


Stacks = dict[StackId, Any]


def cache_id(part: str, layer: LayerSpec) -> StackId:
    """A cache's length depends on the window, so each window has its own stack."""
    return StackId("cache", part, str(layer.window))


@jax.tree_util.register_dataclass
@dataclass
class Context:
    """What a part is told beside its input, and where it leaves what it has beside its output."""

    layer: LayerSpec = field(metadata=STATIC)
    compute: Compute = field(metadata=STATIC)
    positions: Array
    """[B, T]: each token's position in its document."""
    segments: Array
    """[B, T]: the number of each token's document. Different ones must not see each other."""
    is_real: Array
    """[B, T]: false for padding."""
    indices_T: Array
    """Each token's index in the sequence, counting those that are in the cache."""
    rotation: tuple[Array, Array] | None
    """The cosines and sines of the rotary angles, which are worked out once for all layers."""
    dropout_keys: Array | None = None
    """[B]: each sequence's random key. None in evaluation."""
    part: str = field(default="", metadata=STATIC)
    """The name of the part that is running. What it logs or caches is filed under that."""
    extras: Stacks = field(default_factory=dict)

    @property
    def cache(self) -> Any:
        """In sampling, what the part has kept of the earlier tokens. Otherwise None."""
        return self.extras.get(cache_id(self.part, self.layer))

    @cache.setter
    def cache(self, cache: Any) -> None:
        if self.cache is not None:
            self.extras[cache_id(self.part, self.layer)] = cache

    def log(self, name: str, value: Array) -> None:
        """A scalar, or one for each sequence. Its mean over the layers and the batch is logged."""
        value_B = jnp.broadcast_to(value, len(self.segments)).astype(jnp.float32)
        self.extras[StackId("metric", self.part, name)] = value_B

    def add_loss(self, name: str, value: Array, weight: float = 1.0) -> None:
        """As `log`, and `weight` times that mean is added to the loss."""
        self.log(name, value)
        self.extras[StackId("loss", self.part, name)] = (
            weight * self.extras[StackId("metric", self.part, name)]
        )

    def add_to_total(self, name: str, value: Array) -> None:
        """The part's `after_step` gets this layer's sum over the micro-batches."""
        self.extras[StackId("total", self.part, name)] = jax.lax.stop_gradient(value)


class Saved(NamedTuple):
    """How many values a token leaves for the backward pass, by how the mesh splits them."""

    whole: float = 0
    split: int = 0
    """The values of query heads and feed-forward widths, which `mesh.tensor` splits."""
    keys: int = 0
    """The values of key/value heads."""
    routed: int = 0
    """The values inside the experts that the token goes to."""
    recurrent: int = 0
    """As `split`, but their gradients come a chunk at a time, and so take no room."""


def shape_of(axes: str, config: ModelConfig, **own_sizes: int) -> list[int]:
    """A part gives the length of each axis that is not as in `config.axis_sizes`, as `K=64`."""
    sizes = config.axis_sizes | own_sizes
    return [sizes[letter] for letter in axes.replace("->", "")]


def normal(axes: str, shape: list[int], std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs(), shape), axes=axes)


def filled(axes: str, shape: list[int], value: float) -> nnx.Param:
    return nnx.Param(jnp.full(shape, value, jnp.float32), axes=axes)


_BIASED: dict[Any, tuple[str, ...]] = {
    "qkv": ("D->HK", "D->GK"),
    "attention": ("D->HK", "D->GK", "HK->D"),
}


class Linear(nnx.Module):
    """A projection named by its axes: "D->HK" maps the model width to heads."""

    def __init__(self, axes: str, config: ModelConfig, rngs: nnx.Rngs, **own_sizes: int):
        self.inputs, self.outputs = axes.split("->")
        shape, std = shape_of(axes, config, **own_sizes), config.init_std
        if self.outputs == "D" and not config.post_norm:
            # The 2 × layers branches that add to the residual stream share one branch's variance.
            std = 0 if config.init == "mup" else std / math.sqrt(2 * config.layers)
        self.weight = normal(axes, shape, std, rngs)
        is_biased = config.bias is True or axes in _BIASED.get(config.bias, ())
        self.bias = filled(self.outputs, shape[len(self.inputs) :], 0) if is_biased else None
        self.flops = 6 * math.prod(shape)  # For a token, forward and backward.
        self.lora: Any = nnx.data(None)
        """What lora.py adds to it. Code that multiplies by `weight` itself would leave that out."""

    def __call__(self, x: Array, in_fp8: bool = False) -> Array:
        weight, split = self.weight[...], len(self.inputs)
        y = project(x, weight.reshape(math.prod(weight.shape[:split]), -1), in_fp8)
        if self.lora is not None:
            y += self.lora(x)
        return self.add_bias(y.reshape(*x.shape[:2], *weight.shape[split:]))

    def add_bias(self, y: Array) -> Array:
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        return constrain(y, f"BT{self.outputs}")


def project(x_BTI: Array, weight_IO: Array, in_fp8: bool) -> Array:
    # As one matrix by another: with more axes, a CPU copies to transpose for the gradient.
    x = as_tokens(x_BTI).reshape(-1, len(weight_IO))
    y = fp8_matmul(x, weight_IO) if in_fp8 else matmul(x, weight_IO)
    return as_sequences(y, len(x_BTI))


class Norm(nnx.Module):
    """RMSNorm or LayerNorm over the last axes, computed in float32."""

    def __init__(self, axes: str, config: ModelConfig, **own_sizes: int):
        shape = shape_of(axes, config, **own_sizes)
        self.eps, self.centres = config.norm_eps, config.norm in ("layer", "layer_no_bias")
        self.offset = 1 if config.norm == "rms_plus_one" else 0
        self.scale = filled(axes, shape, 1 - self.offset)
        self.bias = filled(axes, shape, 0) if config.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        # On a list of tokens, as the products around it are, so that it compiles to one kernel.
        return as_sequences(self._normalise(as_tokens(x)), len(x))

    @recomputed
    def _normalise(self, x: Array) -> Array:
        y, scale = x.astype(jnp.float32), self.scale[...] + self.offset
        axes = tuple(range(-scale.ndim, 0))
        if self.centres:
            y -= y.mean(axes, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(axes, keepdims=True) + self.eps) * scale
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Embedding(nnx.Module):
    """A vector for each id."""

    def __init__(self, axis: str, count: int, config: ModelConfig, rngs: nnx.Rngs):
        std = 1 if config.init == "mup" else config.init_std
        self.weight = normal(f"{axis}D", [count, config.width], std, rngs)

    def __call__(self, ids_BT: Array, compute: Compute) -> Array:
        def look_up(table_VD: Array, ids: Array) -> Array:
            if compute.one_hot_embedding:  # Its gradient is a product too, not a scatter.
                return matmul(jax.nn.one_hot(ids, len(table_VD), dtype=compute.dtype), table_VD)
            return table_VD[ids].astype(compute.dtype)

        table_ZVD = per_device(table_of(self), *ids_BT.shape)
        x = jax.vmap(look_up)(table_ZVD, as_tokens(ids_BT).reshape(len(table_ZVD), -1))
        return constrain(as_sequences(x.reshape(ids_BT.size, -1), len(ids_BT)), "BTD")


def table_of(module: Any) -> Array:
    """The embeddings or the output matrix. Under LoRA, new tokens' rows are trained beside it."""
    table_VD = module.weight[...]
    return module.lora(table_VD) if hasattr(module, "lora") else table_VD


def per_device(table: Array, sequences: int, length: int) -> Array:
    """A table [V, D] as [Z, V, D], with a copy for each device that has some of a batch's tokens.

    Each device then sums its own gradient. A table that has its copies is left as it is.
    """
    copies = token_shards(sequences, length)
    return constrain(jnp.broadcast_to(table, (copies, *table.shape[-2:])), "ZV")


class Mlp(nnx.Module):
    """The dense feed-forward. `axis` names its width, which an expert has its own of."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, axis: str = "F"):
        self.activation = config.activation
        self.width, self.hidden_width = config.width, config.axis_sizes[axis]
        self.gate = Linear(f"D->{axis}", config, rngs) if config.gated else None
        self.up = Linear(f"D->{axis}", config, rngs)
        self.down = Linear(f"{axis}->D", config, rngs)

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        in_fp8 = context.compute.fp8
        up_BTF = self.up(x_BTD, in_fp8)
        gate_BTF = self.gate(x_BTD, in_fp8) if self.gate else None
        hidden_BTF = recomputed(functools.partial(activate, self.activation))(up_BTF, gate_BTF)
        return self.down(hidden_BTF, in_fp8)

    def flops(self, seq_len: int, window: int | None) -> float:
        return sum(each.flops for each in (self.gate, self.up, self.down) if each)

    def saved_activations(self, remat: str) -> Saved:
        if remat != "none":
            return Saved()
        return Saved(whole=self.width, split=self.hidden_width * (3 if self.gate else 2))

    def empty_cache(self, length: int, dtype: str) -> None:
        """It looks at one token at a time, so it keeps nothing."""


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


def activate(activation: str, up: Array, gate: Array | None) -> Array:
    if activation == "clamped_swiglu" and gate is not None:
        gate = jnp.minimum(gate, 7)
        return gate * jax.nn.sigmoid(scaled(gate, 1.702)) * (jnp.clip(up, -7, 7) + 1)
    function = ACTIVATIONS.get(activation) or shape_preserving("activation", activation)
    return function(up) if gate is None else function(gate) * up


def shape_preserving(kind: str, name: str, function: Any = None) -> Callable[..., Array]:
    """A plug-in, or a module that it has made, whose result replaces its first argument."""

    def call(x: Array, *others: Any) -> Array:
        with plugins.blamed(kind, name):
            y = (plugins.find(kind, name) if function is None else function)(x, *others)
        if (shape := getattr(y, "shape", f"a {type(y).__name__}")) != x.shape:
            raise plugins.mistake(kind, name, f"must return the shape {x.shape}, not {shape}.")
        return y.astype(x.dtype)

    return call


def scaled(x: Array, factor: float) -> Array:
    """In float32, because bfloat16 would round the factor itself, by up to 0.4%."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def dropout(x_BTD: Array, rate: float, keys_B: Array | None, site: int | Array) -> Array:
    """Each sequence has its own key, so its mask depends on neither the mesh nor accumulation."""
    if keys_B is None or rate == 0:
        return x_BTD

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x_BTD.shape[1:])

    return jnp.where(jax.vmap(kept)(keys_B), x_BTD / (1 - rate), 0)
