"""`batch_invariant`: splits of a fixed size, at absolute positions.

Each split has an online softmax of its own, over tiles of a fixed shape in rising order, and the splits are `merged` in
rising order too. One program may do all of that, or each split may have its own and `merge_splits.py` finish. The
arithmetic is the same. A tile or a split in which a row sees nothing changes no bit of that row's state.
"""

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList, Walk, step_of
from attnkit.backends.common.scores import Terms
from attnkit.backends.common.sequences import Sequence, clamp
from attnkit.backends.common.softmax import LOWEST, power
from attnkit.backends.common.split_kv import (
    STATS,
    UNEVEN_WAVES,
    Split,
    Splitting,
    heads_in_tile,
    is_decode,
    mean_lengths,
)
from attnkit.problem import Problem
from attnkit.runtime.sizes import cdiv

SPLIT_KEYS = 1024
MOST_PART_BYTES = 2**29
UNFUSED = {"enable_fp_fusion": False}
"""The compiler could fuse a product and a sum in one kernel, and not in another."""


def fixed_splitting(problem: Problem, rows: int, width: int, at_once: int) -> Splitting:
    """For tiles of `rows` x `width` results, `at_once` of which fill an SM. Each split has a program, or none does."""
    heads, splits = heads_in_tile(problem, rows), cdiv(problem.keys, SPLIT_KEYS)
    programs = problem.batch * (problem.heads // heads) * cdiv(mean_lengths(problem)[0], rows // heads)
    all_rows = (1 if problem.packed else problem.batch) * problem.heads * problem.queries
    is_full = programs >= UNEVEN_WAVES * at_once * problem.machine.processors
    if is_full or not is_decode(problem) or all_rows * splits * (width + STATS) * 4 > MOST_PART_BYTES:
        splits = 1
    return Splitting(heads, splits, splits, keys=SPLIT_KEYS)


@triton.jit
def fixed_splits_in_use(split: Split, sequence: Sequence) -> tl.tensor:
    return clamp(tl.cdiv(sequence.key_end, split.KEYS), 1, split.count)


@triton.jit
def fixed_split_of(
    walk: Walk,
    split: Split,
    share: tl.tensor,
    listed: TileList,
    sequence: Sequence,
    head: tl.tensor,
    TILE: tl.constexpr,
) -> Walk:
    TILES: tl.constexpr = split.KEYS // TILE
    first = clamp(step_of(listed, sequence, head, 0, share * TILES, TILE), walk.first, walk.last)
    last = clamp(step_of(listed, sequence, head, 0, (share + 1) * TILES, TILE), first, walk.last)
    return Walk(first, first, first, tl.where(split.count == 1, walk.last, last))


@triton.jit
def no_keys_yet(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """A running softmax: the weighted sums, and each row's maximum, its sum, and that of its rounded weights."""
    nothing = tl.zeros([ROWS], tl.float32)
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], LOWEST, tl.float32), nothing, nothing


@triton.jit
def merged(earlier: tl.tuple, later: tl.tuple, terms: Terms) -> tuple:
    """Two running softmaxes as one."""
    out, row_max, row_sum, rounded = later
    new_max = tl.maximum(earlier[1], row_max)
    decay, weight = power(earlier[1] - new_max, terms), power(row_max - new_max, terms)
    out = tl.fma(out, tl.broadcast_to(weight[:, None], out.shape), earlier[0] * decay[:, None])
    return out, new_max, tl.fma(row_sum, weight, earlier[2] * decay), tl.fma(rounded, weight, earlier[3] * decay)
