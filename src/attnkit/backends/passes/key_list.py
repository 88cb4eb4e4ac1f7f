"""Lists the key tiles that a key-padding mask leaves alive, so that the kernels skip the others."""

import math

import torch
import triton
import triton.language as tl

from attnkit.backends.launch import launch
from attnkit.backends.tiles.strided import Strided, broadcast, by_row, plane
from attnkit.backends.tiles.walks import KeyList
from attnkit.plan import Plan
from attnkit.problem import Problem

CHUNK = tl.constexpr(32)
"""Tiles looked at in one step."""


def hides_whole_keys(problem: Problem) -> bool:
    """Whether the mask is the same for every query, and hidden keys drop out of the softmax."""
    mask = problem.inputs.mask
    return mask is not None and mask.step(-2) == 0 and mask.step(-1) != 0 and not problem.options.fill_masked


def list_keys(plan: Plan, problem: Problem, block: int) -> KeyList | None:
    mask = problem.inputs.mask
    if mask is None or not hides_whole_keys(problem):
        return None
    *batch_shape, heads = (size if mask.step(axis) else 1 for axis, size in enumerate(mask.shape[:-2]))
    keys = mask.shape[-1]
    tiles, ranks = (plan.empty((*batch_shape, heads, 1, -(-keys // block) + 1), torch.int32) for _ in range(2))
    arguments = (broadcast(mask, tuple(batch_shape)), tiles, ranks, heads, keys, tl.constexpr(block))
    launch(plan, problem.machine, _list_keys, math.prod(batch_shape) * heads, *arguments)
    return KeyList(by_row(tiles, problem.batch_shape), by_row(ranks, problem.batch_shape))


@triton.jit
def _list_keys(mask: Strided, tiles: tl.tensor, ranks: tl.tensor, heads: tl.tensor, keys: tl.tensor, BLOCK: tl.constexpr) -> None:
    lane = tl.program_id(0)
    count = tl.cdiv(keys, BLOCK)
    origin = plane(mask, lane // heads, lane % heads)
    tiles += lane.to(tl.int64) * (count + 1)
    ranks += lane.to(tl.int64) * (count + 1)
    listed = 0
    for first in range(0, count, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        key = tile[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        value = tl.load(origin + key * mask.column, mask=key < keys, other=0)
        if value.dtype.is_floating():
            seen, changed = value != float("-inf"), value != 0
        else:
            seen, changed = value != 0, value == 0
        alive = tl.max((seen & (key < keys)).to(tl.int32), 1)
        rank = listed + tl.cumsum(alive, 0) - alive
        tl.store(ranks + tile, rank, mask=tile < count)
        tl.store(tiles + rank, 2 * tile + tl.max(changed.to(tl.int32), 1), mask=alive != 0)
        listed += tl.sum(alive, 0)
    tl.store(ranks + count, listed)
