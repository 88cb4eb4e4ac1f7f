"""The gradients of the tensors that a score function captures.

A program owns a tile of queries and rebuilds the scores' gradient, as the kernel for dq does. Each load from a wanted
tensor then has a share for every score, to be added where it read. Shares that go to one place are summed first: along
a tile's rows or columns if the index allows, and from tile to tile for as long as all scores read the same element.

To be repeatable the sums are 64-bit integers, which any order adds up alike. A first pass then finds their scale.
"""

import math
from collections.abc import Sequence as Many
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.common.block_ranges import TileList, key_walk
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.positions import Positions, down
from attnkit.backends.common.schedule import Schedule, query_work, schedule_of
from attnkit.backends.common.scores import Terms, open_head, scores_of, slopes_of, survivors, terms_of, through_mask
from attnkit.backends.common.sequences import Batch, batch_of, open_sequence, query_origin
from attnkit.backends.common.softmax import recompute_p, score_gradient
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.row_stats import RowStats, load_stats, stats_origin
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.exact_delta import mended_rows
from attnkit.backends.triton.loop_parts import (
    CLEAR,
    Sparse,
    kept_if_partial,
    key_axis,
    list_verdict,
    lists_of,
    part_keys,
    part_length,
)
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    config_of,
    launch_options,
    load_keys,
    load_tile,
    operands_of,
    with_tail,
)
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.mods.derive import derive
from attnkit.mods.device import offset_of
from attnkit.mods.emit import Captured, captured_of
from attnkit.problem import Problem, Saved
from attnkit.runtime.compiler import Long
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import least, most
from attnkit.runtime.view import View

MOST_COPIES, COPIED = 64, 2**18
"""Programs would queue for the few elements of a small tensor. So it has copies, with up to so many elements in all."""


class Sum(NamedTuple):
    """Where one load's shares go."""

    first: Captured
    """The first copy of its tensor's sums."""
    copies: int
    elements: Long
    scale: tl.tensor
    """For integer sums, what a share is multiplied by. The pass that measures keeps its bound there."""
    INTEGER: tl.constexpr
    WIDE: tl.constexpr
    """An offset takes 64 bits."""


class Sums(NamedTuple):
    each: tuple[Sum, ...]
    """For the loads, in the order of `slopes_of`."""
    MEASURE: tl.constexpr


def captured_gradients(plan: Plan, problem: Problem, saved: Saved[View], gradients: Many[View | None]) -> None:
    """`gradients` has a contiguous view for each captured tensor that wants one."""
    if problem.inputs.key_indices:
        raise ValueError("what score_mod captures gets no gradient under a pattern from indices; expected it detached")
    problem, wanted = with_mask_tiles(plan, problem), tuple(at for at, view in enumerate(gradients) if view)
    derived, repeatable = derive(problem.options.score_mod), problem.options.deterministic
    loads = [tensor for at, _ in derived.slopes if (tensor := derived.nodes[at].value) in wanted]
    sums, buffers = {}, {}
    for at in wanted:
        if at not in loads:  # It is only compared or rounded.
            plan.call(Tensor.zero_, gradients[at])
            continue
        elements = math.prod(gradients[at].shape)
        copies = most(least(COPIED // elements, MOST_COPIES), 1)
        buffers[at] = plan.zeros((copies, *gradients[at].shape), torch.int64 if repeatable else torch.float32)
        scale = (plan.zeros if repeatable else plan.unused)((1,), torch.float32)
        flags = tl.constexpr(repeatable), tl.constexpr(elements > 2**31)
        sums[at] = Sum(captured_of(buffers[at].select(0)), copies, Long(elements), scale, *flags)
    if not loads:
        return

    tiles = choose_tiles(problem, "dq")
    delta = problem.like_lse(plan.empty(problem.lse_shape, torch.float32))
    stats = mended_rows(plan, problem, saved, delta, tiles.owned)
    schedule = schedule_of(problem, problem.heads, problem.queries, tiles.owned, at_once=2)
    shared = (operands_of(problem, saved.dout), stats, batch_of(problem), terms_of(problem, wanted))
    keys = (list_keys(plan, problem, tiles.streamed), lists_of(problem), partial_tiles_of(problem))
    arguments = (*shared, *keys, schedule, config_of(problem, tiles.owned, tiles.streamed))
    each = tuple(map(sums.get, loads))
    if repeatable:
        launch(
            plan,
            portable_dcaptured,
            schedule.total,
            *arguments,
            Sums(each, tl.constexpr(True)),
            **launch_options(tiles),
        )
        for own in sums.values():
            plan.call(_scale_from_bound, own.scale, schedule.total * len(loads))
    launch(
        plan, portable_dcaptured, schedule.total, *arguments, Sums(each, tl.constexpr(False)), **launch_options(tiles)
    )
    for at, own in sums.items():
        plan.call(_finish, gradients[at], buffers[at], own.scale if repeatable else None)


def _scale_from_bound(bound: Tensor, parts: int) -> None:
    """No sum can then reach 2 ** 62. A bound that is not finite makes the whole gradient NaN."""
    bound.copy_((2.0**61 / parts / bound.double()).clamp_(max=2.0**126).masked_fill_(bound.isinf(), math.nan))


def _finish(gradient: Tensor, copies: Tensor, scale: Any) -> None:
    gradient.copy_(copies.sum(0) if scale is None else copies.sum(0).double() / scale[0])


@triton.jit
def portable_dcaptured(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    schedule: Schedule,
    config: Config,
    sums: Sums,
) -> None:
    work = query_work(schedule, batch, tl.program_id(0), config.QUERIES)
    sequence, head, row = open_sequence(batch, work.sequence), work.head, work.tile * config.QUERIES
    if row >= sequence.queries:
        return
    rows, kv_head = row + tl.arange(0, config.QUERIES)[:, None], head // batch.group
    q = load_tile(x.q, query_origin(x.q, sequence, head), row, 0, sequence.queries, config.QUERIES, config.D, True)
    douts = query_origin(x.dout, sequence, head)
    dout = load_tile(x.dout, douts, row, 0, sequence.queries, config.QUERIES, config.DV, True).to(q.dtype)
    shift, delta, rest = load_stats(stats, stats_origin(stats, batch, sequence, head) + rows)
    own = open_head(terms, sequence, head)
    walk = key_walk(listed, sequence, head, row, config.QUERIES, config.KEYS)

    # For each load: an element, and each row's shares for it that have not been added yet.
    places, held = (), ()
    for at in tl.static_range(len(sums.each)):
        places += (tl.cast(row * 0, tl.int64 if sums.each[at].WIDE else tl.int32),)
        held += (tl.zeros([config.QUERIES], tl.float32),)
    for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
        for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
            key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
            positions = Positions(down(row, tl.arange(0, config.QUERIES)), key_axis(key, offsets, PART))
            k = load_keys(x.k, None, sequence, kv_head, key, offsets, config.D, PART != CLEAR)
            v = load_keys(x.v, None, sequence, kv_head, key, offsets, config.DV, PART != CLEAR)
            products = tl.dot(q, k.T, input_precision=config.PRECISION)
            products = with_tail(products, x, terms, sequence, head, kv_head, row, key, offsets, config)
            dp = tl.dot(dout, v.T, input_precision=config.PRECISION)
            s, chain = scores_of(products, batch, terms, own, positions, PART != CLEAR)
            s = kept_if_partial(s, flags, partial, sequence, head, positions, row, key)
            ds = score_gradient(recompute_p(s, shift, rest, terms), dp, delta, terms, survivors(terms, own, positions))
            slopes = slopes_of(products, terms, own, positions)
            places, held = _take_tile(sums, places, held, through_mask(ds, terms, chain), slopes)

    is_sound = sequence_verdict(batch, sequence) * list_verdict(sparse, batch, sequence, head, row)
    for at in tl.static_range(len(sums.each)):
        total = tl.sum(held[at]) * is_sound
        if sums.MEASURE:  # As integers, floats that are not negative keep their order, and NaN is the largest.
            bound = sums.each[at].scale.to(tl.pointer_type(tl.int32))
            tl.atomic_max(bound, tl.abs(total).to(tl.int32, bitcast=True), sem="relaxed")
        else:
            _add(sums.each[at], places[at], total)


@triton.jit
def _take_tile(sums: Sums, places: tl.tuple, held: tl.tuple, ds: tl.tensor, slopes: tl.tuple) -> tuple:
    new_places, new_held = (), ()
    for at in tl.static_range(len(sums.each)):
        indices, slope = slopes[at]
        shares = ds * slope if len(slope.shape) == 0 else tl.where(ds == 0, 0.0, ds * slope)
        if sums.MEASURE:
            place, kept = places[at], held[at] + tl.sum(tl.abs(shares), 1)
        else:
            offsets = offset_of(indices, sums.each[at].first.sizes, sums.each[at].first.strides)
            place, kept = _take_shares(sums.each[at], places[at], held[at], offsets, shares)
        new_places, new_held = new_places + (place,), new_held + (kept,)  # noqa: RUF005
    return new_places, new_held


@triton.jit
def _take_shares(total: Sum, place: tl.tensor, held: tl.tensor, offsets: tl.tensor, shares: tl.tensor) -> tuple:
    """`shares` is [M, N], and `offsets` broadcasts to it."""
    if len(offsets.shape) == 0:  # It depends on the batch entry and the head alone.
        place, held = place * 0 + offsets, held + tl.sum(shares, 1)
    elif offsets.shape[1] == 1:
        _add(total, offsets, tl.sum(shares, 1, keep_dims=True))
    elif offsets.shape[0] == 1:
        _add(total, offsets, tl.sum(shares, 0, keep_dims=True))
    elif tl.max(offsets ^ place) == 0:
        held += tl.sum(shares, 1)
    else:  # Where an index is clamped, the two ends take most of a tile.
        _add(total, place, tl.sum(held))
        low, place = tl.min(offsets), tl.max(offsets)
        held = tl.sum(tl.where(offsets == place, shares, 0.0), 1)
        if low != place:
            _add(total, low, tl.sum(tl.where(offsets == low, shares, 0.0)))
            _add(total, offsets, tl.where((offsets == low) | (offsets == place), 0.0, shares))
    return place, held


@triton.jit
def _add(total: Sum, offsets: tl.tensor, shares: tl.tensor) -> None:
    pointers = total.first.pointer + tl.program_id(0) % total.copies * total.elements + offsets
    if total.INTEGER:
        scaled = shares * tl.load(total.scale)
        tl.atomic_add(pointers, (scaled + tl.where(scaled < 0, -0.5, 0.5)).to(tl.int64), shares != 0, sem="relaxed")
    else:
        tl.atomic_add(pointers, shares, shares != 0, sem="relaxed")
