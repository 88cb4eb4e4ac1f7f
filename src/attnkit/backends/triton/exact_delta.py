"""Works delta out from the probabilities, in the tiles that `coarse_tiles.py` finds. Most calls have none."""

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.centring import is_corrected
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.schedule import Schedule, plane_by_plane, query_work
from attnkit.backends.common.scores import Terms, terms_of
from attnkit.backends.common.sequences import Batch, batch_of, open_sequence
from attnkit.backends.side_kernels.row_stats import RowStats, coarse_flags, prepare_rows
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.backward_dq import query_tile
from attnkit.backends.triton.loop_parts import WHOLE, Sparse, lists_of
from attnkit.backends.triton.operands import Config, Operands, launch_options, operands_of, query_tiling
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.problem import PLAIN, RANGES, Problem, Saved
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least, most
from attnkit.runtime.view import View

MOST_TILES = tl.constexpr(128)
"""For one program, which reads all their flags at once. So a launch that finds none is over in a single wave."""


def mended_rows(
    plan: Plan, problem: Problem, saved: Saved[View], delta: View, block: int, clear: tuple[View, ...] = ()
) -> RowStats:
    """`prepare_rows`, and then this pass."""
    stats = prepare_rows(plan, problem, saved, delta, block, clear)
    if not is_corrected(problem):
        return stats
    tiles = choose_tiles(problem, "dq")
    tiles = tiles._replace(stages=min(tiles.stages, 2))  # For `at_once` programs on an SM.
    if tiles.owned > block:
        tiles = tiles._replace(owned=block, warps=4)
    config = query_tiling(problem, tiles)[0]
    if not (problem.gathers or problem.features <= PLAIN | RANGES):  # One loop takes half as long to compile.
        config = config._replace(FIRST_PART=WHOLE, LAST_PART=tl.constexpr(WHOLE.value + 1))
    schedule = plane_by_plane(problem, problem.heads, problem.queries, block)
    at_once = 3 if max(problem.dim, problem.v_dim) <= 64 else 2
    wave = at_once * problem.machine.processors - 1  # Less one, or a program might get each head's longest tile.
    programs = most(least(schedule.total, wave), cdiv(schedule.total, MOST_TILES.value))
    uncentred = stats._replace(CENTRED=tl.constexpr(False))
    shared = (operands_of(problem, saved.dout), uncentred, batch_of(problem), terms_of(problem))
    listed = list_keys(plan, problem, tiles.streamed) if problem.sparse else None  # Padding's list would cost a launch.
    arguments = (*shared, listed, lists_of(problem), partial_tiles_of(problem), schedule, config)
    launch(plan, portable_delta, programs, *arguments, **launch_options(tiles))
    return stats


@triton.jit
def portable_delta(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    flags, own = coarse_flags(stats, schedule), tl.program_id(0) + tl.num_programs(0) * tl.arange(0, MOST_TILES)
    if tl.max(tl.load(flags + own, mask=own < schedule.total, other=0.0)) == 0:
        return
    for index in range(tl.program_id(0), schedule.total, tl.num_programs(0)):
        if tl.load(flags + index) != 0:
            work = query_work(schedule, batch, index, stats.BLOCK)
            sequence, head, first = open_sequence(batch, work.sequence), work.head, work.tile * stats.BLOCK
            end = tl.minimum(first + stats.BLOCK, sequence.queries)
            if config.HEADS:  # Of the heads that share a tile, the first with a flag takes them all.
                back = tl.arange(0, config.QUERIES) + 1
                earlier = tl.load(flags + index - back * schedule.tiles, mask=back <= head % config.HEADS, other=0.0)
                head, end = head - head % config.HEADS, tl.where(tl.max(earlier) == 0, end, first)
            for row in range(first, end, 1 if config.HEADS else config.QUERIES):
                query_tile(x, stats, batch, terms, listed, sparse, partial, config, None, None, sequence, head, row)
