"""A program that owns keys: a producer warp streams the queries past two consumers, and two more store results."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.block_ranges import TileList, Walk, key_walk, query_walk, step_of, tile_of
from attnkit.backends.common.partial_tiles import PartialTiles
from attnkit.backends.common.schedule import Schedule, Work, key_work
from attnkit.backends.common.scores import Terms
from attnkit.backends.common.sequences import Batch, Sequence, open_sequence
from attnkit.backends.common.strided import Strided
from attnkit.backends.hopper.backward_dq_sum import LINE, Pieces, advance_counter, await_counter, claim, is_stored
from attnkit.backends.hopper.channels import Channel, announce, bands, drain, receive, release, slot, stage_of
from attnkit.backends.hopper.staged_terms import send_term
from attnkit.backends.hopper.tensor_maps import key_extent, key_rows, load, load_tile, query_rows, store
from attnkit.backends.hopper.versions import reinterpret, tma_add, tma_load, tma_store
from attnkit.backends.hopper.wgmma import Spans
from attnkit.backends.hopper.work_queue import NO_MORE, TileCounter, close_queue, first_index, next_index, post, read
from attnkit.backends.side_kernels.row_stats import RowStats, has_offset, stats_tile


class BackwardCall(NamedTuple):
    batch: Batch
    terms: Terms
    alive: TileList | None
    """The key tiles that a padding mask leaves."""
    listed: TileList | None
    """A pattern's queries for each key tile."""
    by_query: TileList | None
    """Either of them as the forward walks it, which gives the order of a repeatable sum."""
    partial: PartialTiles
    stats: RowStats
    pieces: Pieces | None
    """None at wide heads."""
    heads: int
    """The query heads that one tile of work covers."""
    results: tuple[Strided, ...] | None
    """dk and dv, or None where TMA stores them."""
    k_spans: Spans
    v_spans: Spans
    owned: tuple[tuple[Spans, Spans], ...]
    """For each warpgroup, its spans of dk and of dv."""
    KEYS: gl.constexpr
    QUERIES: gl.constexpr
    """In each step."""
    HELD: gl.constexpr
    """The spans of k, and of v, that are kept in registers."""
    STAGES: gl.constexpr
    KEY_STAGES: gl.constexpr
    BANDS: gl.constexpr
    """Of q and k."""
    OUTBOX: gl.constexpr
    """Its slots."""
    LOOPS: gl.constexpr
    """With 2, heads whose keys show an offset have a copy of the main loop to themselves."""
    SUMMED: gl.constexpr
    """The programs that share a key head add to its `results`."""
    PAIRED: gl.constexpr
    """Each warpgroup's keys are a block of the pattern, and a step's flags say which of them it keeps."""


class BackwardShared(NamedTuple):
    queue: Channel
    keys: Channel
    """A message is k for each 64 keys of a tile. `v` travels with it."""
    v: gl.shared_memory_descriptor
    queries: Channel
    """q, under whose barriers `dout` and `stats` travel too."""
    dout: gl.shared_memory_descriptor
    stats: gl.shared_memory_descriptor
    swap: gl.shared_memory_descriptor
    """Two steps' ds, or at wide heads p. Nobody waits for room: who has the other's next ds, or the q that takes this
    step's slot, knows that the other is done with it."""
    outbox: Channel
    """From the warpgroups to their writing warps. The first has the even messages, and the second the odd."""
    ones: gl.shared_memory_descriptor
    """(8, 16). A product with it sums each row of ds, for `centring.py`."""
    excess: gl.shared_memory_descriptor
    """Those sums, 64 for each slot of the outbox that the piece of dq which carries them may take."""
    bias: Channel
    mask: Channel


class BackwardMaps(NamedTuple):
    q: TensorMap | None
    dout: TensorMap | None
    k: TensorMap | None
    v: TensorMap | None
    stats: TensorMap | None
    bias: TensorMap | None
    mask: TensorMap | None
    sums: TensorMap | None
    dk: TensorMap | None
    dv: TensorMap | None


@gluon.jit
def own_keys(call: BackwardCall, sequence: Sequence, work: Work, GROUP: gl.constexpr) -> tuple:
    """Where a warpgroup's keys start and stop, and where its rows of dk and dv end."""
    tile = 2 * work.tile + GROUP if call.KEYS == 128 else work.tile
    start, stop = key_extent(sequence, tile, 64, call.batch.LATE_START)
    return start, stop, gl.minimum(tile * 64 + 64, sequence.keys)


@gluon.jit
def walk_of(call: BackwardCall, sequence: Sequence, work: Work, head: gl.tensor) -> Walk:
    """Every warp goes through the same steps: each head in rank, and its queries from the last to the first."""
    return query_walk(call.alive, call.listed, sequence, head, work.tile * call.KEYS, call.KEYS, call.QUERIES)


@gluon.jit
def query_tile(call: BackwardCall, sequence: Sequence, work: Work, head: gl.tensor, step: gl.tensor) -> tuple:
    return tile_of(call.listed, sequence, head, work.tile * call.KEYS, step, call.QUERIES)


@gluon.jit
def stats_slot(
    call: BackwardCall, shared: BackwardShared, stage: gl.tensor, FIELD: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Each starts on 256 bytes, as TMA needs 128."""
    return shared.stats.index((stage * call.stats.FIELDS + FIELD) * (64 // call.QUERIES))


@gluon.jit
def outgoing_keys(outbox: Channel, sent: gl.tensor) -> gl.shared_memory_descriptor:
    return outbox.slots.index(stage_of(outbox, sent) * (outbox.slots.shape[0] // outbox.free.shape[0]))


@gluon.jit
def outgoing_excess(shared: BackwardShared, sent: gl.tensor) -> gl.shared_memory_descriptor:
    return shared.excess.index(stage_of(shared.outbox, sent) // (shared.outbox.free.shape[0] // shared.excess.shape[0]))


@gluon.jit
def outgoing_piece(outbox: Channel, sent: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [outbox.free.shape[0], 64 * WIDTH // LINE, LINE]
    return reinterpret(outbox.slots, gl.float32, SHAPE, gl.NVMMASharedLayout(0, 32)).index(stage_of(outbox, sent))


@gluon.jit
def produce(
    call: BackwardCall, shared: BackwardShared, maps: BackwardMaps, schedule: Schedule, counter: TileCounter
) -> None:
    SETS: gl.constexpr = call.KEYS // 64
    work_count, count, tile_index = 0, 0, first_index(counter, schedule.total)
    while tile_index < schedule.total:
        work = key_work(schedule, call.batch, tile_index, call.KEYS)
        sequence = open_sequence(call.batch, work.sequence)
        if work.tile * call.KEYS < sequence.keys:
            post(shared.queue, work_count, work)
            barrier = announce(
                shared.keys, work_count, SETS * (call.BANDS * maps.k.block_type.nbytes + maps.v.block_type.nbytes)
            )
            for group in gl.static_range(SETS):
                start, stop, _ = own_keys(call, sequence, work, group)
                keys = key_rows(sequence, work.head * call.heads // call.batch.group, start, stop)
                own = stage_of(shared.keys, work_count) * SETS + group
                load_tile(maps.k, keys, barrier, bands(shared.keys.slots, own, call.BANDS))
                load(maps.v, keys, 0, barrier, shared.v.index(own))
            for head in range(work.head * call.heads, (work.head + 1) * call.heads):
                walk, first_tile = (
                    walk_of(call, sequence, work, head),
                    stats_tile(call.stats, call.batch, sequence, head),
                )
                for index in range(walk.last - walk.first):
                    tile = query_tile(call, sequence, work, head, walk.last - 1 - index)[0]
                    row, key, stage = tile * call.QUERIES, work.tile * call.KEYS, stage_of(shared.queries, count)
                    SIZE: gl.constexpr = (
                        call.BANDS * maps.q.block_type.nbytes
                        + maps.dout.block_type.nbytes
                        + call.stats.FIELDS * maps.stats.block_type.nbytes
                    )
                    full = announce(shared.queries, count, SIZE)
                    load_tile(maps.q, query_rows(sequence, head, row), full, slot(shared.queries, count))
                    load(maps.dout, query_rows(sequence, head, row), 0, full, shared.dout.index(stage))
                    for field in gl.static_range(call.stats.FIELDS):
                        at = (field * (call.stats.stride // 64).to(gl.int32) + first_tile) * (64 // call.QUERIES) + tile
                        tma_load(maps.stats, [at, 0], full, stats_slot(call, shared, stage, field))
                    send_term(shared.bias, count, maps.bias, call.terms.bias, sequence, head, row, key, True)
                    send_term(shared.mask, count, maps.mask, call.terms.mask, sequence, head, row, key, True)
                    count += 1
            work_count += 1
        tile_index = next_index(counter, schedule.total)
    close_queue(shared.queue, work_count)
    drain(shared.queries, count)


@gluon.jit
def write_results(call: BackwardCall, shared: BackwardShared, maps: BackwardMaps, GROUP: gl.constexpr) -> None:
    """Follows one warpgroup's steps, and sends its pieces of dq, and then its dk and dv, to global memory."""
    outbox = shared.outbox
    work_count, count, sent = 0, 0, gl.to_tensor(GROUP)
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        sequence = open_sequence(call.batch, work.sequence)
        for head in range(work.head * call.heads, (work.head + 1) * call.heads):
            walk, first_tile = walk_of(call, sequence, work, head), stats_tile(call.stats, call.batch, sequence, head)
            offset = call.stats.CENTRED and has_offset(call.stats, call.batch, sequence, head)
            for index in range(walk.last - walk.first):
                tile = query_tile(call, sequence, work, head, walk.last - 1 - index)[0]
                if call.pieces.COUNT > 1 or count & 1 == GROUP:  # As in `_whole_dq`.
                    rank = _piece_rank(call, sequence, work, head, tile)
                    sent = _write_pieces(call, shared, sent, maps.sums, first_tile + tile, rank, offset, GROUP)
                count += 1
        if call.results is None:
            start, _, end = own_keys(call, sequence, work, GROUP)
            for which in gl.static_range(2):
                receive(outbox, sent)
                fence_async_shared()
                keys = key_rows(sequence, work.head, start, end)
                store(maps.dv if which else maps.dk, keys, 0, outgoing_keys(outbox, sent))
                tma.store_wait(0)
                release(outbox, sent)
                sent += 2
        work_count += 1
        work = read(shared.queue, work_count)


@gluon.jit
def _piece_rank(call: BackwardCall, sequence: Sequence, work: Work, head: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """How many key tiles add to this tile of dq before ours."""
    rank = 1
    if call.pieces.ORDERED:
        first = key_walk(call.by_query, sequence, head, tile * 64, 64, call.KEYS).first
        rank = step_of(call.by_query, sequence, head, tile * 64, work.tile, call.KEYS) - first
    return rank


@gluon.jit
def _write_pieces(
    call: BackwardCall,
    shared: BackwardShared,
    sent: gl.tensor,
    sums_map: TensorMap,
    tile: gl.tensor,
    rank: gl.tensor,
    offset: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """One warpgroup's, of one step."""
    FIRST: gl.constexpr = GROUP if call.pieces.COUNT > 1 else 0
    piece = tile * call.pieces.COUNT + FIRST
    if call.pieces.ORDERED:
        await_counter(call.pieces, piece, rank)
    first = rank == 0 if call.pieces.ORDERED else ~is_stored(call.pieces, piece)
    receive(shared.outbox, sent)
    if not call.pieces.ORDERED and first:  # Not until it is at hand, or those who wait for it could be holding it up.
        first = claim(call.pieces, piece)
    for at in gl.static_range(0, call.pieces.COUNT - FIRST, 2):
        if at > 0:
            receive(shared.outbox, sent)
        fence_async_shared()
        if first:
            tma_store(sums_map, [piece + at, 0, 0], outgoing_piece(shared.outbox, sent, call.pieces.WIDTH))
        else:
            tma_add(sums_map, [piece + at, 0, 0], outgoing_piece(shared.outbox, sent, call.pieces.WIDTH))
        if call.stats.CENTRED and FIRST + at == call.pieces.CARRIER and offset:
            LANES: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
            rows = call.stats.excess + tile.to(gl.int64) * 64 + gl.arange(0, 64, LANES)
            gl.atomic_add(rows, outgoing_excess(shared, sent).load(LANES), sem="relaxed")
        tma.store_wait(0)
        release(shared.outbox, sent)
        sent += 2
    if call.pieces.ORDERED or first:
        advance_counter(call.pieces, piece)
    return sent
