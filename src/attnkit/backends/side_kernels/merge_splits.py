"""Merges the parts of a split-KV forward, in a fixed order."""

from typing import Any

import triton
import triton.language as tl

from attnkit.backends.common.fixed_splits import UNFUSED, fixed_splits_in_use, merged, no_keys_yet
from attnkit.backends.common.schedule import Schedule, Work, plane_by_plane, query_work
from attnkit.backends.common.scores import Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, bare_batch, batch_of, open_sequence, query_origin
from attnkit.backends.common.softmax import LOWEST, Results, power, store_output
from attnkit.backends.common.split_kv import STATS, Split, splits_in_use
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan

EPILOGUE = ("sinks", "v_descale", "shifts", "dropout", "FOLDED")
"""The terms that are applied after the loop. Leaving out the rest saves compiling for each of them."""


def merge_splits(plan: Plan, problem: Problem, split: Split, results: Results) -> None:
    schedule = plane_by_plane(problem, problem.heads, problem.queries, 1)
    terms = Terms(**{name: x for name, x in terms_of(problem)._asdict().items() if name in EPILOGUE})
    batch = bare_batch(problem)._replace(key_end=batch_of(problem).key_end)
    if problem.options.batch_invariant:  # Each sequence's own length says how many parts it has.
        batch = batch._replace(appended=problem.options.appended, score_columns=problem.options.max_seqlen_k)
    arguments = (split, results, batch, terms, schedule, tl.constexpr(split.parts.pointer.shape[-1] - STATS))
    # Each step waits for memory, so there are few. Small programs can all start while the first kernel still runs.
    chunk, warps = (8, 1) if split.count <= 8 else (128, 8) if split.count > 40 and problem.v_dim <= 128 else (32, 4)
    chunk, warps = (4, 4) if problem.v_dim > 256 and split.count <= 40 else (chunk, warps)
    options: dict[str, Any] = {"num_warps": warps}
    if problem.options.batch_invariant:
        chunk, options = 8, {"num_warps": 1 if problem.v_dim <= 128 else 4} | UNFUSED
    launch(plan, _merge_splits, schedule.total, *arguments, tl.constexpr(chunk), **options)


@triton.jit
def _merge_splits(
    split: Split,
    results: Results,
    batch: Batch,
    terms: Terms,
    schedule: Schedule,
    DV: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program merges one row, CHUNK parts at a time."""
    # The kernel before this one has waited for the lengths, and leaves them alone.
    count, work = splits_in_use(split, batch), query_work(schedule, batch, tl.program_id(0), 1)
    sequence = open_sequence(batch, work.sequence)
    if split.KEYS:
        count = fixed_splits_in_use(split, sequence)
    wait_for_previous(PDL)
    if (count == 1) | (work.tile >= sequence.queries):
        return
    out, row_max, row_sum, rounded = no_keys_yet(1, DV)
    for first in range(0, count, CHUNK):
        if split.KEYS:  # One by one, as a program that takes several splits merges them.
            for step in tl.static_range(CHUNK):
                part = _load_parts(split, sequence, work, first + step + tl.arange(0, 1), count, DV)
                out, row_max, row_sum, rounded = merged((out, row_max, row_sum, rounded), part, terms)
        else:
            outs, maxima, sums, as_rounded = _load_parts(split, sequence, work, first + tl.arange(0, CHUNK), count, DV)
            new_max = tl.maximum(row_max, tl.max(maxima, 0))
            weights, decay = power(maxima - new_max, terms), power(row_max - new_max, terms)
            out = out * decay[:, None] + tl.sum(outs * weights[:, None], 0, keep_dims=True)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(sums * weights, 0)
            rounded = rounded * decay + tl.sum(as_rounded * weights, 0)
    rows = work.tile + tl.arange(0, 1)
    store_output(out, row_max, row_sum, rounded, terms, results, sequence, work.head, work.head // batch.group, rows)


@triton.jit
def _load_parts(
    split: Split, sequence: Sequence, work: Work, share: tl.tensor, count: tl.tensor, DV: tl.constexpr
) -> tuple:
    """A row's running softmax from each of these shares. Those from `count` on have seen no key."""
    at = query_origin(split.parts, sequence, work.head * split.count + share) + work.tile * split.parts.row
    outs = tl.load(at[:, None] + tl.arange(0, DV)[None, :], mask=(share < count)[:, None], other=0.0)
    maxima = tl.load(at + DV, mask=share < count, other=LOWEST)
    sums = tl.load(at + DV + 1, mask=share < count, other=0.0)
    return outs, maxima, sums, tl.load(at + DV + 2, mask=share < count, other=0.0)
