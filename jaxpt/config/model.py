"""The function that is learned: one transformer, and the families that are presets of it."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from jaxpt.config.plugins import only_registered, or_registered
from jaxpt.config.section import (
    DERIVED,
    Count,
    MayChange,
    Name,
    NonNegative,
    Positive,
    Section,
    Share,
    Whole,
    a_divisor_of,
    as_typed,
    expects,
)
from jaxpt.families import FAMILIES

# The keys that each type has beside `factor`, with their defaults.
SCALING_KEYS: dict[str, dict[str, Any]] = {
    "llama3": {"original_max_positions": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {
        "original_max_positions": 8192,
        "beta_slow": 1.0,
        "beta_fast": 32.0,
        "attention_factor": None,
        "mscale": None,
        "mscale_all_dim": None,
        "truncate": True,
    },
    "linear": {},
}


class RopeScaling(Section):
    """Slower rotary frequencies, for a longer context."""

    type: Literal["llama3", "yarn", "linear"] = "llama3"
    """`linear` slows every frequency, and the other two only the slow ones."""
    factor: Positive
    """How much the slowest frequencies are slowed."""
    original_max_positions: Count | None = None
    """The context length before stretching, for `llama3` and `yarn`. Default: that of
    `init_from` or `branch_from`, or else 8192."""
    low_freq_factor: Positive | None = None
    """`llama3` divides by `factor` each frequency with fewer rotations than this in the original
    context. Default: 1."""
    high_freq_factor: Positive | None = None
    """`llama3` leaves unscaled each frequency with more rotations than this. Default: 4."""
    beta_slow: Positive | None = None
    """`yarn` divides by `factor` each frequency with fewer rotations than this. Default: 1."""
    beta_fast: Positive | None = None
    """`yarn` leaves unscaled each frequency with more rotations than this. Default: 32."""
    attention_factor: Positive | None = None
    """`yarn` multiplies queries and keys by this. Default: 1 + ln(`factor`) / 10."""
    mscale: NonNegative | None = None
    """With m(x) = 1 + x ln(`factor`) / 10, this and the next make m(`mscale`) / m(`mscale_all_dim`)
    the default of `attention_factor`."""
    mscale_all_dim: NonNegative | None = None
    """`yarn` multiplies attention's scores by the square of m(this)."""
    truncate: bool | None = None
    """Whether `yarn` rounds the ends of its ramp to whole pairs of dimensions. Default: true."""

    @field_validator(*{key for keys in SCALING_KEYS.values() for key in keys})
    @classmethod
    def _belong_to_the_type(cls, value: Any, info: ValidationInfo) -> Any:
        if not (kind := info.data.get("type")):
            return None
        key = str(info.field_name)
        if value is not None and key not in SCALING_KEYS[kind]:
            raise ValueError(f"{kind} scaling has no such key. Remove it, or change the type.")
        return SCALING_KEYS[kind].get(key) if value is None else value

    @field_validator("high_freq_factor", "beta_fast")
    @classmethod
    def _is_above_the_low_one(cls, high: float | None, info: ValidationInfo) -> float | None:
        other = "beta_slow" if info.field_name == "beta_fast" else "low_freq_factor"
        if high and high <= (low := info.data.get(other) or 0):
            raise ValueError(f"{high} must be above {other} ({low}).")
        return high


class ExpertsConfig(Section):
    """A mixture of experts. A router sends each token to a few of them, and none is dropped."""

    count: Count
    """Experts in a layer."""
    active: Count
    """Experts that each token goes to: the k of top-k."""
    mlp_width: Count | None = None
    """Feed-forward width of one expert. Default: `model.mlp_width`."""
    dense_layers: Whole = 0
    """So many layers at the start have one dense feed-forward, of `model.mlp_width`."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into scores. `sigmoid` also has a bias for each expert, which
    evens out the loads: it counts in the choice, and not in the chosen experts' weights."""
    bias_rate: Annotated[NonNegative | Literal["auto"] | None, expects("auto or a number")] = None
    """How far each step moves that bias: down for an expert above the mean load, and up for one
    below. `auto` is 0.001 for a load within 5% of the mean, and grows with the gap to 0.01 at 50%.
    Default: `auto` with `sigmoid`."""
    groups: Count = 1
    """With `sigmoid`, the experts are in this many groups, each scored by its best two."""
    active_groups: Count = DERIVED
    """A token's experts are chosen within its best groups, this many. Default: `groups`."""
    renormalize: bool = True
    """Scale the chosen experts' scores so that they sum to 1."""
    scale: Positive = 1.0
    """Then multiply them by this."""
    shared_width: Whole | None = 0
    """Feed-forward width of a shared expert, which every token goes to as well. 0 is none, and null
    is as wide as the others."""
    shared_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid of the token."""
    balance: NonNegative = 0.2
    """Weight of the load-balancing loss, which is a mean over sequences and layers and is 1 at even
    loads. Past 20 layers, the default is 0.01 for each. With `sigmoid` it is 0."""
    z_loss: NonNegative = 0.0
    """Weight of the router z-loss: the squared log-normaliser of its logits. 1e-3 is usual."""

    @field_validator("active")
    @classmethod
    def _are_among_the_experts(cls, active: int, info: ValidationInfo) -> int:
        if active > (count := info.data.get("count", active)):
            raise ValueError(f"{active} is more than the {count} experts. Use at most {count}.")
        return active

    @field_validator("bias_rate")
    @classmethod
    def _has_a_bias_to_move(cls, rate: float | str | None, info: ValidationInfo) -> Any:
        if info.data.get("router", "sigmoid") == "sigmoid":
            return "auto" if rate is None else rate
        if rate is not None:
            raise ValueError("only a sigmoid router has this bias. Set router, or remove this key.")
        return None

    @field_validator("groups")
    @classmethod
    def _are_even(cls, groups: int, info: ValidationInfo) -> int:
        if groups > 1 and info.data.get("router") == "softmax":
            raise ValueError("only a sigmoid router has groups. Set router, or remove this key.")
        count = info.data.get("count", 2 * groups)
        if groups > 1 and (count % groups or count == groups):
            raise ValueError(f"{count} experts do not make {groups} equal groups of two or more.")
        return groups

    @field_validator("active_groups", mode="wrap")
    @classmethod
    def _hold_enough_experts(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        if not {"count", "active", "groups"} <= (experts := info.data).keys():
            return None
        groups = experts["groups"]
        least = math.ceil(experts["active"] * groups / experts["count"])
        if not least <= (chosen := validate(groups if value is None else value)) <= groups:
            raise ValueError(
                f"{experts['active']} active experts need from {least} to {groups} of the {groups} "
                f"groups, not {chosen}."
            )
        return chosen

    @field_validator("renormalize")
    @classmethod
    def _leaves_the_router_a_gradient(cls, renormalize: bool, info: ValidationInfo) -> bool:
        if renormalize and info.data.get("active") == 1:
            raise ValueError(
                "one active expert would always get a weight of 1, so the router could not learn. "
                "Set this to false, or raise active."
            )
        return renormalize

    @field_validator("shared_gate")
    @classmethod
    def _has_an_expert_to_gate(cls, gate: bool, info: ValidationInfo) -> bool:
        if gate and info.data.get("shared_width") == 0:
            raise ValueError("there is no shared expert. Set shared_width, or remove this key.")
        return gate


class LatentConfig(Section):
    """Latent attention: all heads' keys and values come from one narrow vector for each token."""

    rank: Count = DERIVED
    """Width of that latent. Default: `model.width` / 4."""
    query_rank: Count | None = None
    """Width of a latent for the queries. With null, they come straight from the input."""
    rope_size: Count = DERIVED
    """How many of `model.head_size` are rotated. All heads share that part of a key. Default: a
    third, rounded up to an even number."""
    value_size: Count = DERIVED
    """Width of one head's value. Default: `model.head_size`."""
    interleaved: bool = True
    """Rotate neighbouring dimensions together, and not those that are half of `rope_size` apart."""


class DeltaConfig(Section):
    """Gated DeltaNet: linear attention, with a state of `key_size` × `value_size` in each head."""

    key_heads: Count = DERIVED
    """Heads of queries and keys. Default: `model.heads`."""
    value_heads: Count = DERIVED
    """Heads of values, a multiple of `key_heads`. Default: `key_heads`."""
    key_size: Count = DERIVED
    """Width of one query or key. Default: `model.head_size`."""
    value_size: Count = DERIVED
    """Width of one value. Default: `key_size`."""
    conv_size: Count = 4
    """How many tokens the short convolution over queries, keys and values sees."""

    @field_validator("value_heads")
    @classmethod
    def _share_key_heads_evenly(cls, heads: int, info: ValidationInfo) -> int:
        if heads % (key_heads := info.data.get("key_heads", 1)):
            raise ValueError(f"{heads} is not a multiple of key_heads ({key_heads}).")
        return heads


T = TypeVar("T")
Mixer = Literal["attention", "latent_attention", "gated_delta"]
Inherit = Literal["inherit"]


_Switch = Annotated[Inherit | None, expects("inherit (for the model's) or null (for none)")]


class LayerConfig(Section):
    """One layer of the pattern. `inherit` takes the model's key of that name."""

    window: Annotated[
        Count | Inherit | None, expects("a positive whole number, inherit or null")
    ] = "inherit"
    """Its sliding window. null sees the whole document."""
    rope_theta: Annotated[
        Positive | Inherit | None, expects("a positive number, inherit or null")
    ] = "inherit"
    """Its rotary base. null leaves rotary positions out (NoPE)."""
    rope_scaling: _Switch = "inherit"
    """null leaves its rotary frequencies unscaled."""
    experts: _Switch = "inherit"
    """null gives it one dense feed-forward, of `model.mlp_width`."""
    mixer: Annotated[Literal["inherit", Mixer], or_registered("mixer")] = "inherit"
    """Its mixer, which may be a plug-in."""
    feed_forward: Annotated[Literal["inherit", "mlp"], or_registered("feed_forward")] = "inherit"
    """Its feed-forward: the built-in one, with its experts if it has any, or a plug-in."""


class LayerSpec(NamedTuple):
    """A layer's settings, with the model's filled in."""

    window: int | None
    rope_theta: float | None
    rope_scaling: RopeScaling | None
    experts: ExpertsConfig | None
    mixer: str
    feed_forward: str
    """The name of a part: `mlp`, `experts` or a plug-in."""
    input_is_normalised: bool = False
    """If so, its mixer has no norm before it."""


def shortest_pattern(layers: Sequence[T]) -> list[T]:
    """The fewest layers that give all of these when they are repeated a whole number of times."""
    starts = (list(layers[:n]) for n in range(1, len(layers) + 1) if len(layers) % n == 0)
    return next(start for start in starts if start * (len(layers) // len(start)) == list(layers))


def is_nth(layer: int, interval: int | None) -> bool:
    """Whether a layer, counted from 0, is the last of every `interval`."""
    return interval is not None and (layer + 1) % interval == 0


MAX_LAYERS = 10_000
USUAL_ROPE_THETA = 10_000.0

_INPUT_NORMS = {"mixer_norm": "attention_norm", "feed_forward_norm": "mlp_norm"}
_OUTPUT_NORMS = {
    "mixer_output_norm": "attention_output_norm",
    "feed_forward_output_norm": "mlp_output_norm",
}
_NORMS = (*_INPUT_NORMS.values(), *_OUTPUT_NORMS.values())
BUILT_IN_PARTS = (*get_args(Mixer), "mlp", "experts", *_NORMS)
_MIXER_OF_SECTION = {"latent": "latent_attention", "delta": "gated_delta"}
_ONLY_FOR_ATTENTION = ("qk_norm", "output_gate", "sinks", "rope_share")
_ALSO_FOR_LATENT_ATTENTION = ("query_scalar", "window", "rope_scaling")


def _specs(model: dict[str, Any]) -> tuple[LayerSpec, ...]:
    """One period of the layers. If the first ones are unlike the rest, that is all of them."""
    pattern = model["pattern"] or [LayerConfig()]
    dense_layers = model["experts"].dense_layers if model["experts"] else 0
    period = (
        min(model["layers"], MAX_LAYERS) if dense_layers or model["embed_norm"] else len(pattern)
    )
    filled = [{k: model[k] if v == "inherit" else v for k, v in layer} for layer in pattern]
    specs = []
    for number, layer in enumerate(islice(cycle(filled), period)):
        own = dict(layer)
        if own["mixer"] == "gated_delta":
            own["window"] = own["rope_theta"] = None
        if not own["rope_theta"]:
            own["rope_scaling"] = None
        if own["feed_forward"] != "mlp" or number < dense_layers:
            own["experts"] = None
        elif own["experts"]:
            own["feed_forward"] = "experts"
        specs.append(LayerSpec(**own, input_is_normalised=model["embed_norm"] and number == 0))
    return tuple(specs)


def _repeats(pattern: Sequence[T], layers: Sequence[T]) -> int:
    """How often `layers` begins with `pattern`."""
    count = 1
    while layers[count * len(pattern) : (count + 1) * len(pattern)] == pattern:
        count += 1
    return count


# One table cannot start at both 1 and 0, and a norm would blow a branch's zeros up.
_NEEDED_BY_MUP = {
    "tie_embeddings": False,
    "scale_embeddings": False,
    "post_norm": False,
    "branch_norm": "before",
}


def _head_size(model: dict[str, Any]) -> int:
    if model["width"] % model["heads"]:
        raise ValueError(
            f"a width of {model['width']} does not split into {model['heads']} heads. "
            f"Set heads to {a_divisor_of(model['width'])}, or set head_size."
        )
    return model["width"] // model["heads"]


def _mlp_width(model: dict[str, Any]) -> int:
    # A gated block has three matrices, so 8/3 gives it the parameters of an ungated one at 4.
    return 64 * math.ceil(model["width"] * 8 / 3 / 64) if model["gated"] else 4 * model["width"]


def _mixers(model: dict[str, Any]) -> set[str]:
    return {layer.mixer for layer in _specs(model)}


def _has_its_layers(model: dict[str, Any]) -> bool:
    """If not, one of these keys is wrong, and only that is reported."""
    return {*LayerConfig.model_fields, "layers", "embed_norm", "pattern"} <= model.keys()


_DEFAULTS = {
    "kv_heads": lambda model: model["heads"],
    "head_size": _head_size,
    "mlp_width": _mlp_width,
    "init_std": lambda model: model["width"] ** -0.5,
}


class ModelConfig(Section):
    """The transformer. Its vocabulary size comes from the tokenizer."""

    family: Literal[*FAMILIES] = "llama"  # type: ignore[valid-type]
    """A preset for the keys below, and the architecture that an export has."""
    layers: Count
    """Transformer blocks."""
    width: Count
    """Width of the residual stream."""
    heads: Count
    """Query heads per layer."""
    mixer: Annotated[Mixer, or_registered("mixer")] = "attention"
    """What carries information between positions in a block. It may be a plug-in."""
    feed_forward: Annotated[Literal["mlp"], or_registered("feed_forward")] = "mlp"
    """What follows the mixer: the built-in one, with `experts` if they are set, or a plug-in."""
    causal: bool = True
    """Whether a token attends only to earlier ones."""
    norm: Literal["rms", "layer", "layer_no_bias", "rms_plus_one"] = "rms"
    """RMSNorm, LayerNorm with a bias or without, or RMSNorm that multiplies by 1 + its weight."""
    norm_eps: Positive = 1e-5
    """Added to the variance in every norm."""
    post_norm: bool = False
    """Normalise the embeddings and each residual sum, rather than each branch's input."""
    embed_norm: bool = False
    """Normalise the embeddings. The first block's mixer then has no norm before it."""
    branch_norm: Literal["before", "after", "both"] = "before"
    """Normalise the input of attention and of the feed-forward, their output, or both."""
    qk_norm: Annotated[bool | Literal["all_heads"], expects("true, false or all_heads")] = False
    """Normalise queries and keys: each head by itself (`true`), or `all_heads` together."""
    query_scalar: Count | None = None
    """Attention scores are divided by the square root of this. Default: `head_size`."""
    output_gate: bool = False
    """Multiply each attention head's output by a sigmoid of a projection of the token."""
    sinks: bool = False
    """Give each attention head a learned score that joins its softmax, and has no value."""
    attention: Annotated[Name, only_registered("attention")] | None = None
    """A plug-in that wraps or replaces the attention of every layer."""
    activation: Annotated[
        Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"],
        or_registered("activation"),
    ] = "silu"
    """The feed-forward nonlinearity, which may be a plug-in. `clamped_swiglu` is
    g × sigmoid(1.702 g) × (u + 1), with the gate g at most 7, and u within ±7."""
    gated: bool = True
    """Multiply the activation by a second projection, as in SwiGLU."""
    bias: Annotated[
        bool | Literal["attention", "qkv"], expects("true, false, attention or qkv")
    ] = False
    """Give a bias to the projections of `attention`, of the feed-forward and of its router
    (`true`); to those of `attention`; or only to those of queries, keys and values (`qkv`)."""
    positions: Literal["rope", "learned"] = "rope"
    """Rotary angles, or a learned table."""
    max_positions: Annotated[Count | None, MayChange.IN_A_BRANCH] = None
    """The longest context, and the rows of a learned table. Default: `data.seq_len`."""
    token_types: Whole = 0
    """Rows of a sentence-type table. Pretraining uses the first; the rest are for fine-tuning."""
    head_transform: bool = False
    """A projection, activation and norm before the output matrix, and a bias after it."""
    tie_embeddings: bool = True
    """Use the embedding table as the output matrix."""
    scale_embeddings: bool = False
    """Multiply each token's vector by sqrt(`width`) on the way in."""
    logit_cap: Positive | None = None
    """A soft cap on the output's logits: each becomes cap × tanh(logit / cap)."""
    dropout: Share = 0.0
    """Dropout on the embeddings and on each residual branch. Attention weights get none."""
    rope_scaling: Annotated[RopeScaling | None, MayChange.IN_A_BRANCH] = None
    """Stretches the rotary positions over a longer context."""
    kv_heads: Count = DERIVED
    """Key/value heads; fewer than `heads` gives grouped-query attention. Default: `heads`."""
    head_size: Count = DERIVED
    """Width of one head. Default: `width / heads`."""
    mlp_width: Count = DERIVED
    """Feed-forward width. Default: 4 × `width`, or 8/3 × rounded up to 64 if gated."""
    rope_theta: Annotated[Positive | None, MayChange.IN_A_BRANCH] = None
    """Base of the rotary frequencies. Default: 10000. To leave them out, use `pattern`."""
    rope_share: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each attention head that is rotated, from its start."""
    init_std: Positive = DERIVED
    """Standard deviation of the initial weights. Unless `post_norm`, those that write to the
    residual stream get it divided by sqrt(2 × `layers`). Default: 1 / sqrt(`width`)."""
    init: Literal["normal", "mup"] = "normal"
    """With `mup`, the embeddings start with a standard deviation of 1, and the output matrix and
    the projections into the residual stream at zero. It needs `tie_embeddings: false`."""
    window: Count | None = None
    """Sliding-window attention: a token sees this many tokens, itself included. Unless `causal`,
    it sees as far to the right too."""
    experts: ExpertsConfig | None = None
    """Makes each feed-forward a mixture of experts."""
    pattern: tuple[LayerConfig, ...] = DERIVED
    """Each layer's own settings, repeated through the depth, which their number must divide.
    Default: the family's, cut off at `layers`. With `[]`, all layers are alike."""
    latent: LatentConfig | None = None
    """The sizes of `latent_attention`, if a layer has that mixer."""
    delta: DeltaConfig | None = None
    """The sizes of `gated_delta`, if a layer has that mixer."""
    options: dict[Name, dict[str, Any]] = Field(default={})
    """By the name of a plug-in mixer or feed-forward, the keywords that it is made with."""

    def __hash__(self) -> int:
        return hash((self.family, self.layers, self.width, self.pattern))  # `options` has none.

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """One period of the layers, with what each inherits filled in."""
        return _specs(dict(self))

    @property
    def all_layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(islice(cycle(self.layer_specs), self.layers))

    @property
    def layer_groups(self) -> list[tuple[tuple[LayerSpec, ...], int]]:
        """The depth as patterns and their repeats, such as 3 dense layers and then 58 others."""
        if self.layers > len(self.layer_specs):
            return [(self.layer_specs, self.layers // len(self.layer_specs))]
        left, groups = self.layer_specs, []
        while left:
            runs = [(left[:n], _repeats(left[:n], left)) for n in range(1, len(left) // 2 + 1)]
            repeating = [(pattern, count) for pattern, count in runs if count > 1]
            pattern, count = max(repeating, key=lambda x: len(x[0]) * x[1], default=(left[:1], 1))
            groups.append((pattern, count))
            left = left[len(pattern) * count :]
        return groups

    def parts_of(self, layer: LayerSpec) -> dict[str, str]:
        """By their roles in the block, the names that a layer's parts are stored under."""
        parts = {"mixer": layer.mixer, "feed_forward": layer.feed_forward}
        if self.branch_norm != "after":
            parts |= _INPUT_NORMS
        if self.branch_norm != "before":
            parts |= _OUTPUT_NORMS
        if layer.input_is_normalised:
            parts.pop("mixer_norm", None)
        return parts

    @property
    def layers_by_part(self) -> dict[str, tuple[int, ...]]:
        """The layers that have each part. The built-in ones come first, and draw weights first."""
        layers: dict[str, list[int]] = {name: [] for name in BUILT_IN_PARTS}
        for number, layer in enumerate(self.all_layer_specs):
            for name in self.parts_of(layer).values():
                layers.setdefault(name, []).append(number)
        return {name: tuple(own) for name, own in layers.items() if own}

    def kind_of(self, part: str) -> str:
        """Whether it is a `mixer` or a `feed_forward`. A norm is neither."""
        if any(layer.mixer == part for layer in self.layer_specs):
            return "mixer"
        return "feed_forward" if any(x.feed_forward == part for x in self.layer_specs) else ""

    @property
    def plugins(self) -> list[tuple[str, str]]:
        """The kind and the name of each that the model needs."""
        is_ours = self.activation in get_args(type(self).model_fields["activation"].annotation)
        named = {"activation": None if is_ours else self.activation, "attention": self.attention}
        parts = [name for name in self.layers_by_part if name not in BUILT_IN_PARTS]
        functions = [(kind, name) for kind, name in named.items() if name]
        return functions + [(self.kind_of(name), name) for name in parts]

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The length of each axis of a block's weights, by the letters of devices/mesh.py."""
        experts = self.experts
        return {
            "D": self.width,
            "E": self.width,
            "F": self.mlp_width,
            "U": self.expert_width,
            "W": self.shared_width,
            "R": experts.count if experts else 0,
            "H": self.heads,
            "G": self.kv_heads,
            "K": self.head_size,
        }

    @property
    def expert_width(self) -> int:
        return (self.experts.mlp_width or self.mlp_width) if self.experts else 0

    @property
    def shared_width(self) -> int:
        width = self.experts.shared_width if self.experts else 0
        return self.expert_width if width is None else width

    def rope_size(self, layer: LayerSpec) -> int:
        """How many dimensions of a head are rotated."""
        if self.latent and layer.mixer == "latent_attention":
            return self.latent.rope_size
        return int(self.head_size * self.rope_share)

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_preset(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        family = FAMILIES.get(str(keys.get("family")).lower())
        preset = family.preset if family else {}
        merged = preset | {"pattern": None} | keys  # The pattern waits for the depth.
        if isinstance(keys.get("experts"), dict):
            merged["experts"] = preset.get("experts", {}) | keys["experts"]
        if str(merged.get("positions")).lower() != "learned":
            merged.setdefault("rope_theta", USUAL_ROPE_THETA)
        return merged

    @field_validator("pattern", mode="before")
    @classmethod
    def _is_the_familys(cls, pattern: Any, info: ValidationInfo) -> Any:
        if pattern is not None:
            return pattern
        preset = FAMILIES[info.data.get("family", "llama")].preset.get("pattern", [])
        layers = list(islice(cycle(preset), min(info.data.get("layers", 0), MAX_LAYERS)))
        return shortest_pattern(layers) if any(layers) else []

    @field_validator("pattern")
    @classmethod
    def _suits_the_model(cls, pattern: tuple[LayerConfig, ...], info: ValidationInfo) -> Any:
        model = info.data
        if pattern and (layers := model.get("layers", 0)) % len(pattern):
            raise ValueError(
                f"its {len(pattern)} layers do not divide a depth of {layers}. "
                f"Its number of layers may be {a_divisor_of(layers)}."
            )
        if model.get("positions") == "learned" and any(
            isinstance(layer.rope_theta, float) for layer in pattern
        ):
            raise ValueError("this model has learned positions. Remove each rope_theta.")
        return pattern

    @field_validator("pattern")
    @classmethod
    def _uses_every_part(cls, pattern: tuple[LayerConfig, ...], info: ValidationInfo) -> Any:
        if not _has_its_layers(model := info.data | {"pattern": pattern}):
            return pattern
        specs = _specs(model)
        mixers = {layer.mixer for layer in specs}
        feed_forwards = {layer.feed_forward for layer in specs}
        if model["experts"] and "experts" not in feed_forwards:
            raise ValueError("no layer has experts. Set model.experts to null.")
        if model.get("attention") and "attention" not in mixers:
            raise ValueError("no layer has attention. Set model.attention to null.")
        for key, used in (("mixer", mixers), ("feed_forward", feed_forwards)):
            if model[key] not in {*used, cls.model_fields[key].default}:
                raise ValueError(f"each layer has its own {key}. Remove model.{key}.")
        if both := mixers & feed_forwards:
            raise ValueError(f"{min(both)} names both a mixer and a feed-forward. Rename one.")
        return pattern

    @field_validator("pattern")
    @classmethod
    def _suits_its_mixers(cls, pattern: tuple[LayerConfig, ...], info: ValidationInfo) -> Any:
        if not _has_its_layers(model := info.data | {"pattern": pattern}):
            return pattern
        mixers = _mixers(model)
        if "gated_delta" in mixers and not model.get("causal", True):
            raise ValueError("gated_delta reads from left to right, so it needs a causal model.")
        for layer in pattern:
            mixer = model["mixer"] if layer.mixer == "inherit" else layer.mixer
            if mixer == "gated_delta" and {layer.window, layer.rope_theta} - {"inherit", None}:
                raise ValueError("a gated_delta layer has no window or rope_theta. Remove it.")
        if not mixers <= set(_MIXER_OF_SECTION.values()):
            return pattern
        others = () if "latent_attention" in mixers else _ALSO_FOR_LATENT_ATTENTION
        usual = {key: cls.model_fields[key].default for key in (*_ONLY_FOR_ATTENTION, *others)}
        preset = FAMILIES[info.data.get("family", "llama")].preset
        unused = [key for key in usual if model.get(key) not in (None, usual[key], preset.get(key))]
        if model.get("bias") in ("qkv", "attention"):
            unused.append("bias")
        if model.get("kv_heads") not in (None, model.get("heads")):
            unused.append("kv_heads")
        if unused:
            raise ValueError(
                f"model.{unused[0]} is for the mixer `attention`, which no layer has. Remove it."
            )
        return pattern

    @field_validator(*_MIXER_OF_SECTION, mode="before")
    @classmethod
    def _follow_the_model(cls, keys: Any, info: ValidationInfo) -> Any:
        """A mixer's section is there whenever the mixer is, with its sizes filled in."""
        model, mixer = info.data, _MIXER_OF_SECTION[str(info.field_name)]
        if not (_has_its_layers(model) and model.get("head_size") and "heads" in model):
            return None
        if mixer not in _mixers(model):
            if keys is not None:
                raise ValueError(f"no layer has {mixer}. Set model.mixer, or remove this section.")
            return None
        if not isinstance(keys, dict | None):
            return keys
        given = {key: value for key, value in (keys or {}).items() if value is not None}
        size = model["head_size"]
        if mixer == "latent_attention":
            rank = math.ceil(model.get("width", 1) / 4)
            return {"rank": rank, "rope_size": 2 * math.ceil(size / 6), "value_size": size} | given
        given = {"key_heads": model["heads"], "key_size": size} | given
        return {"value_heads": given["key_heads"], "value_size": given["key_size"]} | given

    @field_validator("latent")
    @classmethod
    def _rotates_a_part_in_pairs(cls, latent: LatentConfig | None, info: ValidationInfo) -> Any:
        if latent and (latent.rope_size % 2 or latent.rope_size >= info.data["head_size"]):
            raise ValueError(
                f"rope_size must be even and below model.head_size ({info.data['head_size']}), "
                f"not {latent.rope_size}."
            )
        return latent

    @field_validator("options")
    @classmethod
    def _are_of_its_plugins(cls, options: dict[str, Any], info: ValidationInfo) -> Any:
        if _has_its_layers(info.data):
            parts = {name for x in _specs(info.data) for name in (x.mixer, x.feed_forward)}
            if unused := options.keys() - (parts - set(BUILT_IN_PARTS)):
                raise ValueError(f"no layer has a plug-in named {min(unused)}. Remove its options.")
        return {name: {k: as_typed(v) for k, v in own.items()} for name, own in options.items()}

    @field_validator("init")
    @classmethod
    def _can_start_at_zero(cls, init: str, info: ValidationInfo) -> str:
        unmet = [
            f"model.{key}={str(value).lower()}"
            for key, value in _NEEDED_BY_MUP.items()
            if info.data.get(key, value) != value
        ]
        if init == "mup" and unmet:
            raise ValueError(f"mup needs {' and '.join(unmet)}. Set that, or use normal.")
        return init

    @field_validator("experts")
    @classmethod
    def _follow_the_dense_layers(cls, experts: Any, info: ValidationInfo) -> Any:
        if experts and experts.dense_layers >= (layers := info.data.get("layers", math.inf)):
            raise ValueError(
                f"dense_layers is {experts.dense_layers}, which leaves none of the {layers} layers "
                "for the experts. Lower it, or add layers."
            )
        return experts

    @field_validator("experts")
    @classmethod
    def _are_balanced_at_any_depth(cls, experts: Any, info: ValidationInfo) -> Any:
        """The loss is a mean over the layers, so each router has only its share of the weight."""
        if not experts or "balance" in experts.model_fields_set:
            return experts
        balance = max(experts.balance, info.data.get("layers", 0) / 100)
        return experts.model_copy(update={"balance": balance * (experts.router == "softmax")})

    @field_validator("embed_norm")
    @classmethod
    def _embed_norm_excludes_post_norm(cls, embed_norm: bool, info: ValidationInfo) -> bool:
        if embed_norm and info.data.get("post_norm"):
            raise ValueError("post_norm normalises the embeddings already. Remove one of the two.")
        return embed_norm

    @field_validator("gated", "head_transform")
    @classmethod
    def _give_the_clamp_a_gate(cls, value: bool, info: ValidationInfo) -> bool:
        lacks_a_gate = not value if info.field_name == "gated" else value  # The head has none.
        if lacks_a_gate and info.data.get("activation") == "clamped_swiglu":
            raise ValueError("clamped_swiglu needs a gate. Remove this key, or change activation.")
        return value

    @field_validator("branch_norm")
    @classmethod
    def _branch_norm_excludes_post_norm(cls, place: str, info: ValidationInfo) -> str:
        if place != "before" and info.data.get("post_norm"):
            raise ValueError(
                "post_norm puts the norms on the residual sums. Remove one of the two."
            )
        return place

    @field_validator("kv_heads")
    @classmethod
    def _share_query_heads_evenly(cls, kv_heads: int, info: ValidationInfo) -> int:
        if (heads := info.data.get("heads", kv_heads)) % kv_heads:
            raise ValueError(
                f"{heads} query heads cannot share {kv_heads} key/value heads evenly. "
                f"Use {a_divisor_of(heads)}."
            )
        return kv_heads

    @field_validator("head_size")
    @classmethod
    def _rotates_in_pairs(cls, size: int, info: ValidationInfo) -> int:
        if size % 2 and info.data.get("positions") == "rope":
            raise ValueError(
                f"rotary positions need an even head size, not {size}. "
                "Change width or heads, or set head_size."
            )
        return size

    @field_validator("rope_share")
    @classmethod
    def _is_a_number_of_pairs(cls, share: float, info: ValidationInfo) -> float:
        if share == 1 or not (head_size := info.data.get("head_size")):
            return share
        if info.data.get("positions") == "learned":
            raise ValueError("this model has learned positions. Remove the key.")
        if (size := int(head_size * share)) % 2 or not size:
            raise ValueError(
                f"{share:g} of a head of {head_size} is {size} dimensions, but they are rotated in "
                "pairs. Change this, or head_size."
            )
        return share

    @field_validator(*_DEFAULTS, mode="wrap")  # After those above, so that it wraps them.
    @classmethod
    def _follow_from_the_sizes(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        if value is None and {"width", "heads", "gated"} <= info.data.keys():
            value = _DEFAULTS[str(info.field_name)](info.data)
        # Still None, it follows from a key that is wrong, and only that key is reported.
        return None if value is None else validate(value)

    @field_validator("rope_theta", "rope_scaling")
    @classmethod
    def _need_rotary_positions(cls, value: Any, info: ValidationInfo) -> Any:
        positions = info.data.get("positions")
        if positions == "learned" and value is not None:
            raise ValueError("this model has learned positions. Remove the key, or set it to null.")
        if positions == "rope" and value is None and info.field_name == "rope_theta":
            raise ValueError(
                "null could mean the default, or no rotary positions. Give a number, such as "
                "10000, or for none set model.pattern=[{rope_theta: null}]."
            )
        return value
