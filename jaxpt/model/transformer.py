"""The one transformer: embeddings, blocks of a mixer and a feed-forward each, and the head.

Axes are B (batch), T (position), D (width) and V (vocabulary). `constrain`, `as_tokens` and
`as_sequences` only lay an array out over the devices: they change no value.
"""

import functools
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxpt.config import plugins
from jaxpt.config.model import LayerSpec, ModelConfig
from jaxpt.devices.mesh import as_sequences, as_tokens, constrain, round_up, shards
from jaxpt.errors import UserError
from jaxpt.kernels.attention import STATIC
from jaxpt.model.attention import Attention, rotation_at
from jaxpt.model.gated_delta import GatedDelta
from jaxpt.model.latent_attention import LatentAttention
from jaxpt.model.layers import (
    Compute,
    Context,
    Embedding,
    Linear,
    Mlp,
    Norm,
    StackId,
    Stacks,
    activate,
    cache_id,
    dropout,
    filled,
    normal,
    scaled,
    shape_preserving,
    table_of,
)
from jaxpt.model.moe import Experts
from jaxpt.model.pipeline import Contexts, through_stages
from jaxpt.runs.folder import OWN_KEYS

Params = dict[str, Array]
"""A model's weights and other variables, by dotted names such as `blocks.mlp.up.weight`."""

PARTS: dict[str, Any] = {
    "attention": Attention,
    "latent_attention": LatentAttention,
    "gated_delta": GatedDelta,
    "mlp": Mlp,
    "experts": Experts,
}
"""The built-in mixers and feed-forwards. layers.py says what a part is."""

VOCAB_MULTIPLE = 128  # Suits the matrix units and any usual mesh. Checkpoints depend on it.
IMPOSSIBLE = -1e30  # The bias, and so the logit, of an id that only pads the vocabulary.
_LAYER_INDEX = StackId("index")


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, *, rngs: nnx.Rngs):
        self.config, self.vocab_size = config, vocab_size
        padded = round_up(vocab_size, VOCAB_MULTIPLE)
        self.embed = Embedding("V", padded, config, rngs)
        if config.positions == "learned":
            self.position = Embedding("P", config.max_positions or 0, config, rngs)
        if config.token_types:
            self.token_type = Embedding("Y", config.token_types, config, rngs)
        if config.post_norm or config.embed_norm:
            self.embed_norm = Norm("D", config)
        if not config.post_norm:
            self.final_norm = Norm("D", config)
        self.blocks = _stacked_parts(config, rngs())
        self.head = Head(config, padded, rngs)
        # What the training step sets for each micro-batch.
        self.compute = Compute()
        self.dropout_keys_B: Array | None = nnx.data(None)
        self.z_loss = 0.0
        self.max_targets: int | None = None  # The most in a sequence, if that is known.
        self.teacher: Any = None  # A `Teacher` of loss.py.
        self.sample: Any = nnx.data(None)  # A `Sample` of sampled_softmax.py.

    def __call__(
        self, ids_BT: Array, positions_BT: Array | None = None, segments_BT: Array | None = None
    ) -> Array:
        """The logits, [B, T, vocab_size]. By default, each sequence is one document."""
        ids_BT = jnp.asarray(ids_BT)
        if ids_BT.ndim == 1:
            return self(*jax.tree.map(lambda x: x[None], (ids_BT, positions_BT, segments_BT)))[0]
        if positions_BT is None:
            positions_BT = jnp.broadcast_to(jnp.arange(ids_BT.shape[1]), ids_BT.shape)
        if segments_BT is None:
            segments_BT = jnp.zeros_like(ids_BT)
        x_BTD, _ = self.hidden_states(ids_BT, positions_BT, segments_BT)
        # JAX would take an id that is out of range for another, and under `jit` cannot raise.
        is_valid_B11 = ((ids_BT >= 0) & (ids_BT < self.vocab_size)).all(1)[:, None, None]
        return jnp.where(is_valid_B11, self.logits(x_BTD), jnp.nan)

    def hidden_states(
        self,
        ids_BT: Array,
        positions_BT: Array,
        segments_BT: Array,
        *,
        is_real_BT: Array | None = None,
        caches: Stacks | None = None,
    ) -> tuple[Array, Stacks]:
        """Each token's last hidden state, and the extras that the parts left in their contexts."""
        config = self.config
        indices_T = jnp.arange(ids_BT.shape[1]) if caches is None else positions_BT[0]
        tokens = (positions_BT, segments_BT, is_real_BT)
        contexts = {
            layer: context_of(config, layer, self.compute, *tokens, indices_T, self.dropout_keys_B)
            for layer in dict.fromkeys(config.layer_specs)
        }
        x_BTD = self._embed(ids_BT, positions_BT)
        x_BTD, extras = self._through_blocks(x_BTD, contexts, caches or {})
        return x_BTD if config.post_norm else self.final_norm(x_BTD), extras

    def logits(self, x_BTD: Array) -> Array:
        """All logits at once. The loss takes them a chunk at a time."""
        table_VD, bias_V = self.output_layer()
        x_BTD = self.head(x_BTD)
        products_BTV = constrain(x_BTD @ table_VD.astype(x_BTD.dtype).T, "BTV")
        logits_BTV = biased_and_capped(products_BTV, bias_V, self.config.logit_cap)
        return logits_BTV[..., : self.vocab_size]

    def output_layer(self) -> tuple[Array, Array | None]:
        """The output matrix and its bias. Ids that only pad the vocabulary get no probability."""
        table = table_of(self.embed if self.config.tie_embeddings else self.head)
        bias_V = self.head.bias[...] if self.config.head_transform else None
        if self.vocab_size < table.shape[-2]:
            is_real_V = jnp.arange(table.shape[-2]) < self.vocab_size
            bias_V = jnp.where(is_real_V, 0.0 if bias_V is None else bias_V, IMPOSSIBLE)
        return table, bias_V

    def _embed(self, ids_BT: Array, positions_BT: Array) -> Array:
        config = self.config
        x_BTD = self.embed(ids_BT, self.compute)
        if config.scale_embeddings:
            x_BTD = scaled(x_BTD, config.width**0.5)
        if config.positions == "learned":
            if (length := ids_BT.shape[1]) > (config.max_positions or 0):
                raise UserError(f"This model has {config.max_positions} positions, not {length}.")
            x_BTD += self.position(positions_BT, self.compute)
        if config.token_types:
            x_BTD += self.token_type.weight[0].astype(x_BTD.dtype)
        if config.post_norm or config.embed_norm:
            x_BTD = self.embed_norm(x_BTD)
        return dropout(x_BTD, config.dropout, self.dropout_keys_B, site=0)

    def _through_blocks(
        self, x_BTD: Array, contexts: Contexts, caches: Stacks
    ) -> tuple[Array, Stacks]:
        config = self.config
        stacks = {StackId("weights", name): self.blocks[name] for name in config.layers_by_part}
        stacks |= {_LAYER_INDEX: jnp.arange(config.layers), **caches}
        if shards("L") > 1:
            return through_stages(self._through_groups, x_BTD, contexts, stacks, config)
        groups = [(config.all_layer_specs, 1)] if self.compute.unroll else config.layer_groups
        return self._through_groups(x_BTD, contexts, stacks, groups)

    def _through_groups(
        self, x_BTD: Array, contexts: Contexts, stacks: Stacks, groups: Sequence[Any]
    ) -> tuple[Array, Stacks]:
        """The depth is a list of groups. Each repeats a pattern of layers, in a `scan`.

        Weights and caches are stacked over the layers that have them, and each group takes the
        next entries of the stacks that it needs.
        """
        config, compute = self.config, next(iter(contexts.values())).compute

        def stack_ids(layer: LayerSpec) -> list[StackId]:
            names = config.parts_of(layer).values()
            weights = [StackId("weights", name) for name in names]
            cached = [cache_id(name, layer) for name in names if cache_id(name, layer) in stacks]
            return [_LAYER_INDEX, *weights, *cached]

        starts, extras = Counter[StackId](), []
        for pattern, repeats in groups:
            layers = [(contexts[layer], stack_ids(layer)) for layer in pattern]
            ends = starts + Counter([id_ for _, ids in layers for id_ in ids] * repeats)
            slices = {i: _entries(stacks[i], slice(starts[i], ends[i])) for i in ends - starts}
            # Under a `jit` of its own, each kind of layer is traced once.
            block = jax.jit(
                compute.checkpointed(functools.partial(self._block), in_a_loop=repeats > 1)
            )
            x_BTD, group_extras = _scan_layers(block, x_BTD, layers, slices, repeats)
            extras.append(group_extras)
            starts = ends
        return x_BTD, _joined(extras, jnp.concatenate)

    def _block(self, x_BTD: Array, entries: Stacks, context: Context) -> tuple[Array, Stacks]:
        """One layer, from its entry of each stack. Returns its output and its parts' extras."""
        config, entries = self.config, _looked_up(entries)

        def drop(y_BTD: Array, branch: int) -> Array:
            site = 2 * entries[_LAYER_INDEX] + branch
            return dropout(y_BTD, config.dropout, context.dropout_keys, site)

        names = config.parts_of(context.layer)
        parts = {role: entries[StackId("weights", name)] for role, name in names.items()}
        caches = {id_: entry for id_, entry in entries.items() if id_.kind == "cache"}
        context = replace(context, extras=caches)
        return Block(config.post_norm, drop, **parts)(x_BTD, context), context.extras

    def after_step(self, totals: Stacks) -> dict[str, Array]:
        """Runs each part's own `after_step`, layer by layer, and returns their metrics."""

        def one_layer(part: Any, own_totals: dict[str, Array]) -> Any:
            before = jax.tree.map(lambda array: array, part)
            metrics = part.after_step(own_totals) or {}
            return jax.tree.map(lambda new, old: new.astype(old.dtype), part, before), metrics

        metrics = []
        for name in self.config.layers_by_part:
            if hasattr(self.blocks[name], "after_step"):
                own = {id_.name: total for id_, total in totals.items() if id_.part == name}
                with plugins.blamed(self.config.kind_of(name), name):
                    self.blocks[name], by_layer = jax.vmap(one_layer)(self.blocks[name], own)
                check_metrics(self.config.kind_of(name), name, by_layer, ndim=1)
                metrics.append(by_layer)
        reductions: Any = {"max": jnp.max, "min": jnp.min}  # By the ending of a metric's name.
        return {
            name: reductions.get(name.split("_")[-1], jnp.mean)(by_layer)
            for name, by_layer in _joined(metrics, jnp.concatenate).items()
        }


def _unchanged(x: Array) -> Array:
    return x


@dataclass(frozen=True)
class Block:
    """One layer. Which of its four norms it has is up to `model.branch_norm`."""

    post_norm: bool
    dropout: Callable[[Array, int], Array]
    mixer: nnx.Module
    feed_forward: nnx.Module
    mixer_norm: Callable[[Array], Array] = _unchanged
    feed_forward_norm: Callable[[Array], Array] = _unchanged
    mixer_output_norm: Callable[[Array], Array] = _unchanged
    feed_forward_output_norm: Callable[[Array], Array] = _unchanged

    def __call__(self, x_BTD: Array, context: Context) -> Array:
        if self.post_norm:
            x_BTD = self.mixer_norm(_add(x_BTD, self._mix(x_BTD, context)))
            return self.feed_forward_norm(_add(x_BTD, self._feed(x_BTD, context)))
        x_BTD = _add(x_BTD, self._mix(self.mixer_norm(x_BTD), context))
        return _add(x_BTD, self._feed(self.feed_forward_norm(x_BTD), context))

    def _mix(self, x_BTD: Array, context: Context) -> Array:
        y_BTD = run_part("mixer", self.mixer, x_BTD, context)
        return self.dropout(self.mixer_output_norm(y_BTD), 1)

    def _feed(self, x_BTD: Array, context: Context) -> Array:
        y_BTD = run_part("feed_forward", self.feed_forward, x_BTD, context)
        return self.dropout(self.feed_forward_output_norm(y_BTD), 2)


def _add(x_BTD: Array, y_BTD: Array) -> Array:
    # On a list of tokens, like the product that gave y, which can then add x as it writes.
    return as_sequences(as_tokens(x_BTD) + as_tokens(y_BTD), len(x_BTD))


class Head(nnx.Module):
    """What stands between the last block and the logits, beyond a tied table."""

    def __init__(self, config: ModelConfig, vocab_size: int, rngs: nnx.Rngs):
        self.config = config
        if not config.tie_embeddings:
            std = 0 if config.init == "mup" else config.init_std
            self.weight = normal("VD", [vocab_size, config.width], std, rngs)
        if config.head_transform:
            self.transform = Linear("D->E", config, rngs)
            self.norm = Norm("D", config)
            self.bias = filled("V", [vocab_size], 0)

    def __call__(self, x_BTD: Array) -> Array:
        if not self.config.head_transform:
            return x_BTD
        return self.norm(activate(self.config.activation, self.transform(x_BTD), None))


def biased_and_capped(products_BTV: Array, bias_V: Array | None, cap: float | None) -> Array:
    """The logits, in float32, from the products of hidden states and the output matrix."""
    logits_BTV = products_BTV.astype(jnp.float32)
    if bias_V is not None:
        logits_BTV += bias_V
    if not cap:
        return logits_BTV
    return jnp.where(logits_BTV <= IMPOSSIBLE, IMPOSSIBLE, cap * jnp.tanh(logits_BTV / cap))


# Making and running a part.


def make_part(config: ModelConfig, name: str, rngs: nnx.Rngs) -> nnx.Module:
    if name in PARTS:
        return PARTS[name](config, rngs=rngs)
    if not (kind := config.kind_of(name)):
        return Norm("D", config)
    return make_plugin(kind, name, config, rngs)


def make_plugin(kind: str, name: str, config: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
    options = {} if kind == "loss" else config.options.get(name, {})
    made = plugins.find(kind, name)(config, rngs=rngs, **options)
    if not isinstance(made, nnx.Module):
        raise plugins.mistake(kind, name, f"must be an nnx.Module, not a {type(made).__name__}.")
    if nnx.find_duplicates(made, only=nnx.Param):  # Stacking would make two weights of it.
        raise plugins.mistake(kind, name, "holds one weight twice. Hold it once, and use it twice.")
    for _, module in list(nnx.iter_modules(made)):
        for attribute, value in list(vars(module).items()):
            # Some releases of Flax take an array for a setting while it is traced.
            if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
                setattr(module, attribute, nnx.data(value))
        if getattr(module, "deterministic", False) is None:  # Flax's attention waits to be told.
            module.set_attributes(deterministic=False)
    return made


def _stacked_parts(config: ModelConfig, key: Array) -> nnx.Dict:
    """Each part by its name, with its weights stacked over the layers that have it."""
    keys_L = jax.random.split(key, config.layers)

    def every_part(key: Array) -> dict[str, nnx.Module]:
        rngs = nnx.Rngs(key)
        return {name: make_part(config, name, rngs) for name in config.layers_by_part}

    stacked_over = functools.cache(lambda layers: jax.vmap(every_part)(keys_L[np.array(layers)]))
    return nnx.Dict({name: stacked_over(own)[name] for name, own in config.layers_by_part.items()})


def context_of(
    config: ModelConfig,
    layer: LayerSpec,
    compute: Compute,
    positions_BT: Array,
    segments_BT: Array,
    is_real_BT: Array | None,
    indices_T: Array,
    dropout_keys_B: Array | None = None,
) -> Context:
    is_real_BT = jnp.ones(segments_BT.shape, bool) if is_real_BT is None else is_real_BT
    rotation = rotation_at(indices_T, layer, config.rope_size(layer))
    tokens = (positions_BT, segments_BT, is_real_BT)
    return Context(layer, compute, *tokens, indices_T, rotation, dropout_keys_B)


def run_part(kind: str, part: Any, x_BTD: Array, context: Context) -> Array:
    """`part(x_BTD, context)`. A user's is checked as it is traced."""
    name = getattr(context.layer, kind)
    context.part = name  # So that what it logs or caches is filed under its name.
    if name in PARTS:
        return part(x_BTD, context)
    before = jax.tree.leaves(variables_of(part))
    y_BTD = shape_preserving(kind, name, part)(x_BTD, context)
    if list(map(id, jax.tree.leaves(variables_of(part)))) != list(map(id, before)):
        fault = (
            "changes a variable as it runs, as a BatchNorm or `sow` does, so the result would "
            "depend on the micro-batch size. Do that in `after_step`, or use `context.log`."
        )
        raise plugins.mistake(kind, name, fault)
    logged = {
        id_.name: value
        for id_, value in context.extras.items()
        if (id_.kind, id_.part) == ("metric", name)
    }
    check_metrics(kind, name, logged, ndim=1)
    return constrain(y_BTD, "BTD")


def check_metrics(kind: str, name: str, metrics: dict[str, Any], ndim: int = 0) -> None:
    """A plug-in's metrics must be scalars, under names that jaxpt does not use."""
    for key, value in metrics.items() if plugins.is_registered(kind, name) else ():
        if not isinstance(value, Array | np.generic | float | int) or jnp.ndim(value) != ndim:
            raise plugins.mistake(kind, name, f"must return a scalar for {key}.")
        if key in OWN_KEYS:
            raise plugins.mistake(kind, name, f"gives {key}, as jaxpt does. Rename it.")


# Between a module and its named arrays.


def variables_of(module: nnx.Module) -> dict[str, Any]:
    """By name, all that a checkpoint holds. Random keys are drawn anew for each step."""
    leaves = jax.tree.leaves_with_path(module, _is_variable)
    return {_dotted(path): each for path, each in leaves if not isinstance(each, nnx.RngState)}


def params_of(module: nnx.Module) -> Params:
    return {name: jax.tree.leaves(each)[0] for name, each in variables_of(module).items()}


def bind(
    skeleton: Transformer, params: Params, compute: Compute, dropout_keys_B: Array | None = None
) -> Transformer:
    """A model with these weights. Without keys for dropout, it is in evaluation mode."""

    def value(name: str, variable: Any) -> Array:
        if isinstance(variable, nnx.RngCount):
            return jnp.zeros(variable.shape, variable.dtype)
        if isinstance(variable, nnx.RngKey):
            key = jax.random.key(0) if dropout_keys_B is None else dropout_keys_B[0]
            own_key = jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))
            return jax.random.split(own_key, variable.shape)
        return params[name]

    def filled_in(path: Any, variable: Any) -> Any:
        return jax.tree.map(lambda _: value(_dotted(path), variable), variable)

    model = jax.tree.map_with_path(filled_in, skeleton, is_leaf=_is_variable)
    model.compute, model.dropout_keys_B = compute, nnx.data(dropout_keys_B)
    if dropout_keys_B is None:
        model.eval()
    return model


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


# Going through a group of layers.

Layer = tuple[Context, list[StackId]]
"""A layer's context, and the stacks that it has an entry in."""


class ByLayer(list[Array]):
    """A stacked weight as an array for each layer, so that its gradient comes in the same way."""


jax.tree_util.register_pytree_node(ByLayer, lambda each: (each, None), lambda _, x: ByLayer(x))


@jax.tree_util.register_dataclass
@dataclass
class Uncopied:
    """A frozen stack that each block looks its own entry up in, even when it is recomputed.

    The backward pass keeps what a block was given, so slices would be a second copy of the model.
    """

    layers: Array
    look_up: Callable[[Array], Array] = field(metadata=STATIC)

    @classmethod
    def of(cls, stack: Array) -> "Uncopied":
        return cls(jnp.arange(len(stack)), lambda layer: stack[layer])


def _looked_up(entries: Stacks) -> Stacks:
    def is_uncopied(node: Any) -> bool:
        return isinstance(node, Uncopied)

    return jax.tree.map(
        lambda x: x.look_up(x.layers) if is_uncopied(x) else x, entries, is_leaf=is_uncopied
    )


def _scan_layers(
    block: Any, x: Array, layers: Sequence[Layer], stacks: Stacks, repeats: int
) -> tuple[Array, Stacks]:
    """`layers`, `repeats` times over. The extras come stacked, as the weights do."""
    if repeats == 1:
        return _unroll_layers(block, layers, x, stacks)

    def by_repeat(stack: Array) -> Any:
        # The backward pass keeps a copy of whatever is sliced inside the loop.
        is_once = len(stack) == repeats
        return ByLayer([stack]) if is_once else stack.reshape(repeats, -1, *stack.shape[1:])

    one_repeat = functools.partial(_unroll_layers, block, layers)
    x, extras = jax.lax.scan(one_repeat, x, jax.tree.map(by_repeat, stacks))
    return x, jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), extras)


def _unroll_layers(
    block: Any, layers: Sequence[Layer], x: Array, stacks: Stacks
) -> tuple[Array, Stacks]:
    next_entry, entries, extras = Counter[StackId](), [], []
    for _, ids in layers:
        entries.append({id_: _entries(stacks[id_], next_entry[id_]) for id_ in ids})
        next_entry.update(ids)
    for n, (context, _) in enumerate(layers):
        if n + 1 < len(layers) and shards("Z") > 1:
            x, entries[n + 1] = _gradients_together((x, entries[n + 1]))
        x, layer_extras = block(x, entries[n], context)
        extras.append(layer_extras)
    return x, _joined(extras, jnp.stack)


def _entries(stack: Any, which: int | slice) -> Any:
    def of(array: Any) -> Any:
        entries = array[which]
        return ByLayer(entries) if isinstance(entries, list) else entries

    return jax.tree.map(of, stack, is_leaf=lambda node: isinstance(node, ByLayer))


def _joined(extras: Sequence[dict[Any, Any]], join: Callable[[Any], Array]) -> dict[Any, Any]:
    """For each key, the values of those that have it."""
    by_key = defaultdict(list)
    for each in extras:
        for key, value in each.items():
            by_key[key].append(value)
    return {key: jax.tree.map(lambda *arrays: join(arrays), *by_key[key]) for key in by_key}


@jax.custom_vjp
def _gradients_together(arrays: Any) -> Any:
    """The same arrays. In the backward pass, nothing goes on until all of their gradients are in.

    That gives a layer's gradients one more layer's time to be reduced over the devices. The
    compiler would leave every reduction for the end, where no work is left to hide it behind.
    """
    return arrays


_gradients_together.defvjp(
    lambda arrays: (arrays, None), lambda _, grads: (jax.lax.optimization_barrier(grads),)
)
