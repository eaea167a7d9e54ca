"""Seeded choices that never change. Stored runs rely on them, so no library's shuffle is used."""

import numpy as np
import xxhash

_ROUNDS = 6


def derive(*parts: object) -> int:
    """A 64-bit seed that is unrelated to that of any other parts."""
    return xxhash.xxh64_intdigest("/".join(map(str, parts)).encode())


def shuffled(index: int, count: int, seed: int) -> int:
    """Item `index` of a permutation of range(count), in constant time and memory."""
    bits = _half_width(count)
    mask = (1 << bits) - 1
    while True:  # A Feistel network permutes range(4**bits); walk on until back inside the range.
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_noise(right, turn, seed) & mask)
        index = left << bits | right
        if index < count:
            return index


def _half_width(count: int) -> int:
    return max(2, ((count - 1).bit_length() + 1) // 2)


def _noise(half: int, turn: int, seed: int) -> int:
    return xxhash.xxh64_intdigest((half << 3 | turn).to_bytes(8, "little"), seed)


def uniform(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Numbers in [0, 1). NumPy keeps a bit generator's stream fixed, but not its distributions."""
    return (np.random.PCG64(seed).random_raw(shape) >> 11) / 2**53
