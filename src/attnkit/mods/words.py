"""A function's numbers as 64-bit words of a host tensor, which kernels take by value.

A float has one word: its fp32 bits, and above them its reciprocal's. An integer has two: itself, and what divides by it.
"""

import functools
import math
import struct

import torch
from torch import Tensor

from attnkit.mods.graph import LIMIT

LARGEST = torch.finfo(torch.float32).max


@functools.lru_cache(1024)
def _words(packed: bytes, floats: int, ints: tuple[int, ...]) -> Tensor:
    words = bytearray()
    for x in struct.unpack(f"{floats}d", packed):
        pair = (x, 1 / x if x else math.copysign(math.inf, x))
        words += struct.pack("<2f", *(math.copysign(math.inf, y) if abs(y) > LARGEST else y for y in pair))
    for n in ints:
        # For 0 <= x < 2 ** 31, x // n is (x * ceil(2 ** (31 + shift) / n)) >> (31 + shift).
        shift = (n - 1).bit_length()
        words += struct.pack("<q2I", n, *((-(-(2 ** (31 + shift)) // n), shift) if 0 < n < LIMIT else (0, 0)))
    return torch.frombuffer(words + bytes(8), dtype=torch.int64)


def words_of(floats: tuple[float, ...], ints: tuple[int, ...]) -> Tensor:
    """int64, on the CPU, and never empty. It is shared, and must not be written."""
    return _words(struct.pack(f"{len(floats)}d", *floats), len(floats), ints)
