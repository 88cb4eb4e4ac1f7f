"""The linear branch's passes as plans of kernels.py's launches. Tokens are (B, H, S, D)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from attnkit.backends.common.strided import Strided, strided
from attnkit.backends.triton.tuning import tile_width
from attnkit.ops.linear import kernels
from attnkit.ops.selection.gpu import begin
from attnkit.runtime.launch import launch
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan, cached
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
    chunks = (batch, heads, triton.cdiv(length, chunk))
    return plan.empty((*chunks, dim, dim), dtype), plan.empty((*chunks, 1, dim), torch.float32)


def _launch(plan: Plan, machine: Machine, kernel: Any, feature_map: str, chunk: int, *arguments: Any) -> None:
    x = plan.inputs[0]
    assert x is not None
    batch, heads, length, _ = x.shape
    width = tile_width(x.shape[-1])
    rows, stages = (64, 3) if machine.shared_memory >= ROOMY else (32, 1)
    constants = map(tl.constexpr, (feature_map, rows, width, stages, x.dtype == torch.float16))
    if programs := math.prod((batch, heads, triton.cdiv(length, chunk))):
        work = kernels.Work(heads, length, chunk, *constants)
        launch(plan, machine, kernel, programs, *arguments, work, num_warps=8 if width > 64 else 4)


@cached
def summarise(feature_map: str, chunk: int, dtype: torch.dtype, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (k, v) = begin(signature)
    plan.results = summary = _new_summary(plan, k, chunk, dtype)
    _launch(plan, machine, kernels.summarise, feature_map, chunk, _tokens(k), _tokens(v), _summary(*summary))
    return plan


@cached
def summarise_backward(feature_map: str, chunk: int, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (k, v, dproducts, dtotals) = begin(signature)
    plan.results = dk, dv = plan.empty(k.shape, k.dtype), plan.empty(v.shape, v.dtype)
    arguments = (_tokens(k), _tokens(v), _summary(dproducts, dtotals), _tokens(dk), _tokens(dv))
    _launch(plan, machine, kernels.summarise_backward, feature_map, chunk, *arguments)
    return plan


@cached
def consult(feature_map: str, chunk: int, eps: float, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (q, products, totals, base, bias) = begin(signature)
    plan.results = [out := plan.empty(q.shape, q.dtype)]
    arguments = (_tokens(q), _summary(products, totals), _tokens(base), bias, _tokens(out), eps)
    _launch(plan, machine, kernels.consult, feature_map, chunk, *arguments)
    return plan


@cached
def consult_backward(feature_map: str, chunk: int, eps: float, signature: Sequence[Any], machine: Machine) -> Plan:
    plan, (q, products, totals, dout) = begin(signature)
    dq, dsummary = plan.empty(q.shape, q.dtype), _new_summary(plan, q, chunk, products.dtype)
    dbias = plan.empty(totals.shape, torch.float32)
    plan.results = [dq, *dsummary, dbias]
    arguments = (
        _tokens(q),
        _summary(products, totals),
        _tokens(dout),
        _tokens(dq),
        _summary(*dsummary),
        _by_chunk(dbias),
        eps,
    )
    _launch(plan, machine, kernels.consult_backward, feature_map, chunk, *arguments)
    return plan
