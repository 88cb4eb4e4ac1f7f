"""Splits a sum among programs when there would be too few of them, and adds their fp32 parts in a fixed order."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attnkit.backends.common.schedule import plane_by_plane
from attnkit.problem import Gradients, Problem
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

WAVES = 1.9
"""Nearly two tiles for each SM: under a causal mask, a long one and a short one."""


def head_splits(problem: Problem, block: int) -> int:
    """Among how many programs a key tile's query heads are shared."""
    tiles = plane_by_plane(problem, problem.kv_heads, problem.keys, block).total
    divisors = (count for count in range(1, problem.group) if problem.group % count == 0)
    return next((count for count in divisors if tiles * count >= WAVES * problem.machine.processors), problem.group)


@contextmanager
def key_gradient_parts(
    plan: Plan, gradients: Gradients[View], splits: int, summed: bool = False
) -> Iterator[tuple[View, ...]]:
    """dk and dv with `splits` heads in place of each. The steps that add them up follow the block's own.

    `summed` parts are fp32 zeros, for a kernel that adds to them.
    """
    wholes = (gradients.dk, gradients.dv)
    if splits == 1 and not summed:
        yield wholes
        return
    make = plan.zeros if summed else plan.empty
    parts = tuple(make((*x.shape[:-3], x.shape[-3] * splits, *x.shape[-2:]), torch.float32) for x in wholes)
    yield parts
    for whole, part in zip(wholes, parts, strict=True):
        plan.call(_add_up, whole, part, splits)


def _add_up(whole: torch.Tensor, parts: torch.Tensor, splits: int) -> None:
    whole.copy_(parts if splits == 1 else parts.unflatten(-3, (-1, splits)).sum(-3))
