"""What a consumer warpgroup of the Hopper forward does with its 64 queries. `_sweep` is the main loop.

It issues two products at once, this tile's q . k and the last tile's p . v, and starts its softmax while the second
runs. The consumers play ping-pong: they take turns to issue theirs, so that one's softmax falls under another's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.scores import survivors
from attnkit.backends.common.sequences import Sequence, query_origin
from attnkit.backends.common.softmax import LOWEST, Results, softmax_epilogue, softmax_step
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release, slot
from attnkit.backends.hopper.forward_loop_fp8 import HEADROOM, sweep_fp8
from attnkit.backends.hopper.forward_producer import ForwardCall, ForwardShared
from attnkit.backends.hopper.forward_scores import Rows, open_rows, skip_others, tile_scores
from attnkit.backends.hopper.tensor_maps import query_rows, store
from attnkit.backends.hopper.wgmma import (
    by_rows,
    computed,
    finished,
    packed,
    rescaled,
    result_layout,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    start_sums,
    store_spans,
    unpacked,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, read


class Own(NamedTuple):
    """What the forward has beside a `ForwardCall`."""

    out: tuple
    """The output's map and a tile for each warpgroup, or nothing where TMA cannot store it."""
    results: Results
    HELD: gl.constexpr
    """q is kept in registers, which spares shared memory's bandwidth and lets the next q in early."""


@gluon.jit
def attend(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    BITS: gl.constexpr = shared.q.slots.dtype.primitive_bitwidth
    ROW: gl.constexpr = gl.SliceLayout(1, result_layout(call.KEYS, BITS))
    if GROUP == call.GROUPS - 1:
        pass_turn(GROUP, call.PING_PONG)
    work_count, q_count, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        rows = open_rows(call, work, GROUP)
        sequence, head, first = rows.head.sequence, rows.head.index, rows.first
        acc = zeros(call.v_spans, BITS)
        row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
        if rows.loaded > 0:
            skip_others(call, shared, rows, count, GROUP)
            count += rows.loaded
            receive(shared.q, q_count)
            if rows.steps > 0:
                begin = count - rows.steps
                if call.scales is None:
                    acc, row_max, row_sum = _sweep(call, shared, rows, acc, row_max, q_count, begin, own.HELD, GROUP)
                else:
                    acc, row_max, row_sum = sweep_fp8(call, shared, rows, acc, row_max, q_count, begin, GROUP)
            else:
                release(shared.q, q_count)
            q_count += call.GROUPS

        row_sum *= sequence_verdict(call.batch, sequence)
        factors = softmax_epilogue(
            row_max, row_sum, call.terms, own.results, sequence, head, first + gl.arange(0, 64, ROW)
        )
        _store(call, own, scaled(acc, factors), sequence, head, first, GROUP)
        work_count += 1
        work = read(shared.queue, work_count)
    if GROUP == 0:
        await_turn(GROUP, call.PING_PONG)  # Takes the last turn that was passed, and leaves the barrier clean.
    tma.store_wait(0)


@gluon.jit
def _sweep(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    acc: gl.tuple,
    row_max: gl.tensor,
    q_count: gl.tensor,
    count: gl.tensor,
    HELD: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple:
    """The weighted sum of the values, with each row's maximum and sum."""
    q = slot(shared.q, q_count)
    if HELD:
        q = q.load(gl.DotOperandLayout(0, result_layout(call.KEYS), 2))
    receive(shared.k, count)
    products = warpgroup_mma_wait(0, deps=[start_scores(q, slot(shared.k, count), call.k_spans)])
    release(shared.k, count)
    if HELD:
        release(shared.q, q_count)
    s, positions = tile_scores(call, shared, rows, products, count, rows.steps - 1, GROUP)[:2]
    weights, decay, row_max, row_sums = _weigh(call, rows, s, gl.max(s, 1), positions, row_max, q.dtype)
    for index in range(1, rows.steps):
        last, count = count, count + 1
        receive(shared.k, count)
        await_turn(GROUP, call.PING_PONG)
        next_products = start_scores(q, slot(shared.k, count), call.k_spans)
        receive(shared.v, last)
        next_acc = start_sums(unpacked(weights, q.dtype), slot(shared.v, last), call.v_spans, acc)
        pass_turn(GROUP, call.PING_PONG)
        products = warpgroup_mma_wait(len(next_acc), deps=[next_products])
        release(shared.k, count)
        s, positions = tile_scores(call, shared, rows, products, count, rows.steps - 1 - index, GROUP)[:2]
        tile_max = computed(gl.max(s, 1), count)
        acc = finished(next_acc)
        release(shared.v, last)
        weights, decay, row_max, tile_sums = _weigh(call, rows, s, tile_max, positions, row_max, q.dtype)
        row_sums = row_sums * by_rows(decay, row_sums) + tile_sums
        acc = rescaled(acc, decay)
    if not HELD:
        release(shared.q, q_count)
    receive(shared.v, count)
    acc = finished(start_sums(unpacked(weights, q.dtype), slot(shared.v, count), call.v_spans, acc))
    release(shared.v, count)
    return acc, row_max, row_totals(row_sums, row_max)


@gluon.jit
def _weigh(
    call: ForwardCall,
    rows: Rows,
    s: gl.tensor,
    tile_max: gl.tensor,
    positions: Positions,
    row_max: gl.tensor,
    dtype: gl.constexpr,
) -> tuple:
    """The packed weights, the factor by which earlier ones shrink, the new maximum, and each thread's sums."""
    e, decay, row_max = softmax_step(s, tile_max, row_max, call.terms)
    weights = dropped(e, call.terms.dropout, survivors(call.terms, rows.head, positions))
    return packed(weights, dtype), decay, row_max, row_shares(e)


@gluon.jit
def _store(
    call: ForwardCall,
    own: Own,
    result: gl.tuple,
    sequence: Sequence,
    head: gl.tensor,
    first: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """By TMA, up to 128 columns at a time, or else from the registers."""
    for at in gl.static_range(len(result)):
        x = result[at]
        if call.scales is not None:
            channels = call.v_spans[at][0] + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
            x *= fp8.channel_gains(call.scales, call.batch, sequence, head, channels) * 2.0**-HEADROOM
        if len(own.out) == 0:
            origin = query_origin(own.results.out, sequence, head)
            store_spans(own.results.out, origin, first, sequence.queries, (x,), (call.v_spans[at],))
        else:
            tile = own.out[1].index(GROUP)
            if call.v_spans[at][0] % 128 == 0:
                tma.store_wait(0)
            tile.slice(call.v_spans[at][0] % 128, x.shape[1], dim=1).store(x.to(tile.dtype))
            if x.shape[1] == 128 or at == len(result) - 1:
                fence_async_shared()
                store(own.out[0], query_rows(sequence, head, first), call.v_spans[at][0] // 128 * 128, tile)
