"""The portable backward: one kernel for dk and dv, and that of `backward_dq.py` for dq.

Both rebuild the probabilities, so together they take seven matrix products where five would do. In return every
gradient has a single owner: there are no atomics and no fp32 copy of dq, and the result is always repeatable.
"""

from typing import Any

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList, query_walk, tile_of
from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.positions import Positions, across, down
from attnkit.backends.common.schedule import Schedule, key_work, schedule_of
from attnkit.backends.common.scores import (
    Terms,
    modify_backward,
    open_head,
    scores_of,
    survivors,
    terms_of,
)
from attnkit.backends.common.sequences import Batch, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.common.softmax import recompute_p, score_gradient
from attnkit.backends.common.strided import Strided, store_rows
from attnkit.backends.side_kernels.longest_first import longest_first
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.partial_sums import head_splits, key_gradient_parts
from attnkit.backends.side_kernels.row_stats import (
    RowStats,
    load_stats,
    stats_origin,
)
from attnkit.backends.side_kernels.tile_lists import list_padding, list_queries
from attnkit.backends.triton.backward_dq import query_gradient
from attnkit.backends.triton.bias_gradient import bias_gradient
from attnkit.backends.triton.exact_delta import mended_rows
from attnkit.backends.triton.loop_parts import (
    CLEAR,
    WHOLE,
    kept_if_partial,
    walk_length,
    walk_step,
)
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    config_of,
    launch_options,
    load_tile,
    operands_of,
    tiled,
)
from attnkit.backends.triton.tuning import choose_tiles, require_room_for_backward
from attnkit.problem import Gradients, Problem, Saved
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    require_room_for_backward(problem)
    problem = with_mask_tiles(plan, problem)
    by_query, by_key = choose_tiles(problem, "dq"), choose_tiles(problem, "dkdv")
    stats = mended_rows(plan, problem, saved, gradients.delta, max(by_query.owned, by_key.streamed))
    shared = (operands_of(problem, saved.dout), stats, batch_of(problem), terms_of(problem))

    if not problem.gathers:
        _key_gradients(plan, problem, shared, gradients)
    query_gradient(plan, problem, shared, gradients)
    if gradients.dbias is not None:
        bias_gradient(plan, problem, saved.dout, stats, gradients.dbias)


def _key_gradients(plan: Plan, problem: Problem, shared: tuple[Any, ...], gradients: Gradients[View]) -> None:
    tiles = choose_tiles(problem, "dkdv")
    splits = head_splits(problem, tiles.owned)
    schedule = schedule_of(problem, problem.kv_heads * splits, problem.keys, tiles.owned, at_once=2)
    schedule = longest_first(plan, problem, schedule, problem.inputs.by_key, tiles.owned, problem.options.block_k, True)
    lists = (list_padding(plan, problem, tiles.owned), list_queries(problem), partial_tiles_of(problem))
    with key_gradient_parts(plan, gradients, splits) as parts:
        arguments = (*shared, *lists, schedule, config_of(problem, tiles.streamed, tiles.owned))
        results = (tiled(problem, view) for view in parts)
        launch(plan, portable_dkdv, schedule.total, *arguments, *results, **launch_options(tiles))


@triton.jit
def portable_dkdv(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    alive: TileList,
    listed: TileList,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    dk_result: Strided,
    dv_result: Strided,
) -> None:
    """A program owns a tile of keys for some of their query heads. Its scores have the keys down the rows."""
    work = key_work(schedule, batch, tl.program_id(0), config.KEYS)
    sequence, key = open_sequence(batch, work.sequence), work.tile * config.KEYS
    if key >= sequence.keys:
        return
    heads = batch.heads // schedule.heads
    kv_head, start, end = work.head * heads // batch.group, sequence.key_start, sequence.key_end
    k = load_tile(x.k, key_origin(x.k, sequence, kv_head), key, start, end, config.KEYS, config.D, True)
    v = load_tile(x.v, key_origin(x.v, sequence, kv_head), key, start, end, config.KEYS, config.DV, True)

    dk = tl.zeros([config.KEYS, config.D], tl.float32)
    dv = tl.zeros([config.KEYS, config.DV], tl.float32)
    if config.TAIL:
        keys = key_origin(x.k, sequence, kv_head)
        k_tail = load_tile(x.k, keys, key, start, end, config.KEYS, config.TAIL, True, config.D)
        dk_tail = tl.zeros([config.KEYS, config.TAIL], tl.float32)
    for head in range(work.head * heads, (work.head + 1) * heads):
        queries, douts = query_origin(x.q, sequence, head), query_origin(x.dout, sequence, head)
        row_stats = stats_origin(stats, batch, sequence, head)
        own = open_head(terms, sequence, head)
        walk = query_walk(alive, listed, sequence, head, key, config.KEYS, config.QUERIES)
        for EDGE in tl.static_range(CLEAR, WHOLE):
            for index in range(walk_length(walk, EDGE)):
                tile, flags = tile_of(listed, sequence, head, key, walk_step(walk, index, EDGE), config.QUERIES)
                row = tile * config.QUERIES
                positions = Positions(across(row, tl.arange(0, config.QUERIES)), down(key, tl.arange(0, config.KEYS)))
                q = load_tile(x.q, queries, row, 0, sequence.queries, config.QUERIES, config.D, EDGE)
                dout = load_tile(x.dout, douts, row, 0, sequence.queries, config.QUERIES, config.DV, EDGE).to(q.dtype)
                shift, delta, rest = load_stats(stats, row_stats + positions.query.at)
                products = tl.dot(k, q.T, input_precision=config.PRECISION)
                if config.TAIL:
                    q_tail = load_tile(
                        x.q, queries, row, 0, sequence.queries, config.QUERIES, config.TAIL, EDGE, config.D
                    )
                    products = tl.dot(k_tail, q_tail.T, products, input_precision=config.PRECISION)
                dp = tl.dot(v, dout.T, input_precision=config.PRECISION)
                s, chain = scores_of(products, batch, terms, own, positions, EDGE)
                s = kept_if_partial(s, flags, partial, sequence, head, positions, row, key)
                p, keep = recompute_p(s, shift, rest, terms), survivors(terms, own, positions)
                dv = tl.dot(dropped(p, terms.dropout, keep).to(q.dtype), dout, dv, input_precision=config.PRECISION)
                ds = modify_backward(score_gradient(p, dp, delta, terms, keep), terms, chain)
                dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=config.PRECISION)
                if config.TAIL:
                    dk_tail = tl.dot(ds.to(q.dtype), q_tail, dk_tail, input_precision=config.PRECISION)

    rows, is_sound = key + tl.arange(0, config.KEYS)[:, None], sequence_verdict(batch, sequence)
    origin, columns = key_origin(dk_result, sequence, work.head), tl.arange(0, config.D)[None, :]
    store_rows(dk_result, origin, rows, columns, rows < sequence.keys, dk * (terms.scale * is_sound))
    if config.TAIL:
        columns = tl.arange(config.D, config.D + config.TAIL)[None, :]
        store_rows(dk_result, origin, rows, columns, rows < sequence.keys, dk_tail * (terms.scale * is_sound))
    origin, columns = key_origin(dv_result, sequence, work.head), tl.arange(0, config.DV)[None, :]
    store_rows(dv_result, origin, rows, columns, rows < sequence.keys, dv * (keep_scale(terms.dropout) * is_sound))
