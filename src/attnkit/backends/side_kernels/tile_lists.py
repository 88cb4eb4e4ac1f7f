"""Makes the lists that the kernels walk, from a key-padding mask, a block map, or a pattern's slots."""

import math

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import FIRST_HALF, PARTIAL, TileList, tile_list
from attnkit.backends.common.partial_tiles import EMPTY, FULL
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.problem import Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View


def list_padding(plan: Plan, problem: Problem, block: int) -> TileList | None:
    """The key tiles that a mask for all queries leaves alive."""
    mask = problem.inputs.mask
    if mask is None or mask.step(-2) or not mask.step(-1) or problem.options.fill_masked or problem.sparse:
        return None
    return tile_list(problem, _list(plan, without_repeats(mask), 1, block, padding=True), 0, block, of_mask=True)


def without_repeats(mask: View) -> View:
    """With size 1 on each axis that was expanded."""
    for axis in range(len(mask.shape) - 1):
        mask = mask if mask.step(axis) else mask.narrow(axis, 0, 1)
    return mask


def list_keys(plan: Plan, problem: Problem, block: int) -> TileList | None:
    """What a block of queries walks."""
    if by_query := problem.inputs.by_query:
        return tile_list(problem, by_query, problem.options.block_q, problem.options.block_k)
    return list_padding(plan, problem, block)


def list_queries(problem: Problem) -> TileList | None:
    """What a block of keys walks."""
    by_key = problem.inputs.by_key
    return None if by_key is None else tile_list(problem, by_key, problem.options.block_k, problem.options.block_q)


def list_blocks(plan: Plan, block_map: View, rows: int = 1, columns: int = 1) -> View:
    """The map's rows, with each rectangle of rows x columns taken as one block. Slots, in int32, go one by one."""
    return _list(plan, block_map, rows, columns, padding=False)


def _list(plan: Plan, kept: View, rows: int, columns: int, padding: bool) -> View:
    owners, blocks = cdiv(kept.shape[-2], rows), cdiv(kept.shape[-1], columns)
    lists = plan.empty((*kept.shape[:-2], owners, 2 * blocks + 1), torch.int32)
    kept = kept.widen(max(len(kept.shape), 3))
    arguments = (by_row(kept, kept.shape[:-3]), lists, *kept.shape[-3:], *map(tl.constexpr, (rows, columns, padding)))
    launch(plan, _make_list, math.prod(lists.shape[:-1]), *arguments)
    return lists


@triton.jit
def _make_list(
    kept: Strided,
    lists: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = min(512, 4096 // COLUMNS)
    owners, blocks = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    index, row = tl.program_id(0) // owners, tl.program_id(0) % owners * ROWS
    origin = plane(kept, index // heads, index % heads) + row * kept.row
    ranks = lists + tl.program_id(0).to(tl.int64) * (2 * blocks + 1)
    listed = 0
    for first in range(0, blocks, CHUNK):
        block = first + tl.arange(0, CHUNK)
        column = block[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        flags = tl.zeros([CHUNK], tl.int32)
        for part in tl.static_range(ROWS):
            inside = (column < columns) & (row + part < rows)
            value = tl.load(origin + part * kept.row + column * kept.column, mask=inside, other=0)
            if value.dtype.is_floating():
                seen, changed = value != float("-inf"), value != 0
            elif value.dtype == tl.int32:
                seen, changed = value != EMPTY, value != FULL
            else:
                seen, changed = value != 0, value == 0
            flags |= tl.max((seen & inside).to(tl.int32), 1) << part
        alive = (flags != 0).to(tl.int32)
        if PADDING or value.dtype == tl.int32:
            flags |= tl.max(changed.to(tl.int32), 1) * PARTIAL
        elif ROWS == 2:
            flags = flags & FIRST_HALF | tl.where(flags == 3, 0, PARTIAL)
        rank = listed + tl.cumsum(alive, 0) - alive
        tl.store(ranks + block, rank, mask=block < blocks)
        tl.store(ranks + blocks + 1 + rank, 4 * block + flags, mask=alive != 0)
        listed += tl.sum(alive, 0)
    tl.store(ranks + blocks, listed)
    for first in range(listed, blocks, CHUNK):  # The rest is never read, but a pattern's tensors should be repeatable.
        block = first + tl.arange(0, CHUNK)
        tl.store(ranks + blocks + 1 + block, 0, mask=block < blocks)
