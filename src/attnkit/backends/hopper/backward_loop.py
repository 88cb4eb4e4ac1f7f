"""What a consumer warpgroup of the Hopper backward does with its 64 keys. `_step` is the main loop's body.

dk and dv stay in registers. The two warpgroups swap their ds through shared memory, so that each can form a piece of dq
over the keys of both. Above a head size of 128 the step is that of `backward_wide_dkdv.py`.

No product may stand in both arms of a branch: ptxas 12.8 then works out its descriptors in only one of them.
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
    outgoing_excess,
    outgoing_keys,
    outgoing_piece,
    own_keys,
    query_tile,
    walk_of,
)
from attnkit.backends.hopper.backward_scores import (
    Keys,
    Step,
    has_holes,
    open_keys,
    probabilities,
    row_stat,
    tile_survivors,
)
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
    in_pairs,
    packed,
    resident,
    result_layout,
    scaled,
    start_scores,
    start_sums,
    store_spans,
    unpacked,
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
        k_held, v_held, first = (), (), stage_of(shared.keys, work_count) * 2
        if call.HELD > 0 and (call.KEYS == 128 or GROUP == 0):
            k = shared.keys.slots.index(first + GROUP)
            k_held = held(k, call.k_spans, min(call.HELD, len(call.k_spans)), call.QUERIES)
        if call.HELD > 0 and (call.KEYS == 128 or GROUP == 1):
            v = shared.v.index(first + GROUP if call.KEYS == 128 else 0)
            v_held = held(v, call.v_spans, min(call.HELD, len(call.v_spans)), call.QUERIES)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk = walk_of(call, sequence, work, head)
            keys, holed = open_keys(call, sequence, head, start, stop, first), has_holes(call, sequence, work, head)
            for COPY in gl.static_range(call.LOOPS):
                steps, own = walk.last - walk.first, keys
                if call.LOOPS == 2:
                    steps = gl.where(keys.has_offset == COPY, steps, 0)
                    own = Keys(keys.head, start, stop, keys.mask, gl.to_tensor(COPY == 1), first)
                for index in range(steps):
                    tile, flags = query_tile(call, sequence, work, head, walk.last - 1 - index)
                    step = Step(tile, flags, at_edge(walk, walk.last - 1 - index) | holed)
                    if call.KEYS == 64 and GROUP == 0:
                        dv = dv_step(call, shared, own, k_held, dv, step, count)
                    elif call.KEYS == 64:
                        dk = dk_step(call, shared, own, v_held, dk, tile, count)
                    elif not call.PAIRED or (flags & FIRST_HALF != 0 if GROUP == 0 else flags != FIRST_HALF + PARTIAL):
                        dk, dv, sent = _step(call, shared, own, k_held, v_held, dk, dv, step, count, sent, GROUP)
                    else:
                        _skip(call, shared, count, GROUP)
                    if call.KEYS == 128 and (call.pieces.COUNT == 1 or call.PAIRED):
                        sent = _whole_dq(call, shared, own, count, sent, GROUP)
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
    step: Step,
    count: gl.tensor,
    sent: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """One tile of queries against this warpgroup's keys."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    q, dout = slot(shared.queries, count), shared.dout.index(stage_of(shared.queries, count))
    receive(shared.queries, count)
    shift = None
    if call.BANDS == 1 and call.partial.rows is None:  # Early if registers allow, as shared memory will be busy.
        shift = row_stat(call, shared, count, SHIFT)
    k = resident(shared.keys.slots, keys.slot + GROUP, count, call.BANDS)
    v = resident(shared.v, keys.slot + GROUP, count)
    next_products = start_scores(k, q, call.k_spans, k_held)
    if call.BANDS == 1:
        next_dp = start_scores(v, dout, call.v_spans, v_held)

    products = warpgroup_mma_wait(len(call.v_spans) if call.BANDS == 1 else 0, deps=[next_products])
    p, chain = probabilities(call, shared, keys, products, shift, step, count, GROUP)
    keep = tile_survivors(call, keys, step.tile)
    p_operand = gl.convert_layout(dropped(p, call.terms.dropout, keep).to(dout.dtype), OPERAND)
    if call.BANDS > 1:  # There are registers for only one fp32 tile of scores at a time.
        words = packed(p, dout.dtype)
        next_dv = start_sums(unpacked(words, dout.dtype), dout, call.owned[GROUP][1], dv)
        next_dp = start_scores(v, dout, call.v_spans, v_held)
        dv = finished(next_dv, len(call.v_spans))
        dp, words = warpgroup_mma_wait(0, deps=[next_dp, words])
        p = gl.convert_layout(unpacked(words, dout.dtype), SCORES, assert_trivial=True).to(gl.float32)
    else:
        dp = warpgroup_mma_wait(0, deps=[next_dp])
    ds = score_gradient(p, dp, row_stat(call, shared, count, DELTA), call.terms, keep)
    ds = in_pairs(modify_backward(ds, call.terms, chain), dout.dtype)
    ds_operand = gl.convert_layout(ds, OPERAND)
    if call.pieces.COUNT > 1 and not call.PAIRED:  # dq goes before dk, and is on its way out while that is summed.
        _share(call, shared, ds, count, GROUP)
        if call.BANDS == 1:
            next_dv = start_sums(p_operand, dout, call.owned[GROUP][1], dv)
        meet(FIRST_TURN + (count & 1), 256)
        next_dq = _start_dq(call, shared, keys, count, GROUP)
        next_dk = start_sums(ds_operand, q, call.owned[GROUP][0], dk)
        sent = _send_dq(call, shared, keys, count, sent, next_dq, GROUP, len(next_dk))
    else:
        next_dv = start_sums(p_operand, dout, call.owned[GROUP][1], dv)
        _share(call, shared, ds, count, GROUP)
        next_dk = start_sums(ds_operand, q, call.owned[GROUP][0], dk)
    if call.BANDS == 1:
        dv = finished(next_dv)
    dk = finished(next_dk)
    release(shared.queries, count)
    if call.pieces.COUNT == 3 and GROUP == 0:
        sent = _send_dq(call, shared, keys, count, sent, _start_dq(call, shared, keys, count, 2), 2, 0)
    return dk, dv, sent


@gluon.jit
def _skip(call: BackwardCall, shared: BackwardShared, count: gl.tensor, GROUP: gl.constexpr) -> None:
    """A step that the pattern keeps only for the other warpgroup's keys."""
    receive(shared.queries, count)
    release(shared.queries, count)
    skip_term(shared.bias, count)
    skip_term(shared.mask, count)
    _share(call, shared, gl.zeros([64, 64], shared.dout.dtype, SCORES), count, GROUP)


@gluon.jit
def _share(call: BackwardCall, shared: BackwardShared, ds: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> None:
    shared.swap.index((count & 1) * 2 + GROUP).store(ds)
    fence_async_shared()
    if call.pieces.COUNT == 1 and (count & 1) != GROUP:
        arrive(FIRST_TURN + (count & 1), 256)


@gluon.jit
def _start_dq(call: BackwardCall, shared: BackwardShared, keys: Keys, count: gl.tensor, piece: gl.base_value) -> Any:
    """Issues ds^T k for one piece's columns, over both consumers' keys."""
    WIDTH: gl.constexpr = call.pieces.WIDTH
    dq = gl.zeros([64, WIDTH], gl.float32, result_layout(WIDTH))
    for group in gl.static_range(2):
        ds, k = shared.swap.index((count & 1) * 2 + group), resident(shared.keys.slots, keys.slot + group, count)
        if call.BANDS > 1:
            k = resident(shared.keys.slots, group * call.BANDS + piece, count)
        elif call.pieces.COUNT > 1:
            k = k.slice(WIDTH * piece, WIDTH, dim=1)
        dq = warpgroup_mma(ds.permute((1, 0)), k, dq, use_acc=group > 0, is_async=True)
    return dq


@gluon.jit
def _whole_dq(
    call: BackwardCall, shared: BackwardShared, keys: Keys, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """This consumer's piece of the step's dq, with nothing else under way."""
    if call.pieces.COUNT == 2 or count & 1 == GROUP:
        meet(FIRST_TURN + (count & 1), 256)
        FIRST: gl.constexpr = GROUP if call.pieces.COUNT == 2 else 0
        sent = _send_dq(call, shared, keys, count, sent, _start_dq(call, shared, keys, count, FIRST), FIRST, 0)
    return sent


@gluon.jit
def _send_dq(
    call: BackwardCall,
    shared: BackwardShared,
    keys: Keys,
    count: gl.tensor,
    sent: gl.tensor,
    next_dq: gl.base_value,
    PIECE: gl.constexpr,
    NEWER: gl.constexpr,
) -> gl.tensor:
    """With one piece go the sums of the rows of ds, where `centring.py` needs them."""
    reserve(shared.outbox, sent)
    if call.stats.CENTRED and PIECE == call.pieces.CARRIER and keys.has_offset:
        runs = reinterpret(shared.swap, shared.swap.dtype, [16, 16, 64], shared.swap.layout)  # Of 16 keys each.
        sums = gl.zeros([64, 8], gl.float32, result_layout(8))
        for run in gl.static_range(8):
            ds = runs.index((count & 1) * 8 + run).permute((1, 0))
            sums = warpgroup_mma(ds, shared.ones.permute((1, 0)), sums, use_acc=run > 0, is_async=True)
        outgoing_excess(shared, sent).store(gl.max(warpgroup_mma_wait(0, deps=[sums]), 1))
    dq = warpgroup_mma_wait(NEWER, deps=[next_dq])
    outgoing_piece(shared.outbox, sent, call.pieces.WIDTH).store(in_register_order(dq))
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
