"""Which tiles a program visits: a range, or the part of a list that lies in that range."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.tiles.sequences import Sequence, clamp
from attnkit.backends.tiles.strided import Strided, plane


class KeyList(NamedTuple):
    """The key tiles that a key-padding mask leaves alive, for each batch entry and head."""

    tiles: Any
    """Rising. Each entry is twice the tile's number, plus 1 if the mask changes any of its scores."""
    ranks: Any
    """ranks[t] counts the entries before tile t."""


class Walk(NamedTuple):
    """Steps `first` up to `last`. Only those outside `clear_first` up to `clear_last` touch the edge of what is visible."""

    first: Any
    clear_first: Any
    clear_last: Any
    last: Any


@triton.jit
def _walk(low: tl.tensor, clear_low: tl.tensor, clear_high: tl.tensor, high: tl.tensor, BLOCK: tl.constexpr) -> Walk:
    """From positions to tiles."""
    seen = low < high
    first = tl.where(seen, low // BLOCK, 0)
    last = tl.where(seen, (high + BLOCK - 1) // BLOCK, 0)
    clear_first = clamp((clear_low + BLOCK - 1) // BLOCK, first, last)
    return Walk(first, clear_first, clamp(clear_high // BLOCK, clear_first, last), last)


@triton.jit
def key_walk(
    sequence: Sequence, listed: KeyList, head: tl.tensor, row: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> Walk:
    """The key tiles that any of ROWS queries from `row` can see."""
    final = tl.minimum(row + ROWS, sequence.queries) - 1
    walk = _walk(
        tl.maximum(sequence.key_start, row + sequence.behind),
        tl.maximum(sequence.key_start, final + sequence.behind),
        tl.minimum(sequence.key_end, row + sequence.ahead + 1),
        tl.where(row <= final, tl.minimum(sequence.key_end, final + sequence.ahead + 1), 0),
        BLOCK,
    )
    if listed is not None:
        ranks = plane(listed.ranks, sequence.batch, head)
        walk = Walk(
            tl.load(ranks + walk.first),
            tl.load(ranks + walk.clear_first),
            tl.load(ranks + walk.clear_last),
            tl.load(ranks + walk.last),
        )
    return walk


@triton.jit
def key_tile(sequence: Sequence, listed: KeyList, head: tl.tensor, step: tl.tensor) -> tuple:
    """The tile that a step of a key walk visits, and whether the listing mask changes any of its scores."""
    if listed is None:
        entry = 2 * step
    else:
        entry = tl.load(plane(listed.tiles, sequence.batch, head) + step)
    return entry >> 1, (entry & 1) != 0


@triton.jit
def _rank(ranks: Strided, sequence: Sequence, head: tl.tensor, tile: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(plane(ranks, sequence.batch, head) + tile, mask=exists, other=0)


@triton.jit
def key_step(sequence: Sequence, listed: KeyList, head: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The inverse of `key_tile`: the step that visits a tile, and whether any does."""
    alive = tile * BLOCK < sequence.key_end
    step = tile
    if listed is not None:
        step = _rank(listed.ranks, sequence, head, tile, alive)
        alive = _rank(listed.ranks, sequence, head, tile + 1, alive) > step
    return step, alive


@triton.jit
def query_walk(sequence: Sequence, alive: tl.tensor, key: tl.tensor, KEYS: tl.constexpr, BLOCK: tl.constexpr) -> Walk:
    """The query tiles that can see any of KEYS keys from `key`: exactly those whose key walk comes here."""
    start, stop = tl.maximum(key, sequence.key_start), tl.minimum(key + KEYS, sequence.key_end)
    return _walk(
        tl.maximum(start - sequence.ahead, 0),
        tl.maximum(stop - 1 - sequence.ahead, 0),
        tl.where(stop - start == KEYS, tl.minimum(sequence.queries, start - sequence.behind + 1), 0),
        tl.where(alive & (start < stop), tl.minimum(sequence.queries, stop - sequence.behind), 0),
        BLOCK,
    )


@triton.jit
def at_edge(walk: Walk, step: tl.tensor) -> tl.tensor:
    return (step < walk.clear_first) | (step >= walk.clear_last)


@triton.jit
def part_length(walk: Walk, EDGE: tl.constexpr) -> tl.tensor:
    """A walk in two parts, for a kernel that gives each its own loop: the steps at the edges, or those between."""
    clear = walk.clear_last - walk.clear_first
    return walk.last - walk.first - clear if EDGE else clear


@triton.jit
def part_step(walk: Walk, index: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    if EDGE:
        step = walk.first + index
        step += tl.where(step < walk.clear_first, 0, walk.clear_last - walk.clear_first)
    else:
        step = walk.clear_first + index
    return step
