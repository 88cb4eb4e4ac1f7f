"""The portable kernel for dq. `query_tile` is its main loop.

A pattern of lists or indices cannot be turned round to give each key its queries. There this kernel does it all, and
adds to dk and dv by atomics. To be repeatable, it gives each head to one program.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.positions import Positions, down, unsplit
from attnkit.backends.common.schedule import Schedule, plane_by_plane, query_work, schedule_of
from attnkit.backends.common.scores import (
    Terms,
    modify_backward,
    open_head,
    scores_of,
    survivors,
)
from attnkit.backends.common.sequences import Batch, Sequence, open_sequence, query_origin
from attnkit.backends.common.softmax import recompute_p, score_gradient
from attnkit.backends.common.strided import Strided, load_rows, store_rows
from attnkit.backends.side_kernels.longest_first import longest_first
from attnkit.backends.side_kernels.partial_sums import key_gradient_parts
from attnkit.backends.side_kernels.row_stats import (
    RowStats,
    excess_origin,
    key_centre,
    load_stats,
    stats_origin,
)
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.loop_parts import (
    CLEAR,
    Sparse,
    kept_if_partial,
    key_axis,
    list_verdict,
    lists_of,
    part_keys,
    part_length,
    walk_of,
)
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    add_to_keys,
    launch_options,
    load_keys,
    load_tile,
    query_tiling,
    tiled,
)
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.problem import Gradients, Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


class Sums(NamedTuple):
    """dk and dv in fp32, for a pattern of lists or indices."""

    dk: Strided
    dv: Strided
    IN_TURN: tl.constexpr
    """A program takes all the tiles of one query head, or of those that a tile packs, and has sums of its own."""


def query_gradient(plan: Plan, problem: Problem, shared: tuple[Any, ...], gradients: Gradients[View]) -> None:
    tiles, inputs = choose_tiles(problem, "dq"), problem.inputs
    config, heads, span = query_tiling(problem, tiles)
    in_turn = problem.gathers and problem.options.deterministic
    if in_turn or inputs.key_indices:
        schedule = plane_by_plane(problem, problem.heads // heads, problem.queries, span)
    else:
        schedule = schedule_of(problem, problem.heads, problem.queries, tiles.owned, at_once=2)
        lengths = inputs.by_query or inputs.run_count
        schedule = longest_first(plan, problem, schedule, lengths, tiles.owned, problem.options.block_q)
    keys = (list_keys(plan, problem, tiles.streamed), lists_of(problem), partial_tiles_of(problem))
    arguments = (*shared, *keys, schedule, config, tiled(problem, gradients.dq))
    programs, options = schedule.total // schedule.tiles if in_turn else schedule.total, launch_options(tiles)
    if not problem.gathers:
        launch(plan, portable_dq, programs, *arguments, None, **options)
        return
    with key_gradient_parts(plan, gradients, problem.group // heads if in_turn else 1, summed=True) as parts:
        sums = Sums(*(tiled(problem, view) for view in parts), tl.constexpr(in_turn))
        launch(plan, portable_dq, programs, *arguments, sums, **options)


@triton.jit
def portable_dq(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    result: Strided,
    sums: Sums,
) -> None:
    tiles = schedule.tiles if sums is not None and sums.IN_TURN else 1
    SPAN: tl.constexpr = 1 if config.HEADS else config.QUERIES
    for turn in range(tiles):
        work = query_work(schedule, batch, tl.program_id(0) * tiles + turn, SPAN)
        sequence, row = open_sequence(batch, work.sequence), work.tile * SPAN
        head = work.head * config.HEADS if config.HEADS else work.head
        if row < sequence.queries:
            query_tile(x, stats, batch, terms, listed, sparse, partial, config, result, sums, sequence, head, row)


@triton.jit
def query_tile(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    config: Config,
    result: Strided,
    sums: Sums,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
) -> tuple:
    """Returns (heads, rows, live, excess, mass), where a row's mass is the sum of its probabilities.

    Without a `result`, it leaves out the last product and does nothing else.
    """
    SPAN: tl.constexpr = 1 if config.HEADS else config.QUERIES
    slots = tl.arange(0, config.QUERIES)
    if config.HEADS:  # Rows that are left over repeat the first heads, with probabilities of 0.
        own_sums = head // config.HEADS
        heads, queries = (head + slots % config.HEADS)[:, None], unsplit(down(row, slots * 0))
    else:
        own_sums, heads, queries = head, head, down(row, slots)
    rows, kv_head = queries.at, head // batch.group
    q = _load_queries(x.q, sequence, heads, row, 0, config.D, config)
    dout = _load_queries(x.dout, sequence, heads, row, 0, config.DV, config).to(q.dtype)
    shift, delta, rest = load_stats(stats, stats_origin(stats, batch, sequence, heads) + rows)
    if config.HEADS:
        shift = tl.where(slots[:, None] < config.HEADS, shift, float("inf"))
    own = open_head(terms, sequence, heads)
    walk = walk_of(listed, sparse, sequence, head, row, SPAN, config.KEYS)

    dq = tl.zeros([config.QUERIES, config.D], tl.float32)
    excess, mass = tl.zeros([config.QUERIES, 1], tl.float32), tl.zeros([config.QUERIES, 1], tl.float32)
    if config.TAIL:
        q_tail = _load_queries(x.q, sequence, heads, row, config.D, config.TAIL, config)
        dq_tail = tl.zeros([config.QUERIES, config.TAIL], tl.float32)
    for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
        for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
            key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
            positions = Positions(queries, key_axis(key, offsets, PART))
            k = load_keys(x.k, None, sequence, kv_head, key, offsets, config.D, PART != CLEAR)
            v = load_keys(x.v, None, sequence, kv_head, key, offsets, config.DV, PART != CLEAR)
            products = tl.dot(q, k.T, input_precision=config.PRECISION)
            if config.TAIL:
                k_tail = load_keys(x.k, None, sequence, kv_head, key, offsets, config.TAIL, PART != CLEAR, config.D)
                products = tl.dot(q_tail, k_tail.T, products, input_precision=config.PRECISION)
            dp = tl.dot(dout, v.T, input_precision=config.PRECISION)
            s, chain = scores_of(products, batch, terms, own, positions, PART != CLEAR)
            s = kept_if_partial(s, flags, partial, sequence, head, positions, row, key)
            p, keep = recompute_p(s, shift, rest, terms), survivors(terms, own, positions)
            ds = score_gradient(p, dp, delta, terms, keep)
            if result is not None:
                ds = modify_backward(ds, terms, chain).to(q.dtype)
                dq = tl.dot(ds, k, dq, input_precision=config.PRECISION)
                if config.TAIL:
                    dq_tail = tl.dot(ds, k_tail, dq_tail, input_precision=config.PRECISION)
            if stats.CENTRED or result is None:
                excess += tl.sum(ds.to(tl.float32), 1, keep_dims=True)
            if result is None:
                mass += tl.sum(p, 1, keep_dims=True)
            if sums is not None:
                target = own_sums if sums.IN_TURN else kv_head
                dk = tl.dot(ds.T, q, input_precision=config.PRECISION)
                dv = tl.dot(dropped(p, terms.dropout, keep).to(q.dtype).T, dout, input_precision=config.PRECISION)
                add_to_keys(sums.dk, sequence, target, key + offsets[:, None], dk * terms.scale)
                add_to_keys(sums.dv, sequence, target, key + offsets[:, None], dv * keep_scale(terms.dropout))
                if config.TAIL:
                    dk_tail = tl.dot(ds.T, q_tail, input_precision=config.PRECISION)
                    add_to_keys(sums.dk, sequence, target, key + offsets[:, None], dk_tail * terms.scale, config.D)
                if sums.IN_TURN:
                    tl.debug_barrier()  # Puts this step's additions before the next one's, whichever thread makes them.

    columns = tl.arange(0, config.D)[None, :]
    if stats.CENTRED or result is None:
        excess += tl.load(excess_origin(stats, batch, sequence, heads) + rows)
    if stats.CENTRED:
        dq -= excess * key_centre(stats, batch, sequence, head, columns, result)
    live = slots[:, None] < config.HEADS if config.HEADS else rows < sequence.queries
    if result is not None:
        factor = terms.scale * sequence_verdict(batch, sequence) * list_verdict(sparse, batch, sequence, head, row)
        origin = query_origin(result, sequence, heads)
        store_rows(result, origin, rows, columns, live, dq * factor)
        if config.TAIL:
            columns = tl.arange(config.D, config.D + config.TAIL)[None, :]
            if stats.CENTRED:
                dq_tail -= excess * key_centre(stats, batch, sequence, head, columns, result)
            store_rows(result, origin, rows, columns, live, dq_tail * factor)
    return heads, rows, live, excess, mass


@triton.jit
def _load_queries(
    x: Strided,
    sequence: Sequence,
    heads: tl.tensor,
    row: tl.tensor,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    config: Config,
) -> tl.tensor:
    origin = query_origin(x, sequence, heads)
    if config.HEADS:
        tile = load_rows(x, origin, row, tl.arange(COLUMN, COLUMN + WIDTH)[None, :], None)
    else:
        tile = load_tile(x, origin, row, 0, sequence.queries, config.QUERIES, WIDTH, True, COLUMN)
    return tile
