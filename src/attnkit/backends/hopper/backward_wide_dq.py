"""dq at head sizes above 128, in a kernel shaped like the forward. `_sweep` is the main loop.

There dk and dv leave a program room for only 64 keys. In one pass, it would add to dq twice as often for each product,
which is more than L2 can take. Working out p and dp again costs less, and the result is repeatable.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.scores import modify_backward, survivors
from attnkit.backends.common.sequences import query_origin
from attnkit.backends.common.softmax import recompute_p, score_gradient
from attnkit.backends.common.strided import Strided, strided
from attnkit.backends.hopper.channels import FIRST_NAME, open_channel, open_inbox, receive, release, slot
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardMaps, ForwardShared, call_of
from attnkit.backends.hopper.forward_producer import launch_persistent, load_walk, start_warps
from attnkit.backends.hopper.forward_scores import Rows, open_rows, skip_others, tile_scores
from attnkit.backends.hopper.tensor_maps import allocate_tiles
from attnkit.backends.hopper.tuning import dq_tiles
from attnkit.backends.hopper.wgmma import (
    WIDEST,
    Spans,
    by_rows,
    computed,
    constant,
    finished,
    held,
    in_pairs,
    keep_branch,
    resident,
    result_layout,
    row_shares,
    row_totals,
    scaled,
    spans_from,
    start_scores,
    start_sums,
    store_spans,
    tile_width,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, TileCounter, open_queue, read
from attnkit.backends.side_kernels.row_stats import (
    RowStats,
    excess_origin,
    has_offset,
    key_centre,
    load_stats,
    stats_origin,
)
from attnkit.problem import Gradients, Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


class Own(NamedTuple):
    stats: RowStats
    dq: Strided
    spans: Spans
    """Those of dq that this launch sums."""


def plan_dq(
    plan: Plan, problem: Problem, maps: tuple[Descriptor, ...], stats: RowStats, gradients: Gradients[View]
) -> None:
    """`maps` are those of q, dout, k and v."""
    tiles, width = dq_tiles(problem), tile_width(problem.dim)
    dq = strided(gradients.dq, problem.batch_shape, width)
    for first in range(0, problem.dim, WIDEST):
        own = Own(stats, dq, constant(spans_from(problem.dim, first)))
        launch_persistent(plan, problem, tiles, call_of(plan, problem, tiles), hopper_dq, *maps, own)


@gluon.jit
def hopper_dq(
    q_map: TensorMap,
    dout_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    own: Own,
    call: ForwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    shared = ForwardShared(
        open_queue(call.GROUPS),
        (),
        open_channel(allocate_tiles(q_map, call.GROUPS), call.GROUPS, 1),
        open_channel(allocate_tiles(dout_map, call.GROUPS), call.GROUPS, 1),
        open_inbox(allocate_tiles(k_map, call.STAGES), call.STAGES, call.GROUPS, FIRST_NAME),
        # Shared memory has room for one tile more, and v is in use for the shorter time.
        open_inbox(allocate_tiles(v_map, 1), 1, call.GROUPS, FIRST_NAME + call.STAGES),
        (),
        (),
    )
    fence_async_shared()
    wait_for_previous(PDL)
    maps = ForwardMaps(q_map, dout_map, k_map, v_map, None, None)
    start_warps(_differentiate, load_walk, call, shared, own, maps, schedule, counter)


@gluon.jit
def _differentiate(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    work_count, q_count, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        rows, dq = open_rows(call, work, 0, GROUP), zeros(own.spans)
        if rows.loaded > 0:
            skip_others(call, shared, rows, count, GROUP)
            count += rows.loaded
            receive(shared.q, q_count)
            receive(shared.dout, q_count)
            if rows.steps > 0:
                dq = _sweep(call, shared, rows, own, dq, count - rows.steps, GROUP)
            release(shared.q, q_count)
            release(shared.dout, q_count)
            q_count += call.GROUPS
        dq = scaled(dq, call.terms.scale * sequence_verdict(call.batch, rows.head.sequence))
        origin = query_origin(own.dq, rows.head.sequence, rows.head.index)
        store_spans(own.dq, origin, rows.first, rows.head.sequence.queries, dq, own.spans)
        work_count += 1
        work = read(shared.queue, work_count)


@gluon.jit
def _sweep(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    own: Own,
    dq: gl.tuple,
    first: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    sequence = rows.head.sequence
    queries = rows.first + gl.arange(0, 64, gl.SliceLayout(1, result_layout(call.KEYS)))[:, None]
    own_stats = stats_origin(own.stats, call.batch, sequence, rows.head.index) + queries
    shift, delta, rest = load_stats(own.stats, own_stats)
    q_held = held(shared.q.slots.index(GROUP), call.k_spans, call.HELD, call.KEYS)
    excess = row_shares(gl.zeros([64, call.KEYS], gl.float32, result_layout(call.KEYS)))
    offset = own.stats.CENTRED and has_offset(own.stats, call.batch, sequence, rows.head.index)
    for index in range(rows.steps):
        count = first + index
        k = slot(shared.k, count)
        receive(shared.k, count)
        next_products = start_scores(resident(shared.q.slots, GROUP, count), k, call.k_spans, q_held)
        receive(shared.v, count)
        next_dp = start_scores(
            resident(shared.dout.slots, GROUP, count), resident(shared.v.slots, 0, count), call.v_spans, ()
        )
        products = warpgroup_mma_wait(len(call.v_spans), deps=[next_products])
        s, positions, chain = tile_scores(call, shared, rows, products, count, rows.steps - 1 - index, GROUP)
        p, keep = recompute_p(s, shift, rest, call.terms), survivors(call.terms, rows.head, positions)
        dp = computed(next_dp, count)  # Not before p, which is made while this runs.
        release(shared.v, count)
        ds = score_gradient(p, dp, delta, call.terms, keep)
        ds = in_pairs(modify_backward(ds, call.terms, chain), k.dtype)
        next_dq = start_sums(ds, k, own.spans, dq)
        if own.stats.CENTRED and offset:
            keep_branch()
            excess += row_shares(ds.to(gl.float32))
        dq = finished(next_dq)
        release(shared.k, count)
    if own.stats.CENTRED and offset:
        known = gl.load(excess_origin(own.stats, call.batch, sequence, rows.head.index) + queries)
        total = row_totals(excess, gl.sum(shift, 1)) + gl.sum(known, 1)
        dq = corrected(call, rows, own.stats, own.dq, dq, total, own.spans)
    return dq


@gluon.jit
def corrected(
    call: ForwardCall, rows: Rows, stats: RowStats, like: Strided, dq: gl.tuple, excess: gl.tensor, spans: gl.tuple
) -> tuple:
    result = ()
    for at in gl.static_range(len(dq)):
        channels = spans[at][0] + gl.arange(0, spans[at][1], gl.SliceLayout(0, dq[at].type.layout))[None, :]
        centre = key_centre(stats, call.batch, rows.place.sequence, rows.place.head, channels, like)
        result += (dq[at] - by_rows(excess, dq[at]) * centre,)
    return result
