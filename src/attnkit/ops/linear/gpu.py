"""The linear branch's passes as plans of kernels.py's launches. Tokens are (B, H, S, D)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from attnkit.backends.common.strided import Strided, strided
from attnkit.backends.triton.tuning import tile_width
from attnkit.ops.linear import kernels
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View

ROOMY = 200 * 1024
"""A GPU with this much shared memory for a program holds three stages of the largest tiles."""


def _tokens(x: View) -> Strided:
    return strided(x, x.shape[:1], tile_width(x.shape[-1]))


def _by_chunk(x: View) -> Strided:
    """From (B, H, N, D, D), or (B, H, N, 1, D) for a vector."""
    return strided(x, x.shape[:2], tile_width(x.shape[-1]))


def _summary(products: View, totals: View) -> kernels.Summary:
    return kernels.Summary(_by_chunk(products), _by_chunk(totals))


def _new_summary(plan: Plan, x: View, chunk: int, dtype: torch.dtype) -> tuple[View, View]:
    batch, heads, length, dim = x.shape
    chunks = (batch, heads, cdiv(length, chunk))
    return plan.empty((*chunks, dim, dim), dtype), plan.empty((*chunks, 1, dim), torch.float32)


def _launch(plan: Plan, kernel: Any, x: View, settings: Settings, *arguments: Any) -> None:
    feature_map, chunk = settings["feature_map"], settings["chunk"]
    batch, heads, length, _ = x.shape
    width = tile_width(x.shape[-1])
    rows, stages = (64, 3) if plan.machine.shared_memory >= ROOMY else (32, 1)
    constants = map(tl.constexpr, (feature_map, rows, width, stages, x.dtype == torch.float16))
    if programs := math.prod((batch, heads, cdiv(length, chunk))):
        work = kernels.Work(heads, length, chunk, *constants)
        launch(plan, kernel, programs, *arguments, work, num_warps=8 if width > 64 else 4)


def summarise(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    k, v = views["k"], views["v"]
    summary = _new_summary(plan, k, settings["chunk"], settings["dtype"])
    _launch(plan, kernels.summarise, k, settings, _tokens(k), _tokens(v), _summary(*summary))
    return summary


def summarise_backward(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    k, v = views["k"], views["v"]
    dk, dv = plan.empty(k.shape, k.dtype), plan.empty(v.shape, v.dtype)
    arguments = (_tokens(k), _tokens(v), _summary(views["dproducts"], views["dtotals"]), _tokens(dk), _tokens(dv))
    _launch(plan, kernels.summarise_backward, k, settings, *arguments)
    return dk, dv


def consult(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    q, summary = views["q"], _summary(views["products"], views["totals"])
    out, bias = plan.empty(q.shape, q.dtype), plan.contiguous(views["bias"])
    _launch(
        plan,
        kernels.consult,
        q,
        settings,
        _tokens(q),
        summary,
        _tokens(views["base"]),
        bias,
        _tokens(out),
        settings["eps"],
    )
    return [out]


def consult_backward(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[Any]:
    q, products, totals = views["q"], views["products"], views["totals"]
    dq, dsummary = plan.empty(q.shape, q.dtype), _new_summary(plan, q, settings["chunk"], products.dtype)
    dbias = plan.empty(totals.shape, torch.float32)
    given = (_tokens(q), _summary(products, totals), _tokens(views["dout"]))
    results = (_tokens(dq), _summary(*dsummary), _by_chunk(dbias))
    _launch(plan, kernels.consult_backward, q, settings, *given, *results, settings["eps"])
    return dq, *dsummary, dbias
