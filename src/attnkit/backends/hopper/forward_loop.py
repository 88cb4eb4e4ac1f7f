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
from attnkit.backends.hopper.staged_terms import skip_term, take_term
from attnkit.backends.hopper.transfers import key_extent, query_rows, store
from attnkit.backends.tiles.dropout import dropped, kept, open_stream
from attnkit.backends.tiles.key_bits import key_bits
from attnkit.backends.tiles.places import Place, across, down, unsplit
from attnkit.backends.tiles.scores import alibi_slope, capped, masked, only_visible, with_terms
from attnkit.backends.tiles.sequences import Sequence, open_sequence, query_origin
from attnkit.backends.tiles.softmax import LOWEST, absorb, conclude
from attnkit.backends.tiles.strided import store_rows
from attnkit.backends.tiles.walks import at_edge, key_walk, tile_of


class Call(NamedTuple):
    batch: Any
    terms: Any
    listed: Any
    scales: Any
    """None but in FP8."""
    results: Any
    k_spans: Any
    v_spans: Any
    GROUPS: Any
    TURNS: Any
    """How many of them take turns. FP8's products are too brief to be worth waiting for."""
    KEYS: Any
    SLICES: Any
    """A tile of keys is made of this many steps of the walk, which need not lie side by side."""
    STAGES: Any
    D: Any
    DV: Any
    HELD: Any
    """q is kept in registers, which spares shared memory's bandwidth and lets the next q in early."""


class Shared(NamedTuple):
    board: Any
    q: Any
    """Its messages go to the warpgroups in turn, so each has a slot of its own."""
    k: Any
    v: Any
    bias: Any
    mask: Any


class Rows(NamedTuple):
    """What a warpgroup knows about its 64 queries."""

    sequence: Any
    head: Any
    first: Any
    walk: Any
    whole: Any
    """The walk of all the warpgroups' queries, which is what gets loaded."""
    slope: Any
    stream: Any
    gain: Any


@gluon.jit
def step_count(call: Call, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    return (last - first + call.SLICES - 1) // call.SLICES


@gluon.jit
def key_slice(
    call: Call, sequence: Sequence, head: gl.tensor, row: gl.tensor, step: gl.tensor, last: gl.tensor
) -> tuple:
    """Where a step's keys start and stop, and its flags. A slice past the walk's end is empty."""
    SIZE: gl.constexpr = call.KEYS // call.SLICES
    tile, flags = tile_of(
        call.listed, sequence, head, row, step if call.SLICES == 1 else gl.minimum(step, last - 1), SIZE
    )
    start, stop = key_extent(sequence, tile, SIZE, call.batch.LATE_START and call.scales is None)
    return start, stop if call.SLICES == 1 else gl.where(step < last, stop, start), flags


@gluon.jit
def attend(call: Call, shared: Shared, out: gl.tuple, GROUP: gl.constexpr) -> None:
    BITS: gl.constexpr = shared.q.slots.dtype.primitive_bitwidth
    ROW: gl.constexpr = gl.SliceLayout(1, result_layout(call.KEYS, BITS))
    if GROUP == call.GROUPS - 1:
        pass_turn(GROUP, call.TURNS)
    items, asked, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        sequence, head, top = open_sequence(call.batch, work.sequence), work.head, work.tile * 64 * call.GROUPS
        first = top + 64 * GROUP
        whole = key_walk(call.listed, sequence, head, top, 64 * call.GROUPS, call.KEYS // call.SLICES)
        walk = key_walk(call.listed, sequence, head, first, 64, call.KEYS // call.SLICES)
        slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
        gain = 1.0 if call.scales is None else fp8.row_gains(call.scales, call.batch, sequence, head, first, ROW)
        steps = step_count(call, whole.first, whole.last)
        mine = gl.where(walk.first < walk.last, step_count(call, whole.first, walk.last), 0)

        sums = zeros(call.v_spans, BITS)
        row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
        if steps > 0:
            for index in range(steps - mine):  # Tiles that only the other warpgroups' queries see.
                _skip(call, shared, count + index, index + 1 < steps, GROUP)
            count += steps
            receive(shared.q, asked)
            if mine > 0:
                rows = Rows(sequence, head, first, walk, whole, slope, stream, gain)
                sums, row_max, row_sum = _sweep(call, shared, rows, sums, row_max, asked, count - mine, mine, GROUP)
            else:
                release(shared.q, asked)
            asked += call.GROUPS

        factors = conclude(row_max, row_sum, call.terms, call.results, sequence, head, first + gl.arange(0, 64, ROW))
        _store(call, out, scaled(sums, factors), sequence, head, first, GROUP)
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
    steps: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """The weighted sum of the values, with each row's maximum and sum."""
    q = slot(shared.q, asked)
    if call.HELD:
        q = q.load(gl.DotOperandLayout(0, result_layout(call.KEYS), 2))
    receive(shared.k, count)
    products = warpgroup_mma_wait(0, deps=[start_scores(q, slot(shared.k, count), call.k_spans)])
    release(shared.k, count)
    if call.HELD:
        release(shared.q, asked)
    s, place = _scores(call, shared, rows, products, count, steps - 1, GROUP)
    weights, decay, maxima, row_sums = _weigh(call, rows, s, gl.max(s, 1), place, (row_max, row_max), q.dtype)
    for index in range(1, steps):
        last, count, owed = count, count + 1, decay
        receive(shared.k, count)
        await_turn(GROUP, call.TURNS)
        next_products = start_scores(q, slot(shared.k, count), call.k_spans)
        receive(shared.v, last)
        next_sums = _start_values(call, weights, slot(shared.v, last), sums)
        pass_turn(GROUP, call.TURNS)
        products = warpgroup_mma_wait(len(next_sums), deps=[next_products])
        release(shared.k, count)
        s, place = _scores(call, shared, rows, products, count, steps - 1 - index, GROUP)
        tile_max = computed(gl.max(s, 1), count)
        done = finished(next_sums)
        release(shared.v, last)
        weights, decay, maxima, tile_sums = _weigh(call, rows, s, tile_max, place, maxima, q.dtype)
        row_sums = row_sums * by_rows(decay, row_sums) + tile_sums
        sums = rescaled(done, decay) if call.scales is None else fp8.add_values(sums, owed, done)
    if not call.HELD:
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
    products: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's q . k to its scores, and their positions."""
    LAYOUT: gl.constexpr = products.type.layout
    sequence, head, offsets = rows.sequence, rows.head, gl.arange(0, call.KEYS, gl.SliceLayout(0, LAYOUT))
    step = rows.whole.first + step * call.SLICES
    start, stop, flags = key_slice(call, sequence, head, rows.first - 64 * GROUP, step, rows.whole.last)
    if call.SLICES == 2:
        other = key_slice(call, sequence, head, rows.first - 64 * GROUP, step + 1, rows.whole.last)
        second = (offsets & 64 != 0)[None, :]
        start, stop, flags = gl.where(second, other[0] - 64, start), gl.where(second, other[1], stop), flags | other[2]
    place = Place(down(rows.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))), across(start, offsets))
    edge = at_edge(rows.walk, step) | at_edge(rows.walk, step + call.SLICES - 1)

    if call.scales is not None and not call.terms.BARE:
        products *= rows.gain[:, None]
    if call.terms.bias is None:
        s = with_terms(capped(products, call.terms), call.terms, sequence, place, rows.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, edge, GROUP, False)
        s = with_terms(capped(products, call.terms), call.terms, sequence, place, rows.slope, bias)
    if call.terms.mask is not None:
        if call.listed is None or call.listed.OWNER != 0 or flags != 0:
            if call.terms.KEY_BITS and call.SLICES == 1:
                mask = key_bits(call.terms.mask, sequence, head, start, offsets[None, :])
            else:
                mask = take_term(
                    shared.mask, count, call.terms.mask, call.batch, sequence, head, place, edge, GROUP, False
                )
            s = masked(s, call.terms, mask)
    if edge:
        s = only_visible(s, call.batch, sequence, place, stop)
    return s, Place(place.query, unsplit(place.key)) if call.batch.LATE_START else place


@gluon.jit
def _weigh(
    call: Call, rows: Rows, s: gl.tensor, tile_max: gl.tensor, place: Place, maxima: gl.tuple, dtype: gl.constexpr
) -> tuple:
    """The packed weights, the factor by which earlier ones shrink, the new maxima, and each thread's sums."""
    if call.scales is None:
        e, decay, row_max = absorb(s, tile_max, maxima[0], call.terms)
        maxima = (row_max, maxima[1])
    else:  # The gain joins the exponential's multiply-add, unless a term had to see true scores.
        gain = rows.gain if call.terms.BARE else gl.full_like(rows.gain, 1.0)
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
def _skip(call: Call, shared: Shared, count: gl.tensor, has_turn: gl.tensor, GROUP: gl.constexpr) -> None:
    """Lets a step go by, with the turn that would have come after it."""
    receive(shared.k, count)
    release(shared.k, count)
    skip_term(shared.bias, count)
    skip_term(shared.mask, count)
    if has_turn:
        await_turn(GROUP, call.TURNS)
        pass_turn(GROUP, call.TURNS)
    receive(shared.v, count)
    release(shared.v, count)


@gluon.jit
def _store(
    call: Call,
    out: gl.tuple,
    result: gl.tuple,
    sequence: Sequence,
    head: gl.tensor,
    first: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """By TMA, up to 128 columns at a time, if `out` holds a map and its tiles."""
    for at in gl.static_range(len(result)):
        x = result[at]
        channels = call.v_spans[at][0] + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
        if call.scales is not None:
            x *= fp8.channel_gains(call.scales, call.batch, sequence, head, channels)
        if len(out) == 0:
            rows = first + gl.arange(0, 64, gl.SliceLayout(1, x.type.layout))[:, None]
            origin = query_origin(call.results.out, sequence, head)
            store_rows(call.results.out, origin, rows, channels, rows < sequence.queries, x)
        else:
            tile = out[1].index(GROUP)
            if call.v_spans[at][0] % 128 == 0:
                tma.store_wait(0)
            tile.slice(call.v_spans[at][0] % 128, x.shape[1], dim=1).store(x.to(tile.dtype))
            if x.shape[1] == 128 or at == len(result) - 1:
                fence_async_shared()
                store(out[0], query_rows(sequence, head, first), call.v_spans[at][0] // 128 * 128, tile)
