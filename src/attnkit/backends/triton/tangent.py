"""Forward mode, from the forward's LSE: out_t = (p s_t) v + p v_t - lse_t out. See `tangent_scores.py`.

The kernel adds `out` up again, and takes lse_t from the same rounded weights. An offset that the values share then
cancels exactly, where the stored output would leave its rounding error times lse_t.
"""

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.partial_tiles import PartialTiles
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.schedule import Schedule, query_work, schedule_of
from attnkit.backends.common.scores import Terms, open_head, survivors
from attnkit.backends.common.sequences import Batch, open_sequence, query_origin
from attnkit.backends.common.strided import Strided, by_row, store_rows
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.triton.loop_parts import Sparse, key_axis, part_keys, part_length, walk_of
from attnkit.backends.triton.operands import Config, launch_options, tiled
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
from attnkit.problem import Outputs, Problem, Saved, Tangents
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def tangent(plan: Plan, problem: Problem, saved: Saved[View], along: Tangents[View], outputs: Outputs[View]) -> None:
    problem = with_mask_tiles(plan, problem)
    tiles = tangent_tiles(problem, along, second=False)
    config, heads, span = duals_config(problem, tiles)
    schedule = schedule_of(problem, problem.heads // heads, problem.queries, span)
    results = (tiled(problem, outputs.out), by_row(outputs.lse, problem.batch_shape))
    arguments = (*duals_of(plan, problem, saved, along, tiles), schedule, config, *results)
    launch(plan, portable_tangent, schedule.total, *arguments, **launch_options(tiles))


@triton.jit
def portable_tangent(
    x: Duals,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    out_result: Strided,
    lse_result: Strided,
) -> None:
    SPAN: tl.constexpr = 1 if config.HEADS else config.QUERIES
    work = query_work(schedule, batch, tl.program_id(0), SPAN)
    sequence, row = open_sequence(batch, work.sequence), work.tile * SPAN
    if row >= sequence.queries:
        return
    head = work.head * config.HEADS if config.HEADS else work.head
    rows, kv_head = open_rows(x, terms, sequence, head, row, config), head // batch.group
    q, q_t = load_own(x.q, sequence, rows, config.D), load_own(x.q_t, sequence, rows, config.D)
    own = open_head(terms, sequence, rows.heads)
    walk = walk_of(listed, sparse, sequence, head, row, SPAN, config.KEYS)

    out, out_t = tl.zeros([config.QUERIES, config.DV], tl.float32), tl.zeros([config.QUERIES, config.DV], tl.float32)
    lse_t, rounded_lse_t, rounded_sum = rows.sink * rows.sink_t, rows.sink * rows.sink_t, tl.zeros_like(rows.sink) + 1
    for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
        for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
            key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
            positions = Positions(rows.queries, key_axis(key, offsets, PART))
            k = load_streamed(x.k, sequence, kv_head, key, offsets, config.D)
            tiles = (q, q_t, k, load_streamed(x.k_t, sequence, kv_head, key, offsets, config.D))
            _, _, p, _, s_t = dual_scores(
                x, batch, terms, partial, sequence, rows, positions, key, flags, tiles, config
            )
            weights, weights_t = p.to(q.dtype), (p * s_t).to(q.dtype)
            lse_t += tl.sum(p * s_t, 1, keep_dims=True)
            rounded_lse_t += tl.sum(weights_t.to(tl.float32), 1, keep_dims=True)
            rounded_sum += tl.sum(weights.to(tl.float32) - p, 1, keep_dims=True)
            keep = survivors(terms, own, positions)
            weights = dropped(weights, terms.dropout, keep).to(q.dtype)
            v = load_streamed(x.v, sequence, kv_head, key, offsets, config.DV)
            out = tl.dot(weights, v, out, input_precision=config.PRECISION)
            weights_t = dropped(weights_t, terms.dropout, keep).to(q.dtype)
            out_t = tl.dot(weights_t, v, out_t, input_precision=config.PRECISION)
            if x.v_t is not None:
                v_t = load_streamed(x.v_t, sequence, kv_head, key, offsets, config.DV)
                out_t = tl.dot(weights, v_t, out_t, input_precision=config.PRECISION)

    is_sound, at = sequence_verdict(batch, sequence), rows.queries.at
    out_t = (out_t - out * (rounded_lse_t / rounded_sum)) * (keep_scale(terms.dropout) * is_sound)
    origin = query_origin(out_result, sequence, rows.heads)
    store_rows(out_result, origin, at, tl.arange(0, config.DV)[None, :], rows.live, out_t)
    tl.store(query_origin(lse_result, sequence, rows.heads) + at * lse_result.row, lse_t * is_sound, mask=rows.live)
