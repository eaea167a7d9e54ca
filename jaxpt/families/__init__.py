"""The model families. Each is one file of data here, which defines `FAMILY`."""

from importlib import import_module

from jaxpt.families.family import Family

_NAMES = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "olmo2",
    "olmo3",
    "gemma3",
    "gpt2",
    "bert",
]

FAMILIES: dict[str, Family] = {name: import_module(f".{name}", __name__).FAMILY for name in _NAMES}
