"""A function's numbers as 64-bit words of a host tensor, which kernels take by value.

Each number has two, the floats first. The first is the number itself. A float's second holds its fp32 bits and above
them its reciprocal's. An integer's holds the shift and above it the factor that divide by it.
"""

import functools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.mods.graph import LIMIT

LARGEST = torch.finfo(torch.float32).max


@functools.lru_cache(1024)
def _words(packed: bytes, floats: int, ints: tuple[int, ...]) -> Tensor:
    words = bytearray()
    for x in struct.unpack(f"{floats}d", packed):
        pair = (x, 1 / x if x else math.copysign(math.inf, x))
        words += struct.pack("<d2f", x, *(math.copysign(math.inf, y) if abs(y) > LARGEST else y for y in pair))
    for n in ints:
        # For 0 <= x < 2 ** 31, x // n is (x * ceil(2 ** (31 + shift) / n)) >> (31 + shift).
        shift = (n - 1).bit_length()
        words += struct.pack("<q2I", n, *((shift, -(-(2 ** (31 + shift)) // n)) if 0 < n < LIMIT else (0, 0)))
    return torch.frombuffer(words + bytes(8), dtype=torch.int64)


def words_of(floats: Sequence[float], ints: Sequence[int]) -> Tensor:
    """int64, on the CPU, and never empty. It is shared, and must not be written."""
    return _words(struct.pack(f"{len(floats)}d", *floats), len(floats), tuple(ints))


def numbers_of(words: Tensor, floats: int) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """The way back, given how many are floats."""
    numbers = words[:-1:2]
    return tuple(numbers[:floats].view(torch.float64).tolist()), tuple(numbers[floats:].tolist())
