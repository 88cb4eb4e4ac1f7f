"""The pass over a mask that varies by query: it sorts the blocks into empty, full and partial, and packs the last."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from attnkit.backends.common.partial_tiles import EMPTY, FULL, MIXED, SIDE, WORDS
from attnkit.backends.common.split_kv import is_decode
from attnkit.backends.common.strided import Strided, broadcast, plane
from attnkit.backends.side_kernels.tile_lists import list_blocks, without_repeats
from attnkit.problem import Problem, bits_shape
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View

FEWEST_SCORES = 2**26
"""Over all heads. A smaller call takes about as long as the pass's launches."""
FEWEST_SHARERS = 8
"""The heads that share a float mask. The kernels still read that, so the pass may be all loss."""


def with_mask_tiles(plan: Plan, problem: Problem) -> Problem:
    """Where that pays, the same call with a pattern: in place of a bool mask, or to skip a float one's -inf."""
    if (mask := problem.inputs.mask) is None or not _pays(problem, mask):
        return problem
    mask = without_repeats(mask)
    is_bool, shape = mask.dtype == torch.bool, (*mask.shape[:-2], *(cdiv(n, SIDE.value) for n in mask.shape[-2:]))
    bits = plan.empty(bits_shape(MIXED.value + math.prod(shape)), torch.int32) if is_bool else None
    slots, block_map = plan.empty(shape, torch.int32), plan.empty(shape, torch.bool)
    pack_mask(plan, mask, slots, bits, block_map)
    by_query, by_key = list_blocks(plan, slots), list_blocks(plan, slots.swap(-1, -2))
    inputs = problem.inputs._replace(block_map=block_map, by_query=by_query, by_key=by_key)
    if is_bool:
        inputs = inputs._replace(mask=None, tile_slots=slots, tile_bits=bits)
    return replace(problem, inputs=inputs, options=problem.options._replace(block_q=SIDE.value, block_k=SIDE.value))


def _pays(problem: Problem, mask: View) -> bool:
    if problem.sparse or problem.indirect or problem.options.fill_masked or not (mask.step(-2) and mask.step(-1)):
        return False
    if problem.options.batch_invariant:  # A pattern has tiles of its own.
        return False
    if mask.shape[-2] <= SIDE.value or mask.shape[-1] <= SIDE.value or is_decode(problem):
        return False
    planes = problem.batch * problem.heads
    if mask.dtype != torch.bool and planes < FEWEST_SHARERS * math.prod(without_repeats(mask).shape[:-2]):
        return False
    return planes * mask.shape[-2] * mask.shape[-1] >= FEWEST_SCORES


def pack_mask(plan: Plan, mask: View, slots: View, bits: View | None, block_map: View | None = None) -> None:
    """Of a mask (..., H, Sq, Sk), block n takes slot MIXED + n if it is partial. A float mask has no bits."""
    by_words = tl.constexpr(mask.dtype == torch.bool and mask.aligned_rows)
    arguments = (broadcast(mask, mask.shape[:-3]), slots, bits, block_map, *mask.shape[-3:], by_words)
    launch(plan, _pack_mask, math.prod(slots.shape), *arguments, num_warps=8)


@triton.jit
def kind_of(kept: tl.tensor) -> tl.tensor:
    """FULL, EMPTY or MIXED, for a block of bools."""
    count = tl.sum(kept.to(tl.int32))
    return tl.where(count == 0, EMPTY, tl.where(count == SIDE * SIDE, FULL, MIXED))


@triton.jit
def store_bits(bits: tl.tensor, slot: tl.tensor, kept: tl.tensor) -> None:
    """Packs a block of bools, [SIDE, SIDE], both ways round."""
    rows, words = tl.arange(0, SIDE), tl.arange(0, WORDS)
    bits += slot.to(tl.int64) * (2 * SIDE * WORDS)
    by_query = tl.sum(tl.reshape(tl.where(kept, 1 << (rows & 31)[None, :], 0), [SIDE, WORDS, 32]), 2)
    tl.store(bits + rows[:, None] * WORDS + words[None, :], by_query)
    by_key = tl.sum(tl.reshape(tl.where(kept, 1 << (rows & 31)[:, None], 0), [WORDS, 32, SIDE]), 1)
    tl.store(bits + (rows[None, :] + SIDE) * WORDS + words[:, None], by_key)


@triton.jit
def store_constant_slots(bits: tl.tensor) -> None:
    at = tl.arange(0, 2 * SIDE * WORDS)
    tl.store(bits + FULL * (2 * SIDE * WORDS) + at, -1)
    tl.store(bits + EMPTY * (2 * SIDE * WORDS) + at, 0)


@triton.jit
def _kind_by_words(rows: tl.tensor) -> tl.tensor:
    """Four bools at a time, as a byte at a time could not keep up with memory. It may call a full block MIXED."""
    words = tl.load(rows.to(tl.pointer_type(tl.int32)) + tl.arange(0, SIDE // 4)[None, :])
    counts = tl.sum(tl.sum(tl.where(words == 0x01010101, 1, tl.where(words == 0, 0, 1 << 16)), 1), 0)
    return tl.where(counts == 0, EMPTY, tl.where(counts == SIDE * SIDE // 4, FULL, MIXED))


@triton.jit
def _pack_mask(
    mask: Strided,
    slots: tl.tensor,
    bits: tl.tensor,
    block_map: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    BY_WORDS: tl.constexpr,
) -> None:
    block, across, down = tl.program_id(0), tl.cdiv(keys, SIDE), tl.cdiv(queries, SIDE)
    key, row, index = block % across * SIDE, block // across % down * SIDE, block // across // down
    rows = tl.minimum(row + tl.arange(0, SIDE), queries - 1)[:, None]
    origins = plane(mask, index // heads, index % heads) + key * mask.column + rows * mask.row
    is_whole, kind = key + SIDE <= keys, block * 0 + MIXED
    if BY_WORDS:
        if is_whole:
            kind = _kind_by_words(origins)
    if kind == MIXED:
        HIDDEN: tl.constexpr = float("-inf") if bits is None else 0
        columns = tl.arange(0, SIDE)[None, :]
        if is_whole:  # A load with no bound takes 16 bytes at a time.
            kept = tl.load(origins + columns * mask.column) != HIDDEN
        else:
            kept = tl.load(origins + columns * mask.column, mask=columns < keys - key, other=HIDDEN) != HIDDEN
        kind = kind_of(kept)
        if bits is None:
            kind = tl.where(kind == EMPTY, EMPTY, FULL)
        elif kind == MIXED:
            store_bits(bits, block + MIXED, kept)
    tl.store(slots + block, tl.where(kind == MIXED, block + MIXED, kind))
    if block_map is not None:
        tl.store(block_map + block, kind != EMPTY)
    if bits is not None:
        if block == 0:
            store_constant_slots(bits)
