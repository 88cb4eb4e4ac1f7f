"""Attention in tiled PyTorch, with every option.

parts.py cuts a call into runs of heads, tiling.py lists the tiles that they can see, scores.py computes one tile's
scores, and passes.py holds the loops.
"""

from attnkit.backends.cpu import fused, passes, tiling
from attnkit.machine import Machine
from attnkit.plan import Plan
from attnkit.problem import Gradients, Outputs, Problem, Saved
from attnkit.view import View


def unavailable(machine: Machine) -> str | None:
    return None if machine.kind == "cpu" else "the tensors are not on the CPU"


def declines(problem: Problem) -> str | None:
    return None


def describe(problem: Problem) -> str:
    tiles = f"tiles of up to {tiling.TILE_QUERIES} queries by {tiling.TILE_KEYS} keys, in {problem.lse_dtype}"
    return f"{tiles}; PyTorch's fused kernel where no score is hidden" if fused.takes(problem) else tiles


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    plan.call(passes.forward, problem, problem.inputs, outputs)


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    plan.call(passes.backward, problem, problem.inputs, saved, gradients)


def probabilities(plan: Plan, problem: Problem, outputs: Outputs[View], probs: View) -> None:
    plan.call(passes.probabilities, problem, problem.inputs, outputs, probs)
