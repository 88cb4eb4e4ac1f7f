"""A call that is a single tile for PyTorch's fused kernel, whose results then become ours without a copy.

On many cores, first touching a new buffer's pages takes a tenth as long as the attention does.
"""

import torch
from torch import Tensor

from attnkit.backends.cpu import fused, loops
from attnkit.problem import PLAIN, Gradients, Inputs, Outputs, Problem, Saved
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def takes(problem: Problem) -> bool:
    right = problem.options.right
    return (
        problem.features <= PLAIN | {"right"}
        and fused.takes(problem)
        and problem.dtype == problem.out_dtype == problem.lse_dtype
        and (right is None or (right == 0 and problem.queries == problem.keys and fused.can_hide(problem)))
    )


def takes_backward(problem: Problem, saved: Saved[View]) -> bool:
    return takes(problem) and saved.dlse is None and saved.out.dtype == saved.dout.dtype == problem.dtype


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    plan.fill(outputs[:2], _forward, problem.inputs, problem.scale, problem.options.right is not None)
    plan.call(loops.void_coarse_rows, outputs, None)


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    results = (gradients.dq, gradients.dk, gradients.dv, gradients.delta)
    plan.fill(results, _backward, problem.inputs, saved, problem.scale, problem.options.right is not None)


def _forward(inputs: Inputs[Tensor], scale: float, causal: bool) -> tuple[Tensor, ...]:
    with torch.autocast("cpu", enabled=False):
        return fused.forward(inputs.q, inputs.k, inputs.v, scale, causal)


def _backward(inputs: Inputs[Tensor], saved: Saved[Tensor], scale: float, causal: bool) -> tuple[Tensor, ...]:
    delta, lse = loops.deltas(saved)[0], loops.never_empty(saved.lse)
    with torch.autocast("cpu", enabled=False):
        return *fused.backward(saved.dout, inputs.q, inputs.k, inputs.v, saved.out, lse, scale, causal), delta
