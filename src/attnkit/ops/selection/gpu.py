"""The selectors' steps as plans of kernels.py's launches. ops.py says what each gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkit.backends.common.strided import strided
from attnkit.backends.triton.tuning import tile_width
from attnkit.ops.selection import kernels
from attnkit.problem import RUN
from attnkit.runtime.launch import launch
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan, cached
from attnkit.runtime.view import Spec, View


def begin(signature: Sequence[Any]) -> tuple[Plan, list[Any]]:
    plan = Plan(Spec(*signature[0]).device, signature)
    return plan, plan.inputs


def _pool(plan: Plan, machine: Machine, x: View, block: int, measure: bool) -> tuple[View, View | None]:
    *batch, heads, length, dim = x.shape
    rows, width = (*batch, heads, triton.cdiv(length, block)), tile_width(dim)
    means, similarity = plan.empty((*rows, dim), torch.float32), plan.empty(rows, torch.float32) if measure else None
    if programs := math.prod(rows):
        # A thread takes 16 bytes of 16-bit rows at a step, so the sums cross threads only once.
        tiles = map(tl.constexpr, (block, max(1024 // width, 8), width))
        arguments = (strided(x, tuple(batch), width), means, similarity, heads, length, *tiles)
        launch(plan, machine, kernels.pool, programs, *arguments, num_warps=4)
    return means, similarity


@cached
def pool(block: int, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (x,) = begin(signature)
    plan.results = _pool(plan, machine, x, block, True)
    return plan


@cached
def best_blocks(
    count: int, causal: bool, block_q: int, block_k: int, signature: Sequence[Any], machine: Machine
) -> Plan:
    plan, (q, k) = begin(signature)
    (q_means, _), (k_means, _) = _pool(plan, machine, q, block_q, False), _pool(plan, machine, k, block_k, False)
    shape = (*q_means.shape[:-1], k_means.shape[-2])
    scores, kept = plan.empty(shape, torch.float32), plan.empty(shape, torch.bool)
    plan.results = [kept]
    if 0 not in shape:
        stacks = math.prod(k.shape[:-2])
        plan.call(_multiply, _stacked(q_means, stacks), _stacked(k_means, stacks).swap(1, 2), _stacked(scores, stacks))
        arguments = (scores, kept, count, q.shape[-2], k.shape[-2], int(causal), block_q, block_k, tl.constexpr(512))
        launch(plan, machine, kernels.keep_best, math.prod(shape[:-1]), *arguments, num_warps=1)
    return plan


def _stacked(x: View, stacks: int) -> View:
    """A contiguous tensor as `stacks` matrices: the query heads of a group end up in one."""
    size, columns = math.prod(x.shape) // stacks, x.shape[-1]
    return View(x.slot, x.dtype, (stacks, size // columns, columns), (size, columns, 1))


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.bmm(a, b, out=out)


@cached
def weigh_lines(signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (q, k, lse) = begin(signature)
    *batch, heads, queries, dim = q.shape
    keys, width = k.shape[-2], tile_width(dim)
    plan.results = masses = [plan.empty((*batch, heads, keys), torch.float32) for _ in range(2)]
    if programs := math.prod(q.shape[:-2]) * triton.cdiv(keys, RUN):
        operands = (strided(x, tuple(batch), width) for x in (q, k))
        extent = kernels.Extent(heads, heads // k.shape[-3], queries, keys)
        precision = "tf32x3" if q.dtype == torch.float32 and machine.kind == "cuda" else "ieee"
        constants = map(tl.constexpr, (width, min(width, 128 // q.dtype.itemsize), precision))
        arguments = (*operands, lse, *masses, extent, dim**-0.5, *constants)
        launch(plan, machine, kernels.weigh_lines, programs, *arguments, num_warps=4)
    return plan


@cached
def list_lines(queries: int, keys: int, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (columns, distances) = begin(signature)
    rows = (*columns.shape[:-1], triton.cdiv(queries, RUN))
    run_room = min(distances.shape[-1], triton.cdiv(keys, RUN))
    run_count, column_count = plan.empty(rows, torch.int32), plan.empty(rows, torch.int32)
    runs, singles = (plan.zeros((*rows, room), torch.int32) for room in (run_room, columns.shape[-1]))
    plan.results = lists = run_count, runs, column_count, singles
    if programs := math.prod(rows):
        lines = kernels.Lines(columns, columns.shape[-1], distances, distances.shape[-1])
        arguments = (lines, kernels.Lists(*lists, run_room), queries, keys, tl.constexpr(1024))
        launch(plan, machine, kernels.list_lines, programs, *arguments, num_warps=4)
    return plan
