"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth takes `rope_scaling`."""

from dataclasses import replace

from jaxpt.families import olmo2
from jaxpt.families.family import Family, Gguf

FAMILY = Family(
    preset={
        **olmo2.FAMILY.preset,
        "window": 4096,
        "pattern": [*3 * [{"rope_scaling": None}], {"window": None}],
    },
    huggingface=replace(
        olmo2.FAMILY.huggingface,
        model_type="olmo3",
        architecture="Olmo3ForCausalLM",
        by_layer={"sliding_window": 4096, "layer_types": None},
        local_rope=True,
        full_attention_every=4,
        rope_theta=5e5,
    ),
    gguf=Gguf("olmo2", windows=True, needs_head=True, heads_fill_width=True),
)
