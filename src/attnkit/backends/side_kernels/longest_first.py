"""Moves a pattern's long tiles of work to the front, so that none starts last and runs on alone."""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.schedule import Schedule, plane_and_rank
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

CHUNK = tl.constexpr(1024)
LONG = tl.constexpr(2)
"""Times the mean. The other tiles keep their order, which keeps a head's keys in L2."""


def longest_first(
    plan: Plan, problem: Problem, schedule: Schedule, lists: View | None, tile: int, owner: int, by_key: bool = False
) -> Schedule:
    """`lists` are a `TileList`'s rows, or counts, for each `owner` positions. Work comes in `tile` positions."""
    if lists is None or problem.packed or schedule.total <= problem.machine.processors:
        return schedule
    # A view of just that column would be aligned at some lengths, and the kernel compiled again for those.
    lengths, column = by_row(lists, problem.batch_shape), lists.shape[-1] // 2 * lists.strides[-1]
    order = plan.empty((schedule.total,), torch.int32)
    arguments = (schedule, lengths, column, order, problem.heads // schedule.heads, tile, owner, int(by_key))
    launch(plan, _order, 1, *arguments, num_warps=32 if problem.machine.kind == "cuda" else 16)
    return schedule._replace(order=order)


@triton.jit
def _lengths(schedule: Schedule, lengths: Strided, tile_index: tl.tensor, shape: tl.tuple) -> tl.tensor:
    column, heads, tile, owner, by_key = shape
    plane_index, rank = plane_and_rank(schedule, tl.minimum(tile_index, schedule.total - 1))
    row = tl.where(by_key != 0, rank, schedule.tiles - 1 - rank) * tile // owner
    total = tl.zeros([CHUNK], tl.float32)
    for head in range(heads):
        at = (
            plane(lengths, plane_index // schedule.heads, plane_index % schedule.heads * heads + head)
            + row * lengths.row
        )
        total += tl.load(at + column, mask=tile_index < schedule.total, other=0).to(tl.float32)
    return tl.maximum(total, 0.0)


@triton.jit
def _order(
    schedule: Schedule,
    lengths: Strided,
    column: tl.tensor,
    order: tl.tensor,
    heads: tl.tensor,
    tile: tl.tensor,
    owner: tl.tensor,
    by_key: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Goes backwards, and fills `order` with the short tiles from its end and with the long ones from its start."""
    wait_for_previous(PDL)
    shape = (column, heads, tile, owner, by_key)
    total = 0.0
    for first in range(0, schedule.total, CHUNK):
        total += tl.sum(_lengths(schedule, lengths, first + tl.arange(0, CHUNK), shape), 0)
    longs = 0
    for first in range(0, schedule.total, CHUNK):
        index = first + tl.arange(0, CHUNK)
        tile_index = tl.where(index < schedule.total, schedule.total - 1 - index, schedule.total)
        long = (_lengths(schedule, lengths, tile_index, shape) > LONG * total / schedule.total).to(tl.int32)
        before = longs + tl.cumsum(long, 0) - long
        tl.store(order + tl.where(long != 0, before, tile_index + before), tile_index, mask=index < schedule.total)
        longs += tl.sum(long, 0)
