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
from attnkit.backends.hopper.channels import FIRST_NAME, open_channel, open_inbox
from attnkit.backends.hopper.forward_loop import Own, attend
from attnkit.backends.hopper.forward_producer import (
    ForwardCall,
    ForwardMaps,
    ForwardShared,
    launch_persistent,
    start_warps,
)
from attnkit.backends.hopper.page_runs import run_of
from attnkit.backends.hopper.staged_terms import open_term, term_maps
from attnkit.backends.hopper.tensor_maps import allocate_tiles, mappable, staged, token_map
from attnkit.backends.hopper.tuning import ForwardTiles, forward_tiles, takes_fp8
from attnkit.backends.hopper.wgmma import WIDEST, tile_width
from attnkit.backends.hopper.work_queue import TileCounter, open_queue, open_requests
from attnkit.backends.side_kernels.check_pages import with_checked_pages
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.quantise import quantised, rounded
from attnkit.problem import Outputs, Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.launch import wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def plan_forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    if not takes_fp8(problem):
        problem = with_checked_pages(plan, with_mask_tiles(plan, rounded(plan, problem)))
        q, k, v = (staged(plan, problem, view) for view in problem.qkv)
        problem = replace(problem, inputs=problem.inputs._replace(q=q, k=k, v=v))
    tiles = forward_tiles(problem)
    for first in range(0, problem.v_dim, WIDEST):
        v, out = (x.narrow(-1, first, min(WIDEST, problem.v_dim - first)) for x in (problem.inputs.v, outputs.out))
        _plan_columns(plan, replace(problem, inputs=problem.inputs._replace(v=v)), tiles, outputs._replace(out=out))


def _plan_columns(plan: Plan, problem: Problem, tiles: ForwardTiles, outputs: Outputs[View]) -> None:
    shape, scales = problem.batch_shape, None
    dim, v_dim = tile_width(problem.dim), tile_width(problem.v_dim)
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
    terms = term_maps(problem, 64, tiles.keys, tiles.term_room)

    results = results_of(problem, outputs, None if by_tma else strided(outputs.out, shape, v_dim))
    arguments = (*maps, *terms, out_map, results, gl.constexpr(tiles.bands))
    launch_persistent(plan, problem, tiles, hopper_forward, *arguments, scales=scales)


def _maps(problem: Problem, tiles: ForwardTiles) -> list[Descriptor]:
    (q, k, v), rows = problem.qkv, run_of(problem, tiles.keys // tiles.slices)
    dim, v_dim = 64 if tiles.bands > 1 else tile_width(problem.dim), tile_width(problem.v_dim)
    if rows < tiles.keys:  # See `load_into`.
        return [
            token_map(problem, q, 64, dim),
            token_map(problem, k, rows, min(dim, 64)),
            token_map(problem, v, rows, min(v_dim, 64)),
        ]
    return [token_map(problem, q, 64, dim), token_map(problem, k, rows, dim), token_map(problem, v, rows, v_dim)]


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
    call: ForwardCall,
    schedule: Schedule,
    counter: TileCounter,
    PDL: gl.constexpr,
) -> None:
    V_TILE: gl.constexpr = [call.KEYS, call.DV] if call.scales is None else [call.DV, call.KEYS]
    shared = ForwardShared(
        open_queue(call.GROUPS),
        open_requests(),
        open_channel(allocate_tiles(q_map, call.GROUPS * BANDS), call.GROUPS, 1),
        (),
        open_inbox(
            allocate_tiles(k_map, call.STAGES * BANDS, [call.KEYS, call.D if BANDS == 1 else 64]),
            call.STAGES,
            call.GROUPS,
            FIRST_NAME,
        ),
        open_inbox(allocate_tiles(v_map, call.STAGES, V_TILE), call.STAGES, call.GROUPS, FIRST_NAME + call.STAGES),
        open_term(bias_map, call.GROUPS),
        open_term(mask_map, call.GROUPS),
    )
    fence_async_shared()
    wait_for_previous(PDL)
    out = () if out_map is None else (out_map, allocate_tiles(out_map, call.GROUPS))
    start_warps(
        attend,
        call,
        shared,
        Own(out, results),
        ForwardMaps(q_map, None, k_map, v_map, bias_map, mask_map),
        schedule,
        counter,
    )
