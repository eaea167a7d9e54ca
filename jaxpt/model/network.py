"""What there is to know of a model without its weights: their names and axes, FLOPs and memory."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxpt.config import plugins
from jaxpt.config.model import ModelConfig
from jaxpt.config.training import LoraConfig, WeightKind
from jaxpt.devices.mesh import placed
from jaxpt.kernels.attention import AttentionCall
from jaxpt.model.layers import Compute, Context, Saved, Stacks, cache_id
from jaxpt.model.lora import adapt
from jaxpt.model.transformer import (
    Params,
    Transformer,
    bind,
    context_of,
    make_plugin,
    params_of,
    run_part,
    variables_of,
)


class Weight(NamedTuple):
    """One of a model's named arrays. Its axes have the letters of devices/mesh.py."""

    shape: tuple[int, ...]
    stack: str
    """The leading axes along which it holds one such weight after another: "L" in a block, and
    "LN" for its experts."""
    own: str
    """The other axes. A projection's have an arrow between inputs and outputs: "D->HK"."""
    kind: WeightKind | None
    """None for a variable that no gradient trains."""
    layers: tuple[int, ...] = ()
    """The numbers of the layers that it is stacked over."""
    dtype: Any = np.dtype("float32")
    adapts: str | None = None
    """If LoRA added it, the name of the weight that it changes."""

    @property
    def axes(self) -> str:
        return self.stack + self.own.replace("->", "")

    @property
    def is_table(self) -> bool:
        """Whether it has a vector for each token: the embeddings, or the output matrix."""
        return self.axes == "VD"

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """A projection's inputs and outputs."""
        own, split = self.shape[len(self.stack) :], self.own.index("->")
        return math.prod(own[:split]), math.prod(own[split:])

    def frozen_in(self, dtype: str) -> "Weight":
        """As the devices hold it if no step changes it. Vectors and routers work in float32."""
        is_narrow = self.kind in ("matrices", "embeddings") and "R" not in self.own
        return self._replace(dtype=jnp.dtype(dtype)) if is_narrow else self

    def place(self, values: np.ndarray, mesh: Mesh) -> Array:
        """A table's values may lack the rows that only pad it."""
        values = values.astype(self.dtype, copy=False)
        if values.shape != self.shape:
            values = np.pad(values, [(0, self.shape[0] - len(values)), (0, 0)][: values.ndim])
        return jax.make_array_from_callback(self.shape, placed(mesh, self.axes), values.__getitem__)


@dataclass(frozen=True)
class Network:
    """A model's description. It holds no weights: `bind` gives the `Transformer` with some."""

    config: ModelConfig
    """Its `max_positions` must be set."""
    vocab_size: int
    loss: str = "cross_entropy"
    """A loss that is a module adds its weights to the model's, as `loss.*`."""
    lora: LoraConfig | None = None
    new_tokens: tuple[int, ...] = ()
    """The ids whose rows LoRA trains."""
    plugins_version: int = field(default_factory=plugins.version)

    def _build(self, key: Any) -> Transformer:
        rngs = nnx.Rngs(key)
        model: Any = Transformer(self.config, self.vocab_size, rngs=rngs)
        if inspect.isclass(plugins.registered("loss", self.loss)):
            model.loss = make_plugin("loss", self.loss, self.config, rngs)
        if self.lora:
            adapt(model, self.lora, self.new_tokens, rngs)
        return model

    @cached_property
    @lru_cache(maxsize=64)  # noqa: B019
    def skeleton(self) -> Transformer:
        """The model with shapes in place of its arrays. Equal networks share one."""
        return jax.eval_shape(lambda: self._build(0))

    def bind(self, params: Params, compute: Compute) -> Transformer:
        return bind(self.skeleton, params, compute)

    def init(self, key: Array) -> Params:
        params = params_of(self._build(key))
        return {name: jnp.asarray(params[name], each.dtype) for name, each in self.weights.items()}

    @cached_property
    def weights(self) -> dict[str, Weight]:
        layers: dict[str, tuple[int, ...]] = {}
        for part, own in self.config.layers_by_part.items():
            names = variables_of(self.skeleton.blocks[part])
            layers |= {f"blocks.{part}.{name}": own for name in names}
        return {
            name: _described(name, variable, layers.get(name, ()), self.config.width)
            for name, variable in variables_of(self.skeleton).items()
        }

    @property
    def model_weights(self) -> dict[str, Weight]:
        """The weights without the loss's own or LoRA's, which serve only in training."""
        return {
            name: weight
            for name, weight in self.weights.items()
            if not (name.startswith("loss.") or weight.adapts)
        }

    @property
    def plugin_weights(self) -> dict[str, str]:
        """For run.json, by `KIND NAME`: the names and shapes of each module's arrays."""
        owners = {f"{kind} {name}": f"blocks.{name}." for kind, name in self.config.plugins}
        owners[f"loss {self.loss}"] = "loss."
        return {
            title: ", ".join(
                f"{name.removeprefix(prefix)} {list(weight.shape[len(weight.stack) :])}"
                for name, weight in self.weights.items()
                if name.startswith(prefix) and not weight.adapts
            )
            for title, prefix in owners.items()
            if title.startswith(("mixer", "feed_forward", "loss"))
        }

    def require_as_recorded(self, recorded: dict[str, dict[str, str]]) -> None:
        """A module whose weights have changed would find every checkpoint damaged."""
        for title, now in self.plugin_weights.items():
            if (then := recorded.get(title, {}).get("weights", now)) != now:
                fault = f"has {now or 'no weights'}, but the run has {then or 'none'}."
                kind, name = title.split(" ", 1)
                raise plugins.mistake(kind, name, f"{fault} Undo the change, or start a new run.")

    def real_shape(self, name: str) -> tuple[int, ...]:
        """A weight's shape without the ids that pad the vocabulary."""
        weight = self.weights[name]
        sizes = zip(weight.axes, weight.shape, strict=True)
        return tuple(self.vocab_size if axis == "V" else size for axis, size in sizes)

    def shardings(self, mesh: Mesh) -> dict[str, NamedSharding]:
        return {name: placed(mesh, weight.axes) for name, weight in self.weights.items()}

    def place(self, read: Callable[[str], np.ndarray], mesh: Mesh) -> Params:
        """Put a model's existing weights on the mesh, one at a time."""
        return {name: each.place(read(name), mesh) for name, each in self.model_weights.items()}

    @property
    def max_positions(self) -> int:
        return self.config.max_positions or 0

    @property
    def longest_text(self) -> int:
        """Rotary angles go on past the context that they were trained on. A table does not."""
        return self.max_positions if self.config.positions == "learned" else 2**24

    @property
    def padded_vocab_size(self) -> int:
        return self.weights["embed.weight"].shape[0]

    @property
    def parameters(self) -> int:
        weights = self.model_weights
        return sum(math.prod(self.real_shape(name)) for name in weights if weights[name].kind)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token meets: all but the experts that it does not go to."""
        if not (experts := self.config.experts):
            return self.parameters
        routed = sum(math.prod(w.shape) for w in self.weights.values() if "N" in w.stack)
        return self.parameters - routed // experts.count * (experts.count - experts.active)

    @property
    def attention_calls(self) -> list[AttentionCall]:
        layers = [
            x for x in self.config.layer_specs if x.mixer in ("attention", "latent_attention")
        ]
        return list(dict.fromkeys(self.parts[x.mixer].kernel_call(x) for x in layers))

    def common_size(self, letters: str) -> int:
        """The largest number that divides every axis, of any weight, with one of these letters."""
        weights = self.weights.values()
        sizes = (each for weight in weights for each in zip(weight.axes, weight.shape, strict=True))
        return math.gcd(*(size for letter, size in sizes if letter in letters))

    def empty_caches(self, length: int, dtype: str) -> Stacks | None:
        """For sampling a text of up to `length` tokens. None if some part cannot use a cache."""
        config, by_id = self.config, dict[Any, list[Any]]()
        for layer in config.all_layer_specs:
            for name in (layer.mixer, layer.feed_forward):
                if not hasattr(part := self.parts[name], "empty_cache"):
                    return None
                with plugins.blamed(config.kind_of(name), name):
                    cache = part.empty_cache(min(length, layer.window or length), dtype)
                if cache is not None:
                    by_id.setdefault(cache_id(name, layer), []).append(cache)
        return {id_: jax.tree.map(lambda *each: jnp.stack(each), *by_id[id_]) for id_ in by_id}

    def flops_per_token(self, seq_len: int, scored: int) -> float:
        """Forward and backward, with causal attention at half and nothing recomputed."""
        config, head = self.config, self.skeleton.head
        pattern = 0.0
        for layer in config.layer_specs:
            for name in (layer.mixer, layer.feed_forward):
                if hasattr(part := self.parts[name], "flops"):
                    with plugins.blamed(config.kind_of(name), name):
                        pattern += part.flops(seq_len, layer.window)
                else:
                    pattern += _compilers_flops(self, name, seq_len)
        blocks = pattern * config.layers / len(config.layer_specs)
        logits = 6 * self.vocab_size * config.width * scored / seq_len
        return blocks + (head.transform.flops if config.head_transform else 0) + logits

    def gradient_flops(self, name: str, share_scored: float) -> float:
        """The part of `flops_per_token` that goes into one weight's own gradient."""
        weight, config = self.weights[name], self.config
        if name == ("embed.weight" if config.tie_embeddings else "head.weight"):
            return 2 * self.vocab_size * config.width * share_scored
        if weight.kind != "matrices":
            return 0
        experts = config.experts if "N" in weight.stack else None
        return 2 * math.prod(weight.shape) * (experts.active / experts.count if experts else 1)

    @lru_cache(maxsize=64)  # noqa: B019  The search asks for thousands of layouts.
    def saved_activations(self, remat: str, seq_len: int) -> list[Saved]:
        """What each block keeps of a token for the backward pass."""

        def of_part(name: str) -> Saved:
            if hasattr(part := self.parts[name], "saved_activations"):
                return part.saved_activations(remat)
            return Saved(whole=_traced_residuals(self, name, seq_len) if remat == "none" else 0)

        def of_block(parts: list[Saved]) -> Saved:
            norms = 4 if self.config.branch_norm == "both" else 2
            inputs = norms if remat == "none" else 1  # Each norm's input, or else the block's.
            parts.append(Saved(whole=inputs * self.config.width))
            return Saved(*map(sum, zip(*parts, strict=True)))

        layers = self.config.all_layer_specs
        return [of_block([of_part(layer.mixer), of_part(layer.feed_forward)]) for layer in layers]

    @cached_property
    def parts(self) -> dict[str, Any]:
        """Each part as it is in one layer, with shapes in place of its arrays."""

        def unstacked(array: Any) -> Any:
            return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)

        names = self.config.layers_by_part
        return {name: jax.tree.map(unstacked, self.skeleton.blocks[name]) for name in names}


def _described(name: str, variable: Any, layers: tuple[int, ...], width: int) -> Weight:
    (array,) = jax.tree.leaves(variable)
    metadata = variable.get_metadata() if isinstance(variable, nnx.Variable) else {}
    stack = ("L" if layers else "") + metadata.get("stack", "")
    shape = array.shape[len(stack) :]
    own = metadata.get("axes") or _plain_axes(name, shape, width)
    if not (isinstance(variable, nnx.Param) and jnp.issubdtype(array.dtype, jnp.floating)):
        return Weight(array.shape, stack, own, None, layers, array.dtype)
    kind: WeightKind = "matrices" if "->" in own else "vectors"
    if own in ("VD", "PD", "YD") or name.endswith(".embedding"):
        kind = "embeddings"
    return Weight(array.shape, stack, own, kind, layers, adapts=metadata.get("adapts"))


def _plain_axes(name: str, shape: tuple[int, ...], width: int) -> str:
    """Axes for a weight that names none. FSDP splits its longest multiple of the width.

    As in Flax, a kernel's last axis is its output. So are the middle ones of one that leads from
    the width to heads.
    """
    letters = ["E"] * len(shape)
    if splittable := [size for size in shape if size % width == 0]:
        letters[shape.index(max(splittable))] = "D"
    is_matrix = sum(size > 1 for size in shape) > 1 and not name.endswith((".bias", ".scale"))
    if is_matrix:
        letters.insert(1 if shape[0] == width != shape[-1] else -1, "->")
    return "".join(letters)


def run_alone(
    config: ModelConfig,
    name: str,
    part: Any,
    x_BTD: Array,
    segments_BT: Array,
    start: int = 0,
    cache: Any = None,
) -> tuple[Array, Context]:
    """A part by itself, as in the first layer that has it. `cache` has `start` tokens in it."""
    layer = config.all_layer_specs[config.layers_by_part[name][0]]
    indices_T = start + jnp.arange(x_BTD.shape[1])
    positions_BT = indices_T - jax.vmap(jnp.searchsorted)(segments_BT, segments_BT)
    context = context_of(config, layer, Compute(), positions_BT, segments_BT, None, indices_T)
    if cache is not None:
        context.extras[cache_id(name, layer)] = cache
    return run_part(config.kind_of(name), part, x_BTD, context), context


def with_pull_back(config: ModelConfig, name: str, part: Any, x: Array, segments: Array) -> Any:
    """As `jax.vjp` of a part by itself, for its weights and its input."""
    graph = nnx.graphdef(part)
    weights, rest = nnx.state(part, nnx.Param), nnx.state(part, nnx.Not(nnx.Param))

    def output(weights: Any, x: Array) -> Array:
        return run_alone(config, name, nnx.merge(graph, weights, rest, copy=True), x, segments)[0]

    return jax.vjp(output, weights, x)


def _abstract_inputs(network: Network, name: str, sequences: int, seq_len: int) -> tuple[Any, ...]:
    x_BTD = jax.ShapeDtypeStruct((sequences, seq_len, network.config.width), np.float32)
    return network.parts[name], x_BTD, jax.ShapeDtypeStruct((sequences, seq_len), np.int32)


@lru_cache(maxsize=64)
def _compilers_flops(network: Network, name: str, seq_len: int) -> float:
    def forward_and_backward(*inputs: Any) -> Any:
        y_BTD, pull_back = with_pull_back(network.config, name, *inputs)
        return y_BTD, pull_back(y_BTD)

    with plugins.blamed(network.config.kind_of(name), name):
        lowered = jax.jit(forward_and_backward).lower(*_abstract_inputs(network, name, 1, seq_len))
    cost: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    flops = cost.get("flops", 0) / seq_len
    if "stablehlo.while" not in lowered.as_text():
        return flops
    # The compiler counts a loop's body once. A token meets each matrix at least once.
    own = [each for key, each in network.weights.items() if key.startswith(f"blocks.{name}.")]
    return max(flops, sum(6 * math.prod(w.matrix_shape) for w in own if w.kind == "matrices"))


@lru_cache(maxsize=64)
def _traced_residuals(network: Network, name: str, seq_len: int) -> float:
    """The float32 values of a token that its gradient holds on to, as twice as many narrow ones."""

    def held(sequences: int) -> int:
        traced = functools.partial(with_pull_back, network.config, name)
        with plugins.blamed(network.config.kind_of(name), name):
            _, pull_back = jax.eval_shape(
                traced, *_abstract_inputs(network, name, sequences, seq_len)
            )
        return sum(each.size for each in jax.tree.leaves(pull_back))

    return 2 * (held(2) - held(1)) / seq_len
