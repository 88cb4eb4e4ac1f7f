"""The selectors' Triton kernels. cpu.py has the same steps in PyTorch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit import problem
from attnkit.backends.common.strided import Strided, load_rows, plane

RUN = tl.constexpr(problem.RUN)
"""The keys in a run, the queries that share a list, and the last queries that lines are estimated from."""


class Extent(NamedTuple):
    heads: int
    group: int
    """Query heads for each key head."""
    queries: int
    keys: int


@triton.jit
def pool(
    x: Strided,
    means: tl.tensor,
    similarity: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One block's mean row and, unless `similarity` is None, the mean cosine between its rows."""
    program, blocks = tl.program_id(0), tl.cdiv(length, BLOCK)
    head, block, batch = program % heads, program // heads % blocks, program // heads // blocks
    origin, columns = plane(x, batch, head), tl.arange(0, WIDTH)
    total, direction = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    for first in tl.static_range(0, BLOCK, ROWS):
        rows = block * BLOCK + first + tl.arange(0, ROWS)[:, None]
        tile = load_rows(x, origin, rows, columns[None, :], rows < length).to(tl.float32)
        total += tile
        if similarity is not None:
            direction += tile * tl.rsqrt(tl.maximum(tl.sum(tile * tile, 1, keep_dims=True), 1e-24))
    size = tl.minimum(length - block * BLOCK, BLOCK)
    at = (batch.to(tl.int64) * heads + head) * blocks + block
    tl.store(means + at * x.width + columns, tl.sum(total, 0) / size, mask=columns < x.width)
    if similarity is not None:
        mean_direction = tl.sum(direction, 0) / size
        tl.store(similarity + at, tl.sum(mean_direction * mean_direction))


@triton.jit
def _ordered(scores: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Integers in the same order as the scores."""
    bits = tl.load(scores + at, mask=at < end, other=0.0).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _count_above(scores: tl.tensor, end: tl.tensor, bar: tl.tensor, OR_EQUAL: tl.constexpr, CHUNK: tl.constexpr) -> Any:
    count = 0
    for first in range(0, end, CHUNK):
        at = first + tl.arange(0, CHUNK)
        values = _ordered(scores, at, end)
        count += tl.sum(((values >= bar if OR_EQUAL else values > bar) & (at < end)).to(tl.int32))
    return count


@triton.jit
def keep_best(
    scores: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal: tl.tensor,
    block_q: tl.tensor,
    block_k: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Marks the `count` best of one row of block scores."""
    row, blocks = tl.program_id(0), tl.cdiv(keys, block_k)
    scores += row.to(tl.int64) * blocks
    kept += row.to(tl.int64) * blocks
    # `ranked` blocks compete. The others up to `visible` are kept whatever they score: see cpu.causal_blocks.
    visible, ranked = blocks, blocks
    if causal != 0:
        position = row % tl.cdiv(queries, block_q) * block_q + keys - queries
        visible = tl.cdiv(tl.minimum(tl.maximum(position + block_q, 0), keys), block_k)
        ranked = tl.maximum(tl.minimum(position // block_k, visible) - 1, 0)
        count = tl.maximum(count - (visible - ranked), 0)
        tl.store(kept, (visible > 0).to(tl.uint8))
        scores, kept, blocks, visible = scores + 1, kept + 1, blocks - 1, visible - 1

    # The count-th best score, found bit by bit from the sign down. Unlike a sort, that takes a row of any length.
    bar = tl.full([], -(2**31), tl.int32)
    bit = bar
    for _ in range(32):
        bar = tl.where(_count_above(scores, ranked, bar ^ bit, True, CHUNK) >= count, bar ^ bit, bar)
        bit = (bit >> 1) & 0x7FFFFFFF

    room = count - _count_above(scores, ranked, bar, False, CHUNK)  # for the first of those that tie at the bar
    for first in range(0, blocks, CHUNK):
        at = first + tl.arange(0, CHUNK)
        values = _ordered(scores, at, ranked)
        ties = (values == bar).to(tl.int32)
        best = (values > bar) | ((values == bar) & (tl.cumsum(ties, 0) <= room))
        tl.store(kept + at, tl.where(at < ranked, best, at < visible).to(tl.uint8), mask=at < blocks)
        room -= tl.sum(ties)


@triton.jit
def weigh_lines(
    q: Strided,
    k: Strided,
    lse: tl.tensor,
    column_mass: tl.tensor,
    diagonal_mass: tl.tensor,
    extent: Extent,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Sums the probabilities of q's rows, at most 64, down 64 columns and along 64 diagonals, which cross 127 keys."""
    program, tiles = tl.program_id(0), tl.cdiv(extent.keys, RUN)
    head, tile, batch = program % extent.heads, program // extent.heads % tiles, program // extent.heads // tiles
    pair = batch.to(tl.int64) * extent.heads + head
    lanes = tl.arange(0, RUN)
    # Both count back from the end, so that a diagonal's place in the tile is the same at every length.
    rows = extent.queries - RUN + lanes[:, None]
    first_key = extent.keys - (tile + 2) * RUN
    keys = first_key + tl.arange(0, 2 * RUN)

    scores = tl.zeros([RUN, 2 * RUN], tl.float32)
    for first in tl.static_range(0, WIDTH, STEP):
        channels = first + tl.arange(0, STEP)[None, :]
        q_tile = load_rows(q, plane(q, batch, head), rows, channels, rows >= 0)
        k_tile = load_rows(k, plane(k, batch, head // extent.group), keys[:, None], channels, keys[:, None] >= 0)
        scores = tl.dot(q_tile, k_tile.T, scores, input_precision=PRECISION)
    row_lse = tl.load(lse + pair * extent.queries + rows, mask=rows >= 0, other=0.0)
    seen = (rows >= 0) & (keys[None, :] >= 0) & (keys[None, :] <= rows + extent.keys - extent.queries)
    probs = tl.where(seen, tl.exp(scores * scale - row_lse), 0.0)

    own = keys >= tl.maximum(first_key + RUN, 0)
    tl.store(column_mass + pair * extent.keys + keys, tl.sum(probs, 0), mask=own)
    distances = tile * RUN + lanes
    sheared = tl.gather(probs, RUN + lanes[:, None] - lanes[None, :], 1)
    tl.store(diagonal_mass + pair * extent.keys + distances, tl.sum(sheared, 0), mask=distances < extent.keys)


class Lines(NamedTuple):
    columns: tl.tensor
    """Each head's keys, ascending."""
    column_total: int
    distances: tl.tensor
    """Each head's diagonals, descending."""
    distance_total: int


class Lists(NamedTuple):
    block_count: tl.tensor
    block_offset: tl.tensor
    column_count: tl.tensor
    column_index: tl.tensor
    run_room: int


@triton.jit
def list_lines(lines: Lines, lists: Lists, queries: tl.tensor, keys: tl.tensor, CHUNK: tl.constexpr) -> None:
    """One query block's runs, which cover its diagonals without overlapping, and the columns that they leave out."""
    row, blocks = tl.program_id(0), tl.cdiv(queries, RUN)
    end = (row % blocks + 1) * RUN + keys - queries
    pair, row = (row // blocks).to(tl.int64), row.to(tl.int64)
    runs, listed = 0, 0
    for first in range(0, tl.maximum(lines.column_total, 1), CHUNK):
        at = first + tl.arange(0, CHUNK)
        columns = tl.load(lines.columns + pair * lines.column_total + at, mask=at < lines.column_total).to(tl.int32)
        left_out = (at < lines.column_total) & (columns < end)
        runs, reach = 0, 0
        for index in range(lines.distance_total):
            wanted = end - tl.load(lines.distances + pair * lines.distance_total + index).to(tl.int32)
            start = tl.maximum(wanted - RUN, reach)
            if (wanted > reach) & (start < keys):
                tl.store(lists.block_offset + row * lists.run_room + runs, start)
                runs += 1
                reach = start + RUN
                left_out &= (columns < start) | (columns >= reach)
        places = listed + tl.cumsum(left_out.to(tl.int32), 0) - 1
        tl.store(lists.column_index + row * lines.column_total + places, columns, mask=left_out)
        listed += tl.sum(left_out.to(tl.int32))
    tl.store(lists.block_count + row, runs)
    tl.store(lists.column_count + row, listed)
