"""The backward of a pattern from indices, at latent heads. A program owns one query's heads, as in `forward_latent.py`.

No key knows its queries, so dk and dv are added up in fp32 by atomics, and those set the speed. In each step the first
consumer makes p and the second dp and ds. Both then take their share of the bands: of dq, which stays in registers, and
of the step's dk and dv. Shared memory has room for one tile of k, and the next comes in during the atomics.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.sequences import key_origin
from attnkit.backends.common.softmax import recompute_p
from attnkit.backends.common.split_kv import Splitting, heads_in_tile
from attnkit.backends.common.strided import Strided, store_rows
from attnkit.backends.hopper.backward_wide_dq import corrected
from attnkit.backends.hopper.channels import FIRST_TURN, arrive, bands, meet, receive, release
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardShared, call_of, in_tiles, indexed_keys
from attnkit.backends.hopper.forward_epilogue import store_packed
from attnkit.backends.hopper.forward_gather import allocate_rows
from attnkit.backends.hopper.forward_latent import ROW, SCORES, index_verdict, latent_scores, start_latent
from attnkit.backends.hopper.forward_producer import launch_persistent
from attnkit.backends.hopper.forward_scores import Rows, fetch_queries, open_rows, rows_of
from attnkit.backends.hopper.tuning import INDEXED_BACKWARD
from attnkit.backends.hopper.wgmma import (
    by_fours,
    finished,
    in_pairs,
    resident,
    result_layout,
    row_shares,
    row_totals,
    scaled,
    start_scores,
    zeros,
)
from attnkit.backends.hopper.work_queue import NO_MORE, TileCounter, read
from attnkit.backends.side_kernels.partial_sums import key_gradient_parts
from attnkit.backends.side_kernels.row_stats import (
    RowStats,
    excess_origin,
    load_stats,
    stats_origin,
)
from attnkit.backends.triton.exact_delta import mended_rows
from attnkit.problem import Gradients, Problem, Saved
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

HAS_P, HAS_DS, DONE = (gl.constexpr(FIRST_TURN.value + at) for at in range(3))
"""Named barriers. At the last, both consumers have finished with a step, or have fetched their rows."""


class Given(NamedTuple):
    dout: Strided
    stats: RowStats
    dq: Strided
    dk: Strided
    """fp32 zeros, like the next."""
    dv: Strided


class Tiles(NamedTuple):
    q: gl.shared_memory_descriptor
    dout: gl.shared_memory_descriptor
    p: gl.shared_memory_descriptor
    ds: gl.shared_memory_descriptor
    excess: gl.shared_memory_descriptor
    """For each row. See `centring.py`."""


class Own(NamedTuple):
    given: Given
    tiles: Tiles


def plan_indexed(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    tiles, stats = INDEXED_BACKWARD, mended_rows(plan, problem, saved, gradients.delta, 64)
    indices = problem.inputs.key_indices
    assert indices
    plan.call(_sort, in_order := plan.empty(indices.shape, indices.dtype), indices)
    problem = replace(problem, inputs=problem.inputs._replace(key_indices=in_order))
    with key_gradient_parts(plan, gradients, 1, summed=True) as parts:
        dout, *results = (in_tiles(view, tiles) for view in (saved.dout, gradients.dq, *parts))
        call = call_of(plan, problem, tiles, Splitting(heads_in_tile(problem, 64), 1, 1))
        launch_persistent(plan, problem, tiles, call, hopper_indexed, Given(dout, stats, *results))


def _sort(result: torch.Tensor, indices: torch.Tensor) -> None:
    """The programs then go through the keys more or less together, and the sums that they add to stay in L2."""
    result.copy_(indices.sort().values)


@gluon.jit
def hopper_indexed(
    given: Given, call: ForwardCall, schedule: Schedule, counter: TileCounter, PDL: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = call.q.pointer.dtype.element_ty
    q, dout = allocate_rows(DTYPE, len(call.k_spans), [64, 64]), allocate_rows(DTYPE, len(call.v_spans), [64, 64])
    p, ds = allocate_rows(DTYPE, 1, [64, 64]), allocate_rows(DTYPE, 1, [64, 64])
    tiles = Tiles(q, dout, p, ds, gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0])))
    start_latent(_differentiate, call, Own(given, tiles), schedule, counter, PDL)


@gluon.jit
def _differentiate(call: ForwardCall, shared: ForwardShared, own: Own, GROUP: gl.constexpr) -> None:
    work_count, count = 0, 0
    work = read(shared.queue, work_count)
    while work.tile != NO_MORE:
        rows = open_rows(call, work, 0, 0)
        fetch_queries(call, rows, bands(own.tiles.q, 0, len(call.k_spans)), call.q, GROUP, 2)
        fetch_queries(call, rows, bands(own.tiles.dout, 0, len(call.v_spans)), own.given.dout, GROUP, 2)
        meet(DONE, 256)
        _sweep(call, shared, own.given, own.tiles, rows, count, GROUP)
        work_count, count = work_count + 1, count + rows.steps
        work = read(shared.queue, work_count)


@gluon.jit
def _sweep(
    call: ForwardCall,
    shared: ForwardShared,
    given: Given,
    tiles: Tiles,
    rows: Rows,
    first: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    FIRST: gl.constexpr = 4 * GROUP
    LAST: gl.constexpr = len(call.k_spans) if GROUP else 4
    SPANS: gl.constexpr = call.k_spans[FIRST:LAST]
    sequence = rows.place.sequence
    heads, _, live = rows_of(call, rows.place, rows.first, SCORES)
    shift, delta, _ = load_stats(given.stats, stats_origin(given.stats, call.batch, sequence, heads) + rows.first)
    shift, delta = gl.where(live, shift, float("inf"))[:, None], delta[:, None]
    dq, excess = zeros(SPANS), row_shares(gl.zeros([64, 64], gl.float32, SCORES))
    for index in range(rows.steps):
        count = first + index
        q, dout = resident(tiles.q, 0, count, len(call.k_spans)), resident(tiles.dout, 0, count, len(call.v_spans))
        k = resident(shared.k.slots, 0, count, len(call.k_spans))
        p_tile, ds_tile = resident(tiles.p, 0, count), resident(tiles.ds, 0, count)
        if GROUP == 0:
            p = recompute_p(latent_scores(call, shared, rows, q, k, count, index), shift, 0.0, call.terms)
            p_tile.store(p.to(p_tile.dtype))
            fence_async_shared()
            arrive(HAS_P, 256)
        else:
            receive(shared.k, count)
            dp = warpgroup_mma_wait(0, deps=[start_scores(dout, k, call.v_spans, ())])
            meet(HAS_P, 256)
            ds = in_pairs(p_tile.load(SCORES).to(gl.float32) * (dp - delta), ds_tile.dtype)
            ds_tile.store(ds)
            fence_async_shared()
            excess += row_shares(ds.to(gl.float32))
        meet(HAS_DS, 256)
        next_dq = ()
        for band in gl.static_range(FIRST, LAST):
            next_dq += (warpgroup_mma(ds_tile, k[band], dq[band - FIRST], is_async=True),)
        dq = finished(next_dq)
        release(shared.k, count)
        _add_to_keys(call, rows, given.dk, ds_tile, tiles.q, call.terms.scale, index, GROUP)
        _add_to_keys(call, rows, given.dv, p_tile, tiles.dout, 1.0, index, 1 - GROUP)
        meet(DONE, 256)

    if given.stats.CENTRED:
        if GROUP == 1:
            known = gl.load(excess_origin(given.stats, call.batch, sequence, heads) + rows.first)
            tiles.excess.store(row_totals(excess, known) + known)
        meet(HAS_DS, 256)
        dq = corrected(call, rows, given.stats, given.dq, dq, tiles.excess.load(ROW), SPANS)
    factor = call.terms.scale * sequence_verdict(call.batch, sequence) * index_verdict(call, rows.place)
    store_packed(call, rows, given.dq, scaled(dq, factor), SPANS, False)


@gluon.constexpr_function
def _by_lines() -> Any:
    """`by_fours(32)` after odd and even rows swap halves. Each addition then covers whole lines of L2."""
    registers, lanes = [[0, 1], [0, 2], [8, 0], [1, 0]], [[0, 8], [0, 4], [0, 16], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 32])


@gluon.jit
def _add_to_keys(
    call: ForwardCall,
    rows: Rows,
    total: Strided,
    weights: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor,
    factor: gl.tensor,
    index: gl.tensor,
    FIRST: gl.constexpr,
) -> None:
    """Adds factor * weights^T values to the step's keys, in every second band from the FIRST."""
    LAYOUT: gl.constexpr = _by_lines()
    keys, seen = indexed_keys(
        call, rows.place, rows.whole.last - 1 - index, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    )
    origin = key_origin(total, rows.place.sequence, rows.place.head // call.batch.group)
    for band in range(FIRST, values.shape[0], 2):
        for half in gl.static_range(2):  # Beside dq there are registers for only half a band.
            part = values.index(band).slice(32 * half, 32, dim=1)
            product = gl.zeros([64, 32], gl.float32, result_layout(32))
            product = warpgroup_mma(weights.permute((1, 0)), part, product, use_acc=False, is_async=True)
            product = gl.convert_layout(warpgroup_mma_wait(0, deps=[product]) * factor, by_fours(32))
            product = gl.convert_layout(product, LAYOUT)  # Triton would do both swaps at once through shared memory.
            channels = 64 * band + 32 * half + gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :]
            store_rows(total, origin, keys[:, None], channels, seen[:, None], product, True)
