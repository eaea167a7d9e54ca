"""The model families. Each is one file of data here, which defines `FAMILY`."""

from importlib import import_module

from jaxpt.families.family import Family

_NAMES = ["llama", "qwen3", "gpt2", "bert"]

FAMILIES: dict[str, Family] = {name: import_module(f".{name}", __name__).FAMILY for name in _NAMES}
