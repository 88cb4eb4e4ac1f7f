"""Split keys: when there are too few queries to fill the GPU, several programs share a tile's walk.

Each leaves its running softmax in a buffer, and a second kernel merges them, in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import Walk
from attnkit.backends.common.schedule import Schedule, lane_by_lane, query_work
from attnkit.backends.common.scores import Terms, descale, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, bare_batch, batch_of, open_sequence, query_origin
from attnkit.backends.common.softmax import LOWEST, Results, conclude, power
from attnkit.backends.common.strided import plane, store_rows, strided
from attnkit.backends.triton.tuning import Short, tile_width
from attnkit.problem import Problem
from attnkit.runtime.launch import await_earlier, launch
from attnkit.runtime.plan import Plan

SAMPLE = tl.constexpr(128)
EVEN = tl.constexpr(1.15)
"""Lengths are alike if, among the first SAMPLE, none is more than this many times the mean."""


class Split(NamedTuple):
    heads: Any
    """Of one key head, packed into a tile."""
    count: Any
    if_even: Any
    """How many of them to use if the cache's lengths turn out to be alike."""
    parts: Any
    """(..., H * count, Sq, DV + 4): the weighted sum, then the maximum and the sum. Unused if `count` is 1."""


def open_split(plan: Plan, problem: Problem, short: Short) -> Split:
    width = tile_width(problem.v_dim) + 4
    shape = (*problem.inputs.q.shape[:-3], problem.heads * short.splits, problem.queries, width)
    parts = plan.empty(shape, torch.float32) if short.splits > 1 else plan.unused(shape, torch.float32)
    return Split(short.heads, short.splits, short.if_even, strided(parts, problem.batch_shape, width))


def merge_splits(plan: Plan, problem: Problem, split: Split, results: Results) -> None:
    schedule = lane_by_lane(problem, problem.heads, problem.queries, 1)
    terms = terms_of(problem)._replace(slopes=None, bias=None, mask=None, cap_input=None, BARE=None, KEY_BITS=None)
    batch = bare_batch(problem)._replace(key_end=batch_of(problem).key_end)
    arguments = (split, results, batch, terms, schedule, tl.constexpr(tile_width(problem.v_dim)))
    # Each step waits for memory, so there are few. Small programs can all start while the first kernel still runs.
    chunk, warps = (8, 1) if split.count <= 8 else (128, 8) if split.count > 40 and problem.v_dim <= 128 else (32, 4)
    launch(plan, problem.machine, _merge_splits, schedule.total, *arguments, tl.constexpr(chunk), num_warps=warps)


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
def share_of(walk: Walk, share: tl.tensor, count: tl.tensor) -> Walk:
    steps = tl.cdiv(walk.last - walk.first, count)
    first = tl.minimum(walk.first + share * steps, walk.last)
    return Walk(first, first, first, tl.minimum(first + steps, walk.last))


@triton.jit
def store_part(
    split: Split,
    share: tl.tensor,
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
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


@triton.jit
def finish(
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    terms: Terms,
    results: Results,
    sequence: Sequence,
    heads: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
) -> None:
    """Stores the output and the LSE. `heads` is one head, or one for each row."""
    gain = conclude(row_max, row_sum, terms, results, sequence, heads, rows)
    gain *= descale(terms.v_descale, sequence, kv_head)
    origin = query_origin(results.out, sequence, heads if len(heads.shape) == 0 else heads[:, None])
    columns = tl.arange(0, out.shape[1])[None, :]
    store_rows(results.out, origin, rows[:, None], columns, rows[:, None] < sequence.queries, out * gain[:, None])


@triton.jit
def _merge_splits(
    split: Split,
    results: Results,
    batch: Batch,
    terms: Terms,
    schedule: Schedule,
    DV: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program merges one row, CHUNK parts at a time."""
    # The kernel before this one has waited for the lengths, and leaves them alone.
    count, work = splits_in_use(split, batch), query_work(schedule, batch, tl.program_id(0), 1)
    sequence = open_sequence(batch, work.sequence)
    await_earlier(EARLY)
    if (count == 1) | (work.tile >= sequence.queries):
        return
    out, row_max, row_sum = tl.zeros([1, DV], tl.float32), tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
    for first in range(0, count, CHUNK):
        share = first + tl.arange(0, CHUNK)
        at = query_origin(split.parts, sequence, work.head * split.count + share) + work.tile * split.parts.row
        outs = tl.load(at[:, None] + tl.arange(0, DV)[None, :], mask=(share < count)[:, None], other=0.0)
        maxima = tl.load(at + DV, mask=share < count, other=LOWEST)
        sums = tl.load(at + DV + 1, mask=share < count, other=0.0)
        new_max = tl.maximum(row_max, tl.max(maxima, 0))
        weights, decay = power(maxima - new_max, terms), power(row_max - new_max, terms)
        out = out * decay[:, None] + tl.sum(outs * weights[:, None], 0, keep_dims=True)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(sums * weights, 0)
    rows = work.tile + tl.arange(0, 1)
    finish(out, row_max, row_sum, terms, results, sequence, work.head, work.head // batch.group, rows)
