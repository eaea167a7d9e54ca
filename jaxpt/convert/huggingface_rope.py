"""Rotary settings in `config.json`, in the spellings of both transformers 4 and 5."""

from typing import Any

from jaxpt.config.rotary import SCALING_KEYS, RopeScaling

Settings = dict[str, Any]

LOCAL_BASE = "rope_local_base_freq"  # Where layers with a window have a base of their own.
_THEIRS = {"original_max_positions": "original_max_position_embeddings"}
_NEUTRAL = {"partial_rotary_factor": 1, "truncate": True}


def write_rope(theta: float, scaling: RopeScaling | None, local_theta: float | None) -> Settings:
    stretch = None
    if scaling:
        keys = scaling.model_dump(exclude={"type"}, exclude_none=True)
        stretch = {"rope_type": scaling.type} | {_THEIRS.get(k, k): v for k, v in keys.items()}
    rope = {"rope_type": "default", "rope_theta": theta} | (stretch or {})
    old: Settings = {"rope_theta": theta, "rope_scaling": stretch}
    if not local_theta:
        return {"rope_parameters": rope} | old
    local = {"rope_type": "default", "rope_theta": local_theta}
    by_type = {"full_attention": rope, "sliding_attention": local}
    return {"rope_parameters": by_type, LOCAL_BASE: local_theta} | old


def read_rope(settings: Settings, theta: float, context: Any, mistakes: list[str]) -> Settings:
    """Our `rope_theta` and `rope_scaling`. `theta` and `context` stand in for absent keys."""
    new = _of_type(settings, "full_attention") or settings.get("rope_parameters")
    rope = _merged(settings.get("rope_theta"), [settings.get("rope_scaling"), new], mistakes)
    ours = {"rope_theta": rope.pop("rope_theta", theta), "rope_scaling": None}
    kind = str(rope.pop("rope_type", "default"))
    if kind == "default" and not rope:
        return ours
    names = {_THEIRS.get(key, key): key for key in ("factor", *SCALING_KEYS.get(kind, ()))}
    if kind == "yarn":
        rope.setdefault(_THEIRS["original_max_positions"], context)
    needed = names.keys() if kind == "llama3" else {"factor"}
    if kind not in SCALING_KEYS:
        mistakes.append(
            f"rope_scaling is {kind} with {rope}; "
            f"only default, {', '.join(SCALING_KEYS)} are implemented"
        )
    elif extra := sorted(rope.keys() - names.keys()):
        mistakes.append(f"{kind} rope_scaling has {extra[0]}, which jaxpt does not implement")
    elif missing := sorted(needed - rope.keys()):
        mistakes.append(f"{kind} rope_scaling lacks {missing[0]}")
    else:
        ours["rope_scaling"] = {"type": kind} | {names[key]: value for key, value in rope.items()}
    return ours


def read_local_base(settings: Settings, theta: float, mistakes: list[str]) -> Any:
    """The base of the layers with a window, which are never scaled."""
    rope = _merged(settings.get(LOCAL_BASE), [_of_type(settings, "sliding_attention")], mistakes)
    base = rope.pop("rope_theta", theta)
    if rope.pop("rope_type", "default") != "default" or rope:
        mistakes.append("rope_parameters scales sliding_attention, which jaxpt does not read")
    return base


def _of_type(settings: Settings, layer_type: str) -> Any:
    parameters = settings.get("rope_parameters")
    return parameters.get(layer_type) if isinstance(parameters, dict) else None


def _merged(base: Any, forms: list[Any], mistakes: list[str]) -> Settings:
    """The keys of either version, which must agree if both are there."""
    rope: Settings = {"rope_theta": base} if base else {}
    for form in filter(None, forms):
        for key, value in form.items() if isinstance(form, dict) else [("type", form)]:
            if value in (None, _NEUTRAL.get(key)):
                continue
            if rope.setdefault(key := "rope_type" if key == "type" else key, value) != value:
                mistakes.append(f"{key} is given as both {rope[key]} and {value}")
    return rope
