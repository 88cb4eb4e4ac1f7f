"""Which tiles of the scores to visit. A tile that the window, the mask or the pattern hides wholly is never listed."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cpu.fused import can_hide
from attnkit.backends.cpu.mods import kept_by_rule
from attnkit.backends.cpu.parts import Extent, Part, parts, spans
from attnkit.backends.cpu.patterns import kept_by_bits, kept_by_ranges, times_indexed, times_listed
from attnkit.problem import MIXED, SIDE, Inputs, Problem

TILE_QUERIES = 256
TILE_KEYS = 512
TILE_SCORES = 2**20
"""Over all of a part's heads: few enough to stay in cache between operations, and enough to hide Python's share."""
BAND_KEYS = 2**13
"""Summed over a band's tiles. The backward holds a gradient for each."""


class Tile(NamedTuple):
    rows: slice
    columns: slice
    hidden: Tensor | None
    """True where the window or a bool mask hides a score. It broadcasts to the tile; None hides nothing."""
    repeats: Tensor | None = None
    """How often a pattern's lists name each key."""


class Block(NamedTuple):
    """Some queries, and the tiles that hold every key they see."""

    rows: slice
    tiles: Iterable[Tile]


class Band(Tile):
    """Equal tiles down the diagonal, for band.py. `rows` and `columns` span them all, and `hidden` is that of each."""


class Triangle(Tile):
    """For the fused kernel's causal mode: row i of the tile sees its columns up to i. `hidden` is None."""


def walk(problem: Problem, inputs: Inputs[Tensor], wide: bool) -> Iterator[tuple[Part, Iterator[Block]]]:
    """`wide` lets a tile that hides nothing have any size, for a kernel that does not hold its scores."""
    options = problem.options
    is_open = wide and inputs.mask is None and options.left is None
    if problem.sparse:  # Where heads differ in what they keep, few are taken together.
        is_shared = inputs.block_map is not None and inputs.block_map.shape[-3] == 1
        height = options.block_q if inputs.key_indices is None else TILE_QUERIES // 4
        heads = min(problem.heads, TILE_SCORES // (height * TILE_KEYS)) if is_shared else 1
    elif is_open and options.right is None:
        height = heads = sys.maxsize
    elif is_open and options.right is not None and can_hide(problem):
        return ((part, _causal_blocks(part.extent, options.right)) for part in parts(problem, inputs, sys.maxsize))
    else:
        # A block visits the window's width plus its own height in keys, so a narrow window wants low blocks.
        narrow = options.left is not None and options.right is not None and options.left + options.right <= TILE_KEYS
        height = min(TILE_QUERIES // 4 if narrow else TILE_QUERIES, problem.queries)
        heads = TILE_SCORES // (height * min(TILE_KEYS, problem.keys))
    return ((part, _blocks(problem, inputs, part, height, wide)) for part in parts(problem, inputs, heads))


def _causal_blocks(extent: Extent, right: int) -> Iterator[Block]:
    """At most one clear tile and one `Triangle`."""
    high, start, end = extent.offset + right, extent.key_start, extent.key_end
    first = min(max(start - high, 0), extent.queries) if start < end else extent.queries
    if first:
        yield Block(slice(0, first), [])
    if first < extent.queries:
        rows, corner = slice(first, extent.queries), first + high
        corner = end if corner >= end - 1 else corner  # Even the first row sees every key.
        clear = Tile(rows, slice(start, corner), None)
        triangle = Triangle(rows, slice(corner, min(extent.queries + high, end)), None)
        yield Block(rows, [tile for tile in (clear, triangle) if tile.columns.start < tile.columns.stop])


def _blocks(problem: Problem, inputs: Inputs[Tensor], part: Part, height: int, wide: bool) -> Iterator[Block]:
    wide = wide and inputs.mask is None and not problem.sparse
    bands = _bands(problem, part.extent, height) if wide else []
    yield from (Block(band.rows, [band]) for band in bands)
    first, stop = (bands[0].rows.start, bands[-1].rows.stop) if bands else (0, 0)
    for rows in (*spans(0, first, height), *spans(stop, part.extent.queries, height)):
        tiles = _window_tiles(problem, part.extent, rows, wide)
        if problem.sparse:
            tiles = _listed(problem, inputs, part, rows.start // height, rows, tiles)
        if inputs.tree_mask is not None:
            tiles = _in_tree(inputs.tree_mask, part, tiles)
        yield Block(rows, tiles if inputs.mask is None else _masked(problem, inputs.mask, part, tiles))


def _bands(problem: Problem, extent: Extent, height: int) -> list[Band]:
    """Whole blocks of the queries whose window lies among the keys."""
    left, right = problem.options.left, problem.options.right
    if left is None or right is None:
        return []
    low, high, width = extent.offset - left, extent.offset + right, height + left + right
    first, stop = max(extent.key_start - low, 0), min(extent.key_end - high, extent.queries)
    if stop - first < 2 * height or 2 * width > BAND_KEYS:
        return []
    hidden = ~torch.ones(height, width, dtype=torch.bool, device="cpu").triu_().tril_(left + right)
    runs = spans(first, stop - (stop - first) % height, BAND_KEYS // width * height)
    return [Band(rows, slice(rows.start + low, rows.stop + high), hidden) for rows in runs]


def _listed(
    problem: Problem, inputs: Inputs[Tensor], part: Part, row: int, queries: slice, tiles: Iterator[Tile]
) -> Iterator[Tile]:
    """Cuts each tile of the block numbered `row` down to the span of its listed keys."""
    own = slice(row, row + 1)
    if inputs.block_map is not None:
        counts = part.of_scores(inputs.block_map, own).repeat_interleave(problem.options.block_k, -1)
    elif inputs.key_indices is not None:
        counts = times_indexed(part.of_indices(inputs.key_indices)[..., queries, :], part.extent.key_end)
    else:
        lists = (inputs.run_count, inputs.run_offset, inputs.column_count, inputs.column_index)
        counts = times_listed([x if x is None else part.of_scores(x, own) for x in lists], 0, part.extent.key_end)
    for rows, columns, hidden, _ in tiles:
        found = counts[..., columns].flatten(0, -2).any(0).nonzero()
        if len(found):
            first, stop = int(found[0]), int(found[-1]) + 1
            columns = slice(columns.start + first, columns.start + stop)
            absent = _absent(problem, inputs, part, own, rows, columns, counts)
            hidden = absent if hidden is None else absent | hidden[..., first:stop]
            repeats = counts[..., columns] if inputs.block_map is None else None
            yield Tile(rows, columns, hidden if hidden.any() else None, repeats)


def _absent(
    problem: Problem, inputs: Inputs[Tensor], part: Part, block: slice, rows: slice, columns: slice, counts: Tensor
) -> Tensor:
    """The scores of a tile that the pattern drops. `block` is the one that holds `rows`."""
    if inputs.range_starts is not None and inputs.range_ends is not None:
        return ~kept_by_ranges(
            part.of_scores(inputs.range_starts, rows), part.of_scores(inputs.range_ends, rows), columns
        )
    if inputs.tile_slots is not None and inputs.tile_bits is not None:
        slots = part.of_scores(inputs.tile_slots, block)
        if (slots[..., columns.start // SIDE : -(-columns.stop // SIDE)] >= MIXED).any():
            return ~kept_by_bits(slots, inputs.tile_bits, rows.stop - rows.start, columns)
    elif inputs.tile_slots is not None:
        slots = part.of_scores(inputs.tile_slots, block).repeat_interleave(SIDE, -1)[..., columns]
        return (counts[..., columns] == 0) | ((slots >= MIXED) & ~kept_by_rule(problem, inputs, part, rows, columns))
    return counts[..., columns] == 0


def _window_tiles(problem: Problem, extent: Extent, rows: slice, wide: bool) -> Iterator[Tile]:
    left, right = problem.options.left, problem.options.right
    # Query i sees key j where low <= j - i <= high.
    low = -rows.stop if left is None else extent.offset - left
    high = extent.key_end if right is None else extent.offset + right
    start, stop = max(rows.start + low, extent.key_start), min(rows.stop + high, extent.key_end)
    # Every one of the queries sees the keys from clear_start to clear_stop.
    clear_start, clear_stop = max(rows.stop - 1 + low, start), min(rows.start + high + 1, stop)
    if wide and clear_stop - clear_start >= max(min(TILE_KEYS, stop - start), 1):
        runs = [
            *spans(start, clear_start, TILE_KEYS),
            slice(clear_start, clear_stop),
            *spans(clear_stop, stop, TILE_KEYS),
        ]
    else:
        runs = spans(start, stop, TILE_KEYS)
    for columns in runs:
        hidden = None
        if columns.start < clear_start or columns.stop > clear_stop:
            height, width = rows.stop - rows.start, columns.stop - columns.start
            shift = rows.start - columns.start
            seen = torch.ones(height, width, dtype=torch.bool, device="cpu")
            hidden = ~seen.triu_(max(low + shift, -height)).tril_(min(high + shift, width))
        yield Tile(rows, columns, hidden)


def _in_tree(mask: Tensor, part: Part, tiles: Iterator[Tile]) -> Iterator[Tile]:
    for tile in tiles:
        drafts = torch.arange(tile.columns.start, tile.columns.stop, device="cpu") - part.extent.offset
        if drafts[-1] >= 0:
            own = part.of_scores(mask, tile.rows)
            hidden = ~own[..., drafts.clamp(0, own.shape[-1] - 1)] & (drafts >= 0)
            tile = tile._replace(hidden=hidden if tile.hidden is None else hidden | tile.hidden)
        yield tile


def _masked(problem: Problem, mask: Tensor, part: Part, tiles: Iterator[Tile]) -> Iterator[Tile]:
    for tile in tiles:
        piece = part.of_scores(mask, tile.rows, tile.columns)
        if piece.is_floating_point():
            if piece.amax() != -torch.inf:
                yield tile
        elif problem.options.fill_masked or piece.all():
            yield tile
        elif piece.any():
            yield tile._replace(hidden=~piece if tile.hidden is None else ~piece | tile.hidden)
