"""The linear branch's two Triton passes, and their gradients. cpu.py has the same two in PyTorch."""

import importlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.define import Derivative, Operator, Results
from attnkit.ops.selection.cpu import block_total
from attnkit.ops.sharding import Axis
from attnkit.runtime import plan_cache
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan_cache import Settings, Tensors

NO_SECOND = "attnkit does not offer a double backward: the gradients of SLA's linear branch have none"


def _planned(step: str) -> Any:
    def run(tensors: Tensors, settings: Settings) -> Results:
        dispatch.uses_triton(machine_of(next(iter(tensors.values())).device), dispatch.forced() or "triton")
        return plan_cache.run(getattr(importlib.import_module("attnkit.ops.linear.gpu"), step), tensors, settings)

    return run


def _like(*names: str) -> Any:
    return lambda tensors, settings: [tensors[name].new_empty(tensors[name].shape) for name in names]


def _batch_and_heads(results: int) -> Any:
    return lambda tensors, _: [Axis({x: axis for x in tensors if x != "bias"}, (axis,) * results) for axis in (0, 1)]


def _flops(name: str, products: int) -> Any:
    return lambda tensors, settings: 2 * products * tensors[name].numel() * tensors[name].shape[-1]


def _fake_summary(tensors: Tensors, settings: Settings) -> Results:
    k = tensors["k"]
    chunks, dim = (*k.shape[:2], block_total(k.shape[2], settings["chunk"])), k.shape[3]
    return k.new_empty(*chunks, dim, dim, dtype=settings["dtype"]), k.new_empty(*chunks, 1, dim, dtype=torch.float32)


def _summary_gradients(saved: Tensors, settings: Settings, incoming: Results, _: Collection[str]) -> dict[str, Tensor]:
    if any(x is None for x in incoming):
        incoming = [
            y.zero_() if x is None else x for x, y in zip(incoming, _fake_summary(saved, settings), strict=True)
        ]
    dk, dv = _summarise_backward(saved["k"], saved["v"], *incoming, settings["feature_map"], settings["chunk"])
    return {"k": dk, "v": dv}


def _consult_gradients(saved: Tensors, settings: Settings, incoming: Results, _: Collection[str]) -> dict[str, Tensor]:
    if (dout := incoming[0]) is None:
        return {}
    dq, dproducts, dtotals, dbias = _consult_backward({"q": saved["q"], **saved, "dout": dout}, settings)
    return {"q": dq, "products": dproducts, "totals": dtotals, "base": dout, "bias": dbias.sum((0, 1, 2, 3))}


summarise = Operator(
    "linear_summarise(Tensor k, Tensor v, str feature_map, SymInt chunk, ScalarType dtype) -> (Tensor, Tensor)",
    _planned("summarise"),
    _fake_summary,
    Derivative(lambda tensors, settings, _: (tensors, settings), _summary_gradients),
    _batch_and_heads(2),
    flops=_flops("k", 1),
).by_position
"""For each chunk of keys, f(k)^T v (B, H, N, D, D) in `dtype`, and sum(f(k)) (B, H, N, 1, D) in fp32."""

_summarise_backward = Operator(
    "linear_summarise_backward(Tensor k, Tensor v, Tensor dproducts, Tensor dtotals, str feature_map, SymInt chunk)"
    " -> (Tensor, Tensor)",
    _planned("summarise_backward"),
    _like("k", "v"),
    NO_SECOND,
    flops=_flops("k", 2),
).by_position

consult = Operator(
    "linear_consult(Tensor q, Tensor products, Tensor totals, Tensor base, Tensor bias, str feature_map, SymInt chunk,"
    " float eps) -> Tensor",
    _planned("consult"),
    _like("q"),
    Derivative(
        lambda x, settings, _: ({name: x[name] for name in ("q", "products", "totals")}, settings), _consult_gradients
    ),
    _batch_and_heads(1),
    flops=_flops("q", 1),
).by_position
"""base + bias + f(q) products / (eps + f(q) totals), with a summary for each chunk of queries."""

_consult_backward = Operator(
    "linear_consult_backward(Tensor q, Tensor products, Tensor totals, Tensor dout, str feature_map, SymInt chunk,"
    " float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    _planned("consult_backward"),
    _like("q", "products", "totals", "totals"),
    NO_SECOND,
    flops=_flops("q", 3),
)
