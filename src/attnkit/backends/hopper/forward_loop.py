"""What a consumer warpgroup of the Hopper forward does with its 64 queries. `_step` is the main loop's body.

It issues two products at once, this tile's q . k and the last tile's p . v, and starts its softmax while the second
runs. The consumers play ping-pong: they take turns to issue theirs, so that one's softmax falls under another's.

In bf16, the softmax soon gives up its running maximum. Once each row has seen a key, its maximum so far becomes a
*fixed reference*, and the loop has no maximum, shuffle or rescaling left. bf16 has fp32's range, so a later score may
lie 80 above that. If a sum overflows all the same, the consumer asks for the tile again, and keeps the maximum running.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.fixed_splits import merged
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import LOG2E, Terms, survivors
from attnkit.backends.common.softmax import LOWEST, Results, softmax_step
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release, slot
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardShared, split_around
from attnkit.backends.hopper.forward_epilogue import close_rows, store_result
from attnkit.backends.hopper.forward_loop_fp8 import sweep_fp8
from attnkit.backends.hopper.forward_scores import (
    Rows,
    fetch_queries,
    gives_reference,
    open_rows,
    rows_within,
    skip_others,
    tile_scores,
)
from attnkit.backends.hopper.tensor_maps import await_stores
from attnkit.backends.hopper.versions import barrier
from attnkit.backends.hopper.wgmma import (
    by_rows,
    computed,
    finished,
    held,
    packed,
    rescaled,
    result_layout,
    rounded_shares,
    row_peaks,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    start_sums,
    unpacked,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, asked_again, is_wanted, read, request


class Own(NamedTuple):
    """What the forward has beside a `ForwardCall`."""

    out: tuple
    """The output's map and a tile for each warpgroup, or nothing where TMA cannot store it."""
    results: Results
    earlier: tuple
    """Under `batch_invariant`, for each span and warpgroup: the accumulator of the splits so far."""


class State(NamedTuple):
    """The online softmax of 64 rows."""

    acc: tuple
    """The weighted sum of the values, but for the last step's."""
    weights: gl.tensor
    """The last step's, packed."""
    row_max: gl.tensor
    row_sums: gl.tensor
    """Each thread's share."""
    rounded_sums: gl.tensor
    """Likewise, of the weights as they were rounded."""
    peaks: gl.tensor
    """Each thread's largest weight under the fixed reference, as bits."""


@gluon.jit
def attend(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    if GROUP == call.GROUPS - 1:
        pass_turn(GROUP, call.PING_PONG)
    work_count, q_count, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        q_count, count = _tile(call, shared, own, work, work_count, q_count, count, GROUP)
        work_count += 1
        work = read(shared.queue, work_count)
    if GROUP == 0:
        await_turn(GROUP, call.PING_PONG)  # Takes the last turn that was passed, and leaves the barrier clean.
    tma.store_wait(0)


@gluon.jit
def _tile(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    work: Work,
    work_count: gl.tensor,
    q_count: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """Returns the counts of the messages of q, and of k and v."""
    BITS: gl.constexpr = shared.q.slots.dtype.primitive_bitwidth
    ROW: gl.constexpr = gl.SliceLayout(1, result_layout(call.KEYS, BITS))
    again = asked_again(shared.queue, work_count) if call.FIXED else 0
    rows, acc = open_rows(call, work, again, GROUP), zeros(call.v_spans, BITS)
    row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
    rounded, rounding, runs = row_sum, row_sum, again != 0
    if call.PACKED:
        runs |= rows.place.shares > 1  # The merge weighs parts by their maxima.
        if rows.steps > 0:
            fetch_queries(call, rows, slot(shared.q, q_count), call.q, 0, 1)
            barrier()
    if rows.loaded > 0:
        if not call.SPLIT_KEYS:
            skip_others(call, shared, rows, count, GROUP)
        count += rows.loaded
        if not call.PACKED:
            receive(shared.q, q_count)
        if call.SPLIT_KEYS:
            acc, row_max, row_sum, rounded = _sweep_splits(call, shared, own, rows, q_count, count - rows.loaded, GROUP)
        elif call.scales is not None:
            if rows.steps > 0:
                acc, row_max, row_sum = sweep_fp8(call, shared, rows, acc, row_max, q_count, count - rows.steps, GROUP)
        elif rows.steps > 0:
            swept = _sweep(call, shared, rows, acc, row_max, runs, q_count, count, GROUP)
            acc, row_max, row_sum, rounded, rounding = swept
        if not call.PACKED and (call.SPLIT_KEYS or rows.steps == 0):
            release(shared.q, q_count)
        q_count += call.GROUPS
    if is_wanted(again, GROUP):
        if call.FIXED and again != 0:
            await_stores()
        for_peaks = gl.where(row_sum == 0, 1.0, row_sum / (row_sum + rounding)) if call.FIXED else 1.0
        factors = close_rows(call, own.results, rows, row_max, row_sum, rounded * for_peaks) * for_peaks
        out = (own.out[0], own.out[1].index(GROUP)) if len(own.out) > 0 else ()
        store_result(call, own.results, rows, scaled(acc, factors), call.v_spans, out)
    if call.FIXED:
        request(shared.requests, work_count, _is_out_of_range(call, acc, row_max, row_sum) & ~runs, GROUP)
    return q_count, count


@gluon.jit
def _sweep_splits(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    rows: Rows,
    q_count: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """A sweep for each split of a fixed size, `merged` into the earlier ones. Registers hold only one accumulator."""
    ROW: gl.constexpr = gl.SliceLayout(1, result_layout(call.KEYS))
    empty, lowest = zeros(call.v_spans), gl.full([64], LOWEST, gl.float32, ROW)
    for at in gl.static_range(len(empty)):
        own.earlier[at].index(GROUP).store(empty[at])
    stats, step = (lowest, gl.zeros_like(lowest), gl.zeros_like(lowest)), rows.whole.first
    while step < rows.whole.last:
        low, step = split_around(call, rows.place, rows.whole, step)
        part = rows_within(rows, low, step)
        skip_others(call, shared, part, count, GROUP)
        count += part.loaded
        if part.steps > 0:
            state = _sweep(call, shared, part, empty, lowest, True, q_count, count, GROUP)
            for at in gl.static_range(len(empty)):
                found = _merge(own.earlier[at].index(GROUP), stats, state[0][at], state[1:4], call.terms)
            stats = found
    acc = ()
    for at in gl.static_range(len(empty)):
        acc += (own.earlier[at].index(GROUP).load(empty[at].type.layout),)
    return acc, stats[0], stats[1], stats[2]


@gluon.jit
def _merge(
    earlier: gl.shared_memory_descriptor, before: gl.tuple, acc: gl.tensor, now: gl.tuple, terms: Terms
) -> tuple:
    """Into `earlier`. The tuples, like the result, are the rows' maxima and both their sums."""
    state = merged(_beside(earlier.load(acc.type.layout), before), _beside(acc, now), terms)
    earlier.store(state[0])
    result = ()
    for at in gl.static_range(3):
        result += (gl.convert_layout(state[1 + at], now[0].type.layout),)
    return result


@gluon.jit
def _beside(acc: gl.tensor, stats: gl.tuple) -> tuple:
    state = (acc,)
    for at in gl.static_range(len(stats)):
        state += (gl.convert_layout(stats[at], gl.SliceLayout(1, acc.type.layout), assert_trivial=True),)
    return state


@gluon.jit
def _sweep(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    acc: gl.tuple,
    row_max: gl.tensor,
    runs: gl.tensor,
    q_count: gl.tensor,
    end: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """The weighted sum of the values, and each row's reference, its two sums, and what `_rounding` adds to the first.

    `runs` keeps the maximum running.
    """
    DTYPE: gl.constexpr = shared.q.slots.dtype
    RELEASES: gl.constexpr = not (call.PACKED or call.SPLIT_KEYS)
    q, count = slot(shared.q, q_count), end - rows.steps
    q_held = held(q, call.k_spans, call.HELD, call.KEYS)
    receive(shared.k, count)
    products = warpgroup_mma_wait(0, deps=[start_scores(q, slot(shared.k, count), call.k_spans, q_held)])
    release(shared.k, count)
    if RELEASES and call.HELD == len(call.k_spans):  # The next q can come in.
        release(shared.q, q_count)
    s, positions, _ = tile_scores(call, shared, rows, products, count, rows.steps - 1, GROUP)
    e, _, row_max = _running_step(s, gl.max(s, 1), row_max, call.terms)
    weights = _weights(call, rows, e, positions, DTYPE)
    state = State(acc, weights, row_max, row_shares(e), rounded_shares(e, DTYPE), row_peaks(e) * 0)
    count += 1

    if call.FIXED:
        while (count < end) & (runs | ~gives_reference(call, rows, end - count)):
            state = _step(call, shared, rows, state, q, q_held, count, end - 1 - count, False, GROUP)
            count += 1
    for at in range(count, end):
        state = _step(call, shared, rows, state, q, q_held, at, end - 1 - at, call.FIXED, GROUP)

    if RELEASES and call.HELD < len(call.k_spans):
        release(shared.q, q_count)
    receive(shared.v, end - 1)
    acc = finished(start_sums(unpacked(state.weights, DTYPE), slot(shared.v, end - 1), call.v_spans, state.acc))
    release(shared.v, end - 1)
    row_sum, rounded = row_totals(state.row_sums, row_max), row_totals(state.rounded_sums, row_max)
    return acc, state.row_max, row_sum, rounded, row_totals(_rounding(state.peaks), row_max)


@gluon.jit
def _step(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    state: State,
    q: gl.base_value,
    q_held: gl.tuple,
    count: gl.tensor,
    step: gl.tensor,
    FIXED: gl.constexpr,
    GROUP: gl.constexpr,
) -> State:
    DTYPE: gl.constexpr = shared.q.slots.dtype
    receive(shared.k, count)
    await_turn(GROUP, call.PING_PONG)
    next_products = start_scores(q, slot(shared.k, count), call.k_spans, q_held)
    receive(shared.v, count - 1)
    next_acc = start_sums(unpacked(state.weights, DTYPE), slot(shared.v, count - 1), call.v_spans, state.acc)
    pass_turn(GROUP, call.PING_PONG)

    products = warpgroup_mma_wait(len(next_acc), deps=[next_products])
    release(shared.k, count)
    s, positions, _ = tile_scores(call, shared, rows, products, count, step, GROUP)
    if not FIXED:
        tile_max = computed(gl.max(s, 1), count)
    acc = finished(next_acc)
    release(shared.v, count - 1)

    if FIXED:
        e = weights_from(s, state.row_max, call.terms)
        peaks = gl.maximum(state.peaks, row_peaks(e))
        row_sums, rounded = state.row_sums + row_shares(e), state.rounded_sums + rounded_shares(e, DTYPE)
        state = State(acc, packed(e, DTYPE), state.row_max, row_sums, rounded, peaks)
    else:
        e, decay, row_max = _running_step(s, tile_max, state.row_max, call.terms)
        weights = _weights(call, rows, e, positions, DTYPE)
        row_sums = state.row_sums * by_rows(decay, state.row_sums) + row_shares(e)
        rounded = state.rounded_sums * by_rows(decay, state.rounded_sums) + rounded_shares(e, DTYPE)
        state = State(rescaled(acc, decay), weights, row_max, row_sums, rounded, state.peaks)
    return state


@gluon.jit
def _running_step(s: gl.tensor, tile_max: gl.tensor, row_max: gl.tensor, terms: Terms) -> tuple:
    """`softmax_step`, with a multiply-add even where the compiler may fuse none."""
    e, decay, row_max = softmax_step(s, tile_max, row_max, terms)
    return weights_from(s, row_max, terms) if terms.FOLDED else e, decay, row_max


@gluon.jit
def weights_from(s: gl.tensor, reference: gl.tensor, terms: Terms) -> gl.tensor:
    """One multiply-add and one exponential for each score, folded or not."""
    if terms.FOLDED:
        e = gl.exp2(gl.fma(s, terms.factor * LOG2E, reference[:, None] * -1.0))
    else:
        e = gl.exp2(s * LOG2E - (reference * LOG2E)[:, None])
    return e


@gluon.jit
def _rounding(peaks: gl.tensor) -> gl.tensor:
    """Under a running maximum a row's largest weight is 1, which bf16 holds exactly. Here p . v takes it rounded.

    So the output is divided by a sum with the same rounding, and a row that attends to one key gives its value exactly.
    """
    weights = peaks.to(gl.float32, bitcast=True)
    return weights.to(gl.bfloat16).to(gl.float32) - weights


@gluon.jit
def _weights(call: ForwardCall, rows: Rows, e: gl.tensor, positions: Positions, DTYPE: gl.constexpr) -> gl.tensor:
    return packed(dropped(e, call.terms.dropout, survivors(call.terms, rows.head, positions)), DTYPE)


@gluon.jit
def _is_out_of_range(call: ForwardCall, acc: gl.tuple, reference: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    """The rows that have a sum that is NaN or too large, or a reference too large for `weights_from`."""
    size = row_sum * 256
    for at in gl.static_range(len(acc)):
        size += gl.convert_layout(gl.sum(gl.abs(acc[at]), 1), size.type.layout, assert_trivial=True)
    is_sound = size < float("inf")
    if not call.terms.FOLDED:
        is_sound &= (gl.abs(reference) < 1024) | (row_sum == 0)
    return ~is_sound
