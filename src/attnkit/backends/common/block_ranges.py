"""Which tiles a program visits: a range, or the part of a list that lies in that range."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, clamp
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.problem import Problem
from attnkit.runtime.view import View

FIRST_HALF, PARTIAL = tl.constexpr(1), tl.constexpr(2)
"""An entry's flags. A full block has FIRST_HALF alone. Where an owner is two of a pattern's blocks, a partial entry is
kept by just one of them, and FIRST_HALF says which. A block with bits or ranges to apply has both flags."""


class TileList(NamedTuple):
    """For each head, and each block on one side of the scores (an *owner*), the live blocks on the other side.

    An owner's row holds `blocks` + 1 ranks, where rank b counts the entries before block b, and then the entries.
    Those rise. Each is 4 times a block's number, plus its flags.
    """

    rows: Strided  # (..., H, owners, 2 blocks + 1)
    owners: int
    blocks: int
    OWNER: tl.constexpr
    """The positions in an owner. 0 if one row serves all."""
    BLOCK: tl.constexpr
    """The positions in a listed block: one or more of a kernel's tiles."""
    OF_MASK: tl.constexpr
    """It was made from the mask, which therefore changes only its partial blocks."""


class Walk(NamedTuple):
    """A block range: steps `first` up to `last`. The window hides nothing from `clear_first` to `clear_last`."""

    first: tl.tensor
    clear_first: tl.tensor
    clear_last: tl.tensor
    last: tl.tensor


def tile_list(problem: Problem, view: View, owner: int, block: int, of_mask: bool = False) -> TileList:
    rows = by_row(view, problem.batch_shape)
    return TileList(rows, view.shape[-2], view.shape[-1] // 2, *map(tl.constexpr, (owner, block, of_mask)))


@triton.jit
def list_row(rows: Strided, sequence: Sequence, head: tl.tensor, owner: tl.tensor, owners: tl.tensor) -> tl.tensor:
    """A packed sequence that is longer than it was said to be reads the last row, and no foreign memory."""
    return plane(rows, sequence.batch, head) + tl.minimum(owner, owners - 1) * rows.row


@triton.jit
def _ranks(listed: TileList, sequence: Sequence, head: tl.tensor, position: tl.tensor) -> tl.tensor:
    if listed.OWNER == 0:
        ranks = plane(listed.rows, sequence.batch, head)
    else:
        ranks = list_row(listed.rows, sequence, head, position // listed.OWNER, listed.owners)
    return ranks


@triton.jit
def step_of(
    listed: TileList, sequence: Sequence, head: tl.tensor, position: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """How many steps the owner of `position` takes before it gets to a tile."""
    step = tile
    if listed is not None:
        ranks = _ranks(listed, sequence, head, position)
        PARTS: tl.constexpr = listed.BLOCK // TILE
        rank = tl.load(ranks + tl.minimum(tile // PARTS, listed.blocks))
        step = rank * PARTS
        if PARTS > 1:
            step += tile % PARTS * (tl.load(ranks + tl.minimum(tile // PARTS + 1, listed.blocks)) - rank)
    return step


@triton.jit
def tile_of(
    listed: TileList, sequence: Sequence, head: tl.tensor, position: tl.tensor, step: tl.tensor, TILE: tl.constexpr
) -> tuple:
    """The inverse: the tile that a step visits, and its flags."""
    tile, flags = step, FIRST_HALF
    if listed is not None:
        PARTS: tl.constexpr = listed.BLOCK // TILE
        entry = tl.load(_ranks(listed, sequence, head, position) + listed.blocks + 1 + step // PARTS)
        tile, flags = (entry >> 2) * PARTS + step % PARTS, entry & 3
    return tile, flags


@triton.jit
def _walk(
    bounds: tl.tuple, listed: TileList, sequence: Sequence, head: tl.tensor, position: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """From a walk's four bounds as positions, to tiles, to steps."""
    low, clear_low, clear_high, high = bounds
    first = tl.where(low < high, low // TILE, 0)
    last = tl.where(low < high, (high + TILE - 1) // TILE, 0)
    clear_first = clamp((clear_low + TILE - 1) // TILE, first, last)
    clear_last = clamp(clear_high // TILE, clear_first, last)
    return Walk(
        step_of(listed, sequence, head, position, first, TILE),
        step_of(listed, sequence, head, position, clear_first, TILE),
        step_of(listed, sequence, head, position, clear_last, TILE),
        step_of(listed, sequence, head, position, last, TILE),
    )


@triton.jit
def key_walk(
    listed: TileList, sequence: Sequence, head: tl.tensor, row: tl.tensor, rows: tl.tensor, TILE: tl.constexpr
) -> Walk:
    """The key tiles that any of `rows` queries from `row` can see."""
    final = tl.minimum(row + rows, sequence.queries) - 1
    bounds = (
        tl.maximum(sequence.key_start, row + sequence.behind),
        tl.maximum(sequence.key_start, final + sequence.behind),
        tl.minimum(sequence.key_end, row + sequence.ahead + 1),
        tl.where(row <= final, tl.minimum(sequence.key_end, final + sequence.ahead + 1), 0),
    )
    return _walk(bounds, listed, sequence, head, row, TILE)


@triton.jit
def query_walk(
    alive: TileList,
    listed: TileList,
    sequence: Sequence,
    head: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> Walk:
    """The query tiles that can see any of KEYS keys from `key`: exactly those whose key walk comes here.

    `alive` is a list of keys that all queries share, and `listed` a list of queries.
    """
    start, stop = tl.maximum(key, sequence.key_start), tl.minimum(key + KEYS, sequence.key_end)
    tile = key // KEYS
    seen = step_of(alive, sequence, head, 0, tile + 1, KEYS) > step_of(alive, sequence, head, 0, tile, KEYS)
    bounds = (
        tl.maximum(start - sequence.ahead, 0),
        tl.maximum(stop - 1 - sequence.ahead, 0),
        tl.where(stop - start == KEYS, tl.minimum(sequence.queries, start - sequence.behind + 1), 0),
        tl.where(seen & (start < stop), tl.minimum(sequence.queries, stop - sequence.behind), 0),
    )
    return _walk(bounds, listed, sequence, head, key, TILE)


@triton.jit
def at_edge(walk: Walk, step: tl.tensor) -> tl.tensor:
    return (step < walk.clear_first) | (step >= walk.clear_last)
