"""`optimizer.groups`: other rates and decay for the weights whose names match."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxpt.config.training import OptimizerConfig
from jaxpt.errors import UserError
from jaxpt.model.network import Weight


class Rates(NamedTuple):
    lr_scale: float
    weight_decay: float


def rates_of(config: OptimizerConfig, weights: Mapping[str, Weight]) -> dict[str, Rates]:
    rates = {
        name: Rates(1.0, config.weight_decay * (weight.kind in config.weight_decay_on))
        for name, weight in weights.items()
    }
    for pattern, group in config.groups.items():
        if not (names := [name for name in weights if fnmatchcase(name, pattern)]):
            raise UserError(
                f"optimizer.groups: {pattern} matches no weight. * stands for any characters. "
                f"The weights: {', '.join(weights)}."
            )
        for name in names:
            rates[name] = rates[name]._replace(**group.model_dump(exclude_none=True))
    if not any(each.lr_scale for each in rates.values()):
        raise UserError("optimizer.groups: every weight is frozen. Give one an lr_scale above 0.")
    return rates
