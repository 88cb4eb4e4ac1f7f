"""Attention in tiled PyTorch, with every option.

parts.py cuts a call into runs of heads, tiling.py lists the tiles that they can see, scores.py computes one tile's
scores, and loops.py and tangents.py hold the loops. fused.py, band.py and one_tile.py hand tiles with no score term to
PyTorch's fused kernel.
"""

from collections.abc import Sequence

from attnkit.backends.cpu import cache, fused, loops, one_tile, scores, tangents, tiling
from attnkit.problem import Gradients, NewKV, Outputs, Problem, Saved, Tangents
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

FEATURES = scores.TERMS - {"batch_invariant"}
"""How PyTorch rounds a product on the CPU depends on its shape."""


def unavailable(machine: Machine) -> str | None:
    return None if machine.kind == "cpu" else "the tensors are not on the CPU"


def declines(problem: Problem) -> str | None:
    return None


def describe(problem: Problem) -> str:
    tiles = f"tiles of up to {tiling.TILE_QUERIES} queries by {tiling.TILE_KEYS} keys, in {problem.lse_dtype}"
    return f"{tiles}; PyTorch's fused kernel for clear tiles and a window's band" if fused.takes(problem) else tiles


def check_values(plan: Plan, problem: Problem) -> Problem:
    """The planner has them read on the host."""
    return problem


def append(plan: Plan, problem: Problem, new: NewKV[View], interleaved: bool) -> View:
    q = new.rotary_cos and plan.empty(problem.inputs.q.shape, problem.dtype)
    plan.call(cache.append, problem, problem.inputs, new, interleaved, q)
    return q or problem.inputs.q


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    if one_tile.takes(problem):
        one_tile.forward(plan, problem, outputs)
    else:
        plan.call(loops.forward, problem, problem.inputs, outputs)


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    if one_tile.takes_backward(problem, saved):
        one_tile.backward(plan, problem, saved, gradients)
    else:
        plan.call(loops.backward, problem, problem.inputs, saved, gradients)


def captured_gradients(plan: Plan, problem: Problem, saved: Saved[View], gradients: Sequence[View | None]) -> None:
    plan.call(loops.captured_gradients, problem, problem.inputs, saved, *gradients)


def dual(plan: Plan, problem: Problem, along: Tangents[View], outputs: Outputs[View], found: Outputs[View]) -> None:
    plan.call(tangents.dual, problem, problem.inputs, along, outputs, found)


def hessian(plan: Plan, problem: Problem, saved: Saved[View], along: Tangents[View], product: Tangents[View]) -> None:
    plan.call(tangents.hessian, problem, problem.inputs, saved, along, product)


def probabilities(plan: Plan, problem: Problem, outputs: Outputs[View], probs: View) -> None:
    plan.call(loops.probabilities, problem, problem.inputs, outputs, probs)
