"""The Hopper back end: Gluon kernels for sm_90, with TMA, wgmma and warp specialisation."""

import functools
import warnings

import torch
import triton

from attnkit.backends.common.scores import TERMS
from attnkit.backends.common.split_kv import is_decode
from attnkit.backends.side_kernels.cache_append import append
from attnkit.backends.side_kernels.check_edges import check_values
from attnkit.backends.triton.probabilities import probabilities
from attnkit.problem import BLOCKS, E4M3, LISTS, PARTIAL_TILES, Gradients, Outputs, Problem, Saved
from attnkit.runtime.compiler import TRITON_VERSIONS, is_known_triton
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

__all__ = [
    "FEATURES",
    "append",
    "backward",
    "check_values",
    "declines",
    "describe",
    "forward",
    "probabilities",
    "unavailable",
]

FEATURES = TERMS - (LISTS - BLOCKS) | PARTIAL_TILES | {"packed_cache"}
MAX_HEAD_SIZE = 512


def unavailable(machine: Machine) -> str | None:
    if (machine.kind, machine.arch) != ("cuda", 90):
        return "it needs an sm_90 GPU"
    return (
        "TRITON_INTERPRET is set, and Gluon has no interpreter" if triton.knobs.runtime.interpret else _wrong_triton()
    )


@functools.cache
def _wrong_triton() -> str | None:
    """Gluon changes between releases, so the kernels are imported only once the version is known to suit them."""
    if is_known_triton():
        return None
    reason = f"Triton is {triton.__version__}, and it needs {TRITON_VERSIONS[0]} to {TRITON_VERSIONS[-1]}"
    warnings.warn(f"attnkit's Hopper back end is off: {reason}. The slower portable kernels will serve.", stacklevel=1)
    return reason


def declines(problem: Problem) -> str | None:
    if problem.dtype not in (torch.bfloat16, torch.float16):
        return f"the dtype is {problem.dtype}, and it takes bfloat16 and float16"
    if (size := max(problem.dim, problem.v_dim)) > MAX_HEAD_SIZE:
        return f"the head size is {size}, and it takes up to {MAX_HEAD_SIZE}"
    inputs, options = problem.inputs, problem.options
    if inputs.k.dtype == E4M3 and (inputs.q.dtype != E4M3 or size > 128):
        return "it takes e4m3 only for q, k and v together, at head sizes up to 128"
    if (options.fp8 or inputs.q.dtype == E4M3) and problem.features & PARTIAL_TILES:
        return "its FP8 kernel takes patterns only of whole blocks"
    if problem.indirect and not problem.empty:
        from attnkit.backends.hopper.page_runs import unreadable

        if reason := unreadable(problem):
            return reason
    if options.num_splits is not None and options.num_splits > 1:
        return "it does not split the keys"
    if options.backend is None and not problem.empty and is_decode(problem):
        return "there are few queries, and the portable kernel can pack their heads and split the keys"
    return None


def describe(problem: Problem) -> str:
    from attnkit.backends.hopper.tuning import backward_tiles, dq_tiles, forward_tiles, takes_fp8

    ahead, back = forward_tiles(problem), backward_tiles(problem)
    return (
        f"forward: {64 * ahead.groups} x {ahead.keys} tiles, {ahead.groups} warpgroups, {ahead.stages} stages"
        f"{f', {ahead.programs} programs on an SM' * (ahead.programs > 1)}{', FP8' * takes_fp8(problem)}"
        f"{', a fixed reference' * ahead.fixed}\n"
        f"backward: {back.queries} x {back.keys} tiles, 2 warpgroups, {back.stages} stages"
        f"{f'; dq apart, in {64 * dq_tiles(problem).groups} x {dq_tiles(problem).keys} tiles' * (not back.piece)}"
    )


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    from attnkit.backends.hopper.forward_kernel import plan_forward

    plan_forward(plan, problem, outputs)


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    from attnkit.backends.hopper.backward_kernel import plan_backward

    plan_backward(plan, problem, saved, gradients)
