"""A program that owns queries: a producer streams k and v past up to three consumer warpgroups.

The forward is such a program, and so are the kernels for dq at wide heads and for a pattern from indices. The producer
is one warp that issues TMA copies, or a warpgroup that gathers.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import Walk
from attnkit.backends.common.fixed_splits import UNFUSED
from attnkit.backends.common.pages import locate
from attnkit.backends.common.schedule import Schedule, Work, query_work, schedule_of
from attnkit.backends.common.sequences import Sequence, clamp
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import drain
from attnkit.backends.hopper.forward_call import (
    ForwardCall,
    ForwardMaps,
    ForwardShared,
    Place,
    key_slice,
    loaded_walk,
    most_shares,
    place_of,
    split_around,
    step_count,
)
from attnkit.backends.hopper.forward_gather import gather_step
from attnkit.backends.hopper.page_runs import page_run
from attnkit.backends.hopper.staged_terms import send_term
from attnkit.backends.hopper.tensor_maps import key_rows, load_into, query_rows
from attnkit.backends.hopper.tuning import ForwardTiles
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
from attnkit.problem import Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import least


def launch_persistent(
    plan: Plan, problem: Problem, tiles: ForwardTiles, call: ForwardCall, kernel: Any, *arguments: Any
) -> None:
    """`kernel` takes `arguments`, and then `call`, the `Schedule` of one KV split, and a `TileCounter`."""
    heads, splits = (call.split.heads, call.split.count) if call.split else (1, 1)
    queries = (call.span if tiles.packs else 64) * call.STACKED.value
    schedule = schedule_of(problem, problem.heads // heads, problem.queries, queries, tiles.programs)
    if problem.packed_cache:  # Decoding rows are bound by memory and prefills by products, so they had best alternate.
        schedule = schedule._replace(last=schedule.heads)
    schedule = longest_first(plan, problem, schedule, problem.inputs.by_query, queries, problem.options.block_q)
    programs = least(schedule.total * splits, problem.machine.processors * tiles.programs)
    arguments = (*arguments, call, schedule, tile_counter(plan, schedule.total * splits, programs))
    options = UNFUSED if problem.options.batch_invariant else {}
    launch(plan, kernel, programs, *arguments, num_warps=4, maxnreg=tiles.registers, **options)


@gluon.jit
def start_warps(
    CONSUMER: gl.constexpr,
    LOADER: gl.constexpr,
    call: ForwardCall,
    shared: ForwardShared,
    own: gl.tuple,
    maps: ForwardMaps,
    schedule: Schedule,
    counter: TileCounter,
) -> None:
    """Each warpgroup runs CONSUMER, and the producer runs LOADER for each tile. Both are handed `own` too."""
    WARPS: gl.constexpr = 1 if call.gathered is None else 4
    if call.GROUPS == 1:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_produce, (LOADER, call, shared, own, maps, schedule, counter)),
            ],
            [WARPS],
            [call.PRODUCER_REGISTERS],
        )
    elif call.GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(1))),
                (_produce, (LOADER, call, shared, own, maps, schedule, counter)),
            ],
            [4, WARPS],
            [call.REGISTERS, call.PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(0))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(1))),
                (_consume, (CONSUMER, call, shared, own, gl.constexpr(2))),
                (_produce, (LOADER, call, shared, own, maps, schedule, counter)),
            ],
            [4, 4, WARPS],
            [call.REGISTERS, call.REGISTERS, 32],
        )


@gluon.jit
def _consume(
    CONSUMER: gl.constexpr, call: ForwardCall, shared: ForwardShared, own: gl.tuple, GROUP: gl.constexpr
) -> None:
    """`warp_specialize` takes no function that came as an argument."""
    CONSUMER(call, shared, own, GROUP)


@gluon.jit
def _produce(
    LOADER: gl.constexpr,
    call: ForwardCall,
    shared: ForwardShared,
    own: gl.tuple,
    maps: ForwardMaps,
    schedule: Schedule,
    counter: TileCounter,
) -> None:
    total = schedule.total * most_shares(call) if call.PACKED else schedule.total
    work_count, q_count, count, tile_index, last_request = 0, 0, 0, first_index(counter, total), -1
    while (tile_index < total) | (work_count <= last_request):
        is_new, work, again = tile_index < total, _work(call, schedule, gl.minimum(tile_index, total - 1)), 0
        if call.FIXED:
            again = requests(shared.queue, shared.requests, work_count, call.GROUPS)
            if again != 0:
                work, is_new = work_of(shared.queue, work_count - LAG), False
        place = place_of(call, work)
        if call.FIXED and not is_new and again == 0:
            post(shared.queue, work_count, work, NOBODY)
            work_count += 1
        elif (place.top < place.sequence.queries) & (place.share < place.shares):
            post(shared.queue, work_count, work, again)
            steps = LOADER(call, shared, own, maps, place, again, q_count, count)
            if call.FIXED and is_new:
                last_request = work_count + LAG
            work_count, q_count, count = work_count + 1, q_count + gl.where(steps > 0, call.GROUPS, 0), count + steps
        if is_new:
            tile_index = next_index(counter, total)
    close_queue(shared.queue, work_count)
    drain(shared.k, count)
    if len(shared.v) > 0:
        drain(shared.v, count)


@gluon.jit
def _work(call: ForwardCall, schedule: Schedule, index: gl.tensor) -> Work:
    work = query_work(schedule, call.batch, index % schedule.total if call.PACKED else index, call.span * call.STACKED)
    if call.PACKED:
        work = Work(work.sequence, work.head * call.split.count + index // schedule.total, work.tile)
    return work


@gluon.jit
def load_walk(
    call: ForwardCall,
    shared: ForwardShared,
    _own: gl.tuple,
    maps: ForwardMaps,
    place: Place,
    _again: gl.tensor,
    q_count: gl.tensor,
    first: gl.tensor,
) -> gl.tensor:
    """Returns its steps. Keys are visited from the last to the first, so a causal walk meets its edge at once.

    Splits of a fixed size rise, and the keys fall within each.
    """
    sequence, head, walk = place.sequence, place.head, loaded_walk(call, place)
    steps = step_count(call, walk.first, walk.last)
    for index in range(steps):
        count, step = first + index, walk.first + (steps - 1 - index) * call.SLICES
        if call.SPLIT_KEYS:
            low, high = split_around(call, place, walk, walk.first + index)
            step = low + high - 1 - (walk.first + index)
        if call.gathered is None:
            keys, values, start = _sources(call, place, walk, step)
            load_into(shared.k, count, maps.k, keys)
        else:
            gather_step(call, shared.k, shared.v, place, step, walk.last, count)
        if not call.PACKED and index == 0:  # After the first keys, since the last queries stay in use for longer.
            for group in gl.static_range(call.GROUPS):
                queries = _queries(call, sequence, head, place.top + 64 * group)
                load_into(shared.q, q_count + group, maps.q, (queries,))
                if maps.dout is not None:
                    load_into(shared.dout, q_count + group, maps.dout, (queries,))
        if call.gathered is None:
            send_term(shared.bias, count, maps.bias, call.terms.bias, sequence, head, place.top, start, False)
            send_term(shared.mask, count, maps.mask, call.terms.mask, sequence, head, place.top, start, False)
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
def _sources(call: ForwardCall, place: Place, walk: Walk, step: gl.tensor) -> tuple:
    """Where the slices of k and v from this step on come from."""
    sequence, keys, values, kv_head = place.sequence, (), (), place.head // call.batch.group
    for at in gl.static_range(call.SLICES):
        start, stop, _ = key_slice(call, place, step + at, walk.last)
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
