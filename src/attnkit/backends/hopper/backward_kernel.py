"""Sets up the Hopper backward: one pass of five matrix products, or above a head size of 128 two passes of seven.

`backward_producer.py` holds the warps that load and store, and `backward_loop.py` the consumers.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.block_ranges import TileList, tile_list
from attnkit.backends.common.partial_tiles import partial_tiles_of
from attnkit.backends.common.schedule import FEW_WAVES, Schedule, is_uneven, plane_by_plane, schedule_of
from attnkit.backends.common.scores import terms_of
from attnkit.backends.common.sequences import batch_of
from attnkit.backends.common.strided import strided
from attnkit.backends.hopper.backward_dq_sum import Pieces, finish, open_sums, sums_map
from attnkit.backends.hopper.backward_loop import differentiate
from attnkit.backends.hopper.backward_producer import BackwardCall, BackwardMaps, BackwardShared, produce, write_results
from attnkit.backends.hopper.backward_wide_dq import plan_dq
from attnkit.backends.hopper.channels import FIRST_NAME, open_channel, open_inbox, open_outbox
from attnkit.backends.hopper.staged_terms import open_term, term_maps
from attnkit.backends.hopper.tensor_maps import allocate_tiles, mappable, staged, token_map
from attnkit.backends.hopper.tuning import backward_tiles, dq_tiles, is_lean, width_of
from attnkit.backends.hopper.wgmma import WIDEST, constant, spans_from, spans_of
from attnkit.backends.hopper.work_queue import TileCounter, open_queue, tile_counter
from attnkit.backends.side_kernels.longest_first import longest_first
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.partial_sums import head_splits, key_gradient_parts
from attnkit.backends.side_kernels.row_stats import RowStats
from attnkit.backends.side_kernels.tile_lists import list_blocks, list_keys, list_padding, list_queries
from attnkit.backends.triton.bias_gradient import bias_gradient
from attnkit.backends.triton.exact_delta import mended_rows
from attnkit.problem import Gradients, Problem, Saved
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import least
from attnkit.runtime.view import View


def plan_backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    problem = with_mask_tiles(plan, problem)
    tiles, width = backward_tiles(problem), width_of(problem)
    q, k, v, dout = (staged(plan, problem, view) for view in (*problem.qkv, saved.dout))

    def maps(queries: int, keys: int) -> tuple[Descriptor, ...]:
        dim, v_dim = (64, 128) if tiles.bands > 1 else (width, width)
        sides = ((q, queries, dim), (dout, queries, v_dim), (k, keys, dim), (v, keys, v_dim))
        return tuple(token_map(problem, *side) for side in sides)

    if tiles.piece:
        sums, pieces = open_sums(plan, problem, 64 * tiles.bands if tiles.bands > 1 else width, tiles.piece)
        stats = mended_rows(plan, problem, saved, gradients.delta, 64, clear=(pieces.counters,))
        _plan_pass(plan, problem, maps(tiles.queries, 64), stats, gradients, sums_map(sums, pieces), pieces)
        finish(plan, problem, sums, pieces, stats, gradients.dq)
    else:
        stats = mended_rows(plan, problem, saved, gradients.delta, 64)
        _plan_pass(plan, problem, maps(tiles.queries, 64), stats, gradients, None, None)
        plan_dq(plan, problem, maps(64, dq_tiles(problem).keys), stats, gradients)
    if gradients.dbias is not None:
        bias_gradient(plan, problem, dout, stats, gradients.dbias)


def _plan_pass(
    plan: Plan,
    problem: Problem,
    maps: tuple[Descriptor, ...],
    stats: RowStats,
    gradients: Gradients[View],
    sums: Descriptor | None,
    pieces: Pieces | None,
) -> None:
    tiles, width, repeatable = backward_tiles(problem), width_of(problem), problem.options.deterministic
    fields = stats.pointer
    rows = View(
        fields.slot,
        torch.float32,
        (fields.shape[0] * fields.strides[0] // tiles.queries, tiles.queries),
        (tiles.queries, 1),
    )
    splits, ordered = _splits(problem, tiles.keys), repeatable and pieces is not None
    summed = splits > 1 and not repeatable
    alive, listed, by_query = _lists(plan, problem, tiles.keys)
    schedule = schedule_of(problem, problem.kv_heads * splits, problem.keys, tiles.keys, chained=ordered)
    if listed and not ordered:
        schedule = longest_first(plan, problem, schedule, listed.rows.pointer, tiles.keys, listed.OWNER.value, True)
    programs = least(schedule.total, problem.machine.processors)

    with key_gradient_parts(plan, gradients, 1 if summed else splits, summed) as parts:
        by_tma = (
            tiles.outbox > 0
            and tiles.bands == 1
            and all(x.dtype == problem.dtype and mappable(problem, x) for x in parts)
        )
        if problem.inputs.key_start is not None and not summed:  # No tile covers the keys before it.
            for view in parts:
                plan.call(torch.Tensor.zero_, view)
        more_maps = (
            Descriptor(rows, (1, tiles.queries), gl.NVMMASharedLayout(0, 32, rank=2)),
            *term_maps(problem, 64, 64, tiles.term_room),
            sums,
            *(token_map(problem, view, 64, width) if by_tma else None for view in parts),
        )
        results = None if by_tma else tuple(strided(view, problem.batch_shape, width) for view in parts)
        dim, v_dim = (width if width <= 64 else size for size in (problem.dim, problem.v_dim))
        widest = 64 if tiles.bands > 1 else 128
        call = BackwardCall(
            batch=batch_of(problem),
            terms=terms_of(problem),
            alive=alive,
            listed=listed,
            by_query=by_query,
            partial=partial_tiles_of(problem),
            stats=stats,
            pieces=pieces,
            heads=problem.group // splits,
            results=results,
            k_spans=constant(spans_of(dim, widest)),
            v_spans=constant(spans_of(v_dim)),
            owned=(),
            KEYS=gl.constexpr(tiles.keys),
            QUERIES=gl.constexpr(tiles.queries),
            HELD=gl.constexpr(tiles.held),
            STAGES=gl.constexpr(tiles.stages),
            KEY_STAGES=gl.constexpr(tiles.key_stages),
            BANDS=gl.constexpr(tiles.bands),
            OUTBOX=gl.constexpr(tiles.outbox),
            LOOPS=gl.constexpr(2 if stats.CENTRED.value and is_lean(problem) else 1),
            SUMMED=gl.constexpr(summed),
            PAIRED=gl.constexpr(0 < problem.options.block_k < tiles.keys),
        )
        for first in range(0, max(problem.dim, problem.v_dim), WIDEST):
            dk, dv = constant(spans_from(problem.dim, first, widest)), constant(spans_from(problem.v_dim, first))
            call = call._replace(owned=((dk, dv), (dk, dv)) if tiles.keys == 128 else (((), dv), (dk, ())))
            arguments = (*maps, *more_maps, call, schedule, tile_counter(plan, schedule.total, programs, ordered))
            launch(plan, hopper_backward, programs, *arguments, num_warps=4, maxnreg=168)


def _splits(problem: Problem, keys: int) -> int:
    """A few long, uneven tiles would each be at a different query head at any moment, and share nothing in L2."""
    few = plane_by_plane(problem, problem.kv_heads, problem.keys, keys).total <= FEW_WAVES * problem.machine.processors
    if few and is_uneven(problem, problem.keys) and not problem.options.deterministic:
        return problem.group
    return head_splits(problem, keys)


def _lists(plan: Plan, problem: Problem, keys: int) -> tuple[TileList | None, ...]:
    """`alive`, `listed` and `by_query`. A pattern's own lists do not serve if two blocks fill a tile."""
    block_map, options = problem.inputs.block_map, problem.options
    if block_map is None:
        alive = list_padding(plan, problem, keys)
        return alive, None, alive
    if options.block_k >= keys:
        return None, list_queries(problem), list_keys(plan, problem, keys)
    by_key = tile_list(problem, list_blocks(plan, block_map.swap(-1, -2), rows=2), keys, options.block_q)
    if not options.deterministic:
        return None, by_key, None
    by_query = list_blocks(plan, block_map, columns=2)
    return None, by_key, tile_list(problem, by_query, options.block_q, keys)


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
    call: BackwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    SETS: gl.constexpr = call.KEY_STAGES * call.KEYS // 64
    CARRIERS: gl.constexpr = 1 if call.OUTBOX == 0 else call.OUTBOX // 2 if call.pieces.COUNT > 1 else call.OUTBOX
    shared = BackwardShared(
        open_queue(4 if call.OUTBOX > 0 else 2),
        open_channel(allocate_tiles(k_map, SETS * call.BANDS), call.KEY_STAGES, 2),
        allocate_tiles(v_map, SETS),
        open_inbox(allocate_tiles(q_map, call.STAGES * call.BANDS), call.STAGES, 2, FIRST_NAME),
        allocate_tiles(dout_map, call.STAGES),
        gl.allocate_shared_memory(
            gl.float32, [call.STAGES * call.stats.FIELDS * 64 // call.QUERIES, 1, call.QUERIES], stats_map.layout
        ),
        _allocate_swap(call, q_map.dtype),
        _open_outbox(call, k_map),
        _allocate_ones(q_map.dtype),
        gl.allocate_shared_memory(gl.float32, [CARRIERS, 64], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        open_term(bias_map, 2),
        open_term(mask_map, 2),
    )
    fence_async_shared()
    wait_for_previous(PDL)
    _start_warps(
        call,
        shared,
        BackwardMaps(q_map, dout_map, k_map, v_map, stats_map, bias_map, mask_map, sums_map, dk_map, dv_map),
        schedule,
        counter,
    )


@gluon.jit
def _start_warps(
    call: BackwardCall, shared: BackwardShared, maps: BackwardMaps, schedule: Schedule, counter: TileCounter
) -> None:
    if call.OUTBOX > 0:
        gl.warp_specialize(
            [
                (differentiate, (call, shared, gl.constexpr(0))),
                (differentiate, (call, shared, gl.constexpr(1))),
                (produce, (call, shared, maps, schedule, counter)),
                (write_results, (call, shared, maps, gl.constexpr(0))),
                (write_results, (call, shared, maps, gl.constexpr(1))),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (differentiate, (call, shared, gl.constexpr(0))),
                (differentiate, (call, shared, gl.constexpr(1))),
                (produce, (call, shared, maps, schedule, counter)),
            ],
            [4, 1],
            [240, 24],
        )


@gluon.jit
def _allocate_swap(call: BackwardCall, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    if call.KEYS == 128:
        swap = gl.allocate_shared_memory(DTYPE, [4, 64, 64], gl.NVMMASharedLayout.get_default_for([64, 64], DTYPE))
    else:  # Four threads write 8 floats of a row, and four such rows fill the banks.
        swap = gl.allocate_shared_memory(
            gl.float32,
            [call.STAGES, 64, call.QUERIES],
            gl.SwizzledSharedLayout(8, 1 if call.QUERIES == 64 else 2, min(4, call.QUERIES // 8), [1, 0]),
        )
    return swap


@gluon.jit
def _allocate_ones(DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    ones = gl.full([8, 16], 1.0, DTYPE, gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0]))
    return gl.allocate_shared_memory(DTYPE, [8, 16], gl.NVMMASharedLayout(32, 16, rank=2), ones)


@gluon.jit
def _open_outbox(call: BackwardCall, k_map: TensorMap) -> tuple:
    """A slot holds a piece of dq, or a tile of dk or dv. It is declared as the latter, which needs more alignment."""
    outbox = ()
    if call.OUTBOX > 0:
        slots = allocate_tiles(k_map, call.OUTBOX * 2 * call.pieces.WIDTH // k_map.block_shape[4])
        outbox = open_outbox(slots, call.OUTBOX, FIRST_NAME + call.STAGES)
    return outbox
