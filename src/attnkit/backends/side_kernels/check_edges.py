"""Checks a packed batch's edges before any other kernel reads them, and hands on a copy that is sure to rise.

Edges that fall would give a row to two programs, or to none, and could hang a sum whose programs take turns. So the
copy then makes every token padding, and the padding's verdict is NaN.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.faults import KEY_EDGES, LONG_KEYS, LONG_QUERIES, QUERY_EDGES, passed, verdict
from attnkit.problem import Problem
from attnkit.runtime.compiler import Long
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, least

CHUNK = tl.constexpr(512)


class Side(NamedTuple):
    given: tl.tensor  # (B + 1,)
    stride: Long
    total: int
    longest: int
    copy: tl.tensor  # (B + 2,), and ends with `total`


def check_values(plan: Plan, problem: Problem) -> Problem:
    """Gives a problem what its kernels need to report faults."""
    inputs, options = problem.inputs, problem.options
    if not (problem.packed or options.appended is not None or problem.gathers):
        return problem
    faults = problem.faults._replace(note=plan.fault_note)
    if problem.packed:
        buffer = plan.empty((3, cdiv(problem.batch + 2, 4) * 4), torch.int32)
        q, k, verdicts = (buffer.select(at).narrow(0, 0, problem.batch + 1) for at in range(3))
        sides = (
            given and Side(given, Long(given.strides[0]), total, total if most is None else least(most, total), copy)
            for given, total, most, copy in (
                (inputs.cu_seqlens_q, problem.queries, options.max_seqlen_q, q),
                (inputs.cu_seqlens_k, problem.keys, options.max_seqlen_k, k),
            )
        )
        launch(plan, check_edges, 1, *sides, verdicts, faults.note, problem.batch, num_warps=4)
        inputs = inputs._replace(cu_seqlens_q=q, cu_seqlens_k=inputs.cu_seqlens_k and k)
        faults = faults._replace(verdicts=verdicts)
    return replace(problem, inputs=inputs, faults=faults)


@triton.jit
def _edges(side: Side, numbers: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(side.given + numbers * side.stride, mask=(numbers >= 0) & (numbers <= size), other=0)


@triton.jit
def _first_wrong(side: Side, numbers: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The lowest of these numbers whose edge is out of order, or size + 1."""
    edge, most = _edges(side, numbers, size), tl.where(numbers == 0, 0, side.total)
    wrong = ((edge < _edges(side, numbers - 1, size)) | (edge > most)) & (numbers <= size)
    return tl.min(tl.where(wrong, numbers, size + 1), 0)


@triton.jit
def _copy(side: Side, numbers: tl.tensor, size: tl.tensor, is_sound: tl.tensor) -> tl.tensor:
    """Returns which of these sequences are longer than they were said to be."""
    edge = _edges(side, numbers, size)
    copy = tl.where(numbers > size, side.total, tl.where(is_sound, edge, 0))
    tl.store(side.copy + numbers, copy, mask=numbers <= size + 1)
    return is_sound & (numbers < size) & (_edges(side, numbers + 1, size) - edge > side.longest)


@triton.jit
def check_edges(q: Side, k: Side, verdicts: tl.tensor, note: tl.tensor, size: tl.tensor, PDL: tl.constexpr) -> None:
    wait_for_previous(PDL)
    wrong_q, wrong_k = size + 1, size + 1
    for first in range(0, size + 1, CHUNK):
        wrong_q = tl.minimum(wrong_q, _first_wrong(q, first + tl.arange(0, CHUNK), size))
        if k is not None:
            wrong_k = tl.minimum(wrong_k, _first_wrong(k, first + tl.arange(0, CHUNK), size))
    whole = verdict(note, wrong_k <= size, KEY_EDGES, wrong_k) * verdict(note, wrong_q <= size, QUERY_EDGES, wrong_q)
    for first in range(0, size + 2, CHUNK):
        numbers = first + tl.arange(0, CHUNK)
        own = whole * verdict(note, _copy(q, numbers, size, passed(whole)), LONG_QUERIES, numbers)
        if k is not None:
            own *= verdict(note, _copy(k, numbers, size, passed(whole)), LONG_KEYS, numbers)
        tl.store(verdicts + numbers, own.to(tl.int32, bitcast=True), mask=numbers <= size)
