"""Rounds q, k and v to e4m3.

q has a scale for each row, k for each sequence's head, and v for each channel of that, so all three can be applied
outside the products. k first loses its mean over the keys, which is often larger than what tells them apart. That
takes the same amount from each score in a row; the softmax does not notice, and the LSE gets it back as a *shift*.

Results are cut into blocks of 64 tokens that start with each sequence, and keys that do not exist are zeros.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.e4m3 import LARGEST, from_e4m3, is_native, to_e4m3
from attnkit.backends.common.schedule import (
    Schedule,
    key_work,
    plane_block,
    plane_by_plane,
    plane_count,
    plane_tiles,
    query_work,
)
from attnkit.backends.common.scores import descale
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.common.strided import Strided, broadcast, by_row, load_rows, store_rows, strided
from attnkit.problem import E4M3, SHIFTED_SCORES, Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least, next_power_of_2
from attnkit.runtime.view import View

BLOCK = tl.constexpr(64)
SHARES = tl.constexpr(32)
"""The most programs that survey one head."""
CENTRE, K_SCALE, V_SCALE, ENTRIES = (tl.constexpr(at) for at in range(4))


class Quantised(NamedTuple):
    """For the FP8 tensor cores."""

    q: View
    """(blocks, 64, D)"""
    k: View
    """(blocks, 64, D)"""
    v: View
    """(blocks, DV, 64), with each 16 keys in the order that `_for_tensor_cores` gives."""
    gains: View
    """(blocks of q, 64): what a row's products are to be multiplied by."""
    scales: View
    """(B, Hk, ENTRIES, the wider of D and DV), where K_SCALE is the same in each channel."""
    shifts: View | None


class Side(NamedTuple):
    source: Strided
    target: tl.tensor | Strided
    """Blocks of e4m3, or a `Strided` for the rounded values in the source's dtype."""
    descale: Strided | None
    WIDTH: tl.constexpr


class Rounding(NamedTuple):
    batch: Batch
    scales: tl.tensor
    WIDTH: tl.constexpr
    CENTRED: tl.constexpr
    BLOCKED: tl.constexpr
    NATIVE: tl.constexpr


def quantised(plan: Plan, problem: Problem, dim: int, v_dim: int) -> Quantised:
    """Inputs that are e4m3 already are only laid out anew."""
    queries, keys = (
        plane_count(problem, heads) * plane_tiles(problem, length, BLOCK.value)
        for heads, length in ((problem.heads, problem.queries), (problem.kv_heads, problem.keys))
    )
    q, k, v = (plan.empty(shape, E4M3) for shape in ((queries, 64, dim), (keys, 64, dim), (keys, v_dim, 64)))
    gains = plan.empty((queries, 64), torch.float32)
    return Quantised(q, k, v, gains, *_round(plan, problem, (q, k, v), (dim, dim, v_dim), gains))


def rounded(plan: Plan, problem: Problem) -> Problem:
    """For the other kernels: the same call, on the rounded values in their own dtype."""
    if not problem.options.fp8:
        return problem
    q, k, v = views = [plan.empty(view.shape, view.dtype) for view in problem.qkv]
    widths = tuple(next_power_of_2(view.shape[-1]) for view in views)
    targets = tuple(strided(view, problem.batch_shape, width) for view, width in zip(views, widths, strict=True))
    shifts = _round(plan, problem, targets, widths, None)[1]
    inputs, options = problem.inputs._replace(q=q, k=k, v=v), problem.options._replace(fp8=False, v_in_k=False)
    return replace(problem, inputs=inputs, options=options, shifts=shifts)


def _round(
    plan: Plan, problem: Problem, targets: tuple[Any, ...], widths: tuple[int, ...], gains: View | None
) -> tuple[View, View | None]:
    inputs, shape, machine, width = problem.inputs, problem.batch_shape, problem.machine, max(widths)
    factors = (inputs.q_descale, inputs.k_descale, inputs.v_descale)
    q, k, v = (
        Side(strided(view, shape, size), target, broadcast(factor, shape), tl.constexpr(size))
        for view, target, factor, size in zip(problem.qkv, targets, factors, widths, strict=True)
    )
    heads = problem.batch * problem.kv_heads
    scales = plan.empty((problem.batch, problem.kv_heads, ENTRIES.value, width), torch.float32)
    centred = problem.options.fp8 and problem.features <= SHIFTED_SCORES
    batch = batch_of(problem)._replace(right=None, q_offsets=None)
    batch = batch._replace(left=None) if batch.appended is None else batch
    call = Rounding(batch, scales, *map(tl.constexpr, (width, centred, gains is not None)), is_native(machine))

    shares, found = least(SHARES.value, cdiv(4 * machine.processors, heads)), None
    if problem.options.fp8:
        found = plan.empty((heads, shares, 4, width), torch.float32)
        launch(plan, _survey, heads * shares, call, k, v, found, shares, num_warps=8)
    launch(plan, _settle, heads, call, k, v, found, shares)
    schedule = plane_by_plane(problem, problem.kv_heads, problem.keys, BLOCK.value)
    launch(plan, _round_keys, schedule.total, call, k, v, schedule)
    shifts = problem.like_lse(plan.empty(problem.lse_shape, torch.float32)) if centred else None
    schedule = plane_by_plane(problem, problem.heads, problem.queries, BLOCK.value)
    launch(plan, _round_queries, schedule.total, call, q, gains, by_row(shifts, shape), problem.scale, schedule)
    return scales, shifts


@triton.jit
def _keys(side: Side, sequence: Sequence, head: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    rows, columns = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (rows >= sequence.key_start) & (rows < sequence.key_end)
    inside = live if WIDTH == side.WIDTH else live & (columns < side.WIDTH)
    return load_rows(side.source, key_origin(side.source, sequence, head), rows, columns, inside), live


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """A NaN should spoil the rows that see it, and not every scale."""
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def _scale(size: tl.tensor) -> tl.tensor:
    return tl.maximum(size / LARGEST, 2.0**-60)


@triton.jit
def _survey(call: Rounding, k: Side, v: Side, found: tl.tensor, shares: tl.tensor) -> None:
    """For each channel over a share of the keys: k's sum, highest and lowest, and v's largest size."""
    plane, kv_heads = tl.program_id(0) // shares, call.batch.heads // call.batch.group
    sequence = open_sequence(call.batch, plane // kv_heads)
    total, size = tl.zeros([8, call.WIDTH], tl.float32), tl.zeros([8, call.WIDTH], tl.float32)
    high, low = total - float("inf"), total + float("inf")
    for first in range(sequence.key_start + tl.program_id(0) % shares * BLOCK, sequence.key_end, shares * BLOCK):
        keys, live = _keys(k, sequence, plane % kv_heads, first, call.WIDTH)
        values = _keys(v, sequence, plane % kv_heads, first, call.WIDTH)[0]
        keys, live = _finite(keys.to(tl.float32)).reshape(8, 8, call.WIDTH), live.reshape(8, 8, 1)
        total += tl.sum(keys, 0)
        high = tl.maximum(high, tl.max(tl.where(live, keys, float("-inf")), 0))
        low = tl.minimum(low, tl.min(tl.where(live, keys, float("inf")), 0))
        size = tl.maximum(size, tl.max(tl.abs(_finite(values.to(tl.float32))).reshape(8, 8, call.WIDTH), 0))
    at = found + tl.program_id(0).to(tl.int64) * 4 * call.WIDTH + tl.arange(0, call.WIDTH)
    tl.store(at, tl.sum(total, 0))
    tl.store(at + call.WIDTH, tl.max(high, 0))
    tl.store(at + 2 * call.WIDTH, tl.min(low, 0))
    tl.store(at + 3 * call.WIDTH, tl.max(size, 0))


@triton.jit
def scales_at(
    scales: tl.tensor, batch: Batch, sequence: Sequence, kv_head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return scales + (sequence.batch.to(tl.int64) * (batch.heads // batch.group) + kv_head) * (ENTRIES * WIDTH)


@triton.jit
def _settle(call: Rounding, k: Side, v: Side, found: tl.tensor, shares: tl.tensor) -> None:
    kv_heads, columns = call.batch.heads // call.batch.group, tl.arange(0, call.WIDTH)
    sequence, head = open_sequence(call.batch, tl.program_id(0) // kv_heads), tl.program_id(0) % kv_heads
    centre = tl.zeros([call.WIDTH], tl.float32)
    if found is None:
        k_scale, v_scale = descale(k.descale, sequence, head), descale(v.descale, sequence, head)
    else:
        share = tl.arange(0, SHARES)[:, None]
        at = found + (tl.program_id(0).to(tl.int64) * shares + tl.minimum(share, shares - 1)) * 4 * call.WIDTH + columns
        if call.CENTRED:
            centre = tl.sum(tl.where(share < shares, tl.load(at), 0.0), 0)
            centre /= tl.maximum(sequence.key_end - sequence.key_start, 1)
        high, low = tl.max(tl.load(at + call.WIDTH), 0), tl.min(tl.load(at + 2 * call.WIDTH), 0)
        k_scale = _scale(tl.max(tl.maximum(high - centre, centre - low), 0))
        v_scale = _scale(tl.max(tl.load(at + 3 * call.WIDTH), 0))
    at = scales_at(call.scales, call.batch, sequence, head, call.WIDTH) + columns
    tl.store(at + CENTRE * call.WIDTH, centre)
    tl.store(at + K_SCALE * call.WIDTH, k_scale)
    tl.store(at + V_SCALE * call.WIDTH, v_scale)


@triton.jit
def _bits(x: tl.tensor, scale: tl.tensor, call: Rounding) -> tl.tensor:
    return to_e4m3(x * (1 / scale) + x * 0, call.NATIVE)  # The last term turns an infinity into NaN.


@triton.jit
def _store_values(
    side: Side, origin: tl.tensor, rows: tl.tensor, live: tl.tensor, bits: tl.tensor, scale: tl.tensor, call: Rounding
) -> None:
    values = from_e4m3(bits, call.NATIVE).to(tl.float32) * scale
    store_rows(side.target, origin, rows, tl.arange(0, side.WIDTH)[None, :], live, values)


@triton.jit
def _store_block(side: Side, block: tl.tensor, bits: tl.tensor) -> None:
    at = tl.arange(0, bits.shape[0])[:, None] * bits.shape[1] + tl.arange(0, bits.shape[1])[None, :]
    tl.store(side.target + block.to(tl.int64) * (BLOCK * side.WIDTH) + at, bits)


@triton.jit
def _for_tensor_cores(v: tl.tensor) -> tl.tensor:
    """Transposes v, as an FP8 wgmma requires, and shuffles its keys to spare the kernel from shuffling p.

    Of each 16 scores, a thread is given 2t, 2t + 1, 2t + 8 and 2t + 9, and has to hand in 4t to 4t + 3.
    """
    return v.reshape(4, 2, 4, 2, v.shape[1]).permute(4, 0, 2, 1, 3).reshape(v.shape[1], BLOCK)


@triton.jit
def _round_keys(call: Rounding, k: Side, v: Side, schedule: Schedule) -> None:
    work = key_work(schedule, call.batch, tl.program_id(0), BLOCK)
    sequence, head, first = open_sequence(call.batch, work.sequence), work.head, work.tile * BLOCK
    if first >= sequence.key_end:
        return
    keys, live = _keys(k, sequence, head, first, k.WIDTH)
    values = _keys(v, sequence, head, first, v.WIDTH)[0]
    if keys.dtype != tl.uint8:
        scales = scales_at(call.scales, call.batch, sequence, head, call.WIDTH)
        centre, k_scale = tl.load(scales + tl.arange(0, k.WIDTH)[None, :]), tl.load(scales + K_SCALE * call.WIDTH)
        v_scale = tl.load(scales + V_SCALE * call.WIDTH + tl.arange(0, v.WIDTH)[None, :])
        keys = _bits(tl.where(live, keys.to(tl.float32) - centre, 0.0), k_scale, call)
        values = _bits(values.to(tl.float32), v_scale, call)
    if call.BLOCKED:
        batch = call.batch
        block = plane_block(batch.key_edges, batch.size, batch.keys, sequence, schedule.heads, head, BLOCK) + work.tile
        _store_block(k, block, keys)
        _store_block(v, block, _for_tensor_cores(values))
    else:
        rows = first + tl.arange(0, BLOCK)[:, None]
        _store_values(k, key_origin(k.target, sequence, head), rows, live, keys, k_scale, call)
        _store_values(v, key_origin(v.target, sequence, head), rows, live, values, v_scale, call)


@triton.jit
def _round_queries(
    call: Rounding, q: Side, gains: tl.tensor, shifts: Strided, scale: tl.tensor, schedule: Schedule
) -> None:
    work = query_work(schedule, call.batch, tl.program_id(0), BLOCK)
    sequence, head = open_sequence(call.batch, work.sequence), work.head
    if work.tile * BLOCK >= sequence.queries:
        return
    rows, columns = work.tile * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, q.WIDTH)[None, :]
    live = rows < sequence.queries
    scales = scales_at(call.scales, call.batch, sequence, head // call.batch.group, call.WIDTH)
    bits = load_rows(q.source, query_origin(q.source, sequence, head), rows, columns, live)
    if bits.dtype == tl.uint8:
        q_scale = descale(q.descale, sequence, head)
    else:
        x = bits.to(tl.float32)
        if shifts is not None:
            shift = tl.sum(x * tl.load(scales + columns), 1, keep_dims=True) * scale
            tl.store(query_origin(shifts, sequence, head) + rows * shifts.row, shift, mask=live)
        q_scale = _scale(tl.max(tl.abs(_finite(x)), 1, keep_dims=True))
        bits = _bits(x, q_scale, call)
    if call.BLOCKED:
        batch = call.batch
        block = (
            plane_block(batch.query_edges, batch.size, batch.queries, sequence, batch.heads, head, BLOCK) + work.tile
        )
        gain = q_scale * tl.load(scales + K_SCALE * call.WIDTH)
        # The kernel takes a row's maximum before it applies the gain, which therefore has to be positive.
        _store_block(q, block, tl.where(gain < 0, bits ^ 0x80, bits))
        at = gains + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
        tl.store(at, tl.maximum(tl.abs(gain), 2.0**-90, propagate_nan=tl.PropagateNan.ALL))
    else:
        _store_values(q, query_origin(q.target, sequence, head), rows, live, bits, q_scale, call)
