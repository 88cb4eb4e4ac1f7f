"""The Hessian's product with a direction: the tangents of the gradients, where dout and dlse have none.

With the terms of `tangent_scores.py`, dp = dout . v, delta = sum(p dp) - dlse and ds = p (dp - delta):

    ds_t = p_t (dp - delta) + p (dp_t - delta_t)        dz_t = g'(z) ds_t + g''(z) z_t ds
    dq_t = scale * (dz_t k + dz k_t)                    dk_t = scale * (dz_t q + dz q_t)        dv_t = p_t dout

A program walks its queries' keys twice: first for the rows' sums, which so owe nothing to the output's rounding, and
then for the products. It adds to dk_t, dv_t and dbias_t by atomics. To be repeatable, it takes a whole head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.mods import gain_mod_in
from attnkit.backends.common.partial_tiles import PartialTiles
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.schedule import Schedule, plane_by_plane, query_work, schedule_of
from attnkit.backends.common.scores import LOG2E, Terms, curvature_of, survivors
from attnkit.backends.common.sequences import Batch, Sequence, open_sequence, query_origin
from attnkit.backends.common.softmax import power, recompute_p, shift_of, sink_of
from attnkit.backends.common.strided import Strided, broadcast, by_row, plane, store_rows
from attnkit.backends.common.tangents import where_it_counts
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.partial_sums import key_gradient_parts
from attnkit.backends.triton.loop_parts import Sparse, key_axis, part_keys, part_length, walk_of
from attnkit.backends.triton.operands import Config, add_to_keys, launch_options, tiled
from attnkit.backends.triton.tangent_scores import (
    Duals,
    Rows,
    dual_scores,
    duals_config,
    duals_of,
    load_own,
    load_streamed,
    open_rows,
)
from attnkit.backends.triton.tuning import tangent_tiles
from attnkit.mods.emit import Mod
from attnkit.problem import Gradients, Problem, Saved, Tangents
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


class Product(NamedTuple):
    """What the kernel reads beside its `Duals`, and what it writes."""

    dout: Strided
    dlse: Strided | None
    lse: Strided
    lse_rest: Strided | None
    sinks_t: Strided | None
    dq_t: Strided
    dk_t: Strided
    """fp32 zeros, like the next two."""
    dv_t: Strided
    dbias_t: Strided | None
    dsinks_t: Strided | None
    IN_TURN: tl.constexpr
    """A program takes all the tiles of one query head, or of those that a tile packs, and has sums of its own."""


def hessian(plan: Plan, problem: Problem, saved: Saved[View], along: Tangents[View], product: Tangents[View]) -> None:
    assert product.q and product.k and product.v
    problem, in_turn, shape = with_mask_tiles(plan, problem), problem.options.deterministic, problem.batch_shape
    tiles = tangent_tiles(problem, along, second=True)
    config, heads, span = duals_config(problem, tiles)
    schedule = (plane_by_plane if in_turn else schedule_of)(problem, problem.heads // heads, problem.queries, span)
    dbias = product.bias and plan.zeros(
        (*problem.score_shape[:-2], *product.bias.shape[-2:]) if in_turn else product.bias.shape, torch.float32
    )
    wholes = Gradients(product.q, product.k, product.v, None, saved.lse)
    with key_gradient_parts(plan, wholes, problem.group // heads if in_turn else 1, summed=True) as parts:
        results = Product(
            tiled(problem, saved.dout),
            *(by_row(view, shape) for view in (saved.dlse, saved.lse, saved.lse_rest)),
            broadcast(along.sinks, shape),
            *(tiled(problem, view) for view in (product.q, *parts)),
            broadcast(dbias, shape),
            by_row(product.sinks, shape),
            tl.constexpr(in_turn),
        )
        arguments = (*duals_of(plan, problem, along, tiles), gain_mod_in(problem), schedule, config, results)
        programs = schedule.total // schedule.tiles if in_turn else schedule.total
        launch(plan, portable_hessian, programs, *arguments, **launch_options(tiles))
    if dbias:
        plan.call(_add_up, product.bias, dbias)


def _add_up(whole: torch.Tensor, parts: torch.Tensor) -> None:
    whole.copy_(parts.sum_to_size(whole.shape))


@triton.jit
def portable_hessian(
    x: Duals,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    gain_mod: Mod,
    schedule: Schedule,
    config: Config,
    y: Product,
) -> None:
    tiles = schedule.tiles if y.IN_TURN else 1
    SPAN: tl.constexpr = 1 if config.HEADS else config.QUERIES
    for turn in range(tiles):
        work = query_work(schedule, batch, tl.program_id(0) * tiles + turn, SPAN)
        sequence, row = open_sequence(batch, work.sequence), work.tile * SPAN
        if row < sequence.queries:
            rows = open_rows(terms, sequence, work.head * config.HEADS if config.HEADS else work.head, row, config)
            target = work.head if y.IN_TURN else rows.head // batch.group
            _query_tile(x, batch, terms, listed, sparse, partial, gain_mod, config, y, sequence, rows, target)


@triton.jit
def _query_tile(
    x: Duals,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    gain_mod: Mod,
    config: Config,
    y: Product,
    sequence: Sequence,
    rows: Rows,
    target: tl.tensor,
) -> None:
    """`target` is the head of dk_t and dv_t that it adds to."""
    head, row, kv_head, at = rows.head, rows.first, rows.head // batch.group, rows.queries.at
    q, q_t = load_own(x.q, rows, config.D), load_own(x.q_t, rows, config.D)
    dout = load_own(y.dout, rows, config.DV).to(q.dtype)
    own, gain = rows.own, keep_scale(terms.dropout)
    shift, rest, sink, sink_t = _softmax_of(y, terms, rows)
    walk = walk_of(listed, sparse, sequence, head, row, 1 if config.HEADS else config.QUERIES, config.KEYS)

    lse_t, delta, delta_t = sink * sink_t, tl.zeros_like(sink), tl.zeros_like(sink)
    dq_t = tl.zeros([config.QUERIES, config.D], tl.float32)
    for SECOND in tl.static_range(2):
        for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
            for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
                key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
                positions = Positions(rows.queries, key_axis(key, offsets, PART))
                k = load_streamed(x.k, sequence, kv_head, key, offsets, config.D)
                k_t = load_streamed(x.k_t, sequence, kv_head, key, offsets, config.D)
                products, chain, s, z_t, s_t = dual_scores(
                    x, batch, terms, partial, rows, positions, key, flags, (q, q_t, k, k_t), config
                )
                p = recompute_p(s, shift, rest, terms)
                s_t = where_it_counts(s_t, p, terms, chain)
                keep = survivors(terms, own, positions)
                v = load_streamed(x.v, sequence, kv_head, key, offsets, config.DV)
                dp = dropped(tl.dot(dout, v.T, input_precision=config.PRECISION), terms.dropout, keep) * gain
                dp_t = 0.0
                if x.v_t is not None:
                    v_t = load_streamed(x.v_t, sequence, kv_head, key, offsets, config.DV)
                    dp_t = dropped(tl.dot(dout, v_t.T, input_precision=config.PRECISION), terms.dropout, keep) * gain
                if not SECOND:
                    lse_t += tl.sum(p * s_t, 1, keep_dims=True)
                    delta += tl.sum(p * dp, 1, keep_dims=True)
                    delta_t += tl.sum(p * (s_t * dp + dp_t), 1, keep_dims=True)
                else:
                    p_t, ds, keys = p * (s_t - lse_t), p * (dp - delta), key + offsets[:, None]
                    ds_t = where_it_counts(p_t * (dp - delta) + p * (dp_t - delta_t), p, terms, chain)
                    if y.dbias_t is not None:
                        _add_to_bias(y.dbias_t, batch, sequence, rows, positions, ds_t, config)
                    dz, dz_t = where_it_counts(ds * chain.gain, p, terms, chain).to(q.dtype), ds_t * chain.gain
                    if terms.GAINED or terms.cap_input is not None:
                        dz_t += ds * z_t * curvature_of(products, terms, gain_mod, own, positions, chain)
                    dz_t = where_it_counts(dz_t, p, terms, chain).to(q.dtype)
                    dq_t = tl.dot(dz_t, k, dq_t, input_precision=config.PRECISION)
                    if x.k_t is not None:
                        dq_t = tl.dot(dz, k_t, dq_t, input_precision=config.PRECISION)
                    dk_t = _by_key(dz_t, q, config)
                    if x.q_t is not None:
                        dk_t += _by_key(dz, q_t, config)
                    add_to_keys(y.dk_t, sequence, target, keys, dk_t * terms.scale)
                    dv_t = _by_key(dropped(p_t, terms.dropout, keep).to(q.dtype), dout, config)
                    add_to_keys(y.dv_t, sequence, target, keys, dv_t * gain)
                    if y.IN_TURN:
                        tl.debug_barrier()  # Puts this step's additions before the next one's.
        if not SECOND:
            delta_t -= lse_t * delta
            if y.dlse is not None:  # An empty row's is often NaN.
                seen = shift != float("inf")
                delta -= tl.load(query_origin(y.dlse, sequence, rows.own.index) + at * y.dlse.row, mask=seen, other=0.0)

    dq_t *= terms.scale * sequence_verdict(batch, sequence)
    store_rows(
        y.dq_t, query_origin(y.dq_t, sequence, rows.own.index), at, tl.arange(0, config.D)[None, :], rows.live, dq_t
    )
    if y.dsinks_t is not None:
        dsinks_t = -sink * ((sink_t - lse_t) * delta + delta_t)
        tl.store(query_origin(y.dsinks_t, sequence, rows.own.index) + at * y.dsinks_t.row, dsinks_t, mask=rows.live)


@triton.jit
def _softmax_of(y: Product, terms: Terms, rows: Rows) -> tuple:
    """For each row: what `recompute_p` takes, the sink's probability, and the tangent of the sink's logit."""
    sequence, heads, at = rows.own.sequence, rows.own.index, rows.queries.at
    lse = tl.load(query_origin(y.lse, sequence, heads) + at * y.lse.row, mask=rows.live, other=float("-inf"))
    shift, rest, sink, sink_t = shift_of(lse, terms), tl.zeros_like(lse), tl.zeros_like(lse), tl.zeros_like(lse)
    if y.lse_rest is not None:
        rest = tl.load(query_origin(y.lse_rest, sequence, heads) + at * y.lse_rest.row, mask=rows.live, other=0.0)
    if terms.sinks is not None:
        logit = sink_of(terms, sequence, heads)
        sink = power((logit * LOG2E if terms.FOLDED else logit) - shift - rest, terms)
    if y.sinks_t is not None:
        sink_t += tl.load(plane(y.sinks_t, sequence.batch, heads)).to(tl.float32)
    return shift, rest * LOG2E, sink, sink_t


@triton.jit
def _by_key(weights: tl.tensor, rows: tl.tensor, config: Config) -> tl.tensor:
    """weights^T rows. Turned round, it is a wgmma that reads the same copy of 16-bit `rows` as the others do."""
    if rows.dtype == tl.float32:
        product = tl.dot(weights.T, rows, input_precision=config.PRECISION)
    else:
        product = tl.dot(rows.T, weights).T
    return product


@triton.jit
def _add_to_bias(
    total: Strided,
    batch: Batch,
    sequence: Sequence,
    rows: Rows,
    positions: Positions,
    tile: tl.tensor,
    config: Config,
) -> None:
    """The tile is summed first where the bias broadcasts, since one instruction's atomics come in any order."""
    pointers, live = (
        plane(total, sequence.batch, rows.own.index) + tl.zeros([1, 1], tl.int32),
        tl.full([1, 1], 1, tl.int1),
    )
    if total.BY_COLUMN:
        pointers, live = pointers + positions.key.at * total.column, positions.key.at < sequence.key_end
    else:
        tile = tl.sum(tile, 1, keep_dims=True)
    if total.BY_ROW or config.HEADS:
        pointers, live = pointers + positions.query.at * total.row, live & rows.live
        if batch.score_rows is not None:
            live &= positions.query.at < batch.score_rows
    else:
        tile = tl.sum(tile, 0, keep_dims=True)
    tl.atomic_add(pointers, tile, mask=live, sem="relaxed")
