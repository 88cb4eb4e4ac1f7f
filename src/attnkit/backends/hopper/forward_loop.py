"""What a warpgroup of the Hopper forward does with its 64 queries. `_sweep` is the main loop.

It issues two products at once, this tile's q . k and the last tile's p . v, and starts its softmax while the second
runs. The warpgroups take turns to issue theirs, so that one's softmax falls under another's products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnkit.backends.hopper import fp8
from attnkit.backends.hopper.board import NO_MORE, read
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release, slot
from attnkit.backends.hopper.key_stream import Call, Shared
from attnkit.backends.hopper.owned_queries import Rows, open_rows, skip_others, tile_scores
from attnkit.backends.hopper.products import (
    by_rows,
    computed,
    finished,
    packed,
    rescaled,
    result_layout,
    scaled,
    start_scores,
    start_sums,
    unpacked,
    zeros,
)
from attnkit.backends.hopper.transfers import query_rows, store
from attnkit.backends.tiles.dropout import dropped, kept
from attnkit.backends.tiles.places import Place
from attnkit.backends.tiles.sequences import Sequence, query_origin
from attnkit.backends.tiles.softmax import LOWEST, absorb, conclude
from attnkit.backends.tiles.strided import store_rows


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
        gain = 1.0 if call.scales is None else fp8.row_gains(call.scales, call.batch, sequence, head, first, ROW)
        sums = zeros(call.v_spans, BITS)
        row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
        if rows.loaded > 0:
            skip_others(call, shared, rows, count, GROUP)
            count += rows.loaded
            receive(shared.q, asked)
            if rows.steps > 0:
                sums, row_max, row_sum = _sweep(
                    call, shared, rows, gain, sums, row_max, asked, count - rows.steps, own.HELD, GROUP
                )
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
    gain: gl.tensor,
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
    s, place = _scores(call, shared, rows, gain, products, count, rows.steps - 1, GROUP)
    weights, decay, maxima, row_sums = _weigh(call, rows, gain, s, gl.max(s, 1), place, (row_max, row_max), q.dtype)
    for index in range(1, rows.steps):
        last, count, owed = count, count + 1, decay
        receive(shared.k, count)
        await_turn(GROUP, call.TURNS)
        next_products = start_scores(q, slot(shared.k, count), call.k_spans)
        receive(shared.v, last)
        next_sums = _start_values(call, weights, slot(shared.v, last), sums)
        pass_turn(GROUP, call.TURNS)
        products = warpgroup_mma_wait(len(next_sums), deps=[next_products])
        release(shared.k, count)
        s, place = _scores(call, shared, rows, gain, products, count, rows.steps - 1 - index, GROUP)
        tile_max = computed(gl.max(s, 1), count)
        done = finished(next_sums)
        release(shared.v, last)
        weights, decay, maxima, tile_sums = _weigh(call, rows, gain, s, tile_max, place, maxima, q.dtype)
        row_sums = row_sums * by_rows(decay, row_sums) + tile_sums
        sums = rescaled(done, decay) if call.scales is None else fp8.add_values(sums, owed, done)
    if not HELD:
        release(shared.q, asked)
    receive(shared.v, count)
    done = finished(_start_values(call, weights, slot(shared.v, count), sums))
    release(shared.v, count)
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout, assert_trivial=True)
    if call.scales is not None:
        done, row_sum = fp8.add_values(sums, decay, done), row_sum * 2.0**-fp8.HEADROOM
    return done, maxima[0], row_sum


@gluon.jit
def _scores(
    call: Call,
    shared: Shared,
    rows: Rows,
    gain: gl.tensor,
    products: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    if call.scales is not None and not call.terms.BARE:
        products *= gain[:, None]
    return tile_scores(call, shared, rows, products, count, step, GROUP)[:2]


@gluon.jit
def _weigh(
    call: Call,
    rows: Rows,
    gain: gl.tensor,
    s: gl.tensor,
    tile_max: gl.tensor,
    place: Place,
    maxima: gl.tuple,
    dtype: gl.constexpr,
) -> tuple:
    """The packed weights, the factor by which earlier ones shrink, the new maxima, and each thread's sums."""
    if call.scales is None:
        e, decay, row_max = absorb(s, tile_max, maxima[0], call.terms)
        maxima = (row_max, maxima[1])
    else:  # The gain joins the exponential's multiply-add, unless a term had to see true scores.
        gain = gain if call.terms.BARE else gl.full_like(gain, 1.0)
        e, decay, maxima = fp8.absorb(s, tile_max, gain, maxima, call.terms)
    # A row is spread over four threads, which need not add up their shares until the end.
    sums = gl.sum(gl.sum(e.reshape(64, call.KEYS // 8, 4, 2), 3), 1)
    e = dropped(e, call.terms.dropout, kept(call.terms.dropout, rows.stream, place))
    return packed(e, dtype) if call.scales is None else fp8.packed(e), decay, maxima, sums


@gluon.jit
def _start_values(call: Call, weights: gl.tensor, v: gl.shared_memory_descriptor, sums: gl.tuple) -> tuple:
    if call.scales is None:
        started = start_sums(unpacked(weights, v.dtype), v, call.v_spans, sums)
    else:
        started = fp8.start_values(fp8.unpacked(weights), v)
    return started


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
        channels = call.v_spans[at][0] + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
        if call.scales is not None:
            x *= fp8.channel_gains(call.scales, call.batch, sequence, head, channels)
        if len(own.out) == 0:
            rows = first + gl.arange(0, 64, gl.SliceLayout(1, x.type.layout))[:, None]
            origin = query_origin(own.results.out, sequence, head)
            store_rows(own.results.out, origin, rows, channels, rows < sequence.queries, x)
        else:
            tile = own.out[1].index(GROUP)
            if call.v_spans[at][0] % 128 == 0:
                tma.store_wait(0)
            tile.slice(call.v_spans[at][0] % 128, x.shape[1], dim=1).store(x.to(tile.dtype))
            if x.shape[1] == 128 or at == len(result) - 1:
                fence_async_shared()
                store(own.out[0], query_rows(sequence, head, first), call.v_spans[at][0] // 128 * 128, tile)
