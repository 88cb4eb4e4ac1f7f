"""The Hopper back end: Gluon kernels for sm_90, with TMA, wgmma and warp specialisation."""

import functools
import warnings

import torch
import triton

from attnkit.backends.common.scores import TERMS
from attnkit.backends.common.split_kv import is_decode
from attnkit.backends.side_kernels.cache_append import append
from attnkit.backends.side_kernels.check_edges import check_values
from attnkit.backends.triton.backward import backward as portable_backward
from attnkit.backends.triton.dual import dual as portable_dual
from attnkit.backends.triton.probabilities import probabilities
from attnkit.problem import BLOCKS, E4M3, LISTS, PARTIAL_TILES, SERVING, Gradients, Outputs, Problem, Saved, Tangents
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
    "dual",
    "forward",
    "probabilities",
    "unavailable",
]

FEATURES = TERMS - (LISTS - BLOCKS) | PARTIAL_TILES | SERVING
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
    if problem.empty:
        return None
    from attnkit.backends.hopper import serving

    inputs, options, size = problem.inputs, problem.options, max(problem.dim, problem.v_dim)
    is_fp8 = options.fp8 or inputs.q.dtype == E4M3
    if serving.is_latent(problem):
        return None
    if size > MAX_HEAD_SIZE:
        return f"the head size is {size}, and it takes up to {MAX_HEAD_SIZE}, or latent heads without score terms"
    if inputs.key_indices or "sparse_cache" in problem.features:
        return "it takes indices only at latent heads, and no other pattern over a cache"
    if inputs.q.dtype == E4M3 and (inputs.k.dtype != E4M3 or size > 128 or problem.indirect):
        return "it takes an e4m3 q only with such k and v, at head sizes up to 128, and without a table"
    if is_fp8 and problem.features & (PARTIAL_TILES | SERVING):
        return f"its FP8 kernel does not take {', '.join(sorted(problem.features & (PARTIAL_TILES | SERVING)))}"
    if options.batch_invariant and size > 128:
        return "it takes batch_invariant at head sizes up to 128"
    if serving.gathers(problem) and size > 256:
        return "it gathers keys at head sizes up to 256"
    if (options.num_splits or 1) > 1 and not serving.packs_heads(problem):
        return "it does not split the keys in FP8, under a pattern, or of values wider than 256"
    if options.backend is None and not options.batch_invariant and is_decode(problem):
        return "there are few queries, for which the portable kernel has smaller tiles"
    return None


def describe(problem: Problem) -> str:
    from attnkit.backends.hopper.serving import splitting
    from attnkit.backends.hopper.tuning import forward_tiles, takes_fp8

    tiles = forward_tiles(problem)
    split = splitting(problem, tiles.keys)
    notes = {
        f"{tiles.programs} programs on an SM": tiles.programs > 1,
        "FP8": takes_fp8(problem),
        "a fixed reference": tiles.fixed,
        f"{tiles.pair_rows} pair rows": tiles.pair_rows,
        "latent heads": tiles.latent,
        "gathered keys": tiles.gathers,
        split and f"{split.heads} heads packed, keys split in {split.splits}": tiles.packs,
    }
    return (
        f"forward: {64 * (1 if tiles.latent else tiles.groups)} x {tiles.keys} tiles, {tiles.groups} warpgroups, "
        f"{tiles.stages} stages{''.join(f', {note}' for note, holds in notes.items() if holds)}\n"
        f"backward: {_describe_backward(problem)}"
    )


def _describe_backward(problem: Problem) -> str:
    from attnkit.backends.hopper.tuning import backward_tiles, dq_tiles

    if _is_indexed(problem):
        return "64 heads x 64 keys, 2 warpgroups, atomics for dk and dv"
    if _borrows_backward(problem):
        return "the portable kernels"
    tiles, apart = backward_tiles(problem), dq_tiles(problem)
    return (
        f"{tiles.queries} x {tiles.keys} tiles, 2 warpgroups, {tiles.stages} stages"
        f"{f'; dq apart, in {64 * apart.groups} x {apart.keys} tiles' * (not tiles.piece)}"
    )


def _is_indexed(problem: Problem) -> bool:
    return problem.inputs.key_indices is not None and not (problem.options.deterministic or problem.options.softcap)


def _borrows_backward(problem: Problem) -> bool:
    return problem.inputs.key_indices is not None or problem.dim > MAX_HEAD_SIZE


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    from attnkit.backends.hopper.forward_kernel import plan_forward

    plan_forward(plan, problem, outputs)


def dual(plan: Plan, problem: Problem, along: Tangents[View], outputs: Outputs[View], tangents: Outputs[View]) -> None:
    from attnkit.backends.hopper.forward_dual import plan_dual

    planner = plan_dual if max(problem.dim, problem.v_dim) <= 128 else portable_dual
    planner(plan, problem, along, outputs, tangents)


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    from attnkit.backends.hopper.backward_indices import plan_indexed
    from attnkit.backends.hopper.backward_kernel import plan_backward

    planner = (
        plan_indexed if _is_indexed(problem) else portable_backward if _borrows_backward(problem) else plan_backward
    )
    planner(plan, problem, saved, gradients)
