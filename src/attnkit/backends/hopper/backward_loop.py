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
from attnkit.backends.hopper.backward_scores import (
    SCORES,
    Keys,
    has_holes,
    open_keys,
    probabilities,
    row_stat,
    tile_survivors,
)
from attnkit.backends.hopper.backward_wide_dkdv import dk_step, dv_step
from attnkit.backends.hopper.channels import (
    FIRST_TURN,
    Channel,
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
from attnkit.backends.hopper.wgmma import (
    finished,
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


@gluon.jit
def differentiate(call: BackwardCall, shared: BackwardShared, GROUP: gl.constexpr) -> None:
    work_count, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        start, stop, _ = own_keys(call, sequence, work, GROUP)
        dk, dv = zeros(call.owned[GROUP][0]), zeros(call.owned[GROUP][1])
        receive(shared.keys, work_count)
        held = ()
        if call.D <= 64:  # There are registers to spare, and shared memory's bandwidth is short.
            for which in gl.static_range(2):
                held += (shared.keys.slots.index(2 * which + GROUP).load(gl.DotOperandLayout(0, SCORES, 2)),)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk = walk_of(call, sequence, work, head)
            keys, holed = open_keys(call, sequence, head, start, stop), has_holes(call, sequence, work, head)
            for index in range(walk.last - walk.first):
                tile, flags = query_tile(call, sequence, work, head, walk.last - 1 - index)
                edge = at_edge(walk, walk.last - 1 - index) | holed
                if call.KEYS == 64 and GROUP == 0:
                    dv = dv_step(call, shared, keys, dv, tile, edge, count)
                elif call.KEYS == 64:
                    dk = dk_step(call, shared, keys, dk, tile, count)
                elif not call.PAIRED or (flags & FIRST_HALF != 0 if GROUP == 0 else flags != FIRST_HALF + PARTIAL):
                    dk, dv, sent = _step(call, shared, keys, held, dk, dv, tile, edge, count, sent, GROUP)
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
    held: gl.tuple,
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
    if len(held) == 0:
        k, v = resident(shared.keys.slots, GROUP, count), resident(shared.keys.slots, 2 + GROUP, count)
    else:
        k, v = held
    next_products, next_dp = start_scores(k, q, call.k_spans), start_scores(v, dout, call.v_spans)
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
        sent = _send_dq(shared.outbox, sent, warpgroup_mma_wait(len(next_dk), deps=[next_dq]))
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
def _start_dq(call: BackwardCall, shared: BackwardShared, count: gl.tensor, GROUP: gl.constexpr) -> Any:
    """This warpgroup's piece, over both warpgroups' keys."""
    meet(FIRST_TURN + (count & 1), 256)
    at = (count & 1) * 2
    dq = _start_piece(shared.swap.index(at), resident(shared.keys.slots, 0, count), None, GROUP, call.pieces.WIDTH)
    return _start_piece(shared.swap.index(at + 1), resident(shared.keys.slots, 1, count), dq, GROUP, call.pieces.WIDTH)


@gluon.jit
def _whole_dq(
    call: BackwardCall, shared: BackwardShared, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """Where dq is one piece, the warpgroups take every other step's."""
    if call.pieces.COUNT == 2 or (count & 1) == GROUP:
        sent = _send_dq(shared.outbox, sent, warpgroup_mma_wait(0, deps=[_start_dq(call, shared, count, GROUP)]))
    return sent


@gluon.jit
def _send_dq(outbox: Channel, sent: gl.tensor, dq: gl.tensor) -> gl.tensor:
    reserve(outbox, sent)
    outgoing_piece(outbox, sent, dq.shape[1]).store(in_register_order(dq))
    send(outbox, sent)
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
