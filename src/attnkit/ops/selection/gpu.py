"""The selectors' steps as plans of kernels.py's launches. operators.py says what each gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from attnkit.backends.common.strided import strided
from attnkit.backends.side_kernels.tile_lists import list_blocks
from attnkit.backends.triton.tuning import tile_width
from attnkit.ops.selection import kernels
from attnkit.problem import RUN
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.sizes import cdiv, least
from attnkit.runtime.view import View


def _pool(plan: Plan, x: View, block: int, measure: bool) -> tuple[View, View | None]:
    *batch, heads, length, dim = x.shape
    rows, width = (*batch, heads, cdiv(length, block)), tile_width(dim)
    means, similarity = plan.empty((*rows, dim), torch.float32), plan.empty(rows, torch.float32) if measure else None
    if programs := math.prod(rows):
        # A thread takes 16 bytes of 16-bit rows at a step, so the sums cross threads only once.
        tiles = map(tl.constexpr, (block, max(1024 // width, 8), width))
        arguments = (strided(x, tuple(batch), width), means, similarity, heads, length, *tiles)
        launch(plan, kernels.pool, programs, *arguments, num_warps=4)
    return means, similarity


def pool(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    return _pool(plan, views["x"], int(settings["block"]), True)


def best_blocks(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    q, k, block_q, block_k = views["q"], views["k"], int(settings["block_q"]), int(settings["block_k"])
    (q_means, _), (k_means, _) = _pool(plan, q, block_q, False), _pool(plan, k, block_k, False)
    shape = (*q_means.shape[:-1], k_means.shape[-2])
    scores, kept = plan.empty(shape, torch.float32), plan.empty(shape, torch.bool)
    if 0 not in shape:
        stacks = math.prod(k.shape[:-2])
        plan.call(_multiply, _stacked(q_means, stacks), _stacked(k_means, stacks).swap(1, 2), _stacked(scores, stacks))
        arguments = (
            scores,
            kept,
            settings["count"],
            q.shape[-2],
            k.shape[-2],
            int(settings["causal"]),
            block_q,
            block_k,
            tl.constexpr(512),
        )
        launch(plan, kernels.keep_best, math.prod(shape[:-1]), *arguments, num_warps=1)
    return [kept]


def _stacked(x: View, stacks: int) -> View:
    """A contiguous tensor as `stacks` matrices: the query heads of a group end up in one."""
    size, columns = math.prod(x.shape) // stacks, x.shape[-1]
    return View(x.slot, x.dtype, (stacks, size // columns, columns), (size, columns, 1))


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.bmm(a, b, out=out)


def block_lists(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    return [list_blocks(plan, side) for side in (views["block_map"], views["block_map"].swap(-1, -2))]


def weigh_lines(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    q, k, lse = views["q"], views["k"], plan.contiguous(views["lse"])
    *batch, heads, queries, dim = q.shape
    keys, width = k.shape[-2], tile_width(dim)
    masses = [plan.empty((*batch, heads, keys), torch.float32) for _ in range(2)]
    if programs := math.prod(q.shape[:-2]) * cdiv(keys, RUN):
        operands = (strided(x, tuple(batch), width) for x in (q, k))
        extent = kernels.Extent(heads, heads // k.shape[-3], queries, keys)
        precision = "tf32x3" if q.dtype == torch.float32 and plan.machine.kind == "cuda" else "ieee"
        constants = map(tl.constexpr, (width, min(width, 128 // q.dtype.itemsize), precision))
        arguments = (*operands, lse, *masses, extent, int(dim) ** -0.5, *constants)
        launch(plan, kernels.weigh_lines, programs, *arguments, num_warps=4)
    return masses


def list_lines(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    columns, distances = plan.contiguous(views["columns"]), plan.contiguous(views["distances"])
    queries, keys = settings["queries"], settings["keys"]
    rows = (*columns.shape[:-1], cdiv(queries, RUN))
    run_room = least(distances.shape[-1], cdiv(keys, RUN))
    run_count, column_count = plan.empty(rows, torch.int32), plan.empty(rows, torch.int32)
    runs, singles = (plan.zeros((*rows, room), torch.int32) for room in (run_room, columns.shape[-1]))
    lists = run_count, runs, column_count, singles
    if programs := math.prod(rows):
        lines = kernels.Lines(columns, columns.shape[-1], distances, distances.shape[-1])
        arguments = (lines, kernels.Lists(*lists, run_room), queries, keys, tl.constexpr(1024))
        launch(plan, kernels.list_lines, programs, *arguments, num_warps=4)
    return lists
