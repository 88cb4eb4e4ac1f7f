"""Attention as operators in `torch.ops.attnkit`, for torch.compile, torch.export and torch.vmap.

Each takes the fields of `Inputs`, any other tensors, and the fields of `Options`. An absent result is an empty tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.attention import autograd as ops
from attnkit.ops.attention import planner
from attnkit.ops.attention.planner import INPUTS
from attnkit.problem import Appendix, Inputs, Options, Saved, is_additive, result_dtype
from attnkit.runtime.view import signature

TYPES = {str: "str", float: "float", int: "SymInt", bool: "bool", torch.dtype: "ScalarType"}
OPTIONS = [
    f"{TYPES[kind] if kind in TYPES else TYPES[kind.__args__[0]] + '?'} {name}_"
    for name, kind in Options.__annotations__.items()
]


def _operator(name: str, more: Sequence[str], last: Sequence[str], results: int, written: Sequence[str] = ()) -> Any:
    marks = {name: f"({name}!)" for name in written}
    tensors = [f"Tensor{marks.get(x, '')}{'' if x in ('q', 'k', 'v') else '?'} {x}" for x in (*Inputs._fields, *more)]
    schema = f"({', '.join([*tensors, *OPTIONS, *last])}) -> ({', '.join(['Tensor'] * results)})"
    return torch.library.custom_op(f"attnkit::{name}", mutates_args=written, schema=schema)


def _options(arguments: Sequence[Any]) -> Options:
    return Options._make(arguments[-len(OPTIONS) :])


def _run(build: Callable[..., planner.Planned], arguments: Sequence[Any], *last: Any) -> tuple[Tensor, ...]:
    tensors = arguments[: -len(OPTIONS)]
    tf32, check = ops.ambient(tensors[0])
    plan = build(_options(arguments)._replace(tf32=tf32, check=check), signature(tensors), *last).plan
    return tuple(tensors[0].new_empty(0) if x is None else x for x in plan(*tensors))


@_operator("attention", (), (), 3)
def attention(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(planner.forward, arguments)


@_operator("attention_backward", Saved._fields, ["bool want_dbias"], 5)
def attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(planner.backward, arguments[:-1], arguments[-1])


@_operator("attention_with_kvcache", Appendix._fields, ["bool interleaved"], 2, written=("k", "v"))
def attention_with_kvcache(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(planner.kvcache, arguments[:-1], arguments[-1])[:2]


@_operator("attention_probs", (), (), 1)
def attention_probs(*arguments: Any) -> Tensor:
    return _run(planner.probabilities, arguments)[0]


def _like_lse(q: Tensor, options: Options) -> Tensor:
    shape = q.shape[:-1] if options.layout == "bhsd" else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(shape, dtype=torch.promote_types(result_dtype(q.dtype), torch.float32))


@attention.register_fake
def _fake_attention(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options = Inputs._make(arguments[:INPUTS]), _options(arguments)
    q = inputs.q
    out = q.new_empty((*q.shape[:-1], inputs.v.shape[-1]), dtype=options.out_dtype or result_dtype(q.dtype))
    return out, _like_lse(q, options), _like_lse(q, options) if is_additive(inputs, options) else q.new_empty(0)


@attention_backward.register_fake
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    (q, k, v, bias), options = arguments[:4], _options(arguments[:-1])
    dbias = bias.new_empty(bias.shape) if arguments[-1] and bias is not None else q.new_empty(0)
    return *(x.new_empty(x.shape, dtype=options.out_dtype) for x in (q, k, v)), dbias, _like_lse(q, options)


@attention_with_kvcache.register_fake
def _fake_kvcache(*arguments: Any) -> tuple[Tensor, ...]:
    return _fake_attention(*arguments[:-1])[:2]


@attention_probs.register_fake
def _fake_probs(*arguments: Any) -> Tensor:
    inputs, options = Inputs._make(arguments[:INPUTS]), _options(arguments)
    lse = _like_lse(inputs.q, options)
    if inputs.cu_seqlens_q is not None:
        lengths: Any = (options.max_seqlen_q, options.max_seqlen_k)
        return lse.new_empty(inputs.cu_seqlens_q.shape[0] - 1, lse.shape[0], *lengths)
    return lse.new_empty(*lse.shape, inputs.k.shape[-2 if options.layout == "bhsd" else -3])


attention.register_autograd(ops.Traced.backward, setup_context=ops.Traced.setup_context)


@attention_backward.register_vmap
def _mapped_backward(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    parts = each_in_turn(attention_backward, info.batch_size, axes, arguments)
    return tuple(map(torch.stack, zip(*parts, strict=True))), (0,) * 5


@attention.register_vmap
def _mapped(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    """The mapped axis becomes one more batch dimension, unless an option counts the sequences."""
    inputs, axis = Inputs._make(arguments[:INPUTS]), Inputs._make(axes[:INPUTS])
    if axis.sinks is not None or any(x is not None for x in inputs[Inputs._fields.index("mask") + 1 :]):
        parts = each_in_turn(attention, info.batch_size, axes, arguments)
        return tuple(map(torch.stack, zip(*parts, strict=True))), (0, 0, 0)
    names = ("q", "k", "v", "bias", "mask")
    tensors = stacked(info.batch_size, *([getattr(x, name) for name in names] for x in (axis, inputs)), whole=3)
    options = _options(arguments)
    results = attention(*inputs._replace(**dict(zip(names, tensors, strict=True))), *options)
    return results, (0, 0, 0 if is_additive(inputs, options) else None)


def each_in_turn(operator: Any, size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    return [
        operator(*(x if axis is None else x.select(axis, index) for x, axis in zip(arguments, axes, strict=True)))
        for index in range(size)
    ]


def stacked(size: int, axes: Sequence[Any], tensors: Sequence[Any], *, whole: int) -> list[Any]:
    """The tensors with the mapped axis in front. The first `whole` need it, and the rest may broadcast over it."""
    results: list[Any] = []
    for at, (x, axis) in enumerate(zip(tensors, axes, strict=True)):
        if axis is not None:
            x = x.movedim(axis, 0)
            x = x[(slice(None),) + (None,) * (results[0].ndim - x.ndim)] if at >= whole else x
        results.append(x.expand(size, *x.shape) if axis is None and at < whole else x)
    return results
