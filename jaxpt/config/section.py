"""What every block of the config has in common, and the types of its keys."""

import re
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo


class MayChange(Enum):
    """When a key may differ from what the run began with. A key with no mark has its section's."""

    NEVER = "no"
    ON_RESUME = "on a resume"
    IN_A_BRANCH = "in a branch"
    FOR_LATER_STEPS = "for later steps"
    BY_STAGES = "by `data.stages`"
    IF_SAME_CONTENT = "if the content is the same"  # It is compared by fingerprint.
    AT_THE_START = "until the first checkpoint"

    def for_key(self, field: FieldInfo) -> "MayChange":
        """The rule of one key of a section that has this rule."""
        return next((mark for mark in field.metadata if isinstance(mark, MayChange)), self)


class Section(BaseModel):
    """A block of the YAML file. Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        validate_default=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _choices_take_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        return value.lower() if isinstance(value, str) and value.lower() in choices else value

    @model_validator(mode="wrap")
    @classmethod
    def _know_which_keys_were_given(cls, keys: Any, validate: Any) -> Any:
        section = validate(keys)
        if isinstance(keys, dict):  # pydantic also counts those that a validator filled in.
            mark_given(section, keys)
        return section


def mark_given(section: Section, keys: dict[str, Any]) -> None:
    """Count no others than `keys` as given, at any depth. `exclude_unset` then dumps only them."""
    section.model_fields_set.intersection_update(keys)
    for name in section.model_fields_set:
        if isinstance(inner := getattr(section, name), Section) and isinstance(keys[name], dict):
            mark_given(inner, keys[name])


def _number(value: Any) -> Any:
    """Read the command line's `1e4` as a number, and do not take `true` for 1."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def as_typed(value: Any) -> Any:
    """For a key that takes any type: the command line's `false` or `2` as a switch or a number."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return number(value)
    return value


def expects(choices: str) -> WrapValidator:
    """One message for a key of several types, where pydantic would give one for each."""

    def one_message(value: Any, validate: Any) -> Any:
        try:
            return validate(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"expected {choices}, not {value!r:.40}.") from None

    return WrapValidator(one_message)


Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Name = Annotated[str, Field(min_length=1)]
CountOrAuto = Annotated[Count | Literal["auto"], expects("auto or a positive whole number")]
WholeOrAuto = Annotated[Whole | Literal["auto"], expects("auto or a positive whole number")]
SwitchOrAuto = bool | Literal["auto"]

DERIVED: Any = None  # The default of a key that a validator works out from the others.


def a_divisor_of(number: int) -> str:
    """As a message offers them: "one of 1, 2, 4", or "1"."""
    low = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    divisors = sorted({*low, *(number // n for n in low)})
    return "1" if number == 1 else f"one of {', '.join(map(str, divisors))}"


_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_NUMBER = r"(\d[\d_]{0,24}\.?\d*|\.\d+)(?:E\+?\d{1,2})?"


def _count_of_tokens(value: Any) -> Any:
    if found := re.fullmatch(rf"({_NUMBER}) ?([KMBGT]?)", str(value).upper()):
        with suppress(ArithmeticError):
            if (count := Decimal(found[1]) * _UNITS[found[3]]) == int(count):
                return int(count)
    raise ValueError(f"expected a number of tokens, such as 300M or 10B, not {value!r:.40}.")


def _or_per_cent(kind: Any) -> WrapValidator:
    plain = TypeAdapter(kind)

    def read(value: Any, _: Any) -> Any:
        if not str(value).endswith("%"):
            return plain.validate_python(value)
        if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%", value)) or float(found[1]) > 100:
            raise ValueError(f"expected a share of the steps from 0% to 100%, not {value!r:.40}.")
        return f"{float(found[1]):g}%"

    return WrapValidator(read)


Tokens = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_count_of_tokens)]
PerCent = Annotated[str, Field(pattern="%$", title="N%")]
Steps = Annotated[Count | PerCent, _or_per_cent(Count)]
StepsOrAuto = Annotated[Whole | PerCent | Literal["auto"], _or_per_cent(WholeOrAuto)]


def steps_in(amount: int | str, steps: int) -> int:
    """A number of steps as it is, or that per cent of `steps`. Only 0% gives none."""
    if isinstance(amount, int):
        return amount
    share = float(amount.removesuffix("%")) / 100
    return max(round(share * steps), int(share > 0))
