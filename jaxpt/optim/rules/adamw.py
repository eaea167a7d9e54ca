"""AdamW."""

import optax

from jaxpt.config.training import OptimizerConfig
from jaxpt.model.network import Weight
from jaxpt.optim.rules import Group


def group(weight: Weight, config: OptimizerConfig, dtype: str) -> Group:
    return Group(optax.scale_by_adam(config.beta1, config.beta2, config.eps))
