"""The forward at latent heads, where v is the first 512 or so of k's channels and one tile serves as both.

An accumulator of 64 x 512 is half of an SM's registers. So the two consumers take the same 64 rows, and half of the
columns each. The first also makes the scores, and hands the second each step's weights through shared memory. Every
tile is a tuple of bands, since 576 channels would not fit if padded to 1,024.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnkit.backends.common.faults import LIST, verdict
from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.scores import modify
from attnkit.backends.common.softmax import LOWEST, Results, softmax_step
from attnkit.backends.hopper.channels import FIRST_NAME, FIRST_TURN, arrive, bands, meet, receive, release, slot
from attnkit.backends.hopper.forward_call import (
    ForwardCall,
    ForwardMaps,
    ForwardShared,
    Place,
    index_entries,
    is_seen,
)
from attnkit.backends.hopper.forward_epilogue import close_rows, store_result
from attnkit.backends.hopper.forward_gather import allocate_rows, open_gathered
from attnkit.backends.hopper.forward_loop import weights_from
from attnkit.backends.hopper.forward_producer import load_walk, start_warps
from attnkit.backends.hopper.forward_scores import Rows, fetch_queries, open_rows, tile_scores
from attnkit.backends.hopper.wgmma import (
    by_rows,
    finished,
    rescaled,
    resident,
    result_layout,
    rounded_shares,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    start_sums,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, TileCounter, open_queue, read
from attnkit.runtime.launch import wait_for_previous

SCORES = gl.constexpr(result_layout(64))
ROW = gl.constexpr(gl.SliceLayout(1, result_layout(64)))
BY_WARP = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
FETCHED, HAS_FACTORS, HAS_WEIGHTS, TAKEN = (gl.constexpr(FIRST_TURN.value - 1 + at) for at in range(4))
"""Named barriers: both consumers have fetched q; the first has written what it hands over; the second has read that."""


class Own(NamedTuple):
    results: Results
    q: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    """For each row of the accumulator: a step's decay, or in the end what normalises it."""


@gluon.jit
def hopper_latent(
    results: Results, call: ForwardCall, schedule: Schedule, counter: TileCounter, PDL: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = call.q.pointer.dtype.element_ty
    q, weights = allocate_rows(DTYPE, len(call.k_spans), [64, 64]), allocate_rows(DTYPE, 1, [64, 64]).index(0)
    factors = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    start_latent(_attend, call, Own(results, q, weights, factors), schedule, counter, PDL)


@gluon.jit
def start_latent(
    CONSUMER: gl.constexpr,
    call: ForwardCall,
    own: gl.tuple,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    keys = allocate_rows(call.q.pointer.dtype.element_ty, call.STAGES * len(call.k_spans), [64, 64])
    shared = ForwardShared(open_queue(2), (), (), (), open_gathered(call, keys, FIRST_NAME), (), (), ())
    wait_for_previous(PDL)
    maps = ForwardMaps(None, None, None, None, None, None)
    start_warps(CONSUMER, load_walk, call, shared, own, maps, schedule, counter)


@gluon.jit
def _attend(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    if GROUP == 1:
        arrive(TAKEN, 256)
    work_count, count = 0, 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        rows = open_rows(call, work, 0, 0)
        fetch_queries(call, rows, bands(own.q, 0, len(call.k_spans)), call.q, GROUP, 2)
        if GROUP == 0:
            _lead(call, shared, own, rows, count)
        else:
            _follow(call, shared, own, rows, count)
        work_count, count = work_count + 1, count + rows.steps
        work = read(shared.queue, work_count)
    if GROUP == 0:
        meet(TAKEN, 256)  # Leaves the barrier clean.


@gluon.jit
def _lead(call: ForwardCall, shared: ForwardShared, own: Own, rows: Rows, first: gl.tensor) -> None:
    is_sound, acc = index_verdict(call, rows.place), zeros(call.v_spans[4:])
    row_max, row_sums = gl.full([64], LOWEST, gl.float32, ROW), row_shares(gl.zeros([64, 64], gl.float32, SCORES))
    rounded = row_sums
    meet(FETCHED, 256)
    for index in range(rows.steps):
        count = first + index
        k = slot(shared.k, count)
        s = latent_scores(call, shared, rows, resident(own.q, 0, count, len(call.k_spans)), k, count, index)
        _, decay, row_max = softmax_step(s, gl.max(s, 1), row_max, call.terms)
        _hand_over_factors(own, decay)  # Both rescale during the exponentials.
        e, acc = weights_from(s, row_max, call.terms), scaled(acc, decay)
        weights = e.to(own.weights.dtype)
        own.weights.store(weights)
        arrive(HAS_WEIGHTS, 256)
        next_acc = start_sums(weights, k[4:], call.v_spans[4:], acc)
        row_sums = row_sums * by_rows(decay, row_sums) + row_shares(e)
        rounded = rounded * by_rows(decay, rounded) + rounded_shares(e, weights.dtype)
        acc = finished(next_acc)
        release(shared.k, count)
    row_sum = row_totals(row_sums, row_max) * is_sound
    factors = close_rows(call, own.results, rows, row_max, row_sum, row_totals(rounded, row_max))
    _hand_over_factors(own, factors)
    store_result(call, own.results, rows, scaled(acc, factors), call.v_spans[4:], ())


@gluon.jit
def _hand_over_factors(own: Own, factors: gl.tensor) -> None:
    meet(TAKEN, 256)
    own.factors.store(factors)
    arrive(HAS_FACTORS, 256)


@gluon.jit
def _follow(call: ForwardCall, shared: ForwardShared, own: Own, rows: Rows, first: gl.tensor) -> None:
    """It needs no wait for k, which the first consumer has had."""
    arrive(FETCHED, 256)
    acc = zeros(call.v_spans[:4])
    for count in range(first, first + rows.steps):
        meet(HAS_FACTORS, 256)
        acc = rescaled(acc, own.factors.load(ROW))
        meet(HAS_WEIGHTS, 256)
        weights = own.weights.load(gl.DotOperandLayout(0, SCORES, 2))
        next_acc = start_sums(weights, slot(shared.k, count), call.v_spans[:4], acc)
        arrive(TAKEN, 256)
        acc = finished(next_acc)
        release(shared.k, count)
    meet(HAS_FACTORS, 256)
    acc = scaled(acc, own.factors.load(ROW))
    arrive(TAKEN, 256)
    store_result(call, own.results, rows, acc, call.v_spans[:4], ())


@gluon.jit
def latent_scores(
    call: ForwardCall, shared: ForwardShared, rows: Rows, q: gl.tuple, k: gl.tuple, count: gl.tensor, index: gl.tensor
) -> gl.tensor:
    """Those of the step with this index, in the order of loading."""
    step = rows.whole.last - 1 - index
    if call.indices is not None:  # Each warp looks at all 64, while the products run.
        entries = index_entries(call, rows.place, 64 * step + gl.arange(0, 64, gl.SliceLayout(0, BY_WARP)))
    receive(shared.k, count)
    next_products = start_scores(q, k, call.k_spans, ())
    if call.indices is None:
        products = warpgroup_mma_wait(0, deps=[next_products])
        s = tile_scores(call, shared, rows, products, count, step - rows.whole.first, 0)[0]
    else:
        seen = is_seen(rows.place, entries).to(gl.int32)
        sees_all = gl.min(seen, 0) != 0
        s = modify(warpgroup_mma_wait(0, deps=[next_products]), call.terms, rows.head, (), 1, 1, False)[0]
        if not sees_all:
            s = gl.where(gl.convert_layout(seen, gl.SliceLayout(0, SCORES))[None, :] != 0, s, float("-inf"))
    return s


@gluon.jit
def index_verdict(call: ForwardCall, place: Place) -> gl.tensor:
    """On the list of the tile's query, if it has one."""
    found, keys = 1.0, call.batch.keys if call.batch.score_columns is None else call.batch.score_columns
    if call.indices is not None:
        offsets = gl.arange(0, 2048, gl.BlockedLayout([1], [32], [4], [0]))
        wrong = offsets * 0
        for first in range(0, call.indices.room, 2048):
            entries = index_entries(call, place, first + offsets)
            wrong |= ((entries < -1) | (entries >= keys)).to(gl.int32)
        found = verdict(call.batch.note, (gl.max(wrong, 0) != 0) & place.sequence.real, LIST, place.sequence.batch)
    return found
