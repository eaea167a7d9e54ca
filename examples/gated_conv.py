"""A mixer of your own: a gated convolution, in turns with attention.

python examples/gated_conv.py [CONFIG] [KEY=VALUE ...]
"""

import sys

import jax.numpy as jnp
from flax import nnx

import jaxpt


@jaxpt.register("mixer", "gated_conv")
class GatedConv(nnx.Module):
    def __init__(self, config, *, rngs, taps=3):
        self.inputs = nnx.Linear(config.width, 3 * config.width, use_bias=False, rngs=rngs)
        self.taps = nnx.List([nnx.Param(jnp.ones(config.width) / taps) for _ in range(taps)])
        self.output = nnx.Linear(config.width, config.width, use_bias=False, rngs=rngs)

    def __call__(self, x_BTD, context):
        values_BTD, gate_in_BTD, gate_out_BTD = jnp.split(self.inputs(x_BTD), 3, axis=-1)
        values_BTD *= gate_in_BTD
        mixed_BTD = 0
        for distance, tap in enumerate(self.taps):
            is_in_document_BT1 = context.positions[..., None] >= distance
            earlier_BTD = jnp.where(is_in_document_BT1, jnp.roll(values_BTD, distance, axis=1), 0)
            mixed_BTD += tap[...] * earlier_BTD
        return self.output(gate_out_BTD * mixed_BTD)


if __name__ == "__main__":
    name, *overrides = sys.argv[1:] or ["tiny", "run_dir=runs/gated-conv"]
    hybrid = "model.pattern=[{mixer: gated_conv}, {mixer: attention}]"
    config = jaxpt.load_config(name, [hybrid, *overrides])
    jaxpt.train(config)
    print(jaxpt.load(config.run_dir).generate(tokens=30))
