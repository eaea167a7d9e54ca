"""What may differ from one layer to the next."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import ValidationError, WrapValidator

from jaxpt.config.experts import ExpertsConfig
from jaxpt.config.rotary import RopeScaling
from jaxpt.config.section import Count, Positive, Section

T = TypeVar("T")
Inherit = Literal["inherit"]


def expects(choices: str) -> WrapValidator:
    """One message for a key of several types, where pydantic would give one for each."""

    def one_message(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"expected {choices}, not {value!r:.40}.") from None

    return WrapValidator(one_message)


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


class LayerSpec(NamedTuple):
    """A layer's settings, with the model's filled in."""

    window: int | None
    rope_theta: float | None
    rope_scaling: RopeScaling | None
    experts: ExpertsConfig | None


def shortest_pattern(layers: Sequence[T]) -> list[T]:
    """The fewest layers that give all of these when they are repeated a whole number of times."""
    starts = (list(layers[:n]) for n in range(1, len(layers) + 1) if len(layers) % n == 0)
    return next(start for start in starts if start * (len(layers) // len(start)) == list(layers))
