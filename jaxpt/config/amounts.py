"""Amounts as people write them: 10B tokens, or 1% of the steps."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, WrapValidator

from jaxpt.config.section import Count, Whole, WholeOrAuto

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
