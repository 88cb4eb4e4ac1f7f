"""Checks a call's tensors against each other, and turns them into a `Problem`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from attnkit.machine import Machine
from attnkit.problem import Inputs, Options, Problem, by_head
from attnkit.view import Shape, Spec, View

MAX_HEAD_SIZE = 512
MAX_LENGTH = 2**29
"""Keeps sums of two positions, and positions padded to whole tiles, inside 32 bits."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def problem_of(machine: Machine, options: Options, given: Inputs[View]) -> Problem:
    """Raises ValueError or TypeError, naming the argument, unless the tensors make a call."""
    q, k, v = _check_qkv(machine, options, given)
    batch_shape = (_count_sequences(given),) if options.layout == "thd" else q.shape[:-3]
    bare = Problem(machine, options, Inputs(q, k, v), batch_shape)
    if given.sinks is not None:
        expect(given.sinks, "sinks", FLOATS, (bare.heads,))
    if given.rng_state is not None:
        expect(given.rng_state, "rng_state", (torch.int64,), (2,))
    inputs = given._replace(
        q=q,
        k=k,
        v=v,
        bias=_score_term(bare, given.bias, "bias", FLOATS),
        mask=_score_term(bare, given.mask, "mask", (torch.bool, *FLOATS)),
        sinks=given.sinks and given.sinks.widen(len(q.shape), trailing=2),
        alibi_slopes=_slopes(bare, given.alibi_slopes),
        q_offset=_per_sequence(bare, given.q_offset, "q_offset"),
        key_start=_per_sequence(bare, given.key_start, "key_range's start"),
        key_end=_per_sequence(bare, given.key_end, "key_range's end"),
    )
    return Problem(machine, options, inputs, batch_shape)


def common_device(names: Sequence[str], signature: Sequence[Any]) -> torch.device:
    device = Spec(*signature[0]).device
    for name, spec in zip(names, signature, strict=True):
        if spec is not None and Spec(*spec).device != device:
            name = "key_range" if name in ("key_start", "key_end") else name
            raise ValueError(f"{name} is on device {Spec(*spec).device}; expected {names[0]}'s device, {device}")
    return device


def expect(view: View, name: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> None:
    """Checks that the dtype is one of `dtypes`, and the shape one of `shapes` if any is given."""
    if view.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {view.dtype}; expected {' or '.join(map(str, dtypes))}")
    if shapes and view.shape not in shapes:
        raise ValueError(f"{name} has shape {view.shape}; expected {' or '.join(map(str, dict.fromkeys(shapes)))}")


def broadcast(view: View, name: str, shape: Shape) -> View:
    """`view` with the rank of `shape`, if it broadcasts to it."""
    if len(view.shape) <= len(shape):
        wide = view.widen(len(shape))
        if all(size in (1, full) for size, full in zip(wide.shape, shape, strict=True)):
            return wide
    raise ValueError(f"{name} has shape {view.shape}, which does not broadcast to the scores' shape {shape}")


def _check_qkv(machine: Machine, options: Options, given: Inputs[View]) -> tuple[View, View, View]:
    layout = options.layout
    expect(given.q, "q", FLOATS[:-1] if machine.is_gpu else FLOATS)
    if options.out_dtype == torch.float64 and machine.is_gpu:
        raise TypeError("out_dtype is torch.float64, which only the CPU offers")
    rank = 3 if layout == "thd" else max(len(given.q.shape), 3)
    axes = {"bshd": "(..., S, H, D)", "bhsd": "(..., H, S, D)", "thd": "(total, H, D)"}[layout]
    for name, view in zip("qkv", given[:3], strict=True):
        expect(view, name, (given.q.dtype,))
        if len(view.shape) != rank:
            raise ValueError(f"{name} has shape {view.shape}; layout {layout!r} expects {rank} dimensions, {axes}")
        if view.shape[:-3] != given.q.shape[:-3]:
            raise ValueError(f"{name} has batch dimensions {view.shape[:-3]}; expected q's, {given.q.shape[:-3]}")
        if not 1 <= view.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {view.shape[-1]}; expected 1 to {MAX_HEAD_SIZE}")
        if (length := by_head(view, layout).shape[-2]) > MAX_LENGTH:
            raise ValueError(f"{name} has {length} tokens; expected at most {MAX_LENGTH}")
    q, k, v = (by_head(view, layout) for view in given[:3])
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has head size {k.shape[-1]}; expected q's, {q.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has shape {given.v.shape}; expected the length and heads of k, of shape {given.k.shape}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads} heads, in layout {layout!r}")
    return q, k, v


def _count_sequences(given: Inputs[View]) -> int:
    assert given.cu_seqlens_q is not None and given.cu_seqlens_k is not None
    expect(given.cu_seqlens_q, "cu_seqlens_q", INDICES)
    shape = given.cu_seqlens_q.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"cu_seqlens_q has shape {shape}; expected (B + 1,)")
    expect(given.cu_seqlens_k, "cu_seqlens_k", INDICES, shape)
    return shape[0] - 1


def _score_term(problem: Problem, view: View | None, name: str, dtypes: Sequence[torch.dtype]) -> View | None:
    if view is None:
        return None
    expect(view, name, dtypes)
    return broadcast(view, name, problem.score_shape)


def _slopes(problem: Problem, view: View | None) -> View | None:
    if view is None:
        return None
    heads = problem.heads
    expect(view, "alibi_slopes", FLOATS, (heads,), (problem.batch, heads), (*problem.batch_shape, heads))
    if len(view.shape) == 2:
        view = view.unflatten(problem.batch_shape)
    return view.widen(len(problem.batch_shape) + 3, trailing=2)


def _per_sequence(problem: Problem, view: View | None, name: str) -> View | None:
    if view is None:
        return None
    expect(view, name, INDICES, (math.prod(problem.batch_shape),), problem.batch_shape, ())
    if len(view.shape) == 1:
        view = view.unflatten(problem.batch_shape)
    return view.widen(len(problem.batch_shape) + 3, trailing=3)


def check_index_values(problem: Problem, inputs: Inputs[torch.Tensor]) -> None:
    """Reads the index tensors on the host. The kernels clamp what this rejects."""
    sides = (
        ("q", inputs.cu_seqlens_q, problem.queries, problem.options.max_seqlen_q),
        ("k", inputs.cu_seqlens_k, problem.keys, problem.options.max_seqlen_k),
    )
    for side, edges, total, most in sides:
        if edges is None:
            continue
        lengths = edges.diff()
        if edges[0] != 0 or (lengths < 0).any() or edges[-1] > total:
            raise ValueError(f"cu_seqlens_{side} is {edges}; expected it to start at 0 and rise to at most {total}")
        if most is not None and (lengths > most).any():
            raise ValueError(f"max_seqlen_{side} is {most}; expected the longest length, {lengths.max()}, or more")
    for name, bound in (("start", inputs.key_start), ("end", inputs.key_end)):
        if bound is not None and ((bound < 0) | (bound > problem.keys)).any():
            raise ValueError(f"key_range's {name} is {bound.flatten()}; expected values from 0 to {problem.keys}")
