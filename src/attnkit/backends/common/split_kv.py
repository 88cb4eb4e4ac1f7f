"""Split-KV: when there are too few queries to fill the GPU, several programs share a tile's keys.

Each leaves its running softmax in a buffer, and `side_kernels/merge_splits.py` merges them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import Walk
from attnkit.backends.common.sequences import Batch, Sequence, clamp, query_origin
from attnkit.backends.common.strided import Strided, plane, strided
from attnkit.problem import Problem
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least, most

SAMPLE = tl.constexpr(128)
EVEN = tl.constexpr(1.15)
"""Lengths are alike if, among the first SAMPLE, none is more than this many times the mean."""

STATS = 4
"""The columns after a part's weighted sum: its maximum, its exact and rounded sums, and one that aligns the rows."""
UNEVEN_WAVES, UNEVEN_KEYS = 10, 1024
"""Where lengths may differ, keys are split until there are this many waves of programs, or down to this many keys."""


class Splitting(NamedTuple):
    heads: int
    """Of one key head, packed into a tile (pack-GQA)."""
    splits: int
    if_even: int
    """The splits that just fill the GPU. More of them even out lengths that differ, and otherwise only cost."""
    is_long: bool = False
    """Whether the programs run long enough for their placing on the SMs to matter."""
    keys: int = 0
    """In each split, if that is fixed."""


class Split(NamedTuple):
    heads: int
    count: int
    if_even: int
    """How many of them to use if the cache's lengths turn out to be alike."""
    parts: Strided
    """(..., H * count, Sq, DV + STATS). Unused if `count` is 1."""
    KEYS: tl.constexpr
    """In each split, if that is fixed, and else 0."""


def is_decode(problem: Problem) -> bool:
    """Whether tiles of one head's queries would be mostly empty, or too few to fill the GPU."""
    if problem.sparse or problem.options.num_splits:
        return not problem.sparse
    queries, keys = mean_lengths(problem)
    is_idle = 2 * problem.batch * problem.heads * cdiv(queries, 128) <= problem.machine.processors
    fewest = 2048 if problem.options.dropout_p else 512  # Training is mostly eager, where a merge's launch shows.
    return (queries <= (16 if problem.packed else 64) and keys >= 2 * queries) or (is_idle and keys >= fewest)


def packs_heads(problem: Problem) -> bool:
    """Whether the forward's tiles hold several heads. Packed queries over a cache may have decoding rows among them."""
    if problem.sparse:
        return problem.inputs.key_indices is not None
    return is_decode(problem) or problem.packed_cache or problem.options.batch_invariant


def mean_lengths(problem: Problem) -> tuple[int, int]:
    if not problem.packed:
        return problem.queries, problem.keys
    keys = problem.keys if problem.packed_cache else cdiv(problem.keys, problem.batch)
    return cdiv(problem.queries, problem.batch), keys


def packable_heads(problem: Problem) -> int:
    mask = problem.inputs.mask
    return 1 if mask and mask.step(-3) and not problem.sparse else problem.group  # A mask's list is for one head.


def heads_in_tile(problem: Problem, rows: int) -> int:
    group = packable_heads(problem)
    return max(count for count in range(1, min(group, rows) + 1) if group % count == 0)


def queries_in_tile(problem: Problem, rows: int, heads: int) -> int:
    return 1 if problem.inputs.key_indices else rows // heads


def splitting_of(problem: Problem, rows: int, tile_keys: int, at_once: int) -> Splitting:
    """For tiles of rows x tile_keys, `at_once` of which fill an SM."""
    (queries, keys), options = mean_lengths(problem), problem.options
    heads = heads_in_tile(problem, rows)
    if options.num_splits:
        return Splitting(heads, options.num_splits, options.num_splits)
    if options.left is not None:
        keys = least(keys, options.left + queries + (0 if options.right is None else options.right))
    if indices := problem.inputs.key_indices:
        keys = indices.shape[-1]
    programs = problem.batch * (problem.heads // heads) * cdiv(queries, queries_in_tile(problem, rows, heads))
    slots, steps = at_once * problem.machine.processors, cdiv(keys, tile_keys)
    if programs * steps < 4 * slots:  # So little work that a part's fixed cost would outweigh it.
        slots //= 2
    if_even = splits = most(1, least(slots // programs, steps))
    if problem.batch > 1 and not indices and (problem.inputs.key_end is not None or problem.packed):
        splits = most(splits, least(keys // UNEVEN_KEYS, cdiv(UNEVEN_WAVES * slots, programs)))
    return Splitting(heads, splits, if_even, programs * steps >= 16 * slots)


def open_split(plan: Plan, problem: Problem, splitting: Splitting, width: int) -> Split:
    shape = (*problem.inputs.q.shape[:-3], problem.heads * splitting.splits, problem.queries, width + STATS)
    parts = (plan.empty if splitting.splits > 1 else plan.unused)(shape, torch.float32)
    return Split(*splitting[:3], strided(parts, problem.batch_shape, width + STATS), tl.constexpr(splitting.keys))


@triton.jit
def splits_in_use(split: Split, batch: Batch) -> tl.tensor:
    count = split.count
    if batch.key_end is not None:
        numbers = tl.arange(0, SAMPLE)
        lengths = tl.load(plane(batch.key_end, tl.minimum(numbers, batch.size - 1), 0)).to(tl.float32)
        mean = tl.sum(tl.where(numbers < batch.size, lengths, 0.0), 0) / tl.minimum(batch.size, SAMPLE)
        count = tl.where(tl.max(lengths, 0) <= EVEN * mean, split.if_even, count)
    return count


@triton.jit
def split_of(walk: Walk, share: tl.tensor, count: tl.tensor) -> Walk:
    steps = tl.cdiv(walk.last - walk.first, count)
    first = tl.minimum(walk.first + share * steps, walk.last)
    last = tl.minimum(first + steps, walk.last)
    return Walk(first, clamp(walk.clear_first, first, last), clamp(walk.clear_last, first, last), last)


@triton.jit
def store_part(
    split: Split,
    share: tl.tensor,
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rounded: tl.tensor | None,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
) -> None:
    DV: tl.constexpr = out.shape[1]
    at = query_origin(split.parts, sequence, heads * split.count + share) + rows * split.parts.row
    live = rows < sequence.queries
    tl.store(at[:, None] + tl.arange(0, DV)[None, :], out, mask=live[:, None])
    tl.store(at + DV, row_max, mask=live)
    tl.store(at + DV + 1, row_sum, mask=live)
    if rounded is not None:
        tl.store(at + DV + 2, rounded, mask=live)
