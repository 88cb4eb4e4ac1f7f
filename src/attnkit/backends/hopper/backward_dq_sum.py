"""How dq is summed over the programs that own its keys.

dq is cut into *pieces* of 64 queries by up to 128 columns. A warpgroup's share of one is added to an fp32 buffer, by
TMA from shared memory, and a last pass scales and rounds that. A piece is stored in the order in which the warpgroup's
registers hold it, so that each thread writes 16 contiguous bytes at a time and no bank is hit twice.

The pieces that one warpgroup forms share a counter. Whoever comes first stores and does not add,
so the buffer needs no clearing. For a repeatable sum, the counter admits the key tiles in rising order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.schedule import Schedule, plane_by_plane, plane_count, plane_tiles, query_work
from attnkit.backends.common.sequences import Batch, bare_batch, open_sequence, query_origin
from attnkit.backends.common.strided import Strided, store_rows, strided
from attnkit.backends.hopper.tensor_maps import await_stores
from attnkit.backends.hopper.versions import barrier
from attnkit.backends.side_kernels.row_stats import RowStats, excess_origin, has_offset, key_centre, stats_tile
from attnkit.problem import Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

LINE = gl.constexpr(128)
"""The buffer is addressed in lines of this many floats: four for each thread of a warp."""

SPIN = gl.constexpr(
    "{ .reg .pred p; again: ld.acquire.gpu.global.b32 $0, [$1]; setp.ne.s32 p, $0, $2; @p bra again; }"
    " fence.proxy.async.global;"
)


class Pieces(NamedTuple):
    """How a tile of dq is cut."""

    counters: gl.tensor  # (tiles, COUNT). The warpgroups take every second piece, and use only the first two
    ORDERED: gl.constexpr
    COUNT: gl.constexpr
    """Side by side in a tile."""
    WIDTH: gl.constexpr
    CARRIER: gl.constexpr
    """The one with which the rows' excess goes out. Its warpgroup has no more pieces than the other."""


def open_sums(plan: Plan, problem: Problem, width: int, piece: int) -> tuple[View, Pieces]:
    """The fp32 buffer, with a row for each tile of queries."""
    tiles, count = plane_count(problem, problem.heads) * plane_tiles(problem, problem.queries, 64), width // piece
    ordered = problem.options.deterministic
    counters = plan.empty((tiles, count), torch.int32)
    pieces = Pieces(counters, *map(gl.constexpr, (ordered, count, piece, count // 2)))
    return plan.empty((tiles, 64 * width), torch.float32), pieces


def sums_map(sums: View, pieces: Pieces) -> Descriptor:
    """Axes (piece, line, float)."""
    block = (1, 64 * pieces.WIDTH.value // LINE.value, LINE.value)
    shape, strides = (sums.shape[0] * pieces.COUNT.value, *block[1:]), (block[1] * block[2], block[2], 1)
    return Descriptor(View(sums.slot, sums.dtype, shape, strides), block, gl.NVMMASharedLayout(0, 32, rank=3))


def finish(plan: Plan, problem: Problem, sums: View, pieces: Pieces, stats: RowStats, dq: View) -> None:
    schedule = plane_by_plane(problem, problem.heads, problem.queries, stats.BLOCK.value)
    width = sums.shape[1] // stats.BLOCK.value
    result = strided(dq, problem.batch_shape, width)
    arguments = (sums, pieces, stats, bare_batch(problem), schedule, result, problem.scale)
    registers = 80 if width == 64 else 168  # For 6 or 3 programs on an SM.
    launch(plan, _finish_dq, schedule.total, *arguments, num_warps=4, maxnreg=registers)


@gluon.jit
def in_register_order(piece: gl.tensor) -> gl.tensor:
    """Moves no data. Row = (warp, half, lane / 4) and column = (block, lane % 4, pair) in a wgmma's result."""
    WIDTH: gl.constexpr = piece.shape[1]
    return piece.reshape(4, 2, 8, WIDTH // 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(64 * WIDTH // LINE, LINE)


@triton.jit
def _in_matrix_order(flat: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return flat.reshape(4, WIDTH // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(64, WIDTH)


@gluon.jit
def await_counter(pieces: Pieces, piece: gl.tensor, value: gl.tensor) -> None:
    gl.inline_asm_elementwise(SPIN, "=&r,l,r", [pieces.counters + piece, value], gl.int32, False, 1)


@gluon.jit
def advance_counter(pieces: Pieces, piece: gl.tensor) -> None:
    await_stores()
    barrier()
    gl.atomic_add(pieces.counters + piece, 1, sem="release")


@gluon.jit
def is_stored(pieces: Pieces, piece: gl.tensor) -> gl.tensor:
    """Whether the first has come and gone. Asking commits to nothing, so it can be done while waiting."""
    CODE: gl.constexpr = "ld.acquire.gpu.global.b32 $0, [$1]; fence.proxy.async.global;"
    return gl.inline_asm_elementwise(CODE, "=r,l", [pieces.counters + piece], gl.int32, False, 1) == 2


@gluon.jit
def claim(pieces: Pieces, piece: gl.tensor) -> gl.tensor:
    """Whether we come first. Who does makes the counter 1, and the others wait until it has advanced it."""
    found = gl.atomic_max(pieces.counters + piece, 1, sem="acquire")
    if found == 1:
        await_counter(pieces, piece, gl.to_tensor(2))
    else:
        gl.inline_asm_elementwise("fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
    return found == 0


@triton.jit
def _finish_dq(
    sums: tl.tensor,
    pieces: Pieces,
    stats: RowStats,
    batch: Batch,
    schedule: Schedule,
    dq: Strided,
    scale: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    # Backwards, to start with what the main kernel left in L2.
    work = query_work(schedule, batch, schedule.total - 1 - tl.program_id(0), stats.BLOCK)
    sequence = open_sequence(batch, work.sequence)
    if work.tile * stats.BLOCK >= sequence.queries:
        return
    scale *= sequence_verdict(batch, sequence)
    first = (stats_tile(stats, batch, sequence, work.head) + work.tile).to(tl.int64) * pieces.COUNT
    rows, origin = work.tile * stats.BLOCK + tl.arange(0, 64)[:, None], query_origin(dq, sequence, work.head)
    offset = stats.CENTRED and has_offset(stats, batch, sequence, work.head)
    for index in tl.static_range(pieces.COUNT):
        at = sums + (first + index) * (64 * pieces.WIDTH) + tl.arange(0, 64 * pieces.WIDTH)
        flat = tl.load(at, mask=tl.load(pieces.counters + first + index % 2) != 0, other=0.0)
        columns = pieces.WIDTH * index + tl.arange(0, pieces.WIDTH)[None, :]
        piece = _in_matrix_order(flat, pieces.WIDTH)
        if stats.CENTRED and offset:  # With one store for both arms, the piece would change threads in fp32.
            excess = tl.load(excess_origin(stats, batch, sequence, work.head) + rows)
            centre = key_centre(stats, batch, sequence, work.head, columns, dq)
            store_rows(dq, origin, rows, columns, rows < sequence.queries, (piece - excess * centre) * scale)
        else:
            store_rows(dq, origin, rows, columns, rows < sequence.queries, piece * scale)
