"""The portable forward with tangents. `common/tangents.py` has the formulas."""

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.fixed_splits import no_keys_yet
from attnkit.backends.common.partial_tiles import PartialTiles
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.schedule import Schedule, query_work, schedule_of
from attnkit.backends.common.scores import Terms, survivors
from attnkit.backends.common.sequences import Batch, open_sequence, query_origin
from attnkit.backends.common.softmax import softmax_step, store_out
from attnkit.backends.common.strided import store_rows
from attnkit.backends.common.tangents import DualResults, dual_epilogue, dual_results, where_it_counts
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.triton.loop_parts import Sparse, key_axis, list_verdict, part_keys, part_length, walk_of
from attnkit.backends.triton.operands import Config, launch_options
from attnkit.backends.triton.tangent_scores import (
    Duals,
    dual_scores,
    duals_config,
    duals_of,
    load_own,
    load_streamed,
    open_rows,
)
from attnkit.backends.triton.tuning import tangent_tiles
from attnkit.problem import Outputs, Problem, Tangents
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def dual(plan: Plan, problem: Problem, along: Tangents[View], outputs: Outputs[View], tangents: Outputs[View]) -> None:
    problem = with_mask_tiles(plan, problem)
    tiles = tangent_tiles(problem, along, second=False)
    config, heads, span = duals_config(problem, tiles)
    schedule = schedule_of(problem, problem.heads // heads, problem.queries, span)
    results = dual_results(problem, along, outputs, tangents, config.DV.value)
    arguments = (*duals_of(plan, problem, along, tiles), schedule, config, results)
    launch(plan, portable_dual, schedule.total, *arguments, **launch_options(tiles))


@triton.jit
def portable_dual(
    x: Duals,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    y: DualResults,
) -> None:
    SPAN: tl.constexpr = 1 if config.HEADS else config.QUERIES
    work = query_work(schedule, batch, tl.program_id(0), SPAN)
    sequence, row = open_sequence(batch, work.sequence), work.tile * SPAN
    if row >= sequence.queries:
        return
    head = work.head * config.HEADS if config.HEADS else work.head
    rows, kv_head = open_rows(terms, sequence, head, row, config), head // batch.group
    q, q_t = load_own(x.q, rows, config.D), load_own(x.q_t, rows, config.D)
    walk = walk_of(listed, sparse, sequence, head, row, SPAN, config.KEYS)

    out, row_max, row_sum, rounded = no_keys_yet(config.QUERIES, config.DV)
    out_t, sum_t, rounded_t = out, row_sum, row_sum
    for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
        for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
            key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
            positions = Positions(rows.queries, key_axis(key, offsets, PART))
            k = load_streamed(x.k, sequence, kv_head, key, offsets, config.D)
            tiles = (q, q_t, k, load_streamed(x.k_t, sequence, kv_head, key, offsets, config.D))
            _, chain, s, _, s_t = dual_scores(x, batch, terms, partial, rows, positions, key, flags, tiles, config)
            e, decay, row_max = softmax_step(s, tl.max(s, 1), row_max, terms)
            e_t = where_it_counts(e * s_t, e, terms, chain)
            weights, weights_t = e.to(q.dtype), e_t.to(q.dtype)
            row_sum, sum_t = row_sum * decay + tl.sum(e, 1), sum_t * decay + tl.sum(e_t, 1)
            rounded = rounded * decay + tl.sum(weights.to(tl.float32), 1)
            rounded_t = rounded_t * decay + tl.sum(weights_t.to(tl.float32), 1)
            keep = survivors(terms, rows.own, positions)
            weights = dropped(weights, terms.dropout, keep).to(q.dtype)
            v = load_streamed(x.v, sequence, kv_head, key, offsets, config.DV)
            out = tl.dot(weights, v, out * decay[:, None], input_precision=config.PRECISION)
            weights_t = dropped(weights_t, terms.dropout, keep).to(q.dtype)
            out_t = tl.dot(weights_t, v, out_t * decay[:, None], input_precision=config.PRECISION)
            if x.v_t is not None:
                v_t = load_streamed(x.v_t, sequence, kv_head, key, offsets, config.DV)
                out_t = tl.dot(weights, v_t, out_t, input_precision=config.PRECISION)

    slots = tl.arange(0, config.QUERIES)
    heads = head + slots % config.HEADS if config.HEADS else head
    queries = tl.where(slots < config.HEADS, row, sequence.queries) if config.HEADS else row + slots
    sums = (row_sum * list_verdict(sparse, batch, sequence, head, row), sum_t, rounded, rounded_t)
    factor, lse_t = dual_epilogue(row_max, sums, batch, terms, y, sequence, heads, queries)
    columns, at = tl.arange(0, config.DV)[None, :], rows.queries.at
    store_out(y.results, sequence, rows.own.index, at, rows.live, out * factor[:, None])
    origin = query_origin(y.out_t, sequence, rows.own.index)
    store_rows(y.out_t, origin, at, columns, rows.live, (out_t - out * lse_t[:, None]) * factor[:, None])
