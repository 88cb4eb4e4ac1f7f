"""The Hopper forward with tangents, up to a head size of 128. `common/tangents.py` has the formulas.

Each message of q, k and v holds its tangent too, if there is one. Two accumulators leave no registers to overlap a
warpgroup's own products with its softmax, so only the ping-pong does that.
"""

from dataclasses import replace
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.scores import load_term, survivors
from attnkit.backends.common.sequences import query_origin
from attnkit.backends.common.softmax import LOWEST, softmax_step
from attnkit.backends.common.strided import Strided, broadcast
from attnkit.backends.common.tangents import DualResults, dual_epilogue, dual_results, where_it_counts
from attnkit.backends.hopper.channels import (
    FIRST_NAME,
    Channel,
    announce,
    await_turn,
    open_channel,
    open_inbox,
    pass_turn,
    receive,
    release,
    slot,
)
from attnkit.backends.hopper.forward_call import (
    ForwardCall,
    ForwardMaps,
    ForwardShared,
    Place,
    call_of,
    key_slice,
    loaded_walk,
)
from attnkit.backends.hopper.forward_epilogue import store_rest
from attnkit.backends.hopper.forward_producer import launch_persistent, start_warps
from attnkit.backends.hopper.forward_scores import Rows, open_rows, skip_others, tile_scores
from attnkit.backends.hopper.tensor_maps import allocate_tiles, key_rows, load, query_rows, staged, token_map
from attnkit.backends.hopper.tuning import dual_tiles
from attnkit.backends.hopper.wgmma import (
    by_rows,
    columns,
    finished,
    packed,
    rescaled,
    resident,
    result_layout,
    rounded_shares,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    start_sums,
    store_spans,
    tile_width,
    unpacked,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, TileCounter, open_queue, read
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.problem import Outputs, Problem, Tangents
from attnkit.runtime.launch import wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

SCORES = gl.constexpr(result_layout(64))
ROW = gl.constexpr(gl.SliceLayout(1, result_layout(64)))


class Own(NamedTuple):
    q: tuple
    """Its map, and its tangent's if it has one; like the next two."""
    k: tuple
    v: tuple
    bias_t: tuple
    """With one member, or none."""
    y: DualResults


class State(NamedTuple):
    acc: tuple
    """But for the last step, like the next."""
    acc_t: tuple
    weights: gl.tensor
    """The last step's, packed; and the same times s_t."""
    weights_t: gl.tensor
    row_max: gl.tensor
    sums: tuple
    """Each thread's share of those that `dual_epilogue` takes."""


def plan_dual(
    plan: Plan, problem: Problem, along: Tangents[View], outputs: Outputs[View], tangents: Outputs[View]
) -> None:
    problem = with_mask_tiles(plan, problem)
    views = [view and staged(plan, problem, view) for view in (*problem.qkv, *along[:3])]
    problem = replace(problem, inputs=problem.inputs._replace(**dict(zip("qkv", views, strict=False))))
    maps = [view and token_map(problem, view, 64, tile_width(view.shape[-1])) for view in views]
    results, tiles = dual_results(problem, along, outputs, tangents, tile_width(problem.v_dim)), dual_tiles(problem)
    arguments = (*maps, broadcast(along.bias, problem.batch_shape), results)
    launch_persistent(plan, problem, tiles, call_of(plan, problem, tiles), hopper_dual, *arguments)


@gluon.jit
def hopper_dual(
    q_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    q_t_map: TensorMap,
    k_t_map: TensorMap,
    v_t_map: TensorMap,
    bias_t: Strided,
    y: DualResults,
    call: ForwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    q = (q_map,) if q_t_map is None else (q_map, q_t_map)
    k = (k_map,) if k_t_map is None else (k_map, k_t_map)
    v = (v_map,) if v_t_map is None else (v_map, v_t_map)
    shared = ForwardShared(
        open_queue(call.GROUPS),
        (),
        open_channel(allocate_tiles(q_map, call.GROUPS * len(q)), call.GROUPS, 1),
        (),
        open_inbox(allocate_tiles(k_map, call.STAGES * len(k)), call.STAGES, call.GROUPS, FIRST_NAME),
        open_inbox(allocate_tiles(v_map, call.STAGES * len(v)), call.STAGES, call.GROUPS, FIRST_NAME + call.STAGES),
        (),
        (),
    )
    fence_async_shared()
    wait_for_previous(PDL)
    maps = ForwardMaps(None, None, None, None, None, None)
    start_warps(
        _attend, _load, call, shared, Own(q, k, v, () if bias_t is None else (bias_t,), y), maps, schedule, counter
    )


@gluon.jit
def _load(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    _maps: ForwardMaps,
    place: Place,
    _again: gl.tensor,
    q_count: gl.tensor,
    first: gl.tensor,
) -> gl.tensor:
    walk = loaded_walk(call, place)
    for index in range(walk.last - walk.first):
        start, stop, _ = key_slice(call, place, walk.last - 1 - index, walk.last)
        keys = key_rows(place.sequence, place.head // call.batch.group, start, stop)
        _load_pair(shared.k, first + index, own.k, keys)
        if index == 0:
            for group in gl.static_range(call.GROUPS):
                queries = query_rows(place.sequence, place.head, place.top + 64 * group)
                _load_pair(shared.q, q_count + group, own.q, queries)
        _load_pair(shared.v, first + index, own.v, keys)
    return walk.last - walk.first


@gluon.jit
def _load_pair(channel: Channel, count: gl.tensor, maps: gl.tuple, rows: gl.tuple) -> None:
    full = announce(channel, count, len(maps) * maps[0].block_type.nbytes)
    for at in gl.static_range(len(maps)):
        load(maps[at], rows, 0, full, _pair(slot(channel, count))[at])


@gluon.jit
def _pair(tiles: gl.base_value) -> tuple:
    """A tile, and its tangent if it has one."""
    return tiles if isinstance(tiles, gl.tuple) else (tiles,)


@gluon.jit
def _attend(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    if GROUP == call.GROUPS - 1:
        pass_turn(GROUP, call.PING_PONG)
    work_count, q_count, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        rows, nothing = open_rows(call, work, 0, GROUP), gl.zeros([64, 64], gl.float32, SCORES)
        words, shares = packed(nothing, shared.q.slots.dtype), row_shares(nothing)
        row_max = gl.full([64], LOWEST, gl.float32, ROW)
        state = State(zeros(call.v_spans), zeros(call.v_spans), words, words, row_max, (shares, shares, shares, shares))
        if rows.loaded > 0:
            skip_others(call, shared, rows, count, GROUP)
            count += rows.loaded
            receive(shared.q, q_count)
            if rows.steps > 0:
                state = _sweep(call, shared, own, rows, state, count, GROUP)
            release(shared.q, q_count)
            q_count += call.GROUPS
        _store(call, own.y, rows, state)
        work_count += 1
        work = read(shared.queue, work_count)
    if GROUP == 0:
        await_turn(GROUP, call.PING_PONG)


@gluon.jit
def _sweep(
    call: ForwardCall, shared: ForwardShared, own: Own, rows: Rows, state: State, end: gl.tensor, GROUP: gl.constexpr
) -> State:
    first = end - rows.steps
    receive(shared.k, first)
    started = _start_products(call, shared, own, first, GROUP)
    state = _weigh(call, shared, own, rows, state, started, first, rows.steps - 1, GROUP)
    for count in range(first + 1, end):
        receive(shared.k, count)
        receive(shared.v, count - 1)
        await_turn(GROUP, call.PING_PONG)
        state = _add_values(call, shared, state, count - 1)
        started = _start_products(call, shared, own, count, GROUP)
        pass_turn(GROUP, call.PING_PONG)
        state = _weigh(call, shared, own, rows, state, started, count, end - 1 - count, GROUP)
    receive(shared.v, end - 1)
    return _add_values(call, shared, state, end - 1)


@gluon.jit
def _start_products(call: ForwardCall, shared: ForwardShared, own: Own, count: gl.tensor, GROUP: gl.constexpr) -> tuple:
    """Issues q . k, and q_t . k + q . k_t if either has a tangent."""
    q, k = _pair(resident(shared.q.slots, GROUP, count, len(own.q))), _pair(slot(shared.k, count))
    started = (start_scores(q[0], k[0], call.k_spans, ()),)
    if len(q) + len(k) > 2:
        total = (
            start_scores(q[1], k[0], call.k_spans, ()) if len(q) == 2 else start_scores(q[0], k[1], call.k_spans, ())
        )
        for at in gl.static_range(len(call.k_spans) if len(q) + len(k) == 4 else 0):
            right = columns(k[1], call.k_spans, at).permute((1, 0))
            total = warpgroup_mma(columns(q[0], call.k_spans, at), right, total, is_async=True)
        started += (total,)
    return started


@gluon.jit
def _weigh(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    rows: Rows,
    state: State,
    started: gl.tuple,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> State:
    """A step of the online softmax."""
    DTYPE: gl.constexpr = shared.q.slots.dtype
    products = finished(started)
    release(shared.k, count)
    s, positions, chain = tile_scores(call, shared, rows, products[0], count, step, GROUP)
    s_t = products[1] * call.terms.scale * chain.gain if len(products) == 2 else gl.zeros_like(s)
    if len(own.bias_t) == 1:
        s_t += load_term(own.bias_t[0], call.batch, rows.head, positions, True).to(gl.float32)
    e, decay, row_max = softmax_step(s, gl.max(s, 1), state.row_max, call.terms)
    e_t = e * s_t if call.terms.BARE and len(own.bias_t) == 0 else where_it_counts(e * s_t, e, call.terms, chain)
    weights, weights_t, sums = packed(e, DTYPE), packed(e_t, DTYPE), ()
    shares = (row_shares(e), row_shares(e_t), rounded_shares(e, DTYPE), rounded_shares(e_t, DTYPE))
    for at in gl.static_range(4):
        sums += (state.sums[at] * by_rows(decay, state.sums[at]) + shares[at],)
    if call.terms.dropout is not None:
        keep = survivors(call.terms, rows.head, positions)
        weights = packed(dropped(e, call.terms.dropout, keep), DTYPE)
        weights_t = packed(dropped(e_t, call.terms.dropout, keep), DTYPE)
    return State(rescaled(state.acc, decay), rescaled(state.acc_t, decay), weights, weights_t, row_max, sums)


@gluon.jit
def _add_values(call: ForwardCall, shared: ForwardShared, state: State, count: gl.tensor) -> State:
    v, weights = _pair(slot(shared.v, count)), unpacked(state.weights, shared.v.slots.dtype)
    next_acc = start_sums(weights, v[0], call.v_spans, state.acc)
    next_acc_t = start_sums(unpacked(state.weights_t, weights.dtype), v[0], call.v_spans, state.acc_t)
    if len(v) == 2:
        more = ()
        for at in gl.static_range(len(next_acc_t)):
            left = gl.convert_layout(weights, gl.DotOperandLayout(0, state.acc_t[at].type.layout, 2))
            more += (warpgroup_mma(left, columns(v[1], call.v_spans, at), next_acc_t[at], is_async=True),)
        next_acc_t = more
    acc, acc_t = finished(next_acc), finished(next_acc_t)
    release(shared.v, count)
    return State(acc, acc_t, state.weights, state.weights_t, state.row_max, state.sums)


@gluon.jit
def _store(call: ForwardCall, y: DualResults, rows: Rows, state: State) -> None:
    sequence, head, sums, out_t = rows.place.sequence, rows.place.head, (), ()
    for at in gl.static_range(4):
        sums += (row_totals(state.sums[at], state.row_max),)
    queries = rows.first + gl.arange(0, 64, ROW)
    factor, lse_t = dual_epilogue(state.row_max, sums, call.batch, call.terms, y, sequence, head, queries)
    for at in gl.static_range(len(state.acc)):
        out_t += (state.acc_t[at] - state.acc[at] * by_rows(lse_t, state.acc[at]),)
    origin, out = query_origin(y.results.out, sequence, head), scaled(state.acc, factor)
    store_spans(y.results.out, origin, rows.first, sequence.queries, out, call.v_spans)
    store_rest(y.results, sequence, head, rows.first, out, call.v_spans)
    origin = query_origin(y.out_t, sequence, head)
    store_spans(y.out_t, origin, rows.first, sequence.queries, scaled(out_t, factor), call.v_spans)
