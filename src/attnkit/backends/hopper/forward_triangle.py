"""The forward of triangle attention: narrow heads, under a bias that many batch entries, the *pair rows*, share.

At such heads the instructions for each score set the speed, and this loop leaves few of them.

- A warpgroup takes the same 64 queries of four pair rows. It reads each tile of the bias once, and keeps it in
  registers with the reference taken off, so a score needs one multiply-add for its scale, its bias and its reference.
- There is no running maximum. The reference is that of the first pair row's first tile. Where a sum ends up too large
  or too small, the tile of work is redone with one.
- The output is divided by the product of the weights with a column of ones, which has their rounding. They are added
  up exactly only for an LSE that someone will read.
- The mask is a floor (`side_kernels/key_floors.py`), which the tensor cores add to q . k as one more channel. Keys
  after the last that is kept are not visited.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.scores import FILL, LOG2E
from attnkit.backends.common.sequences import open_sequence, query_origin
from attnkit.backends.common.softmax import LOWEST, Results, results_of, softmax_epilogue, softmax_step
from attnkit.backends.common.strided import strided
from attnkit.backends.hopper.channels import (
    FIRST_NAME,
    Channel,
    announce,
    open_channel,
    open_inbox,
    receive,
    release,
    slot,
    stage_of,
)
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardMaps, ForwardShared, Place, call_of, place_of
from attnkit.backends.hopper.forward_epilogue import store_rest
from attnkit.backends.hopper.forward_gather import BY_ROWS, allocate_rows
from attnkit.backends.hopper.forward_producer import launch_persistent, start_warps
from attnkit.backends.hopper.staged_terms import is_staged, open_term, send_term, staged_tile, term_maps
from attnkit.backends.hopper.tensor_maps import aligned_copy, allocate_tiles, key_rows, load, query_rows, token_map
from attnkit.backends.hopper.tuning import ForwardTiles, bias_sharers
from attnkit.backends.hopper.versions import reinterpret, tma_load
from attnkit.backends.hopper.wgmma import (
    by_rows,
    finished,
    result_layout,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    start_sums,
    store_spans,
)
from attnkit.backends.hopper.work_queue import (
    NO_MORE,
    NOBODY,
    TileCounter,
    asked_again,
    open_queue,
    open_requests,
    read,
    request,
)
from attnkit.backends.side_kernels.key_floors import key_floors
from attnkit.backends.side_kernels.tile_lists import without_repeats
from attnkit.problem import Outputs, Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View

SCORES = gl.constexpr(result_layout(64))
ROW = gl.constexpr(gl.SliceLayout(1, result_layout(64)))
SUMS = gl.constexpr(result_layout(8))
LINE = gl.constexpr(gl.NVMMASharedLayout(0, 16, rank=2))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LEAST_SUM = gl.constexpr(2.0**-60)
"""Under this, a row's weights come too near to underflow."""


class Own(NamedTuple):
    results: Results
    ends: gl.tensor
    sharers: gl.tensor
    """How many batch entries in a row share a bias."""
    floors: gl.shared_memory_descriptor
    """Tiles of 16 channels by 64 keys, all zeros but for the first channel, which travels with k."""
    ones: gl.shared_memory_descriptor
    ROWS: gl.constexpr
    """Pair rows in a tile of work."""
    EXACT_SUMS: gl.constexpr


class State(NamedTuple):
    """The softmax so far. Each field has a member for each pair row."""

    acc: tuple
    rounded: tuple
    """The sum of the rounded weights, in each of 8 columns."""
    row_sums: tuple
    """Each thread's share of the exact sum, for the LSE."""
    references: tuple


def plan_triangle(plan: Plan, problem: Problem, tiles: ForwardTiles, outputs: Outputs[View]) -> None:
    sharers, bias = bias_sharers(problem), problem.inputs.bias
    assert bias
    if not is_staged(problem, bias):
        bias = aligned_copy(plan, without_repeats(bias), bias.dtype)
        problem = replace(problem, inputs=problem.inputs._replace(bias=bias))
    results = results_of(problem, outputs, lambda view: strided(view, problem.batch_shape, 32))
    floors = key_floors(plan, problem, results, 64, 32)
    lines = View(floors.added.slot, torch.bfloat16, (problem.batch * cdiv(problem.keys, 64), 64), (64, 1))
    maps: list[Descriptor | None] = [token_map(problem, view, 64, 32) for view in problem.qkv]
    maps += [term_maps(problem, 64, 64, 4)[0], Descriptor(lines, (1, 64), LINE.value)]
    grouped = replace(problem, batch_shape=(problem.batch // sharers * cdiv(sharers, tiles.pair_rows),))
    arguments = (
        *maps,
        results,
        floors.ends,
        sharers,
        *map(gl.constexpr, (tiles.pair_rows, not problem.options.only_first)),
    )
    launch_persistent(plan, grouped, tiles, call_of(plan, problem, tiles), hopper_triangle, *arguments)


@gluon.jit
def hopper_triangle(
    q_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    bias_map: TensorMap,
    floor_map: TensorMap,
    results: Results,
    ends: gl.tensor,
    sharers: gl.tensor,
    ROWS: gl.constexpr,
    EXACT_SUMS: gl.constexpr,
    call: ForwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    shared = ForwardShared(
        open_queue(call.GROUPS),
        open_requests(),
        open_channel(allocate_tiles(q_map, call.GROUPS * ROWS), call.GROUPS, 1),
        (),
        open_inbox(allocate_tiles(k_map, call.STAGES * ROWS), call.STAGES, call.GROUPS, FIRST_NAME),
        open_inbox(allocate_tiles(v_map, call.STAGES * ROWS), call.STAGES, call.GROUPS, FIRST_NAME + call.STAGES),
        open_term(bias_map, call.GROUPS),
        (),
    )
    floors = allocate_rows(gl.bfloat16, call.STAGES * ROWS, [16, 64])
    for at in gl.static_range(call.STAGES * ROWS):
        floors.index(at).store(gl.zeros([16, 64], gl.bfloat16, BY_ROWS))
    ones = gl.full([8, 64], 1.0, q_map.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(q_map.dtype, [8, 64], gl.NVMMASharedLayout(128, 16, rank=2), ones)
    fence_async_shared()
    wait_for_previous(PDL)
    maps = ForwardMaps(q_map, None, k_map, v_map, bias_map, floor_map)
    start_warps(
        _attend,
        _load,
        call,
        shared,
        Own(results, ends, sharers, floors, ones, ROWS, EXACT_SUMS),
        maps,
        schedule,
        counter,
    )


@gluon.jit
def _pair_rows(call: ForwardCall, own: Own, place: Place, again: gl.tensor) -> tuple:
    """The tile's batch entries, where their kept keys end, and its steps. Past the last sharer, that one repeats."""
    groups, entries, ends, end = gl.cdiv(own.sharers, own.ROWS), (), (), 0
    outer, first = place.sequence.number // groups, place.sequence.number % groups * own.ROWS
    for at in gl.static_range(own.ROWS):
        entries += (outer * own.sharers + gl.minimum(first + at, own.sharers - 1),)
        ends += (gl.where(first + at < own.sharers, gl.load(own.ends + entries[at]), 0),)
        end = gl.maximum(end, ends[at])
    return entries, ends, gl.cdiv(gl.where(again == 0, end, gl.where(again == NOBODY, 0, call.batch.keys)), 64)


@gluon.jit
def _load(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    maps: ForwardMaps,
    place: Place,
    again: gl.tensor,
    q_count: gl.tensor,
    first: gl.tensor,
) -> gl.tensor:
    entries, _, steps = _pair_rows(call, own, place, again)
    kv_head, lines = place.head // call.batch.group, gl.cdiv(call.batch.keys, 64)
    for step in range(steps):
        count, keys = first + step, key_rows(place.sequence, kv_head, step * 64, call.batch.keys)
        full = _load_each(shared.k, count, maps.k, entries, keys, maps.mask.block_type.nbytes)
        for at in gl.static_range(own.ROWS):
            tma_load(maps.mask, [entries[at] * lines + step, 0], full, _first_channel(own, shared, count, at))
        if step == 0:
            for group in gl.static_range(call.GROUPS):
                queries = query_rows(place.sequence, place.head, place.top + 64 * group)
                _load_each(shared.q, q_count + group, maps.q, entries, queries, 0)
        sequence = open_sequence(call.batch, entries[0])
        send_term(shared.bias, count, maps.bias, call.terms.bias, sequence, place.head, place.top, step * 64, False)
        _load_each(shared.v, count, maps.v, entries, keys, 0)
    return steps


@gluon.jit
def _load_each(
    channel: Channel, count: gl.tensor, tokens: TensorMap, entries: gl.tuple, rows: gl.tuple, MORE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same rows of each batch entry. Returns their barrier, which awaits MORE bytes for each."""
    full = announce(channel, count, len(entries) * (tokens.block_type.nbytes + MORE))
    for at in gl.static_range(len(entries)):
        load(tokens, (entries[at], rows[1], rows[2], rows[3]), 0, full, slot(channel, count)[at])
    return full


@gluon.jit
def _attend(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    work_count, q_count, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        again, place = asked_again(shared.queue, work_count), place_of(call, work)
        entries, ends, steps = _pair_rows(call, own, place, again)
        is_unsound = gl.full([64], False, gl.int1, ROW)
        if steps > 0:
            receive(shared.q, q_count)
            state = _sweep(call, shared, own, slot(shared.q, q_count), again, count, steps, GROUP)
            release(shared.q, q_count)
            for at in gl.static_range(own.ROWS):
                if ends[at] > 0:
                    is_unsound |= _finish(call, own, state, at, entries[at], place.head, place.top + 64 * GROUP)
            q_count, count = q_count + call.GROUPS, count + steps
        request(shared.requests, work_count, is_unsound & (again == 0), GROUP)
        work_count += 1
        work = read(shared.queue, work_count)


@gluon.jit
def _sweep(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    q: gl.tuple,
    again: gl.tensor,
    first: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
) -> State:
    state = State(
        _each(own, gl.zeros([64, 32], gl.float32, result_layout(32))),
        _each(own, gl.zeros([64, 8], gl.float32, SUMS)),
        _each(own, row_shares(gl.zeros([64, 64], gl.float32, SCORES))),
        _each(own, gl.full([64], LOWEST, gl.float32, ROW)),
    )
    for step in range(gl.where(again == 0, steps, 0)):
        state = _step(call, shared, own, q, state, step, first + step, GROUP)
    for step in range(gl.where(again == 0, 0, steps)):
        state = _exact_step(call, shared, own, q, state, step, first + step, GROUP)
    return state


@gluon.jit
def _each(own: Own, x: gl.tensor) -> tuple:
    copies = ()
    for _ in gl.static_range(own.ROWS):
        copies += (x,)
    return copies


@gluon.jit
def _step(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    q: gl.tuple,
    state: State,
    step: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> State:
    """The main loop's body. Each pair row's exponentials fall under the next one's q . k and the last one's p . v."""
    v, reference = slot(shared.v, count), state.references[0]
    receive(shared.k, count)
    next_products = _start_floored(call, shared, own, q, count, 0)
    bias = staged_tile(shared.bias, count, SCORES, GROUP, False).to(gl.float32)
    receive(shared.v, count)
    products = warpgroup_mma_wait(0, deps=[next_products])
    if step == 0:
        reference = gl.max(products * call.terms.scale + bias, 1)
        reference = gl.where(reference == float("-inf"), 0.0, reference)  # The first pair row may see no key here.
    offsets = bias * LOG2E - (reference * LOG2E)[:, None]
    next_acc, next_rounded, row_sums = (), (), ()
    for at in gl.static_range(own.ROWS):
        if at + 1 < own.ROWS:
            next_products = _start_floored(call, shared, own, q, count, at + 1)
        e = gl.exp2(products * (call.terms.scale * LOG2E) + offsets)
        acc, rounded = _start_sums(call, own, e, v[at], state.acc[at], state.rounded[at])
        next_acc, next_rounded = next_acc + acc, next_rounded + rounded
        row_sums += (state.row_sums[at] + row_shares(e) if own.EXACT_SUMS else state.row_sums[at],)
        if at + 1 < own.ROWS:
            products = warpgroup_mma_wait(2, deps=[next_products])
    release(shared.k, count)
    state = State(finished(next_acc), finished(next_rounded), row_sums, _each(own, reference))
    release(shared.v, count)
    return state


@gluon.jit
def _exact_step(
    call: ForwardCall,
    shared: ForwardShared,
    own: Own,
    q: gl.tuple,
    state: State,
    step: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> State:
    receive(shared.k, count)
    receive(shared.v, count)
    bias = staged_tile(shared.bias, count, SCORES, GROUP, False).to(gl.float32)
    exists = step * 64 + gl.arange(0, 64, gl.SliceLayout(0, SCORES))[None, :] < call.batch.keys
    accs, roundeds, row_sums, maxima = (), (), (), ()
    for at in gl.static_range(own.ROWS):
        products = warpgroup_mma_wait(0, deps=[start_scores(q[at], slot(shared.k, count)[at], call.k_spans, ())])
        s = products * call.terms.scale + bias
        floor = reinterpret(_first_channel(own, shared, count, at), gl.bfloat16, [64], FLAT)
        s = gl.where(floor.load(gl.SliceLayout(0, SCORES))[None, :] == 0, s, gl.where(exists, FILL, float("-inf")))
        e, decay, row_max = softmax_step(s, gl.max(s, 1), state.references[at], call.terms)
        acc, rounded = scaled((state.acc[at], state.rounded[at]), decay)
        acc, rounded = _start_sums(call, own, e, slot(shared.v, count)[at], acc, rounded)
        accs, roundeds, maxima = accs + finished(acc), roundeds + finished(rounded), maxima + (row_max,)  # noqa: RUF005
        row_sums += (state.row_sums[at] * by_rows(decay, state.row_sums[at]) + row_shares(e),)
    release(shared.k, count)
    release(shared.v, count)
    return State(accs, roundeds, row_sums, maxima)


@gluon.jit
def _first_channel(own: Own, shared: ForwardShared, count: gl.tensor, AT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Of a tile of floors. Swizzling leaves a tile's first 128 bytes as they are."""
    lines = reinterpret(own.floors, gl.bfloat16, [16 * own.floors.shape[0], 1, 64], LINE)
    return lines.index(16 * (stage_of(shared.k, count) * own.ROWS + AT))


@gluon.jit
def _start_floored(
    call: ForwardCall, shared: ForwardShared, own: Own, q: gl.tuple, count: gl.tensor, AT: gl.constexpr
) -> gl.base_value:
    """Issues q . k + floor."""
    ones = gl.full([64, 16], 1.0, gl.bfloat16, gl.DotOperandLayout(0, SCORES, 2))
    floor = own.floors.index(stage_of(shared.k, count) * own.ROWS + AT)
    return warpgroup_mma(ones, floor, start_scores(q[AT], slot(shared.k, count)[AT], call.k_spans, ()), is_async=True)


@gluon.jit
def _start_sums(
    call: ForwardCall, own: Own, e: gl.tensor, v: gl.shared_memory_descriptor, acc: gl.tensor, rounded: gl.tensor
) -> tuple:
    """Two groups of products, each as a tuple of one."""
    weights = e.to(v.dtype)
    next_acc = start_sums(weights, v, call.v_spans, (acc,))
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
    return next_acc, (warpgroup_mma(left, own.ones.permute((1, 0)), rounded, is_async=True),)


@gluon.jit
def _finish(
    call: ForwardCall, own: Own, state: State, AT: gl.constexpr, entry: gl.tensor, head: gl.tensor, first: gl.tensor
) -> gl.tensor:
    """Stores a pair row's results. Returns the rows whose sums or reference are out of range, or NaN."""
    sequence, acc, reference = open_sequence(call.batch, entry), state.acc[AT], state.references[AT]
    queries = first + gl.arange(0, 64, ROW)
    if own.EXACT_SUMS:
        row_sum = row_totals(state.row_sums[AT], reference)
        softmax_epilogue(reference, row_sum, row_sum, call.terms, own.results, sequence, head, queries)
    rounded = gl.convert_layout(gl.max(state.rounded[AT], 1), ROW, assert_trivial=True)
    result = scaled((acc,), gl.where(rounded == 0, 0.0, 1 / rounded))
    origin = query_origin(own.results.out, sequence, head)
    store_spans(own.results.out, origin, first, sequence.queries, result, call.v_spans)
    store_rest(own.results, sequence, head, first, result, call.v_spans)
    size = rounded * 256 + gl.convert_layout(gl.sum(gl.abs(acc), 1), ROW, assert_trivial=True)
    is_sound = (size < float("inf")) & (rounded > LEAST_SUM) & (gl.abs(reference) < 1024)
    return ~is_sound & (queries < sequence.queries)
