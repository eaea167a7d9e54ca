"""`--over KEY=A,B`: the overrides and the folder of each run of a sweep."""

import itertools
import math
import re
from collections.abc import Sequence

import xxhash

from jaxpt.errors import UserError
from jaxpt.system.redaction import without_secrets

MAX_RUNS = 1000
_LONGEST_NAME = 120


def grid(axes: Sequence[str]) -> list[tuple[str, ...]]:
    """Every combination. The last key changes fastest."""
    choices: dict[str, list[str]] = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        values = _split(text)
        if not key or not all(values):
            raise UserError(f"--over {axis}: write KEY=A,B, as in optimizer.lr=1e-3,3e-3.")
        if key in choices or len(set(values)) < len(values):
            raise UserError(f"--over {axis}: give each key once, and each of its values once.")
        if key == "run_dir":
            raise UserError("--over run_dir: a sweep names each run's folder itself. Remove it.")
        choices[key] = [f"{key}={value}" for value in values]
    if (count := math.prod(map(len, choices.values()))) > MAX_RUNS:
        raise UserError(f"--over: that is {count:,} runs, and a sweep takes {MAX_RUNS:,} at most.")
    return list(itertools.product(*choices.values()))


def folder_name(point: Sequence[str]) -> str:
    """It does not depend on the order of the keys, nor on the rest of the grid."""
    whole = ",".join(sorted(point))
    plain = re.sub(r"[^\w.,=+-]+", "_", without_secrets(whole), flags=re.ASCII)[:_LONGEST_NAME]
    return plain if plain == whole else f"{plain}-{xxhash.xxh32_hexdigest(ascii(whole).encode())}"


def _split(text: str) -> list[str]:
    """At the commas that are not within brackets, braces or quotes."""
    values, depth = [""], 0
    for part in re.findall(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and not depth:
            values.append("")
        else:
            values[-1] += part
    return [value.strip() for value in values]
