"""Problem sizes. Each list runs from small to large, and a back end takes what it can afford.

The largest have several times as many tiles as a GPU has SMs, so each program of a persistent kernel takes several
work items. None has more than 40 million scores, which keeps the fp64 reference under 4 GiB.
"""

import math
import random
from typing import NamedTuple


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int


class Packing(NamedTuple):
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: int
    key_heads: int
    spare: int = 0  # rows of q, k and v past the last sequence

    @property
    def max_seqlens(self):
        return {"max_seqlen_q": max(self.queries), "max_seqlen_k": max(self.keys)}


def tile_count(shape):
    """The number of 64 x 64 tiles of scores: a measure of cost."""
    if isinstance(shape, Packing):
        return sum(tile_count((1, *pair, shape.heads, 1)) for pair in zip(shape.queries, shape.keys, strict=True))
    batch, queries, keys, heads, _ = shape
    return batch * heads * math.ceil(queries / 64) * math.ceil(keys / 64)


def aligned(shapes):
    """Key lengths rounded up to 16, so that a mask's or bias's rows are aligned and kernels read them as vectors."""
    return [shape._replace(keys=16 * math.ceil(shape.keys / 16)) for shape in shapes]


def _lengths(seed, count, longest):
    """Unlike lengths, about one in six of them zero."""
    rng = random.Random(seed)
    return tuple(max(0, rng.randint(-longest // 5, longest)) for _ in range(count))


TINY = Shape(2, 19, 37, 2, 1)
MEDIUM = Shape(2, 257, 391, 4, 2)
CROWDED = Shape(24, 600, 300, 8, 2)
LONG = Shape(1, 2500, 3001, 4, 1)

# One for each size of machine.
FEW_SHAPES = [TINY, MEDIUM, CROWDED]

SHAPES = [
    TINY,
    Shape(1, 70, 100, 1, 1),
    MEDIUM,
    Shape(1, 640, 129, 3, 1),
    CROWDED,
    Shape(5, 1000, 1100, 6, 3),
    LONG,
]

# Lengths of one, and at, just under and just over the edges of tiles.
EDGE_SHAPES = [
    Shape(1, 1, 1, 1, 1),
    Shape(1, 129, 127, 1, 1),
    Shape(4, 129, 63, 2, 1),
    Shape(2, 128, 128, 2, 2),
    Shape(3, 127, 257, 2, 2),
    Shape(2, 193, 192, 6, 2),
    Shape(2, 1, 1030, 8, 1),
    Shape(1, 900, 1, 2, 2),
    Shape(1, 1100, 1300, 1, 1),
    Shape(1, 2048, 2048, 8, 8),
    Shape(40, 130, 520, 12, 12),
    Shape(1, 1500, 1023, 16, 1),
]

SMALL_PACKING = Packing((0, 5, 70, 3), (4, 9, 40, 0), heads=1, key_heads=1, spare=3)
MEDIUM_PACKING = Packing((130, 0, 1, 257, 64, 300), (130, 0, 200, 129, 64, 391), heads=4, key_heads=2, spare=150)
CROWDED_PACKING = Packing(_lengths(0, 40, 600), _lengths(1, 40, 600), heads=6, key_heads=2, spare=77)
FEW_PACKINGS = [SMALL_PACKING, MEDIUM_PACKING, CROWDED_PACKING]
PACKINGS = [
    *FEW_PACKINGS,
    Packing((1, 7), (2, 5), heads=2, key_heads=1),
    Packing((2100, 3, 0, 1024, 999), (2100, 1500, 7, 1024, 1200), heads=4, key_heads=1),
]
