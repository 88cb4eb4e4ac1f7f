"""What a warpgroup of the Hopper backward does with its 64 keys. `_step` is the main loop's body.

dk and dv stay in registers. The scores are transposed, keys down and queries across, so that p and ds are operands of
the products for dv and dk just as the registers hold them. dq takes ds from shared memory.

Up to a head size of 128 each warpgroup has keys of its own, and they swap their ds. Beyond that dk and dv would not
both fit. So the two take the same keys, `_dv_step` hands p to `_dk_step`, and `wide_dq.py` sees to dq.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.hopper.board import NO_MORE, read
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
from attnkit.backends.hopper.products import (
    finished,
    resident,
    result_layout,
    scaled,
    start_scores,
    start_sums,
    store_spans,
    zeros,
)
from attnkit.backends.hopper.query_gradient import LINE, in_register_order
from attnkit.backends.hopper.staged_terms import skip_term, take_term
from attnkit.backends.hopper.transfers import key_extent
from attnkit.backends.hopper.versions import reinterpret
from attnkit.backends.passes.row_stats import DELTA, REST, SHIFT
from attnkit.backends.tiles.dropout import dropped, keep_scale, kept, open_stream
from attnkit.backends.tiles.places import Place, across, down, unsplit
from attnkit.backends.tiles.schedule import Work
from attnkit.backends.tiles.scores import (
    alibi_slope,
    capped,
    load_term,
    masked,
    only_visible,
    through_cap,
    through_mask,
    with_terms,
)
from attnkit.backends.tiles.sequences import Sequence, key_origin, open_sequence
from attnkit.backends.tiles.softmax import replay, score_gradient
from attnkit.backends.tiles.walks import Walk, at_edge, key_walk, query_walk, step_of, tile_of

SCORES = gl.constexpr(result_layout(64))


class Call(NamedTuple):
    batch: Any
    terms: Any
    alive: Any
    """The key tiles that a padding mask leaves."""
    listed: Any
    """A pattern's queries for each key tile."""
    by_query: Any
    """Either of them as the forward walks it, which gives the order of a repeatable sum."""
    stats: Any
    pieces: Any
    """None at wide heads."""
    heads: Any
    """The query heads that one tile of work covers."""
    results: Any
    """dk and dv, or None where TMA stores them."""
    k_spans: Any
    v_spans: Any
    owned: Any
    """For each warpgroup, its spans of dk and of dv."""
    KEYS: Any
    STAGES: Any
    D: Any
    OUTBOX: Any
    """Its slots."""
    SUMMED: Any
    """The programs that share a key head add to its `results`."""
    PAIRED: Any
    """Each warpgroup's keys are a block of the pattern, and a step's flags say which of them it keeps."""


class Shared(NamedTuple):
    board: Any
    keys: Any
    """One message: k for each 64 keys, then v for each."""
    queries: Any
    """q, under whose barriers `dout` and `stats` travel too."""
    dout: Any
    stats: Any
    swap: Any
    """Two steps' ds, or at wide heads p. Nobody waits for room: who has the other's next ds, or the q that takes this
    step's slot, knows that the other is done with it."""
    outbox: Any
    """From the warpgroups to their writing warps. The first has the even messages, and the second the odd."""
    bias: Any
    mask: Any


class Keys(NamedTuple):
    """What a warpgroup knows about its 64 keys and the query head at hand."""

    sequence: Any
    head: Any
    start: Any
    stop: Any
    slope: Any
    stream: Any


@gluon.jit
def own_keys(call: Call, sequence: Sequence, work: Work, GROUP: gl.constexpr) -> tuple:
    """Where a warpgroup's keys start and stop, and where its rows of dk and dv end."""
    tile = 2 * work.tile + GROUP if call.KEYS == 128 else work.tile
    start, stop = key_extent(sequence, tile, 64, call.batch.LATE_START)
    return start, stop, gl.minimum(tile * 64 + 64, sequence.keys)


@gluon.jit
def walk_of(call: Call, sequence: Sequence, work: Work, head: gl.tensor) -> Walk:
    """Every warp goes through the same steps: each head in turn, and its queries from the last to the first."""
    return query_walk(call.alive, call.listed, sequence, head, work.tile * call.KEYS, call.KEYS, 64)


@gluon.jit
def query_tile(call: Call, sequence: Sequence, work: Work, head: gl.tensor, step: gl.tensor) -> tuple:
    return tile_of(call.listed, sequence, head, work.tile * call.KEYS, step, 64)


@gluon.jit
def piece_turn(call: Call, sequence: Sequence, work: Work, head: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """How many key tiles add to this tile of dq before ours."""
    turn = 1
    if call.pieces.ORDERED:
        first = key_walk(call.by_query, sequence, head, tile * 64, 64, call.KEYS).first
        turn = step_of(call.by_query, sequence, head, tile * 64, work.tile, call.KEYS) - first
    return turn


@gluon.jit
def _has_holes(call: Call, sequence: Sequence, work: Work, head: gl.tensor) -> gl.tensor:
    """Whether a padding mask changes some of these keys' scores. Every step then counts as an edge."""
    holed = False
    if call.alive is not None:
        step = gl.minimum(step_of(call.alive, sequence, head, 0, work.tile, call.KEYS), call.alive.blocks - 1)
        holed = tile_of(call.alive, sequence, head, 0, step, call.KEYS)[1] != 0
    return holed


@gluon.jit
def differentiate(call: Call, shared: Shared, GROUP: gl.constexpr) -> None:
    items, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        start, stop, _ = own_keys(call, sequence, work, GROUP)
        dk, dv = zeros(call.owned[GROUP][0]), zeros(call.owned[GROUP][1])
        receive(shared.keys, items)
        held = ()
        if call.D <= 64:  # There are registers to spare, and shared memory's bandwidth is short.
            for which in gl.static_range(2):
                held += (shared.keys.slots.index(2 * which + GROUP).load(gl.DotOperandLayout(0, SCORES, 2)),)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk = walk_of(call, sequence, work, head)
            slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
            keys, holed = Keys(sequence, head, start, stop, slope, stream), _has_holes(call, sequence, work, head)
            for index in range(walk.last - walk.first):
                tile, flags = query_tile(call, sequence, work, head, walk.last - 1 - index)
                edge = at_edge(walk, walk.last - 1 - index) | holed
                if call.KEYS == 64 and GROUP == 0:
                    dv = _dv_step(call, shared, keys, dv, tile, edge, count)
                elif call.KEYS == 64:
                    dk = _dk_step(call, shared, keys, dk, tile, count)
                elif not call.PAIRED or (flags & (1 << GROUP)) != 0:
                    dk, dv, sent = _step(call, shared, keys, held, dk, dv, tile, edge, count, sent, GROUP)
                else:
                    sent = _skip(call, shared, count, sent, GROUP)
                count += 1
        release(shared.keys, items)
        sent = _store(call, shared, sequence, work, scaled(dk, call.terms.scale), sent, 0, GROUP)
        dv = scaled(dv, gl.to_tensor(keep_scale(call.terms.dropout)))
        sent = _store(call, shared, sequence, work, dv, sent, 1, GROUP)
        items += 1
        work = read(shared.board, items)


@gluon.jit
def _step(
    call: Call,
    shared: Shared,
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
    shift = _stat(call, shared, count, SHIFT)  # Now, since the products will keep shared memory busy.
    if len(held) == 0:
        k, v = resident(shared.keys.slots, GROUP, count), resident(shared.keys.slots, 2 + GROUP, count)
    else:
        k, v = held
    next_products, next_dp = start_scores(k, q, call.k_spans), start_scores(v, dout, call.v_spans)
    products = warpgroup_mma_wait(len(call.v_spans), deps=[next_products])
    p, tanh, mask = _probabilities(call, shared, keys, products, shift, tile, edge, count, GROUP)
    keep = _kept(call, keys, tile)
    p_operand = gl.convert_layout(dropped(p, call.terms.dropout, keep).to(q.dtype), OPERAND)
    dp = warpgroup_mma_wait(0, deps=[next_dp])
    ds = score_gradient(p, dp, _stat(call, shared, count, DELTA), call.terms, keep)
    ds = through_cap(through_mask(ds, call.terms, mask), call.terms, tanh).to(q.dtype)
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
def _dv_step(
    call: Call, shared: Shared, keys: Keys, dv: gl.tuple, tile: gl.tensor, edge: gl.tensor, count: gl.tensor
) -> tuple:
    """The first warpgroup's half of a step, at wide heads. What it hands over is the factor that turns dp into ds."""
    stage = stage_of(shared.queries, count)
    q, dout = slot(shared.queries, count), shared.dout.index(stage)
    receive(shared.queries, count)
    shift = _stat(call, shared, count, SHIFT)
    products = warpgroup_mma_wait(0, deps=[start_scores(resident(shared.keys.slots, 0, count), q, call.k_spans)])
    p, tanh, mask = _probabilities(call, shared, keys, products, shift, tile, edge, count, 0)
    weights = dropped(p, call.terms.dropout, _kept(call, keys, tile)).to(q.dtype)
    next_dv = start_sums(weights, dout, call.owned[0][1], dv)
    shared.swap.index(stage).store(through_cap(through_mask(p, call.terms, mask), call.terms, tanh))
    arrive(FIRST_TURN + stage, 256)
    dv = finished(next_dv)
    release(shared.queries, count)
    return dv


@gluon.jit
def _dk_step(call: Call, shared: Shared, keys: Keys, dk: gl.tuple, tile: gl.tensor, count: gl.tensor) -> tuple:
    """The second warpgroup's half."""
    stage = stage_of(shared.queries, count)
    q, dout = slot(shared.queries, count), shared.dout.index(stage)
    receive(shared.queries, count)
    delta = _stat(call, shared, count, DELTA)
    dp = warpgroup_mma_wait(0, deps=[start_scores(resident(shared.keys.slots, 1, count), dout, call.v_spans)])
    meet(FIRST_TURN + stage, 256)
    ds = score_gradient(shared.swap.index(stage).load(SCORES), dp, delta, call.terms, _kept(call, keys, tile))
    dk = finished(start_sums(ds.to(q.dtype), q, call.owned[1][0], dk))
    release(shared.queries, count)
    return dk


@gluon.jit
def _skip(call: Call, shared: Shared, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """A step that the pattern keeps only for the other warpgroup's keys."""
    receive(shared.queries, count)
    release(shared.queries, count)
    skip_term(shared.bias, count)
    skip_term(shared.mask, count)
    _share(call, shared, gl.zeros([64, 64], shared.dout.dtype, SCORES), count, GROUP)
    return _whole_dq(call, shared, count, sent, GROUP)


@gluon.jit
def _stat(call: Call, shared: Shared, count: gl.tensor, PLANE: gl.constexpr) -> gl.tensor:
    stats = shared.stats.index(stage_of(shared.queries, count) * call.stats.PLANES + PLANE)
    return reinterpret(stats, gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0])).load(gl.SliceLayout(0, SCORES))[
        None, :
    ]


@gluon.jit
def _probabilities(
    call: Call,
    shared: Shared,
    keys: Keys,
    products: gl.tensor,
    shift: gl.tensor,
    tile: gl.tensor,
    edge: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's k . q to p, and what the way back to k . q needs."""
    sequence, head, place = keys.sequence, keys.head, _place(keys, tile)
    tanh = capped(products, call.terms)
    if call.terms.bias is None:
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, True, GROUP, True)
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, bias)
    mask = 1
    if call.terms.mask is not None and call.alive is None:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, sequence, head, place, True, GROUP, True)
        s = masked(s, call.terms, mask)
    if edge:
        if call.alive is not None:
            s = masked(s, call.terms, load_term(call.terms.mask, call.batch, sequence, head, place, True))
        s = only_visible(s, call.batch, sequence, place, keys.stop)
        if call.batch.score_rows is not None:  # A term's rows past a packed sequence's end may hold anything.
            s = gl.where(place.query.step < sequence.queries - place.query.base, s, float("-inf"))

    rest = _stat(call, shared, count, REST) if call.stats.PLANES > REST else 0.0
    return replay(s, shift, rest, call.terms), tanh, mask


@gluon.jit
def _place(keys: Keys, tile: gl.tensor) -> Place:
    queries = across(tile * 64, gl.arange(0, 64, gl.SliceLayout(0, SCORES)))
    return Place(queries, down(keys.start, gl.arange(0, 64, gl.SliceLayout(1, SCORES))))


@gluon.jit
def _kept(call: Call, keys: Keys, tile: gl.tensor) -> gl.tensor:
    place = _place(keys, tile)
    return kept(
        call.terms.dropout, keys.stream, Place(place.query, unsplit(place.key)) if call.batch.LATE_START else place
    )


@gluon.jit
def _share(call: Call, shared: Shared, ds: gl.tensor, count: gl.tensor, GROUP: gl.constexpr) -> None:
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
def _start_dq(call: Call, shared: Shared, count: gl.tensor, GROUP: gl.constexpr) -> Any:
    """This warpgroup's piece, over both warpgroups' keys."""
    meet(FIRST_TURN + (count & 1), 256)
    at = (count & 1) * 2
    dq = _start_piece(shared.swap.index(at), resident(shared.keys.slots, 0, count), None, GROUP, call.pieces.WIDTH)
    return _start_piece(shared.swap.index(at + 1), resident(shared.keys.slots, 1, count), dq, GROUP, call.pieces.WIDTH)


@gluon.jit
def _whole_dq(call: Call, shared: Shared, count: gl.tensor, sent: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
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
def outgoing_keys(outbox: Channel, sent: gl.tensor) -> gl.shared_memory_descriptor:
    return outbox.slots.index(stage_of(outbox, sent) * (outbox.slots.shape[0] // outbox.free.shape[0]))


@gluon.jit
def outgoing_piece(outbox: Channel, sent: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [outbox.free.shape[0], 64 * WIDTH // LINE, LINE]
    return reinterpret(outbox.slots, gl.float32, SHAPE, gl.NVMMASharedLayout(0, 32)).index(stage_of(outbox, sent))


@gluon.jit
def _store(
    call: Call,
    shared: Shared,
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
