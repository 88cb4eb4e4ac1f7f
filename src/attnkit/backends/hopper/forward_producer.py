"""A program that owns queries: a producer warp streams k and v, by TMA, past up to three consumer warpgroups.

The forward is such a program, and so is the kernel for dq at wide heads.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.block_ranges import TileList, Walk, key_walk, tile_of
from attnkit.backends.common.pages import Pages, locate, pages_of, without_padding
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.schedule import Schedule, Work, query_work, schedule_of
from attnkit.backends.common.scores import Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, clamp, open_sequence
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import Channel, drain
from attnkit.backends.hopper.page_runs import page_run, run_of
from attnkit.backends.hopper.staged_terms import send_term
from attnkit.backends.hopper.tensor_maps import key_extent, key_rows, load_into, query_rows
from attnkit.backends.hopper.tuning import ForwardTiles
from attnkit.backends.hopper.wgmma import Spans, constant, spans_of, tile_width
from attnkit.backends.hopper.work_queue import (
    LAG,
    NOBODY,
    TileCounter,
    close_queue,
    first_index,
    next_index,
    post,
    requests,
    tile_counter,
    work_of,
)
from attnkit.backends.side_kernels.longest_first import longest_first
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.problem import Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import least


class ForwardCall(NamedTuple):
    batch: Batch
    terms: Terms
    listed: TileList | None
    partial: PartialTiles
    pages: Pages | None
    scales: fp8.Scales | None
    """None but in FP8."""
    k_spans: Spans
    v_spans: Spans
    GROUPS: gl.constexpr
    PING_PONG: gl.constexpr
    """How many of them take turns."""
    KEYS: gl.constexpr
    SLICES: gl.constexpr
    """A tile of keys is made of this many steps of the walk, which need not lie side by side."""
    RUN: gl.constexpr
    """The keys in one copy from a page, or 0 without pages."""
    STAGES: gl.constexpr
    D: gl.constexpr
    DV: gl.constexpr
    HELD: gl.constexpr
    """The spans of q that are kept in registers."""
    FIXED: gl.constexpr
    """The softmax has a fixed reference, and the consumers may ask for a tile again."""
    REGISTERS: gl.constexpr
    """For each thread of a consumer."""
    PRODUCER_REGISTERS: gl.constexpr


class ForwardShared(NamedTuple):
    queue: Channel
    requests: gl.shared_memory_descriptor
    q: Channel
    """Its messages go to the warpgroups in turn, so each has a slot of its own."""
    dout: Channel
    """Likewise. Empty in the forward."""
    k: Channel
    v: Channel
    bias: Channel
    mask: Channel


class ForwardMaps(NamedTuple):
    q: TensorMap | None
    dout: TensorMap | None
    k: TensorMap | None
    v: TensorMap | None
    bias: TensorMap | None
    mask: TensorMap | None


def launch_persistent(
    plan: Plan, problem: Problem, tiles: ForwardTiles, kernel: Any, *arguments: Any, scales: fp8.Scales | None = None
) -> None:
    """`kernel` takes `arguments`, and then a `ForwardCall`, a `Schedule` and `TileCounter`."""
    widths = tile_width(problem.dim), tile_width(problem.v_dim)
    k_spans = spans_of(widths[0] if scales else problem.dim, 64 if tiles.bands > 1 else 128)
    v_spans = spans_of(widths[1] if scales else problem.v_dim, tiles.out_columns or 128)
    # The launch gives each warpgroup an even share of the SM's 512 for a thread. The producer's then go to the others.
    registers = 512 // (tiles.programs * (tiles.groups + 1)) // 8 * 8
    call = ForwardCall(
        batch=batch_of(problem),
        terms=terms_of(problem),
        listed=list_keys(plan, problem, tiles.keys // tiles.slices),
        partial=partial_tiles_of(problem),
        pages=pages_of(problem),
        scales=scales,
        k_spans=constant(k_spans),
        v_spans=constant(v_spans),
        GROUPS=gl.constexpr(tiles.groups),
        PING_PONG=gl.constexpr(tiles.groups if tiles.ping_pong else 1),
        KEYS=gl.constexpr(tiles.keys),
        SLICES=gl.constexpr(tiles.slices),
        RUN=gl.constexpr(run_of(problem, tiles.keys) if problem.inputs.block_table else 0),
        STAGES=gl.constexpr(tiles.stages),
        D=gl.constexpr(widths[0]),
        DV=gl.constexpr(widths[1]),
        HELD=gl.constexpr(len(k_spans) if tiles.held and widths[0] <= 128 else min(tiles.held, len(k_spans))),
        FIXED=gl.constexpr(tiles.fixed),
        REGISTERS=gl.constexpr(((tiles.groups + 1) * registers - tiles.producer) // tiles.groups // 8 * 8),
        PRODUCER_REGISTERS=gl.constexpr(tiles.producer),
    )
    queries = 64 * tiles.groups
    schedule = schedule_of(problem, problem.heads, problem.queries, queries, tiles.programs)
    schedule = longest_first(plan, problem, schedule, problem.inputs.by_query, queries, problem.options.block_q)
    programs = least(schedule.total, problem.machine.processors * tiles.programs)
    arguments = (*arguments, call, schedule, tile_counter(plan, schedule, programs))
    launch(plan, kernel, programs, *arguments, num_warps=4, maxnreg=registers)


@gluon.jit
def start_warps(
    CONSUMER: gl.constexpr,
    call: ForwardCall,
    shared: ForwardShared,
    own: gl.tuple,
    maps: ForwardMaps,
    schedule: Schedule,
    counter: TileCounter,
) -> None:
    """Each warpgroup runs CONSUMER, which is handed `own` too."""
    if call.GROUPS == 1:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_produce, (call, shared, maps, schedule, counter)),
            ],
            [1],
            [call.PRODUCER_REGISTERS],
        )
    elif call.GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(1))),
                (_produce, (call, shared, maps, schedule, counter)),
            ],
            [4, 1],
            [call.REGISTERS, call.PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(1))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(2))),
                (_produce, (call, shared, maps, schedule, counter)),
            ],
            [4, 4, 1],
            [call.REGISTERS, call.REGISTERS, 32],
        )


@gluon.jit
def _consume(
    CONSUMER: gl.constexpr, call: ForwardCall, shared: ForwardShared, own: gl.tuple, GROUP: gl.constexpr
) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    CONSUMER(call, shared, own, GROUP)


@gluon.jit
def sequence_of(call: ForwardCall, work: Work) -> Sequence:
    return without_padding(call.pages, call.batch, open_sequence(call.batch, work.sequence))


@gluon.jit
def step_count(call: ForwardCall, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    return (last - first + call.SLICES - 1) // call.SLICES


@gluon.jit
def key_slice(
    call: ForwardCall, sequence: Sequence, head: gl.tensor, row: gl.tensor, step: gl.tensor, last: gl.tensor
) -> tuple:
    """Where a step's keys start and stop, and its flags. A slice past the walk's end is empty."""
    SIZE: gl.constexpr = call.KEYS // call.SLICES
    tile, flags = tile_of(
        call.listed, sequence, head, row, step if call.SLICES == 1 else gl.minimum(step, last - 1), SIZE
    )
    start, stop = key_extent(sequence, tile, SIZE, call.batch.LATE_START and call.scales is None and call.RUN == 0)
    return start, stop if call.SLICES == 1 else gl.where(step < last, stop, start), flags


@gluon.jit
def _produce(
    call: ForwardCall, shared: ForwardShared, maps: ForwardMaps, schedule: Schedule, counter: TileCounter
) -> None:
    work_count, q_count, count, tile_index, last_request = 0, 0, 0, first_index(counter, schedule), -1
    while (tile_index < schedule.total) | (work_count <= last_request):
        is_new = tile_index < schedule.total
        work = query_work(schedule, call.batch, gl.minimum(tile_index, schedule.total - 1), 64 * call.GROUPS)
        again = 0
        if call.FIXED:
            again = requests(shared.queue, shared.requests, work_count, call.GROUPS)
            if again != 0:
                work, is_new = work_of(shared.queue, work_count - LAG), False
        sequence = sequence_of(call, work)
        if call.FIXED and not is_new and again == 0:
            post(shared.queue, work_count, work, NOBODY)
            work_count += 1
        elif work.tile * 64 * call.GROUPS < sequence.queries:
            post(shared.queue, work_count, work, again)
            steps = _load_tile(call, shared, maps, sequence, work, q_count, count)
            if call.FIXED and is_new:
                last_request = work_count + LAG
            work_count, q_count, count = work_count + 1, q_count + gl.where(steps > 0, call.GROUPS, 0), count + steps
        if is_new:
            tile_index = next_index(counter, schedule)
    close_queue(shared.queue, work_count)
    drain(shared.k, count)
    drain(shared.v, count)


@gluon.jit
def _load_tile(
    call: ForwardCall,
    shared: ForwardShared,
    maps: ForwardMaps,
    sequence: Sequence,
    work: Work,
    q_count: gl.tensor,
    first: gl.tensor,
) -> gl.tensor:
    """Returns its steps. Keys are visited from the last to the first, so a causal walk meets its edge at once."""
    head, row = work.head, work.tile * 64 * call.GROUPS
    walk = key_walk(call.listed, sequence, head, row, 64 * call.GROUPS, call.KEYS // call.SLICES)
    steps = step_count(call, walk.first, walk.last)
    for index in range(steps):
        count = first + index
        keys, values, start = _sources(call, sequence, head, row, walk, steps - 1 - index)
        load_into(shared.k, count, maps.k, keys)
        if index == 0:  # After the first keys, since the last queries stay in use for longer.
            for group in gl.static_range(call.GROUPS):
                queries = _queries(call, sequence, head, row + 64 * group)
                load_into(shared.q, q_count + group, maps.q, (queries,))
                if maps.dout is not None:
                    load_into(shared.dout, q_count + group, maps.dout, (queries,))
        send_term(shared.bias, count, maps.bias, call.terms.bias, sequence, head, row, start, False)
        send_term(shared.mask, count, maps.mask, call.terms.mask, sequence, head, row, start, False)
        load_into(shared.v, count, maps.v, values)
    return steps


@gluon.jit
def _queries(call: ForwardCall, sequence: Sequence, head: gl.tensor, row: gl.tensor) -> tuple:
    if call.scales is None:
        rows = query_rows(sequence, head, row)
    else:
        rows = _block(fp8.query_block(call.batch, sequence, head, row), 64, row < sequence.queries)
    return rows


@gluon.jit
def _sources(
    call: ForwardCall, sequence: Sequence, head: gl.tensor, row: gl.tensor, walk: Walk, step: gl.tensor
) -> tuple:
    """Where a step's slices of k and v come from."""
    keys, values, kv_head = (), (), head // call.batch.group
    for at in gl.static_range(call.SLICES):
        start, stop, _ = key_slice(call, sequence, head, row, walk.first + step * call.SLICES + at, walk.last)
        if call.RUN > 0:
            for run in gl.static_range(call.KEYS // call.RUN):
                first = start + run * call.RUN
                keys += (page_run(call.pages, sequence, kv_head, first, call.RUN, call.batch.LATE_START),)
            values = keys
        elif call.pages is not None:
            cache_row = clamp(locate(call.pages, sequence, start, True)[0], 0, call.pages.count - 1)
            keys += ((cache_row, kv_head, stop, stop - start),)
            values = keys
        elif call.scales is None:
            keys += (key_rows(sequence, kv_head, start, stop),)
            values = keys
        else:
            block = fp8.key_block(call.batch, sequence, kv_head, start // 64)
            keys += (_block(block, 64, start < stop),)
            values += (_block(block, call.DV, start < stop),)
    return keys, values, start


@gluon.jit
def _block(block: gl.tensor, ROWS: gl.constexpr, live: gl.tensor) -> tuple:
    """A map of quantised blocks takes each for a head."""
    return 0, block, ROWS, gl.where(live, ROWS, 0)
