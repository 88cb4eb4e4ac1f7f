"""The Hopper backward, in one pass of five matrix products.

A program owns 128 keys, 64 for each of two warpgroups, and one warp streams the queries past them. dk and dv stay in
registers. The scores are transposed, keys down and queries across, so that p and ds are operands of the products for
dv and dk just as the registers hold them. dq needs the ds of all 128 keys, which the warpgroups swap through shared
memory. Each warpgroup has a warp that writes its results to global memory.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.hopper.board import NO_MORE, Tickets, close_board, first_ticket, next_ticket, open_board, post, programs, read, tickets_of
from attnkit.backends.hopper.channels import Channel, announce, barriers, open_channel, receive, release, reserve, send, slot, stage_of
from attnkit.backends.hopper.query_gradient import LINE, await_turn, finish, in_register_order, open_sums, pass_turn, sums_map
from attnkit.backends.hopper.staged_terms import open_term, send_term, take_term, term_maps
from attnkit.backends.hopper.transfers import TensorMap, allocate_tiles, key_extent, key_rows, load, mappable, query_rows, staged, store, token_map
from attnkit.backends.hopper.tuning import backward_tiles, tile_width
from attnkit.backends.hopper.versions import reinterpret, tma_add, tma_load, tma_store
from attnkit.backends.launch import Descriptor, launch
from attnkit.backends.passes.key_list import list_keys
from attnkit.backends.passes.partial_sums import head_splits, key_gradient_parts
from attnkit.backends.passes.row_stats import DELTA, REST, SHIFT, prepare_rows, stats_tile
from attnkit.backends.tiles.dropout import dropped, keep_scale, kept, open_stream
from attnkit.backends.tiles.places import Place, across, down, unsplit
from attnkit.backends.tiles.schedule import Schedule, Work, key_work, schedule_of
from attnkit.backends.tiles.scores import alibi_slope, capped, masked, only_visible, terms_of, through_cap, through_mask, with_terms
from attnkit.backends.tiles.sequences import Sequence, batch_of, key_origin, open_sequence
from attnkit.backends.tiles.softmax import replay, score_gradient
from attnkit.backends.tiles.strided import store_rows, strided
from attnkit.backends.tiles.walks import Walk, at_edge, key_step, key_walk, query_walk
from attnkit.backends.triton.bias_gradient import bias_gradient
from attnkit.plan import Plan
from attnkit.problem import Gradients, Problem, Saved
from attnkit.view import View

KEYS = gl.constexpr(128)


class Call(NamedTuple):
    batch: Any
    terms: Any
    listed: Any
    stats: Any
    pieces: Any
    heads: Any
    """The query heads that one tile of work covers."""
    results: Any
    """dk and dv, or None where TMA stores them."""
    STAGES: Any
    D: Any
    ORDER: Any
    HELD: Any
    EARLY: Any


class Shared(NamedTuple):
    board: Any
    keys: Any
    """One message: k for each warpgroup, then v for each."""
    queries: Any
    """q, under whose barriers `dout` and `stats` travel too."""
    dout: Any
    stats: Any
    ds: Any
    outbox: Any
    """From the warpgroups to their writing warps. The first has the even messages, and the second the odd."""
    bias: Any
    mask: Any


class Keys(NamedTuple):
    """What a warpgroup knows about its 64 keys and the query head at hand."""

    sequence: Any
    head: Any
    first: Any
    stop: Any
    walk: Any
    slope: Any
    stream: Any


def plan_backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    tiles, width = backward_tiles(problem), tile_width(max(problem.dim, problem.v_dim))
    ordered = problem.options.deterministic
    q, k, v, dout = (staged(plan, problem, view) for view in (*problem.inputs[:3], saved.dout))
    sums, pieces = open_sums(plan, problem, tiles.queries, width, 1 if tiles.alternate else 2, ordered)
    stats = prepare_rows(plan, problem, saved, gradients.delta, tiles.queries, clear=(pieces.turns or sums,))
    planes = stats.pointer
    flat = View(planes.slot, torch.float32, (planes.shape[0] * planes.strides[0],), (1,))
    splits = head_splits(problem, KEYS.value)
    schedule = schedule_of(problem, problem.kv_heads * splits, problem.keys, KEYS.value)
    listed, tickets = list_keys(plan, problem, KEYS.value), tickets_of(plan, problem, schedule, ordered)

    with key_gradient_parts(plan, gradients, splits) as parts:
        by_tma = all(view.dtype == problem.dtype and mappable(problem, view) for view in parts)
        if problem.inputs.key_start is not None:  # No tile covers the keys before it.
            for view in parts:
                plan.call(torch.Tensor.zero_, view)
        maps = (
            *(token_map(problem, view, tiles.queries, width) for view in (q, dout)),
            *(token_map(problem, view, 64, width) for view in (k, v)),
            Descriptor(flat, (tiles.queries,), gl.NVMMASharedLayout(0, 32, rank=1)),
            *term_maps(problem, tiles.queries, 64, room=2 if width == 128 else 6),
            sums_map(sums, pieces),
            *(token_map(problem, view, 64, width) if by_tma else None for view in parts),
        )
        results = None if by_tma else tuple(strided(view, problem.batch_shape, width) for view in parts)
        constants = map(gl.constexpr, (tiles.stages, width, tiles.order, tiles.held, tiles.early))
        call = Call(batch_of(problem), terms_of(problem), listed, stats, pieces, problem.group // splits, results, *constants)
        launch(plan, problem.machine, hopper_backward, programs(problem, schedule), *maps, call, schedule, tickets, num_warps=4, maxnreg=168)

    finish(plan, problem, sums, pieces, stats, gradients.dq)
    if gradients.dbias is not None:
        bias_gradient(plan, problem, dout, stats, gradients.dbias)


@gluon.jit
def hopper_backward(
    q_map: TensorMap,
    dout_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    stats_map: TensorMap,
    bias_map: TensorMap,
    mask_map: TensorMap,
    sums_map: TensorMap,
    dk_map: TensorMap,
    dv_map: TensorMap,
    call: Call,
    schedule: Schedule,
    tickets: Tickets,
) -> None:
    QUERIES: gl.constexpr = call.stats.BLOCK
    DS: gl.constexpr = gl.NVMMASharedLayout.get_default_for([64, QUERIES], q_map.dtype)
    swapped = barriers(2, 2)
    shared = Shared(
        open_board(4),
        open_channel(allocate_tiles(k_map, 4), 1, 2),
        open_channel(allocate_tiles(q_map, call.STAGES), call.STAGES, 2),
        allocate_tiles(dout_map, call.STAGES),
        gl.allocate_shared_memory(gl.float32, [call.STAGES * call.stats.PLANES, QUERIES], stats_map.layout),
        # Never waited on for room: a warpgroup that has the other's next ds knows that it is done with the last.
        Channel(gl.allocate_shared_memory(q_map.dtype, [4, 64, QUERIES], DS), swapped, swapped),
        _open_outbox(call, k_map),
        open_term(bias_map, 2),
        open_term(mask_map, 2),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (call, shared, gl.constexpr(0))),
            (_differentiate, (call, shared, gl.constexpr(1))),
            (_load, (call, shared, q_map, dout_map, k_map, v_map, stats_map, bias_map, mask_map, schedule, tickets)),
            (_write, (call, shared, sums_map, dk_map, dv_map, gl.constexpr(0))),
            (_write, (call, shared, sums_map, dk_map, dv_map, gl.constexpr(1))),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )


@gluon.jit
def _open_outbox(call: Call, k_map: TensorMap) -> Channel:
    """A slot holds a piece of dq, or a tile of dk or dv. It is declared as the latter, which needs more alignment."""
    STAGES: gl.constexpr = 4 if call.pieces.WIDTH <= 64 and call.terms.bias is None and call.terms.mask is None else 2
    return open_channel(allocate_tiles(k_map, STAGES * 2 * call.pieces.WIDTH // call.D), STAGES, 1)


@gluon.jit
def _outgoing_keys(outbox: Channel, sent: gl.tensor) -> gl.shared_memory_descriptor:
    return outbox.slots.index(stage_of(outbox, sent) * (outbox.slots.shape[0] // outbox.full.shape[0]))


@gluon.jit
def _outgoing_piece(outbox: Channel, sent: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [outbox.full.shape[0], 64 * WIDTH // LINE, LINE]
    return reinterpret(outbox.slots, gl.float32, SHAPE, gl.NVMMASharedLayout(0, 32)).index(stage_of(outbox, sent))


@gluon.jit
def _walk(call: Call, sequence: Sequence, work: Work, head: gl.tensor) -> Walk:
    """Every warp goes through the same steps: each head in turn, and its queries from the last to the first."""
    alive = key_step(sequence, call.listed, head, work.tile, KEYS)[1]
    return query_walk(sequence, alive, work.tile * KEYS, KEYS, call.stats.BLOCK)


@gluon.jit
def _load(
    call: Call, shared: Shared, q_map: TensorMap, dout_map: TensorMap, k_map: TensorMap, v_map: TensorMap, stats_map: TensorMap, bias_map: TensorMap, mask_map: TensorMap, schedule: Schedule, tickets: Tickets
) -> None:
    items, count, ticket = 0, 0, first_ticket(tickets)
    while ticket < schedule.total:
        work = key_work(schedule, call.batch, ticket, KEYS)
        sequence = open_sequence(call.batch, work.sequence)
        if work.tile * KEYS < sequence.keys:
            post(shared.board, items, work)
            start, stop = key_extent(sequence, work.tile, KEYS)
            barrier = announce(shared.keys, items, 4 * k_map.block_type.nbytes)
            for group in gl.static_range(2):
                keys = key_rows(sequence, work.head * call.heads // call.batch.group, start + 64 * group, stop)
                load(k_map, keys, barrier, shared.keys.slots.index(group))
                load(v_map, keys, barrier, shared.keys.slots.index(2 + group))
            for head in range(work.head * call.heads, (work.head + 1) * call.heads):
                walk, first_tile = _walk(call, sequence, work, head), stats_tile(call.stats, call.batch, sequence, head)
                for index in range(walk.last - walk.first):
                    step = walk.last - 1 - index
                    row, stage = step * call.stats.BLOCK, stage_of(shared.queries, count)
                    size: gl.constexpr = 2 * q_map.block_type.nbytes + call.stats.PLANES * stats_map.block_type.nbytes
                    full = announce(shared.queries, count, size)
                    load(q_map, query_rows(sequence, head, row), full, shared.queries.slots.index(stage))
                    load(dout_map, query_rows(sequence, head, row), full, shared.dout.index(stage))
                    for plane in gl.static_range(call.stats.PLANES):
                        at = plane * call.stats.plane.to(gl.int32) + (first_tile + step) * call.stats.BLOCK
                        tma_load(stats_map, [at], full, shared.stats.index(stage * call.stats.PLANES + plane))
                    send_term(shared.bias, count, bias_map, call.terms.bias, sequence, head, row, start, True)
                    send_term(shared.mask, count, mask_map, call.terms.mask, sequence, head, row, start, True)
                    count += 1
            items += 1
        ticket = next_ticket(tickets, ticket)
    close_board(shared.board, items)


@gluon.jit
def _differentiate(call: Call, shared: Shared, GROUP: gl.constexpr) -> None:
    GRADIENT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.D, 16])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.stats.BLOCK, 16])
    items, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        start, stop = key_extent(sequence, work.tile, KEYS)
        first = (work.tile * KEYS if call.batch.key_start is None else start) + 64 * GROUP
        dk, dv = gl.zeros([64, call.D], gl.float32, GRADIENT), gl.zeros([64, call.D], gl.float32, GRADIENT)
        receive(shared.keys, items)
        k, v = shared.keys.slots.index(GROUP), shared.keys.slots.index(2 + GROUP)
        kk = k.load(gl.DotOperandLayout(0, SCORES, 2)) if call.HELD > 1 else k
        vv = v.load(gl.DotOperandLayout(0, SCORES, 2)) if call.HELD > 0 else v
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk = _walk(call, sequence, work, head)
            slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
            keys = Keys(sequence, head, first, stop, walk, slope, stream)
            for index in range(walk.last - walk.first):
                dk, dv, sent = _step(call, shared, keys, kk, vv, dk, dv, walk.last - 1 - index, count, sent, GROUP)
                count += 1
        release(shared.keys, items)

        gradients = (dk * call.terms.scale, dv * keep_scale(call.terms.dropout))
        for which in gl.static_range(2):
            if call.results is None:
                reserve(shared.outbox, sent)
                tile = _outgoing_keys(shared.outbox, sent)
                tile.store(gradients[which].to(tile.dtype))
                send(shared.outbox, sent)
                sent += 2
            else:
                rows = first + gl.arange(0, 64, gl.SliceLayout(1, GRADIENT))[:, None]
                columns = gl.arange(0, call.D, gl.SliceLayout(0, GRADIENT))[None, :]
                origin, end = key_origin(call.results[which], sequence, work.head), gl.minimum(work.tile * KEYS + KEYS, sequence.keys)
                store_rows(call.results[which], origin, rows, columns, rows < end, gradients[which])
        items += 1
        work = read(shared.board, items)


@gluon.jit
def _step(
    call: Call, shared: Shared, keys: Keys, k: gl.base_value, v: gl.base_value, dk: gl.tensor, dv: gl.tensor, step: gl.tensor, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr
) -> tuple:
    """The main loop's body: one tile of queries against this warpgroup's keys."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.stats.BLOCK, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    q, dout = slot(shared.queries, count), shared.dout.index(stage_of(shared.queries, count))
    unused = gl.zeros([64, call.stats.BLOCK], gl.float32, SCORES)

    if call.HELD < 2:
        k = _resident(shared, count, GROUP)
    if call.HELD < 1:
        v = _resident(shared, count, 2 + GROUP)
    receive(shared.queries, count)
    next_products = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
    next_dp = warpgroup_mma(v, dout.permute((1, 0)), unused, use_acc=False, is_async=True)
    products = warpgroup_mma_wait(1, deps=[next_products])
    p, tanh, mask, place = _probabilities(call, shared, keys, products, step, count, GROUP)
    keep = kept(call.terms.dropout, keys.stream, place)
    p_operand = gl.convert_layout(dropped(p, call.terms.dropout, keep).to(q.dtype), OPERAND)
    if call.EARLY:
        next_dv = warpgroup_mma(p_operand, dout, dv, is_async=True)
        dp = warpgroup_mma_wait(1, deps=[next_dp])
    else:
        dp = warpgroup_mma_wait(0, deps=[next_dp])
    ds = score_gradient(p, dp, _stat(call, shared, count, DELTA, SCORES), call.terms, keep)
    ds = through_cap(through_mask(ds, call.terms, mask), call.terms, tanh).to(q.dtype)
    ds_operand = gl.convert_layout(ds, OPERAND)

    if not call.EARLY:
        next_dv = warpgroup_mma(p_operand, dout, dv, is_async=True)
    shared.ds.slots.index(2 * stage_of(shared.ds, count) + GROUP).store(ds)
    send(shared.ds, count)
    if call.ORDER == 0 and call.pieces.COUNT == 2:
        next_dq = _start_dq(call, shared, count, GROUP)
        next_dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
        dv, dq, p_operand = warpgroup_mma_wait(1, deps=[next_dv, next_dq, p_operand])
        sent = _send_dq(shared.outbox, sent, dq)
        dk, ds_operand = warpgroup_mma_wait(0, deps=[next_dk, ds_operand])
        release(shared.queries, count)
    elif call.pieces.COUNT == 2:
        next_dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
        next_dq = _start_dq(call, shared, count, GROUP)
        dv, dk, p_operand, ds_operand = warpgroup_mma_wait(2, deps=[next_dv, next_dk, p_operand, ds_operand])
        release(shared.queries, count)
        sent = _send_dq(shared.outbox, sent, warpgroup_mma_wait(0, deps=[next_dq]))
    else:
        next_dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
        dv, dk, p_operand, ds_operand = warpgroup_mma_wait(0, deps=[next_dv, next_dk, p_operand, ds_operand])
        release(shared.queries, count)
        if count % 2 == GROUP:
            dq = warpgroup_mma_wait(0, deps=[_start_dq(call, shared, count, GROUP)])
            sent = _send_dq(shared.outbox, sent, dq)
    return dk, dv, sent


@gluon.jit
def _resident(shared: Shared, count: gl.tensor, AT: gl.constexpr) -> gl.shared_memory_descriptor:
    """A tile of k or v. The added zero stops the compiler from hoisting its 8 wgmma descriptors, and then spilling them."""
    return shared.keys.slots.index(AT + (count >> 31))


@gluon.jit
def _stat(call: Call, shared: Shared, count: gl.tensor, PLANE: gl.constexpr, SCORES: gl.constexpr) -> gl.tensor:
    stats = shared.stats.index(stage_of(shared.queries, count) * call.stats.PLANES + PLANE)
    return stats.load(gl.SliceLayout(0, SCORES))[None, :]


@gluon.jit
def _probabilities(call: Call, shared: Shared, keys: Keys, products: gl.tensor, step: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> tuple:
    """From one tile's k . q to p, and what the way back to k . q needs."""
    LAYOUT: gl.constexpr = products.type.layout
    sequence, head = keys.sequence, keys.head
    queries = across(step * call.stats.BLOCK, gl.arange(0, call.stats.BLOCK, gl.SliceLayout(0, LAYOUT)))
    place = Place(queries, down(keys.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))))

    tanh = capped(products, call.terms)
    if call.terms.bias is None:
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, GROUP, LAYOUT, True)
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, bias)
    mask = 1
    if call.terms.mask is not None:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, sequence, head, place, GROUP, LAYOUT, True)
        s = masked(s, call.terms, mask)
    if at_edge(keys.walk, step):
        s = only_visible(s, call.batch, sequence, place, keys.stop)
        if call.batch.score_rows is not None:  # A term's rows past a packed sequence's end may hold anything.
            s = gl.where(queries.step < sequence.queries - queries.base, s, float("-inf"))

    rest = _stat(call, shared, count, REST, LAYOUT) if call.stats.PLANES > REST else 0.0
    p = replay(s, _stat(call, shared, count, SHIFT, LAYOUT), rest, call.terms)
    return p, tanh, mask, place if call.batch.key_start is None else Place(queries, unsplit(place.key))


@gluon.jit
def _start_dq(call: Call, shared: Shared, count: gl.tensor, GROUP: gl.constexpr) -> Any:
    """Issues ds^T k for this warpgroup's piece: over its own keys, and then over the other's once their ds is there."""
    WIDTH: gl.constexpr = call.pieces.WIDTH
    dq = gl.zeros([64, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))
    receive(shared.ds, count)
    for group in gl.static_range(2):
        ds, k = shared.ds.slots.index(2 * stage_of(shared.ds, count) + group), _resident(shared, count, group)
        if call.stats.BLOCK > 64:
            ds = ds.slice(64 * GROUP, 64, dim=1)
        if WIDTH < call.D:
            k = k.slice(WIDTH * GROUP, WIDTH, dim=1)
        dq = warpgroup_mma(ds.permute((1, 0)), k, dq, use_acc=group > 0, is_async=True)
    return dq


@gluon.jit
def _send_dq(outbox: Channel, sent: gl.tensor, dq: gl.tensor) -> gl.tensor:
    reserve(outbox, sent)
    _outgoing_piece(outbox, sent, dq.shape[1]).store(in_register_order(dq))
    send(outbox, sent)
    return sent + 2


@gluon.jit
def _write(call: Call, shared: Shared, sums_map: TensorMap, dk_map: TensorMap, dv_map: TensorMap, GROUP: gl.constexpr) -> None:
    outbox = shared.outbox
    items, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk, first_tile = _walk(call, sequence, work, head), stats_tile(call.stats, call.batch, sequence, head)
            for index in range(walk.last - walk.first):
                if call.pieces.COUNT == 2 or count % 2 == GROUP:
                    step = walk.last - 1 - index
                    piece = (first_tile + step) * call.pieces.COUNT + GROUP % call.pieces.COUNT
                    turn = 1
                    if call.pieces.turns is not None:
                        turn = key_step(sequence, call.listed, head, work.tile, KEYS)[0]
                        turn -= key_walk(sequence, call.listed, head, step * call.stats.BLOCK, call.stats.BLOCK, KEYS).first
                        await_turn(call.pieces.turns + piece, turn)
                    receive(outbox, sent)
                    if turn == 0:
                        tma_store(sums_map, [piece, 0, 0], _outgoing_piece(outbox, sent, call.pieces.WIDTH))
                    else:
                        tma_add(sums_map, [piece, 0, 0], _outgoing_piece(outbox, sent, call.pieces.WIDTH))
                    tma.store_wait(0)
                    release(outbox, sent)
                    if call.pieces.turns is not None:
                        pass_turn(call.pieces.turns + piece)
                    sent += 2
                count += 1
        if call.results is None:
            start = key_extent(sequence, work.tile, KEYS)[0] + 64 * GROUP
            rows = key_rows(sequence, work.head, start, gl.minimum(work.tile * KEYS + KEYS, sequence.keys))
            for which in gl.static_range(2):
                receive(outbox, sent)
                store(dv_map if which else dk_map, rows, _outgoing_keys(outbox, sent))
                tma.store_wait(0)
                release(outbox, sent)
                sent += 2
        items += 1
        work = read(shared.board, items)
