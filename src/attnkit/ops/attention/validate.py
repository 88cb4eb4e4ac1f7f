"""Checks a call's tensors against each other, and turns them into a `Problem`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from attnkit.mods import graph
from attnkit.mods.symbols import LOADABLE, kind_of
from attnkit.ops.attention.schemas import TANGENTS
from attnkit.ops.checks import FLOATS, INDICES, MAX_LENGTH, broadcast, expect, same_device
from attnkit.problem import (
    BLOCKS,
    E4M3,
    LISTS,
    MODS,
    PARTIAL_TILES,
    SCORE_MOD,
    Inputs,
    ModFields,
    NewKV,
    Options,
    Problem,
    Saved,
    Tangents,
    by_head,
    rest_width,
)
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.view import Shape, View, row_major

MAX_HEAD_SIZE = 512
MAX_KEY_SIZE = 576
"""q and k may be wider than v, by the rotary channels of a latent head."""

PATTERN = [name for name in Inputs._fields if name in BLOCKS | LISTS | PARTIAL_TILES | {"key_indices"}]
CALLERS_NAMES = {
    **dict.fromkeys(PATTERN, "sparsity"),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale"), "descale"),
    "key_start": "key_range (or cache_leftpad)",
    "key_end": "key_range (or cache_seqlens)",
    "new_k": "k",
    "new_v": "v",
    "tree_mask": "mask",
}


def problem_of(machine: Machine, views: dict[str, View], settings: Settings) -> Problem:
    """Raises ValueError or TypeError, naming the argument, unless the tensors make a call."""
    given: Inputs[View] = _fields(Inputs, views)
    options: Options = _fields(Options, settings)
    options = options._replace(block_q=int(options.block_q), block_k=int(options.block_k))
    if options.batch_invariant:
        for name, value in (
            ("sparsity", options.block_q),
            ("precision", options.fp8),
            ("num_splits", options.num_splits),
        ):
            if value:
                raise ValueError(f"batch_invariant is given with {name}; expected one of them")
    if options.fp8 and given.key_indices:
        raise ValueError("precision is 'fp8' with a pattern from indices; expected one of them")
    state = given.rng_state
    is_generator = state and machine.is_gpu and (state.dtype, state.device) == (torch.uint8, torch.device("cpu"))
    on_host = [*(mod.words for mod in MODS), *["rng_state"] * bool(is_generator)]
    same_device({name: x for name, x in views.items() if name not in on_host}, CALLERS_NAMES)
    q, k, v = _check_qkv(machine, options, given)
    batch_shape = (_count_sequences(given),) if options.layout == "thd" else q.shape[:-3]
    if k.shape[:-3] != batch_shape and _has_own_rows(options, given):
        raise ValueError(f"k_cache has {k.shape[0]} rows; expected one for each of the {batch_shape[0]} sequences")
    bare = Problem(machine, options, Inputs(q, k, v, block_table=_table(given.block_table, batch_shape)), batch_shape)
    if given.sinks is not None:
        expect(given.sinks, "sinks", FLOATS, (bare.heads,))
    if state is not None:
        expect(state, "rng_state", (torch.uint8 if is_generator else torch.int64,), (16 if is_generator else 2,))
    for mod in MODS:
        _check_function(bare, given, mod)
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
        tree_mask=_tree_mask(bare, given.tree_mask),
        **_pattern(bare, given),
    )
    return Problem(machine, options, inputs, batch_shape)


def cache_extents(views: dict[str, View], settings: Settings) -> Settings:
    """The options that a call on a cache leaves to its tensors' shapes."""
    new_k, is_packed = views.get("new_k"), settings.get("layout") == "thd"
    if new_k and len(new_k.shape) != (3 if is_packed else 4):
        expected = "(total, Hk, D) with cu_seqlens_q" if is_packed else "(B, new, Hk, D)"
        raise ValueError(f"k has shape {new_k.shape}; expected {expected}")
    found = {"appended": new_k.shape[-3] if new_k else 0}
    if not is_packed:
        return found
    if blocks := views.get("block_map") or views.get("run_count") or views.get("key_indices"):
        found["max_seqlen_q"] = settings.get("pattern_queries", blocks.shape[-2] * settings["block_q"])
        cache, table = views["k"], views.get("block_table")
        found["max_seqlen_k"] = math.prod(cache.shape[1:2]) * math.prod(table.shape[1:] if table else ())
    if mask := views.get("tree_mask"):
        if len(mask.shape) < 2 or mask.shape[-1] != mask.shape[-2]:
            raise ValueError(
                f"mask has shape {mask.shape}; with cu_seqlens_q, expected (B, n, n), for sequences of up to n queries"
            )
        found["max_seqlen_q"] = mask.shape[-1]
    return found


def new_kv_of(problem: Problem, views: dict[str, View]) -> NewKV[View]:
    given: NewKV[View] = _fields(NewKV, views)
    k, v, cos, sin = given.new_k, given.new_v, given.rotary_cos, given.rotary_sin
    if cos and not (k if problem.packed else problem.options.appended):
        raise ValueError("rotary_cos is given without new keys; expected k and v")
    if cos and problem.heads == 0:
        raise ValueError("rotary_cos is given with a q of no heads; expected at least one")
    if cos and problem.inputs.tree_mask:
        raise ValueError(
            "rotary_cos is given with mask; a draft token's position is its depth in the tree and not its slot, "
            "so expected q and k to be rotated beforehand"
        )
    if k is None:
        return given
    if not problem.options.v_in_k and v is None:
        raise TypeError("v is None; expected the new values, since v_cache is not a view of k_cache's first channels")
    if problem.options.v_in_k and (v or cos):
        raise ValueError(
            f"{'v' if v else 'rotary_cos'} is given, and v_cache is a view of k_cache's first channels; expected k "
            f"alone, {'which holds the new values' if v else 'rotated beforehand, so that the values stay as they are'}"
        )
    for name, cache in (("k_cache", problem.inputs.k), ("v_cache", problem.inputs.v)):
        if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.strides, strict=True)):
            raise ValueError(f"{name} is expanded, so its slots share memory; expected one that can be written")
    tokens = (problem.queries,) if problem.packed else (problem.batch, problem.options.appended or 0)
    leading, layout = (*tokens, problem.kv_heads), problem.options.layout
    dtypes = tuple(dict.fromkeys((problem.inputs.q.dtype, problem.inputs.k.dtype)))
    expect(k, "k", dtypes, (*leading, problem.dim))
    if v is not None:
        expect(v, "v", (k.dtype,), (*leading, problem.v_dim))
    if cos is not None and sin is not None:
        expect(k, "k, which is to be rotated,", FLOATS)
        expect(problem.inputs.q, "q, which is to be rotated,", FLOATS)
        expect(cos, "rotary_cos", FLOATS)
        if len(cos.shape) != 2 or 0 in cos.shape or 2 * cos.shape[1] > problem.dim:
            raise ValueError(f"rotary_cos has shape {cos.shape}; expected (positions, 1 to {problem.dim // 2})")
        expect(sin, "rotary_sin", FLOATS, cos.shape)
    return given._replace(new_k=by_head(k, layout), new_v=v and by_head(v, layout))


def saved_of(problem: Problem, views: dict[str, View]) -> Saved[View]:
    floats = FLOATS[:-1] if problem.machine.is_gpu else FLOATS
    found = {}
    for name in Saved._fields:
        if (view := views.get(name)) and name in ("dout", "out"):
            expect(view, name, floats, problem.shape_like(problem.inputs.q, problem.v_dim))
            found[name] = problem.by_head(view)
        elif view and name == "out_rest":
            expect(view, name, (torch.int8,), problem.shape_like(problem.inputs.q, rest_width(problem.v_dim)))
            found[name] = problem.by_head(view)
        elif view:
            expect(view, name, floats if name == "dlse" else (problem.lse_dtype,), problem.lse_shape)
            found[name] = problem.like_lse(view)
    return Saved(**found)


def tangents_of(problem: Problem, views: dict[str, View]) -> Tangents[View]:
    found = {}
    for name, own in zip(Tangents._fields, TANGENTS, strict=True):
        if view := views.get(own):
            expect(view, own, (views[name].dtype,), views[name].shape)
            trailing = 2 * (name == "sinks")
            is_term = name in ("bias", "sinks")
            found[name] = view.widen(len(problem.inputs.q.shape), trailing) if is_term else problem.by_head(view)
    return Tangents(**found)


def _fields(kind: Any, given: dict[str, Any]) -> Any:
    return kind(**{name: x for name, x in given.items() if name in kind._fields})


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
        for name, view in (("k", given.k), ("v", given.v))
    )
    for name, view in (("k", k), ("v", v)):
        if view.shape[:-3] != q.shape[:-3] and not (indirect or _has_own_rows(options, given)):
            raise ValueError(f"{name} has batch dimensions {view.shape[:-3]}; expected q's, {q.shape[:-3]}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k has head size {k.shape[-1]}; expected q's, {q.shape[-1]}")
    if options.fp8 and q.shape[-1] > MAX_HEAD_SIZE:
        raise ValueError(f"precision is 'fp8' with head size {q.shape[-1]}; expected at most {MAX_HEAD_SIZE}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has shape {given.v.shape}; expected the length and heads of k, of shape {given.k.shape}")
    heads, kv_heads = q.shape[-3], k.shape[-3]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads} heads, in layout {layout!r}")
    return q, k, v


def _has_own_rows(options: Options, given: Inputs[View]) -> bool:
    """Whether q is packed, and the cache has a row for each of its sequences."""
    is_indirect = given.block_table or given.cache_batch_idx
    return options.layout == "thd" and options.appended is not None and not is_indirect


def _tokens(view: View, name: str, layout: str, rank: int) -> View:
    rank = 3 if layout == "thd" else max(rank, 3)
    if len(view.shape) != rank:
        axes = {"bshd": "(..., S, H, D)", "bhsd": "(..., H, S, D)", "thd": "(total, H, D)"}[layout]
        raise ValueError(f"{name} has shape {view.shape}; layout {layout!r} expects {rank} dimensions, {axes}")
    widest = MAX_HEAD_SIZE if name.startswith("v") else MAX_KEY_SIZE
    if not 1 <= view.shape[-1] <= widest:
        raise ValueError(f"{name} has head size {view.shape[-1]}; expected 1 to {widest}")
    if (length := by_head(view, layout).shape[-2]) > MAX_LENGTH:
        raise ValueError(f"{name} has {length} tokens; expected at most {MAX_LENGTH}")
    view = by_head(view, layout)
    # Pinned, since a model keeps its heads, and a plan that knows them has less to work out.
    return replace(view, shape=(*view.shape[:-3], int(view.shape[-3]), view.shape[-2], int(view.shape[-1])))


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


def _tree_mask(problem: Problem, view: View | None) -> View | None:
    if view is None:
        return None
    expect(view, "mask", (torch.bool,))
    queries = problem.score_shape[-2]
    return broadcast(view, "mask", (problem.batch, queries, queries)).widen(4).swap(0, 1)


def _check_function(problem: Problem, given: Inputs[View], mod: ModFields) -> None:
    """Its text may come from a stored program, and need not fit the tensors and numbers beside it."""
    if (text := getattr(problem.options, mod.text)) is None:
        return
    function, tensors = graph.parse(text), mod.tensors_in(given)
    for view in tensors:
        expect(view, f"a tensor that {mod.text} captures", LOADABLE)
        if any(size >= 2**31 for size in view.shape):
            raise ValueError(f"{mod.text} captures a tensor of shape {view.shape}; expected each size below 2 ** 31")
    if (
        function.nodes[function.result].kind != ("f" if mod is SCORE_MOD else "b")
        or tuple((kind_of(x.dtype), len(x.shape)) for x in tensors) != function.tensors
        or any(0 in x.shape for x in tensors)
        or getattr(given, mod.words).shape[0] != 2 * (function.floats + function.ints) + 1
    ):
        raise ValueError(f"{mod.text} is given other tensors or numbers than it was traced with")
    for name, size in (("sequences", problem.batch), ("queries", problem.queries), ("keys", problem.keys)):
        if size >= graph.LIMIT:
            raise ValueError(f"{mod.text} is given with {size} {name}; expected fewer than {graph.LIMIT}")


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
    if indices := given.key_indices:
        shape = (*problem.batch_shape, problem.kv_heads, queries, indices.shape[-1])
        fits = all(a in (1, b) for a, b in zip(indices.shape[-3::-1], shape[-3::-1], strict=False))
        if not fits or len(indices.shape) > len(shape) or indices.shape[-2] != queries:
            raise ValueError(f"sparsity has indices of shape {indices.shape}; expected {shape}, by key head")
        return {"key_indices": indices.widen(len(shape))}
    built = problem.options.pattern_queries, problem.options.pattern_keys
    if built[0] is not None and built != (queries, keys):
        raise ValueError(
            f"sparsity was built for {built[0]} queries and {built[1]} keys; expected this call's {queries} and {keys}"
            + " (max_seqlen_q and max_seqlen_k)" * (problem.packed and not problem.packed_cache)
            + " (the cache's capacity)" * (problem.options.appended is not None)
        )
    if (bits := given.tile_bits) and (bits.strides != row_major(bits.shape) or not bits.aligned):
        raise ValueError(f"sparsity's bits have strides {bits.strides}; expected them contiguous, as they were built")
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
    views = {name: view for name in PATTERN if name != "tile_bits" and (view := getattr(given, name))}
    return {name: view.widen(len(leading) + 2) for name, view in views.items()}
