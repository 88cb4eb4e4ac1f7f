"""Checks a call's tensors against each other, and turns them into a `Problem`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from attnkit.problem import E4M3, Appendix, Inputs, Options, Problem, by_head
from attnkit.runtime.machine import Machine
from attnkit.runtime.view import Shape, Spec, View

MAX_HEAD_SIZE = 512
MAX_LENGTH = 2**29
"""Keeps sums of two positions, and positions padded to whole tiles, inside 32 bits."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
PATTERN = ("block_map", "by_query", "by_key", "run_count", "run_offset", "column_count", "column_index")


def problem_of(machine: Machine, options: Options, given: Inputs[View]) -> Problem:
    """Raises ValueError or TypeError, naming the argument, unless the tensors make a call."""
    q, k, v = _check_qkv(machine, options, given)
    batch_shape = (_count_sequences(given),) if options.layout == "thd" else q.shape[:-3]
    bare = Problem(machine, options, Inputs(q, k, v, block_table=_table(given.block_table, batch_shape)), batch_shape)
    if given.sinks is not None:
        expect(given.sinks, "sinks", FLOATS, (bare.heads,))
    if given.rng_state is not None:
        expect(given.rng_state, "rng_state", (torch.int64,), (2,))
    names = _range_names(options)
    inputs = given._replace(
        q=q,
        k=k,
        v=v,
        bias=_score_term(bare, given.bias, "bias", FLOATS),
        mask=_score_term(bare, given.mask, "mask", (torch.bool, *FLOATS)),
        sinks=given.sinks and given.sinks.widen(len(q.shape), trailing=2),
        alibi_slopes=_slopes(bare, given.alibi_slopes),
        q_offset=_per_sequence(bare, given.q_offset, "q_offset"),
        key_start=_per_sequence(bare, given.key_start, names[0]),
        key_end=_per_sequence(bare, given.key_end, names[1]),
        q_descale=_descale(bare, given.q_descale, "q", q),
        k_descale=_descale(bare, given.k_descale, "k", k),
        v_descale=_descale(bare, given.v_descale, "v", v),
        block_table=bare.inputs.block_table,
        cache_batch_idx=_per_sequence(bare, given.cache_batch_idx, "cache_batch_idx"),
        **_pattern(bare, given),
    )
    return Problem(machine, options, inputs, batch_shape)


def appendix_of(problem: Problem, given: Appendix[View]) -> Appendix[View]:
    k, v, cos, sin = given
    if k is None or v is None:
        return given
    leading = (problem.batch, problem.options.appended or 0, problem.kv_heads)
    dtypes = tuple(dict.fromkeys((problem.inputs.q.dtype, problem.inputs.k.dtype)))
    expect(k, "k", dtypes, (*leading, problem.dim))
    expect(v, "v", (k.dtype,), (*leading, problem.v_dim))
    if cos is not None and sin is not None:
        expect(k, "k, which is to be rotated,", FLOATS)
        expect(problem.inputs.q, "q, which is to be rotated,", FLOATS)
        expect(cos, "rotary_cos", FLOATS)
        if len(cos.shape) != 2 or 0 in cos.shape or 2 * cos.shape[1] > problem.dim:
            raise ValueError(f"rotary_cos has shape {cos.shape}; expected (positions, 1 to {problem.dim // 2})")
        expect(sin, "rotary_sin", FLOATS, cos.shape)
    return Appendix(by_head(k, "bshd"), by_head(v, "bshd"), cos, sin)


def common_device(names: Sequence[str], signature: Sequence[Any]) -> torch.device:
    device = Spec(*signature[0]).device
    for name, spec in zip(names, signature, strict=True):
        if spec is not None and Spec(*spec).device != device:
            found = Spec(*spec).device
            raise ValueError(f"{argument(name)} is on device {found}; expected {names[0]}'s device, {device}")
    return device


def argument(field: str) -> str:
    """What the caller calls a field of `Inputs`."""
    if field in PATTERN or field.endswith("_descale"):
        return "sparsity" if field in PATTERN else "descale"
    return {"key_start": "key_range (or cache_leftpad)", "key_end": "key_range (or cache_seqlens)"}.get(field, field)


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
    expect(given.q, "q", (*(FLOATS[:-1] if machine.is_gpu else FLOATS), E4M3))
    if options.out_dtype == torch.float64 and machine.is_gpu:
        raise TypeError("out_dtype is torch.float64, which only the CPU offers")
    if options.fp8 and given.q.dtype == E4M3:
        raise TypeError("precision is 'fp8' and q is e4m3 already; expected 16 or 32 bits, or no precision")
    cached, indirect = options.appended is not None, given.block_table or given.cache_batch_idx
    expect(given.k, "k_cache" if cached else "k", (given.q.dtype, E4M3) if cached else (given.q.dtype,))
    expect(given.v, "v_cache" if cached else "v", (given.k.dtype,))
    q = _tokens(given.q, "q", layout, len(given.q.shape))
    k, v = (
        _tokens(view, f"{name}_cache", "bshd", 4) if cached else _tokens(view, name, layout, len(given.q.shape))
        for name, view in zip("kv", given[1:3], strict=True)
    )
    for name, view in (("k", k), ("v", v)):
        if view.shape[:-3] != q.shape[:-3] and not indirect:
            raise ValueError(f"{name} has batch dimensions {view.shape[:-3]}; expected q's, {q.shape[:-3]}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has head size {k.shape[-1]}; expected q's, {q.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has shape {given.v.shape}; expected the length and heads of k, of shape {given.k.shape}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads} heads, in layout {layout!r}")
    return q, k, v


def _tokens(view: View, name: str, layout: str, rank: int) -> View:
    rank = 3 if layout == "thd" else max(rank, 3)
    if len(view.shape) != rank:
        axes = {"bshd": "(..., S, H, D)", "bhsd": "(..., H, S, D)", "thd": "(total, H, D)"}[layout]
        raise ValueError(f"{name} has shape {view.shape}; layout {layout!r} expects {rank} dimensions, {axes}")
    if not 1 <= view.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"{name} has head size {view.shape[-1]}; expected 1 to {MAX_HEAD_SIZE}")
    if (length := by_head(view, layout).shape[-2]) > MAX_LENGTH:
        raise ValueError(f"{name} has {length} tokens; expected at most {MAX_LENGTH}")
    return by_head(view, layout)


def _count_sequences(given: Inputs[View]) -> int:
    assert given.cu_seqlens_q is not None
    expect(given.cu_seqlens_q, "cu_seqlens_q", INDICES)
    shape = given.cu_seqlens_q.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"cu_seqlens_q has shape {shape}; expected (B + 1,)")
    if given.cu_seqlens_k is not None:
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


def _range_names(options: Options) -> tuple[str, str]:
    return ("key_range's start", "key_range's end") if options.appended is None else ("cache_leftpad", "cache_seqlens")


def _descale(problem: Problem, view: View | None, name: str, scaled: View) -> View | None:
    if view is None:
        return None
    if scaled.dtype != E4M3:
        raise TypeError(f"descale is given for {name}, of dtype {scaled.dtype}; expected {E4M3}")
    heads = scaled.shape[-3]
    expect(view, f"{name}'s descale", FLOATS, (), (1,), (problem.batch, heads), (*problem.batch_shape, heads))
    if len(view.shape) == 2:
        view = view.unflatten(problem.batch_shape)
    return view.widen(len(problem.batch_shape) + 3, trailing=2)


def _table(view: View | None, batch_shape: Shape) -> View | None:
    if view is None:
        return None
    expect(view, "block_table", INDICES)
    if len(view.shape) != 2 or view.shape[:1] != batch_shape:
        raise ValueError(f"block_table has shape {view.shape}; expected ({batch_shape[0]}, pages of a sequence)")
    return view.widen(4, trailing=2).swap(1, 3)


def _pattern(problem: Problem, given: Inputs[View]) -> dict[str, View]:
    """A pattern has checked its tensors against each other, so one of them stands for all."""
    if not problem.sparse:
        return {}
    *leading, queries, keys = problem.score_shape
    block_q, block_k = problem.options.block_q, problem.options.block_k
    model = given.block_map or given.run_count
    assert model is not None
    blocks = (-(-queries // block_q), -(-keys // block_k) if given.block_map else 1)
    own = model.shape[:-2]
    fits = len(own) <= len(leading) and all(a in (1, b) for a, b in zip(own[::-1], leading[::-1], strict=False))
    if not fits or model.shape[-2:] != blocks:
        shown = None if given.block_map else -1
        raise ValueError(
            f"sparsity has shape {model.shape[:shown]}; expected {(*leading, *blocks)[:shown]}, "
            f"for scores of shape {problem.score_shape} in blocks of {block_q} x {block_k}"
        )
    return {name: view.widen(len(leading) + 2) for name in PATTERN if (view := getattr(given, name))}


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

    appended = problem.options.appended or 0
    start, end = _range_names(problem.options)
    _within(inputs.key_start, start, problem.keys)
    _within(inputs.key_end, f"{end}, before {appended} new keys," if appended else end, problem.keys - appended)
    _within(inputs.cache_batch_idx, "cache_batch_idx", inputs.k.shape[0] - 1)
    if inputs.block_table is not None and inputs.key_end is not None:
        pages, _, page, _ = inputs.k.shape
        _within(_live(inputs.block_table, (inputs.key_end + appended + page - 1) // page), "block_table", pages - 1)
    for count_name, count, name, positions in (
        ("block_count", inputs.run_count, "block_offset", inputs.run_offset),
        ("column_count", inputs.column_count, "column_index", inputs.column_index),
    ):
        if count is not None and positions is not None:
            _within(count, count_name, positions.shape[-1])
            _within(_live(positions, count), name, problem.score_shape[-1] - 1)


def check_positions(problem: Problem, inputs: Inputs[torch.Tensor], appendix: Appendix[torch.Tensor]) -> None:
    assert appendix.rotary_cos is not None
    rows, ahead = len(appendix.rotary_cos), max(problem.options.appended or 0, problem.queries * problem.windowed)
    _within(inputs.key_end, f"cache_seqlens, with {rows} positions in rotary_cos and {ahead} to add,", rows - ahead)


def _live(entries: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return entries.masked_select(torch.arange(entries.shape[-1], device=entries.device) < count)


def _within(values: torch.Tensor | None, name: str, most: int) -> None:
    if values is not None and (wrong := values[(values < 0) | (values > most)]).numel():
        raise ValueError(f"{name} holds {wrong[0]}; expected values from 0 to {most}")
