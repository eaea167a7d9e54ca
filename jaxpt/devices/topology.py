"""How the chips of a TPU slice are arranged."""

import math

from jaxpt.errors import UserError

_FLAT = ("v5e", "v6e")  # Their names count chips, on a flat grid. The others count half-chips.
_FLAT_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
_LESS_THAN_A_CUBE = {8: [2, 2, 1], 16: [2, 2, 2], 32: [2, 2, 4], 64: [2, 4, 4]}
_CUBE = 128  # 4x4x4 chips, of which every larger slice is built.
_MOST_CUBES = {"v4": 64, "v5p": 140, "tpu7x": 144}


def topology(generation: str, size: int) -> list[int]:
    """The most compact grid of chips for a type such as `v5p-384`, which is 4x4x12."""
    if generation in _FLAT:
        if size in _FLAT_SIZES:
            short_side = 2 ** (int(math.log2(size)) // 2)
            return [short_side, size // short_side]
        sizes = ", ".join(map(str, _FLAT_SIZES))
    else:
        if size in _LESS_THAN_A_CUBE:
            return _LESS_THAN_A_CUBE[size]
        cubes, rest = divmod(size, _CUBE)
        if not rest and 0 < cubes <= _MOST_CUBES[generation]:
            sides = [n for n in range(1, cubes + 1) if cubes % n == 0]
            boxes = [(a, b, cubes // (a * b)) for a in sides for b in sides if cubes % (a * b) == 0]
            return [4 * side for side in min(boxes, key=sum)]
        sizes = f"8, 16, 32, 64 and the multiples of 128 up to {_CUBE * _MOST_CUBES[generation]}"
    raise UserError(f"{generation}-{size}: the sizes known for {generation} are {sizes}.")
