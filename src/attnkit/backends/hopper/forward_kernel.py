"""Sets up the Hopper forward. `forward_producer.py` holds its producer, and `forward_loop.py` its consumers."""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.schedule import Schedule
from attnkit.backends.common.softmax import Results, results_of
from attnkit.backends.common.strided import strided
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import FIRST_NAME, Channel, open_channel, open_inbox
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardMaps, ForwardShared, call_of
from attnkit.backends.hopper.forward_gather import allocate_rows, open_gathered
from attnkit.backends.hopper.forward_latent import hopper_latent
from attnkit.backends.hopper.forward_loop import Own, attend
from attnkit.backends.hopper.forward_producer import launch_persistent, load_walk, start_warps
from attnkit.backends.hopper.forward_triangle import plan_triangle
from attnkit.backends.hopper.page_runs import run_of
from attnkit.backends.hopper.serving import splitting
from attnkit.backends.hopper.staged_terms import open_term, term_maps
from attnkit.backends.hopper.tensor_maps import DTYPES, allocate_tiles, mappable, staged, token_map
from attnkit.backends.hopper.tuning import ForwardTiles, forward_tiles, takes_fp8
from attnkit.backends.hopper.wgmma import WIDEST, tile_width
from attnkit.backends.hopper.work_queue import TileCounter, open_queue, open_requests
from attnkit.backends.side_kernels.check_pages import with_checked_pages
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.merge_splits import merge_splits
from attnkit.backends.side_kernels.quantise import quantised, rounded
from attnkit.problem import Outputs, Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def plan_forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    if not takes_fp8(problem):
        problem = with_checked_pages(plan, with_mask_tiles(plan, rounded(plan, problem)))
    tiles, (q, k, v) = forward_tiles(problem), problem.qkv
    if not (takes_fp8(problem) or tiles.packs):
        q = staged(plan, problem, q)
    if not (takes_fp8(problem) or tiles.gathers):
        k, v = staged(plan, problem, k), staged(plan, problem, v)
    problem = replace(problem, inputs=problem.inputs._replace(q=q, k=k, v=v))
    if tiles.pair_rows:
        plan_triangle(plan, problem, tiles, outputs)
        return
    width = problem.v_dim if tiles.latent else WIDEST
    for first in range(0, problem.v_dim, width):
        own, out, rest = (
            x and x.narrow(-1, first, min(width, x.shape[-1] - first)) for x in (v, outputs.out, outputs.out_rest)
        )
        columns = outputs._replace(out=out, out_rest=rest)
        _plan_columns(plan, replace(problem, inputs=problem.inputs._replace(v=own)), tiles, columns)


def _plan_columns(plan: Plan, problem: Problem, tiles: ForwardTiles, outputs: Outputs[View]) -> None:
    shape, scales = problem.batch_shape, None
    dim, v_dim = tile_width(problem.dim), tile_width(problem.v_dim)
    maps: list[Descriptor | None]
    if takes_fp8(problem):
        blocks = quantised(plan, problem, dim, v_dim)
        maps = [
            token_map(problem, view.widen(len(shape) + 3), *view.shape[1:]) for view in (blocks.q, blocks.k, blocks.v)
        ]
        scales = fp8.Scales(blocks.gains, blocks.scales, gl.constexpr(max(dim, v_dim)))
        problem = replace(problem, shifts=blocks.shifts)
    else:
        maps = _maps(problem, tiles)
    by_tma = tiles.out_columns and outputs.out.dtype == problem.dtype and mappable(problem, outputs.out)
    out_map = token_map(problem, outputs.out, 64, min(v_dim, tiles.out_columns)) if by_tma else None
    results = results_of(problem, outputs, lambda view: strided(view, shape, v_dim))
    results = results._replace(out=None) if by_tma else results

    call = call_of(plan, problem, tiles, splitting(problem, tiles.keys), scales)
    if tiles.latent:
        launch_persistent(plan, problem, tiles, call, hopper_latent, results)
    else:
        terms, constants = term_maps(problem, 64, tiles.keys, tiles.term_room), (tiles.bands, DTYPES[problem.dtype])
        arguments = (*maps, *terms, out_map, results, *map(gl.constexpr, constants))
        launch_persistent(plan, problem, tiles, call, hopper_forward, *arguments)
    if call.split and call.split.count > 1:
        merge_splits(plan, problem, call.split, results)


def _maps(problem: Problem, tiles: ForwardTiles) -> list[Descriptor | None]:
    """Of q, k and v."""
    (q, k, v), rows = problem.qkv, run_of(problem, tiles.keys // tiles.slices)
    dim, v_dim = 64 if tiles.bands > 1 else tile_width(problem.dim), tile_width(problem.v_dim)
    q_map = None if tiles.packs else token_map(problem, q, 64, dim)
    if tiles.gathers:
        return [q_map, None, None]
    if rows < tiles.keys:  # See `load_into`.
        dim, v_dim = min(dim, 64), min(v_dim, 64)
    return [q_map, token_map(problem, k, rows, dim), token_map(problem, v, rows, v_dim)]


@gluon.jit
def hopper_forward(
    q_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    bias_map: TensorMap,
    mask_map: TensorMap,
    out_map: TensorMap,
    results: Results,
    BANDS: gl.constexpr,
    DTYPE: gl.constexpr,
    call: ForwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    K_TILE: gl.constexpr = [call.KEYS, call.D if BANDS == 1 else 64]
    V_TILE: gl.constexpr = [call.KEYS, call.DV] if call.scales is None else [call.DV, call.KEYS]
    q = allocate_rows(DTYPE, call.GROUPS, [64, call.D]) if call.PACKED else allocate_tiles(q_map, call.GROUPS * BANDS)
    shared = ForwardShared(
        open_queue(call.GROUPS),
        open_requests(),
        open_channel(q, call.GROUPS, 1),
        (),
        _open_keys(call, k_map, DTYPE, BANDS, K_TILE, FIRST_NAME),
        _open_keys(call, v_map, DTYPE, 1, V_TILE, FIRST_NAME + call.STAGES),
        open_term(bias_map, call.GROUPS),
        open_term(mask_map, call.GROUPS),
    )
    fence_async_shared()
    wait_for_previous(PDL)
    out = () if out_map is None else (out_map, allocate_tiles(out_map, call.GROUPS))
    maps = ForwardMaps(q_map, None, k_map, v_map, bias_map, mask_map)
    start_warps(attend, load_walk, call, shared, Own(out, results, _allocate_earlier(call)), maps, schedule, counter)


@gluon.jit
def _open_keys(
    call: ForwardCall,
    tokens: TensorMap,
    DTYPE: gl.constexpr,
    BANDS: gl.constexpr,
    TILE: gl.constexpr,
    NAME: gl.constexpr,
) -> Channel:
    if tokens is None:
        channel = open_gathered(call, allocate_rows(DTYPE, call.STAGES, TILE), NAME)
    else:
        channel = open_inbox(allocate_tiles(tokens, call.STAGES * BANDS, TILE), call.STAGES, call.GROUPS, NAME)
    return channel


@gluon.jit
def _allocate_earlier(call: ForwardCall) -> tuple:
    spans = ()
    for at in gl.static_range(len(call.v_spans) if call.SPLIT_KEYS else 0):
        spans += (_allocate_sums(call.GROUPS, call.v_spans[at][1]),)
    return spans


@gluon.jit
def _allocate_sums(COUNT: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Four threads hold 8 floats of a row, and four such rows fill the banks."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(4, WIDTH // 8), [1, 0])
    return gl.allocate_shared_memory(gl.float32, [COUNT, 64, WIDTH], LAYOUT)
