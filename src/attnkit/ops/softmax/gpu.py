"""Adds the launches of kernels.py to a plan."""

import math
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from attnkit.backends.common.dropout import dropout_of
from attnkit.ops.softmax import kernels
from attnkit.ops.softmax.grid import Grid, Operand, choose_tile
from attnkit.ops.softmax.kernels import Moments, Source, Turns
from attnkit.ops.softmax.problem import Problem
from attnkit.runtime.compiler import Long, Multiple
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least, most
from attnkit.runtime.view import ALIGNMENT, View, row_major

PROGRAMS_PER_PROCESSOR = 16
"""The loop over a shared bias is split until there are about this many: a few waves, so the last matters little."""

LEAST_TURNS = 8
"""But a program keeps at least this many turns, so that the partial sums stay small beside x."""


def forward(plan: Plan, problem: Problem, out: View) -> None:
    moments, grid = _measure(plan, problem), _grid(problem, out)
    arguments = (_source(problem, grid), grid.layout(), moments, grid.operand(out))
    options = {"num_warps": grid.tile.warps}
    if problem.machine.kind == "cuda" and grid.tile.registers:
        options["maxnreg"] = grid.tile.registers
    launch(plan, kernels.forward, grid.programs, *arguments, **options)


def backward(plan: Plan, problem: Problem, dx: View, dbias: View | None) -> None:
    moments, grid = _measure(plan, problem), _grid(problem, dx, dbias)
    parts, sums, target, turns = 1, None, None, None
    if dbias is not None:
        wanted = cdiv(PROGRAMS_PER_PROCESSOR * problem.machine.processors, grid.programs)
        each = least(most(cdiv(grid.turns, wanted), LEAST_TURNS), grid.turns)
        parts = cdiv(grid.turns, each)
        sums, target = _partial_sums(plan, grid, dbias, parts)
        stride = 0 if sums is None else sums.strides[0]
        turns = Turns(grid.turns, each, grid.programs, Multiple(Long(stride), grid.vector))
    arguments = (_source(problem, grid), grid.layout(), moments, grid.operand(dx), target, turns)
    launch(plan, kernels.backward, parts * grid.programs, *arguments, num_warps=grid.tile.warps)
    if sums is not None:
        plan.call(_add_up, sums, dbias)


def _partial_sums(plan: Plan, grid: Grid, dbias: View, parts: int) -> tuple[View | None, Operand | None]:
    """An fp32 buffer (parts, rows, *dbias.shape), or None if one program has a whole sum; and what the kernel writes.

    Where the rows of one tile share a row of the bias, each of them leaves a partial sum of its own.
    """
    rows = min(grid.tile.rows, grid.tiled.size) if grid.tiled.shared else 1
    if parts * rows == 1:
        return None, grid.operand(dbias)
    sums = plan.empty((parts, rows, *dbias.shape), torch.float32)
    target = grid.operand(sums.select(0).select(0))
    assert target is not None
    if grid.tiled.shared:
        target = target._replace(
            steps=target.steps._replace(row=replace(target.steps.row, value=Long(sums.strides[1])))
        )
    return sums, target


def _add_up(sums: Tensor, dbias: Tensor) -> None:
    dbias.copy_(sums.sum((0, 1)))


def _grid(problem: Problem, result: View, dbias: View | None = None) -> Grid:
    x, mask, bias, dout = (getattr(problem.inputs, name) for name in ("x", "mask", "bias", "dout"))
    views = [view for view in (x, mask, bias, dout) if view is not None]
    aligned = problem.length * x.dtype.itemsize % ALIGNMENT == 0 and all(
        v.aligned_rows and v.dtype == x.dtype for v in views
    )
    tile = choose_tile(problem.length, x.dtype.itemsize, aligned)
    if dbias is None:
        return Grid(x, [*views, result], tile)
    return Grid(x, [*views, result, dbias], tile, shared=[size == 1 for size in dbias.shape[:-1]])


def _source(problem: Problem, grid: Grid) -> Source:
    x, mask, bias, state, dout = problem.inputs
    return Source(
        grid.operand(x),
        grid.term(mask),
        grid.term(bias),
        grid.operand(dout),
        dropout_of(state, problem.p),
        grid.steps(dict(enumerate(row_major(problem.rows)))),
        tl.constexpr(problem.from_output),
        tl.constexpr(mask is not None and mask.dtype == torch.bool),
    )


def _measure(plan: Plan, problem: Problem) -> Moments | None:
    """The moments of whole rows, if a row takes several tiles."""
    x = problem.inputs.x
    # A contiguous stand-in for the result keeps axes apart wherever the rows' numbers need that.
    grid = _grid(problem, replace(x, strides=row_major(x.shape)))
    if grid.pieces == 1:
        return None
    count = math.prod(problem.rows)
    pieces = Moments._make(plan.empty((count, grid.pieces), torch.float32) for _ in Moments._fields)
    rows = Moments._make(plan.empty((count,), torch.float32) for _ in Moments._fields)
    arguments = (_source(problem, grid), grid.layout(), pieces)
    launch(plan, kernels.measure, grid.programs, *arguments, num_warps=grid.tile.warps)
    plan.call(_join_pieces, pieces, rows)
    return rows


def _join_pieces(pieces: Moments, rows: Moments) -> None:
    torch.amax(pieces.peak, 1, out=rows.peak)
    rescale = (pieces.peak - rows.peak[:, None]).exp_()
    torch.sum(pieces.total * rescale, 1, out=rows.total)
    torch.sum(pieces.dot * rescale, 1, out=rows.dot)
