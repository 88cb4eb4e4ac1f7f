"""What a consumer warpgroup of the Hopper backward does with its 64 keys. `_step` is the main loop's body.

dk and dv stay in registers. The two warpgroups swap their ds through shared memory, so that each can form a piece of dq
over the keys of both. Above a head size of 128 the step is that of `backward_wide_dkdv.py`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.common.block_ranges import FIRST_HALF, PARTIAL, at_edge
from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import modify_backward
from attnkit.backends.common.sequences import Sequence, key_origin, open_sequence
from attnkit.backends.common.softmax import score_gradient
from attnkit.backends.hopper.backward_dq_sum import in_register_order
from attnkit.backends.hopper.backward_producer import (
    BackwardCall,
    BackwardShared,
    outgoing_keys,
    outgoing_piece,
    own_keys,
    query_tile,
    walk_of,
)
from attnkit.backends.hopper.backward_scores import Keys, has_holes, open_keys, probabilities, row_stat, tile_survivors
from attnkit.backends.hopper.backward_wide_dkdv import dk_step, dv_step
from attnkit.backends.hopper.channels import (
    FIRST_TURN,
    arrive,
    meet,
    receive,
    release,
    reserve,
    send,
    slot,
    stage_of,
)
from attnkit.backends.hopper.staged_terms import skip_term
from attnkit.backends.hopper.versions import reinterpret
from attnkit.backends.hopper.wgmma import (
    finished,
    held,
    resident,
    result_layout,
    scaled,
    start_scores,
    start_sums,
    store_spans,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, read
from attnkit.backends.side_kernels.row_stats import DELTA, SHIFT

SCORES = gl.constexpr(result_layout(64))


@gluon.jit
def differentiate(call: BackwardCall, shared: BackwardShared, GROUP: gl.constexpr) -> None:
    work_count, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        start, stop, _ = own_keys(call, sequence, work, GROUP)
        dk, dv = zeros(call.owned[GROUP][0]), zeros(call.owned[GROUP][1])
        receive(shared.keys, work_count)
        k_held, v_held = (), ()
        if call.KEYS == 128 or GROUP == 0:
            k_held = held(shared.keys.slots.index(GROUP), call.k_spans, min(call.HELD, len(call.k_spans)), call.QUERIES)
        if call.KEYS == 128 or GROUP == 1:
            v = shared.keys.slots.index(2 + GROUP if call.KEYS == 128 else 1)
            v_held = held(v, call.v_spans, min(call.HELD, len(call.v_spans)), call.QUERIES)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk = walk_of(call, sequence, work, head)
            keys, holed = open_keys(call, sequence, head, start, stop), has_holes(call, sequence, work, head)
            for index in range(walk.last - walk.first):
                tile, flags = query_tile(call, sequence, work, head, walk.last - 1 - index)
                edge = at_edge(walk, walk.last - 1 - index) | holed
                if call.KEYS == 64 and GROUP == 0:
                    dv = dv_step(call, shared, keys, k_held, dv, tile, edge, count)
                elif call.KEYS == 64:
                    dk = dk_step(call, shared, keys, v_held, dk, tile, count)
                elif not call.PAIRED or (flags & FIRST_HALF != 0 if GROUP == 0 else flags != FIRST_HALF + PARTIAL):
                    dk, dv, sent = _step(call, shared, keys, k_held, v_held, dk, dv, tile, edge, count, sent, GROUP)
                else:
                    sent = _skip(call, shared, count, sent, GROUP)
                count += 1
        release(shared.keys, work_count)
        is_sound = gl.to_tensor(sequence_verdict(call.batch, sequence))
        sent = _store(call, shared, sequence, work, scaled(dk, call.terms.scale * is_sound), sent, 0, GROUP)
        dv = scaled(dv, keep_scale(call.terms.dropout) * is_sound)
        sent = _store(call, shared, sequence, work, dv, sent, 1, GROUP)
        work_count += 1
        work = read(shared.queue, work_count)


@gluon.jit
def _step(
    call: BackwardCall,
    shared: BackwardShared,
    keys: Keys,
    k_held: gl.tuple,
    v_held: gl.tuple,
    dk: gl.tuple,
    dv: gl.tuple,
    tile: gl.tensor,
    edge: gl.tensor,
    count: gl.tensor,
    sent: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """One tile of queries against this warpgroup's keys."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    q, dout = slot(shared.queries, count), shared.dout.index(stage_of(shared.queries, count))
    receive(shared.queries, count)
    shift = row_stat(call, shared, count, SHIFT)  # Now, since the products will keep shared memory busy.
    k, v = resident(shared.keys.slots, GROUP, count), resident(shared.keys.slots, 2 + GROUP, count)
    next_products, next_dp = start_scores(k, q, call.k_spans, k_held), start_scores(v, dout, call.v_spans, v_held)
    products = warpgroup_mma_wait(len(call.v_spans), deps=[next_products])
    p, chain = probabilities(call, shared, keys, products, shift, tile, edge, count, GROUP)
    keep = tile_survivors(call, keys, tile)
    p_operand = gl.convert_layout(dropped(p, call.terms.dropout, keep).to(q.dtype), OPERAND)
    dp = warpgroup_mma_wait(0, deps=[next_dp])
    ds = score_gradient(p, dp, row_stat(call, shared, count, DELTA), call.terms, keep)
    ds = modify_backward(ds, call.terms, chain).to(q.dtype)
    ds_operand = gl.convert_layout(ds, OPERAND)

    if call.pieces.COUNT == 2:  # dq goes before dk, and is on its way out while that is summed.
        _share(call, shared, ds, count, GROUP)
        next_dv = start_sums(p_operand, dout, call.owned[GROUP][1], dv)
        next_dq = _start_dq(call, shared, count, GROUP)
        next_dk = start_sums(ds_operand, q, call.owned[GROUP][0], dk)
        sent = _send_dq(shared, sent, finished(next_dq, len(next_dk)))
    else:
        next_dv = start_sums(p_operand, dout, call.owned[GROUP][1], dv)
        _share(call, shared, ds, count, GROUP)
        next_dk = start_sums(ds_operand, q, call.owned[GROUP][0], dk)
    dv, dk = finished(next_dv), finished(next_dk)
    release(shared.queries, count)
    if call.pieces.COUNT == 1:
        sent = _whole_dq(call, shared, count, sent, GROUP)
    return dk, dv, sent


@gluon.jit
def _skip(
    call: BackwardCall, shared: BackwardShared, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A step that the pattern keeps only for the other warpgroup's keys."""
    receive(shared.queries, count)
    release(shared.queries, count)
    skip_term(shared.bias, count)
    skip_term(shared.mask, count)
    _share(call, shared, gl.zeros([64, 64], shared.dout.dtype, SCORES), count, GROUP)
    return _whole_dq(call, shared, count, sent, GROUP)


@gluon.jit
def _share(call: BackwardCall, shared: BackwardShared, ds: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> None:
    shared.swap.index((count & 1) * 2 + GROUP).store(ds)
    fence_async_shared()
    if call.pieces.COUNT == 1 and (count & 1) != GROUP:
        arrive(FIRST_TURN + (count & 1), 256)


@gluon.jit
def _start_piece(
    ds: gl.shared_memory_descriptor,
    k: gl.shared_memory_descriptor,
    dq: gl.base_value,
    PIECE: gl.constexpr,
    WIDTH: gl.constexpr,
) -> Any:
    """Issues dq + ds^T k for one piece's columns. dq may be None."""
    total = gl.zeros([64, WIDTH], gl.float32, result_layout(WIDTH)) if dq is None else dq
    right = k if WIDTH == k.shape[1] else k.slice(WIDTH * PIECE, WIDTH, dim=1)
    return warpgroup_mma(ds.permute((1, 0)), right, total, use_acc=dq is not None, is_async=True)


@gluon.jit
def _start_dq(call: BackwardCall, shared: BackwardShared, count: gl.tensor, GROUP: gl.constexpr) -> tuple:
    """This warpgroup's piece, over both warpgroups' keys; and with the first piece, the sums of the rows of ds."""
    meet(FIRST_TURN + (count & 1), 256)
    at = (count & 1) * 2
    dq = _start_piece(shared.swap.index(at), resident(shared.keys.slots, 0, count), None, GROUP, call.pieces.WIDTH)
    started = (
        _start_piece(shared.swap.index(at + 1), resident(shared.keys.slots, 1, count), dq, GROUP, call.pieces.WIDTH),
    )
    if call.stats.CENTRED and GROUP % call.pieces.COUNT == 0:
        runs = reinterpret(shared.swap, shared.swap.dtype, [16, 16, 64], shared.swap.layout)  # Of 16 keys each.
        excess = gl.zeros([64, 8], gl.float32, result_layout(8))
        for run in gl.static_range(8):
            ds = runs.index(4 * at + run).permute((1, 0))
            excess = warpgroup_mma(ds, shared.ones.permute((1, 0)), excess, use_acc=run > 0, is_async=True)
        started += (excess,)
    return started


@gluon.jit
def _whole_dq(
    call: BackwardCall, shared: BackwardShared, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """Where dq is one piece, the warpgroups take every other step's."""
    if call.pieces.COUNT == 2 or (count & 1) == GROUP:
        sent = _send_dq(shared, sent, finished(_start_dq(call, shared, count, GROUP)))
    return sent


@gluon.jit
def _send_dq(shared: BackwardShared, sent: gl.tensor, results: gl.tuple) -> gl.tensor:
    reserve(shared.outbox, sent)
    dq = results[0]
    WIDTH: gl.constexpr = dq.shape[1]
    outgoing_piece(shared.outbox, sent, WIDTH).store(in_register_order(dq))
    if len(results) > 1:
        shared.excess.index(stage_of(shared.outbox, sent)).store(gl.max(results[1], 1))
    send(shared.outbox, sent)
    return sent + 2


@gluon.jit
def _store(
    call: BackwardCall,
    shared: BackwardShared,
    sequence: Sequence,
    work: Work,
    gradient: gl.tuple,
    sent: gl.tensor,
    WHICH: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """dk, or dv if WHICH is 1."""
    if call.results is None:
        reserve(shared.outbox, sent)
        tile = outgoing_keys(shared.outbox, sent)
        for at in gl.static_range(len(gradient)):
            x = gradient[at].to(tile.dtype)
            tile.slice(call.owned[GROUP][WHICH][at][0], x.shape[1], dim=1).store(x)
        send(shared.outbox, sent)
        sent += 2
    else:
        start, _, end = own_keys(call, sequence, work, GROUP)
        head = work.head * call.heads // call.batch.group if call.SUMMED else work.head
        origin = key_origin(call.results[WHICH], sequence, head)
        store_spans(call.results[WHICH], origin, start, end, gradient, call.owned[GROUP][WHICH], call.SUMMED)
    return sent
