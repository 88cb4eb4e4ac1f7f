"""Works delta out from the probabilities, in the tiles that `coarse_tiles.py` finds. Most calls have none.

The exact delta makes a whole row's ds sum to a known number, so the *excess* over that number is delta's error.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.centring import is_corrected
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.schedule import Schedule, plane_by_plane, query_work
from attnkit.backends.common.scores import LN2, Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, open_sequence, query_origin
from attnkit.backends.common.strided import Strided, by_row, load_rows, plane
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.row_stats import (
    DELTA,
    RowStats,
    coarse_flags,
    excess_origin,
    load_stats,
    prepare_rows,
    stats_origin,
)
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.backward_dq import query_tile
from attnkit.backends.triton.loop_parts import WHOLE, Sparse, lists_of
from attnkit.backends.triton.operands import Config, Operands, launch_options, operands_of, query_tiling, tiled
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.problem import PLAIN, RANGES, Problem, Saved
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least, most
from attnkit.runtime.view import View

MOST_TILES = tl.constexpr(128)
"""For one program, which reads all their flags at once. So a launch that finds none is over in a single wave."""


class Handed(NamedTuple):
    """An output that may have come from other keys too."""

    out: Strided
    EPS: tl.constexpr
    SLACK: tl.constexpr
    """Other keys may hold so much of a row's mass, as they then weigh less than the output's own error."""


def mended_rows(
    plan: Plan, problem: Problem, saved: Saved[View], delta: View, block: int, clear: tuple[View, ...] = ()
) -> RowStats:
    """`prepare_rows`, and then this pass."""
    stats = prepare_rows(plan, problem, saved, delta, block, clear)
    if is_corrected(problem):
        eps = torch.finfo(problem.dtype).eps
        slack = eps / 4 if saved.out.dtype.itemsize == 2 else 2**-16
        handed = Handed(tiled(problem, saved.out), tl.constexpr(eps), tl.constexpr(slack))
        _plan_pass(plan, problem, saved, stats, None if problem.options.whole_rows else handed, None)
    return stats


def excess_share(plan: Plan, problem: Problem, saved: Saved[View], share: View, delta: View) -> None:
    """Writes these keys' share of the excess, for the rows of coarse tiles alone."""
    problem = with_mask_tiles(plan, problem)
    stats = prepare_rows(plan, problem, saved, delta, 64)
    _plan_pass(plan, problem, saved, stats, None, by_row(share, problem.batch_shape))


def _plan_pass(
    plan: Plan, problem: Problem, saved: Saved[View], stats: RowStats, handed: Handed | None, share: Strided | None
) -> None:
    tiles, block = choose_tiles(problem, "dq"), stats.BLOCK.value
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
    arguments = (*shared, listed, lists_of(problem), partial_tiles_of(problem), schedule, config, handed, share)
    launch(plan, portable_delta, programs, *arguments, **launch_options(tiles))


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
    handed: Handed,
    share: Strided,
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
                sums = query_tile(
                    x, stats, batch, terms, listed, sparse, partial, config, None, None, sequence, head, row
                )
                if share is None:
                    _mend(x, stats, batch, terms, config, handed, sequence, sums)
                else:
                    heads, rows, live, excess, _ = sums
                    tl.store(query_origin(share, sequence, heads) + rows * share.row, excess, mask=live)


@triton.jit
def _mend(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    config: Config,
    handed: Handed,
    sequence: Sequence,
    sums: tl.tuple,
) -> None:
    heads, rows, live, excess, mass = sums
    at, excess_at = stats_origin(stats, batch, sequence, heads), excess_origin(stats, batch, sequence, heads)
    shift, delta, rest = load_stats(stats, at + rows)
    if handed is not None:  # A row is whole if its probabilities sum to 1, and rounding can explain its excess.
        lse, missing = shift * LN2 if terms.FOLDED else shift, 1 - mass
        if terms.sinks is not None:
            missing -= tl.exp(tl.load(plane(terms.sinks, sequence.batch, heads)).to(tl.float32) - lse - rest * LN2)
        is_whole = tl.abs(missing) < tl.minimum(handed.SLACK + 2**-20 * tl.abs(lse), 2**-5)
        room = 2 * handed.EPS * _delta_size(handed.out, x.dout, sequence, heads, rows, live, config.DV)
        excess = tl.where(is_whole & (tl.abs(excess) <= room), excess, 0.0)
    initial = tl.load(excess_at + rows)
    tl.debug_barrier()  # Several threads hold a row, and all must have read what one of them now replaces.
    tl.store(at + DELTA * stats.stride + rows, delta + excess, mask=live)
    if terms.sinks is not None:  # Their share of the known sum follows delta.
        tl.store(excess_at + rows, initial - (1 - mass) * excess, mask=live)


@triton.jit
def _delta_size(
    out: Strided, dout: Strided, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, live: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """What delta's error grows with: its size, for errors that the channels share, and its terms' norm for the rest."""
    total, squares = tl.zeros(live.shape, tl.float32), tl.zeros(live.shape, tl.float32)
    CHUNK: tl.constexpr = min(D, 64)
    for first in range(0, D, CHUNK):
        columns = first + tl.arange(0, CHUNK)[None, :]
        products = load_rows(out, query_origin(out, sequence, heads), rows, columns, live).to(tl.float32)
        products *= load_rows(dout, query_origin(dout, sequence, heads), rows, columns, live).to(tl.float32)
        total += tl.sum(products, 1, keep_dims=True)
        squares += tl.sum(products * products, 1, keep_dims=True)
    return tl.abs(total) + tl.sqrt(squares)
