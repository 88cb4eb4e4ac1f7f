"""The centres of `centring.py`, for kernels that have no registers in which to find their own."""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import list_row
from attnkit.backends.common.centring import SAMPLE, Centring, centring_of, key_centre, sample_keys
from attnkit.backends.common.schedule import Schedule, plane_block, plane_by_plane, query_work
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, open_sequence
from attnkit.backends.common.strided import Strided, by_row
from attnkit.backends.side_kernels.row_stats import RowStats, has_offset, load_stats, stats_origin, stats_tile
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def centres_by_tile(plan: Plan, problem: Problem, stats: RowStats, dv: View, width: int) -> View | None:
    """(tiles of `stats`, width), for the heads that show an offset."""
    if (centring := centring_of(problem, dv, width)) is None:
        return None
    schedule = plane_by_plane(problem, problem.heads, problem.queries, stats.BLOCK.value)
    centres = plan.empty((schedule.total, width), torch.float32)
    arguments = (centring, centres, stats, batch_of(problem), schedule, tl.constexpr(width))
    launch(plan, _centres_by_tile, schedule.total, *arguments, num_warps=4)
    return centres


def centres_by_query(plan: Plan, problem: Problem, width: int) -> View | None:
    """Under a pattern from indices: a row for each query and key head. See `query_centre`."""
    if (centring := centring_of(problem, None, width)) is None or (indices := problem.inputs.key_indices) is None:
        return None
    schedule = plane_by_plane(problem, problem.kv_heads, problem.queries, 1)
    centres = plan.empty((schedule.total, width), torch.float32)
    listed = (by_row(indices, problem.batch_shape), *indices.shape[-2:])
    arguments = (centring, centres, *listed, batch_of(problem), schedule, tl.constexpr(width))
    launch(plan, _centres_by_query, schedule.total, *arguments, num_warps=8)
    return centres


@triton.jit
def query_centre(
    centres: tl.tensor, batch: Batch, sequence: Sequence, kv_head: tl.tensor, row: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    first = plane_block(batch.query_edges, batch.size, batch.queries, sequence, batch.heads // batch.group, kv_head, 1)
    return centres + (first + row).to(tl.int64) * D


@triton.jit
def _centres_by_tile(
    centring: Centring,
    centres: tl.tensor,
    stats: RowStats,
    batch: Batch,
    schedule: Schedule,
    D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    work, columns = query_work(schedule, batch, tl.program_id(0), stats.BLOCK), tl.arange(0, D)[None, :]
    sequence, row = open_sequence(batch, work.sequence), work.tile * stats.BLOCK
    if (row < sequence.queries) & has_offset(stats, batch, sequence, work.head):
        kv_head, rows = work.head // batch.group, row + tl.arange(0, stats.BLOCK)
        delta = load_stats(stats, stats_origin(stats, batch, sequence, work.head) + rows)[1]
        keys = sample_keys(centring, sequence, kv_head, row, stats.BLOCK, delta != 0)
        at = centres + (stats_tile(stats, batch, sequence, work.head) + work.tile).to(tl.int64) * D + columns
        tl.store(at, key_centre(centring, sequence, kv_head, keys, columns))


@triton.jit
def _centres_by_query(
    centring: Centring,
    centres: tl.tensor,
    indices: Strided,
    rows: tl.tensor,
    room: tl.tensor,
    batch: Batch,
    schedule: Schedule,
    D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    work, columns = query_work(schedule, batch, tl.program_id(0), 1), tl.arange(0, D)[None, :]
    sequence, row = open_sequence(batch, work.sequence), work.tile
    if row < sequence.queries:
        start = tl.maximum(sequence.key_start, row + sequence.behind)
        end = tl.minimum(sequence.key_end, row + sequence.ahead + 1)
        entries, keys = list_row(indices, sequence, work.head, row, rows), tl.full([SAMPLE, 1], -1, tl.int32)
        for first in range(0, room, SAMPLE * 32):
            at = first + tl.arange(0, SAMPLE)[:, None] + SAMPLE * tl.arange(0, 32)[None, :]
            found = tl.load(entries + at * indices.column, mask=at < room, other=-1)
            found = tl.where((start <= found) & (found < end), found, -1).to(tl.int32)
            keys = tl.maximum(keys, tl.max(found, 1, keep_dims=True))
        centre = key_centre(centring, sequence, work.head, keys, columns)
        tl.store(query_centre(centres, batch, sequence, work.head, row, D) + columns, centre)
