"""What a warpgroup of the Hopper forward does with its 64 queries. `_sweep` is the main loop.

It issues two products at once, this tile's q . k and the last tile's p . v, and starts its softmax while the second
runs. The warpgroups take turns to issue theirs, so that one's softmax falls under another's products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnkit.backends.common.dropout import dropped, kept
from attnkit.backends.common.positions import Place
from attnkit.backends.common.sequences import Sequence, query_origin
from attnkit.backends.common.softmax import LOWEST, absorb, conclude
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release, slot
from attnkit.backends.hopper.forward_loop_fp8 import HEADROOM, sweep_fp8
from attnkit.backends.hopper.forward_producer import Call, Shared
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
    """What the forward has beside a `Call`."""

    out: Any
    """The output's map and a tile for each warpgroup, or nothing where TMA cannot store it."""
    results: Any
    HELD: Any
    """q is kept in registers, which spares shared memory's bandwidth and lets the next q in early."""


@gluon.jit
def attend(call: Call, shared: Shared, own: Own, GROUP: gl.constexpr) -> None:
    BITS: gl.constexpr = shared.q.slots.dtype.primitive_bitwidth
    ROW: gl.constexpr = gl.SliceLayout(1, result_layout(call.KEYS, BITS))
    if GROUP == call.GROUPS - 1:
        pass_turn(GROUP, call.TURNS)
    items, asked, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        rows = open_rows(call, work, GROUP)
        sequence, head, first = rows.sequence, rows.head, rows.first
        sums = zeros(call.v_spans, BITS)
        row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
        if rows.loaded > 0:
            skip_others(call, shared, rows, count, GROUP)
            count += rows.loaded
            receive(shared.q, asked)
            if rows.steps > 0:
                begin = count - rows.steps
                if call.scales is None:
                    sums, row_max, row_sum = _sweep(call, shared, rows, sums, row_max, asked, begin, own.HELD, GROUP)
                else:
                    sums, row_max, row_sum = sweep_fp8(call, shared, rows, sums, row_max, asked, begin, GROUP)
            else:
                release(shared.q, asked)
            asked += call.GROUPS

        factors = conclude(row_max, row_sum, call.terms, own.results, sequence, head, first + gl.arange(0, 64, ROW))
        _store(call, own, scaled(sums, factors), sequence, head, first, GROUP)
        items += 1
        work = read(shared.board, items)
    if GROUP == 0:
        await_turn(GROUP, call.TURNS)  # Takes the last turn that was passed, and leaves the barrier clean.
    tma.store_wait(0)


@gluon.jit
def _sweep(
    call: Call,
    shared: Shared,
    rows: Rows,
    sums: gl.tuple,
    row_max: gl.tensor,
    asked: gl.tensor,
    count: gl.tensor,
    HELD: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple:
    """The weighted sum of the values, with each row's maximum and sum."""
    q = slot(shared.q, asked)
    if HELD:
        q = q.load(gl.DotOperandLayout(0, result_layout(call.KEYS), 2))
    receive(shared.k, count)
    products = warpgroup_mma_wait(0, deps=[start_scores(q, slot(shared.k, count), call.k_spans)])
    release(shared.k, count)
    if HELD:
        release(shared.q, asked)
    s, place = tile_scores(call, shared, rows, products, count, rows.steps - 1, GROUP)[:2]
    weights, decay, row_max, row_sums = _weigh(call, rows, s, gl.max(s, 1), place, row_max, q.dtype)
    for index in range(1, rows.steps):
        last, count = count, count + 1
        receive(shared.k, count)
        await_turn(GROUP, call.TURNS)
        next_products = start_scores(q, slot(shared.k, count), call.k_spans)
        receive(shared.v, last)
        next_sums = start_sums(unpacked(weights, q.dtype), slot(shared.v, last), call.v_spans, sums)
        pass_turn(GROUP, call.TURNS)
        products = warpgroup_mma_wait(len(next_sums), deps=[next_products])
        release(shared.k, count)
        s, place = tile_scores(call, shared, rows, products, count, rows.steps - 1 - index, GROUP)[:2]
        tile_max = computed(gl.max(s, 1), count)
        sums = finished(next_sums)
        release(shared.v, last)
        weights, decay, row_max, tile_sums = _weigh(call, rows, s, tile_max, place, row_max, q.dtype)
        row_sums = row_sums * by_rows(decay, row_sums) + tile_sums
        sums = rescaled(sums, decay)
    if not HELD:
        release(shared.q, asked)
    receive(shared.v, count)
    sums = finished(start_sums(unpacked(weights, q.dtype), slot(shared.v, count), call.v_spans, sums))
    release(shared.v, count)
    return sums, row_max, row_totals(row_sums, row_max)


@gluon.jit
def _weigh(
    call: Call, rows: Rows, s: gl.tensor, tile_max: gl.tensor, place: Place, row_max: gl.tensor, dtype: gl.constexpr
) -> tuple:
    """The packed weights, the factor by which earlier ones shrink, the new maximum, and each thread's sums."""
    e, decay, row_max = absorb(s, tile_max, row_max, call.terms)
    weights = dropped(e, call.terms.dropout, kept(call.terms.dropout, rows.stream, place))
    return packed(weights, dtype), decay, row_max, row_shares(e)


@gluon.jit
def _store(
    call: Call,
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
