"""The bias's gradient, in its own shape.

A program owns a tile of the bias, and rebuilds the scores' gradient for each batch entry and head that shares it.
That repeats two matrix products, but needs neither atomics nor an Sq x Sk buffer for each entry.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import key_walk
from attnkit.backends.common.key_bits import key_bits
from attnkit.backends.common.partial_tiles import PartialTiles, only_kept, partial_tiles_of
from attnkit.backends.common.positions import Positions, across, down
from attnkit.backends.common.scores import (
    Terms,
    load_term,
    modify,
    only_visible,
    open_head,
    survivors,
    terms_of,
    through_mask,
)
from attnkit.backends.common.sequences import Batch, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.common.softmax import recompute_p, score_gradient
from attnkit.backends.common.strided import plane, unravel
from attnkit.backends.side_kernels.row_stats import RowStats, load_stats, stats_origin
from attnkit.backends.triton.loop_parts import Sparse, repeated, sparse_of
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    config_of,
    launch_options,
    load_tile,
    operands_of,
    with_tail,
)
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.problem import Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least
from attnkit.runtime.view import Shape, View, row_major

PROGRAMS_PER_SM = 8
"""Those who share a tile are split among programs until there are this many, so that the last wave matters little."""


class Planes(NamedTuple):
    """Some of the axes of (batch..., head), as `unravel` takes them to give batch * heads + head."""

    total: int
    sizes: Shape
    strides: Shape


class Result(NamedTuple):
    """A contiguous buffer (splits, owners, rows, columns). An extent is None where the bias broadcasts."""

    pointer: tl.tensor
    splits: int
    rows: int | None
    columns: int | None


def _planes_of(problem: Problem, chosen: list[bool]) -> Planes:
    full = problem.score_shape[:-2]
    sizes = tuple(size if keep else 1 for size, keep in zip(full, chosen, strict=True))
    merged, strides = zip(*View(0, torch.int32, sizes, row_major(full)).batch_axes(sizes), strict=True)
    return Planes(math.prod(sizes), merged[:-1], strides)


def bias_gradient(plan: Plan, problem: Problem, dout: View, stats: RowStats, dbias: View) -> None:
    if 0 in problem.score_shape:
        plan.call(torch.Tensor.zero_, dbias)
        return
    tiles = choose_tiles(problem, "dbias")
    queries, keys = min(tiles.owned, stats.BLOCK.value), tiles.streamed
    *leading, rows, columns = dbias.shape
    owners, sharers = (_planes_of(problem, [(size > 1) == own for size in leading]) for own in (True, False))
    programs = owners.total * cdiv(rows, queries) * cdiv(columns, keys)
    splits = least(sharers.total, cdiv(PROGRAMS_PER_SM * problem.machine.processors, programs))
    parts = dbias if splits == 1 else plan.empty((splits, *dbias.shape), torch.float32)
    result = Result(parts, splits, *(size if size > 1 else None for size in (rows, columns)))
    shared = (operands_of(problem, dout), stats, batch_of(problem), terms_of(problem), sparse_of(problem))
    config = config_of(problem, queries, keys)
    arguments = (*shared, partial_tiles_of(problem), owners, sharers, result, problem.score_shape[-2:], config)
    launch(plan, portable_dbias, programs * splits, *arguments, **launch_options(tiles))
    if splits > 1:
        plan.call(lambda whole, parts: whole.copy_(parts.sum(0)), dbias, parts)


@triton.jit
def _share(index: tl.tensor, own: tl.tensor, extent: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """On one axis of the scores: the positions that this program sums over, and what is left of its index."""
    if own is None:
        low, high = index * 0, extent
    else:
        low = index % tl.cdiv(own, BLOCK) * BLOCK
        high, index = low + 1, index // tl.cdiv(own, BLOCK)
    return low, high, index


@triton.jit
def portable_dbias(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    sparse: Sparse,
    partial: PartialTiles,
    owners: Planes,
    sharers: Planes,
    result: Result,
    extent: tl.tuple,
    config: Config,
) -> None:
    first_key, last_key, index = _share(tl.program_id(0), result.columns, extent[1], config.KEYS)
    first_row, last_row, index = _share(index, result.rows, extent[0], config.QUERIES)
    own_plane = unravel(index % owners.total, owners.sizes, owners.strides)
    # Where all sequences have one shape, any of them tells which tiles are hidden and where the bias ends.
    ALIKE: tl.constexpr = (
        batch.query_edges is None and batch.q_offsets is None and batch.key_start is None and batch.key_end is None
    ) and not terms.WILD  # Adding -inf would not hide a NaN.
    model = open_sequence(batch, own_plane // batch.heads)

    total = tl.zeros([config.QUERIES, config.KEYS], tl.float32)
    for row in range(first_row, last_row, config.QUERIES):
        for key in range(first_key, last_key, config.KEYS):
            row, key = tl.multiple_of(row, config.QUERIES), tl.multiple_of(key, config.KEYS)
            positions = Positions(down(row, tl.arange(0, config.QUERIES)), across(key, tl.arange(0, config.KEYS)))
            count = sharers.total
            if ALIKE:
                walk = key_walk(None, model, 0, row, config.QUERIES, config.KEYS)
                count = tl.where((walk.first * config.KEYS <= key) & (key < walk.last * config.KEYS), count, 0)
            bias = _bias_tile(terms, own_plane // batch.heads, own_plane % batch.heads, positions, extent)
            if ALIKE:  # What is hidden from one is hidden from all.
                bias = only_visible(tl.broadcast_to(bias, total.shape), batch, model, positions, model.key_end)
            for sharer in range(index // owners.total, count, result.splits):
                sharer_plane = own_plane + unravel(sharer, sharers.sizes, sharers.strides)
                total += _score_gradient(
                    x, stats, batch, terms, sparse, partial, sharer_plane, row, key, positions, bias, config, ALIKE
                )

    at = index.to(tl.int64)
    inside = True
    if result.rows is None:
        total = tl.sum(total, 0, keep_dims=True)
        at += tl.zeros([1, 1], tl.int64)
    else:
        rows = first_row + tl.arange(0, config.QUERIES)[:, None]
        at, inside = at * result.rows + rows, rows < result.rows
    if result.columns is None:
        total = tl.sum(total, 1, keep_dims=True)
    else:
        columns = first_key + tl.arange(0, config.KEYS)[None, :]
        at, inside = at * result.columns + columns, (columns < result.columns) & inside
    tl.store(result.pointer + at, total, mask=inside)


@triton.jit
def _bias_tile(terms: Terms, batch: tl.tensor, head: tl.tensor, positions: Positions, extent: tl.tuple) -> tl.tensor:
    """Read once for all who share it, so up to the bias's own edges and not to a sequence's."""
    pointers = plane(terms.bias, batch, head)
    if terms.bias.BY_ROW:
        pointers += tl.minimum(positions.query.at, extent[0] - 1) * terms.bias.row
    if terms.bias.BY_COLUMN:
        pointers += tl.minimum(positions.key.at, extent[1] - 1) * terms.bias.column
    return tl.load(pointers)


@triton.jit
def _score_gradient(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    sparse: Sparse,
    partial: PartialTiles,
    sharer_plane: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    positions: Positions,
    bias: tl.tensor,
    config: Config,
    ALIKE: tl.constexpr,
) -> tl.tensor:
    sequence, head = open_sequence(batch, sharer_plane // batch.heads), sharer_plane % batch.heads
    kv_head, start, end = head // batch.group, sequence.key_start, sequence.key_end
    q = load_tile(x.q, query_origin(x.q, sequence, head), row, 0, sequence.queries, config.QUERIES, config.D, True)
    dout = load_tile(
        x.dout, query_origin(x.dout, sequence, head), row, 0, sequence.queries, config.QUERIES, config.DV, True
    )
    k = load_tile(x.k, key_origin(x.k, sequence, kv_head), key, start, end, config.KEYS, config.D, True)
    v = load_tile(x.v, key_origin(x.v, sequence, kv_head), key, start, end, config.KEYS, config.DV, True)
    # A packed sequence may end before this tile, and then has no statistics for it.
    safe_rows = tl.where(row < sequence.queries, row, 0) + tl.arange(0, config.QUERIES)[:, None]
    shift, delta, rest = load_stats(stats, stats_origin(stats, batch, sequence, head) + safe_rows)

    products = tl.dot(q, k.T, input_precision=config.PRECISION)
    products = with_tail(products, x, terms, sequence, head, kv_head, row, key, tl.arange(0, config.KEYS), config)
    dp = tl.dot(dout.to(q.dtype), v.T, input_precision=config.PRECISION)
    own = open_head(terms, sequence, head)
    if terms.KEY_BITS:
        mask = key_bits(terms.mask, sequence, head, key, tl.arange(0, config.KEYS)[None, :])
    else:
        mask = load_term(terms.mask, batch, own, positions, True)
    s, chain = modify(
        products, terms, own, positions, bias, mask, not terms.FILLED
    )  # A filled score's p is zeroed below.
    if not ALIKE:
        s = only_visible(s, batch, sequence, positions, end)
    if partial.rows is not None:
        key = tl.cast(key, tl.int32)  # The interpreter counts loops in Python ints.
        s = only_kept(s, partial, sequence, head, positions, row, key, True)
    p = repeated(through_mask(recompute_p(s, shift, rest, terms), terms, chain), sparse, sequence, head, row, positions)
    ds = score_gradient(p, dp, delta, terms, survivors(terms, own, positions))
    if batch.query_edges is not None:
        ds = tl.where(positions.query.at < sequence.queries, ds, 0.0)
    return ds
