"""Writes docs/config.md from the schemas: `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from jaxpt.config.run import Config
from jaxpt.config.section import MayChange, Section
from jaxpt.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page from the schemas. -->\n"


def cell(value):
    return f"`{json.dumps(value)}`".replace('"', "")


def inner_section(annotation):
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


def describe(section, path, rule=MayChange.NEVER):
    title = f"`{path}`" if path else "Top level"
    lines = [
        "",
        f"## {title}",
        "",
        section.__doc__,
        "",
        "| Key | Default | May change | Meaning |",
        "|---|---|---|---|",
    ]
    below = []
    for name, field in section.model_fields.items():
        if inner := inner_section(field.annotation):
            each = {dict: ".NAME", tuple: ".N"}.get(get_origin(field.annotation), "")
            below += describe(inner, f"{path}.{name}{each}".lstrip("."), rule.for_key(field))
        if field.description:
            meaning = " ".join(field.description.split())
            if get_origin(field.annotation) is Literal:
                meaning += f" One of {', '.join(map(cell, get_args(field.annotation)))}."
            default = "required" if field.is_required() else cell(field.default)
            default = "" if "Default:" in meaning else default
            lines.append(f"| `{name}` | {default} | {rule.for_key(field).value} | {meaning} |")
    return lines + below


def reference():
    families = [
        "",
        "## Families",
        "",
        "| `model.family` | Its changes to the defaults | In transformers | In GGUF |",
        "|---|---|---|---|",
    ]
    for name, family in FAMILIES.items():
        changes = ", ".join(f"`{key}: {cell(value)[1:]}" for key, value in family.preset.items())
        exports = f"`{family.huggingface.architecture}` | " + (
            f"`{family.gguf.architecture}`" if family.gguf else "none"
        )
        families.append(f"| `{name}` | {changes or 'none'} | {exports} |")
    introduction = PAGE.read_text().partition(MARK)[0]
    return introduction + MARK + "\n".join([*describe(Config, ""), *families, ""])


if __name__ == "__main__":
    PAGE.write_text(reference())
