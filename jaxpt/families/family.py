"""What a family's file says. One table of names serves both import and export."""

from dataclasses import dataclass, field
from typing import Any

REQUIRED: Any = object()


@dataclass(frozen=True)
class HuggingFace:
    model_type: str
    architecture: str
    modules: dict[str, str | tuple[str, ...]]
    """Their module, with {} for the layer: ours, or several whose outputs they concatenate."""
    settings: dict[str, tuple[str, Any]]
    """Their key in `config.json`: our key, and what transformers assumes when it is absent."""
    fixed: dict[str, Any]
    """Settings that can have only this value here."""
    ignored: dict[str, str] = field(default_factory=dict)
    """Patterns of the tensors that no logit depends on, and what they are."""
    aliases: dict[str, str] = field(default_factory=dict)
    """A second name under which a tensor is stored."""
    attention_dropout: str = "attention_dropout"
    conv1d: bool = False
    """Whether matrices are stored as [inputs, outputs], the transpose of `torch.nn.Linear`'s."""
    heads_divide_width: bool = False
    """Whether transformers insists on that, whatever the head size."""


@dataclass(frozen=True)
class Gguf:
    architecture: str
    """The gguf package knows this architecture's name for each Hugging Face tensor."""
    interleaved_rope: bool = False
    """Whether llama.cpp rotates neighbouring dimensions, not those half a head apart."""
    rope_scaling: bool = False
    """Whether llama.cpp reads a factor for each rotary frequency."""


@dataclass(frozen=True)
class Family:
    preset: dict[str, Any]
    """Its changes to the defaults of `ModelConfig`."""
    huggingface: HuggingFace
    gguf: Gguf | None
