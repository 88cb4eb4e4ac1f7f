"""`softmax_dropout` in PyTorch, a few rows at a time, so that no temporary is as large as x."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnkit.backends.cpu.dropout import WORD, philox4x32, state_words
from attnkit.backends.cpu.parts import boxes, cut
from attnkit.ops.softmax.problem import Inputs, Problem
from attnkit.problem import drop_rule
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

PIECE = 2**18
"""Elements worked on together: few enough to stay in cache between operations."""


def forward(plan: Plan, problem: Problem, out: View) -> None:
    plan.call(_forward, problem, problem.inputs, out)


def backward(plan: Plan, problem: Problem, dx: View, dbias: View | None) -> None:
    plan.call(_backward, problem, problem.inputs, dx, dbias)


def _forward(problem: Problem, inputs: Inputs[Tensor], out: Tensor) -> None:
    for index, p, keep in _pieces(problem, inputs):
        out[index] = p if keep is None else p.mul_(keep)


def _backward(problem: Problem, inputs: Inputs[Tensor], dx: Tensor, dbias: Tensor | None) -> None:
    assert inputs.dout is not None
    total = None
    if dbias is not None:
        # A bias that does not broadcast gets one term for each element, so it needs no wider copy.
        total = dbias.zero_() if dbias.shape == dx.shape else torch.zeros_like(dbias, dtype=_wide(dx))
    for index, p, keep in _pieces(problem, inputs):
        dp = inputs.dout[index].to(p.dtype) if keep is None else keep.mul_(inputs.dout[index])
        dx[index] = ds = (dp - (p * dp).sum(-1, keepdim=True)).mul_(p)
        if total is not None:
            share = cut(total, index)
            share += ds.sum_to_size(share.shape)
    if dbias is not None and total is not None:
        dbias.copy_(total)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _pieces(problem: Problem, inputs: Inputs[Tensor]) -> Iterator[tuple[tuple[slice, ...], Tensor, Tensor | None]]:
    """For each run of rows: its index, its probabilities, and what dropout multiplies them by."""
    first_row, (threshold, scale) = 0, drop_rule(problem.p)
    for box in boxes(problem.rows, PIECE // problem.length):
        index = (*box, slice(None))
        p = inputs.x[index].to(_wide(inputs.x), memory_format=torch.contiguous_format, copy=True)
        if not problem.from_output:
            _exponentiate(p, [cut(term, index) for term in (inputs.mask, inputs.bias) if term is not None])
        total = p.sum(-1, keepdim=True)
        p /= total.masked_fill_(total == 0, 1)
        rows, keep = total.numel(), None
        if inputs.rng_state is not None:
            bits = random_bits(inputs.rng_state, first_row, rows, problem.length)
            keep = (bits >= threshold).to(p.dtype).mul_(scale).reshape(p.shape)
        yield index, p, keep
        first_row += rows


def _exponentiate(scores: Tensor, terms: list[Tensor]) -> None:
    for term in terms:
        if term.dtype != torch.bool:
            scores += term
    if terms and terms[0].dtype == torch.bool:
        scores.masked_fill_(~terms[0], -torch.inf)
    # With a finite maximum, a row of -inf comes out as zeros and not as NaN.
    scores.sub_(scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)).exp_()


def random_bits(rng_state: Tensor, first_row: int, rows: int, length: int) -> Tensor:
    """(rows, length): 16 bits for each element. One Philox call serves 8 adjacent ones, low halves first."""
    seed, (offset_low, offset_high) = state_words(rng_state)
    row = torch.arange(first_row, first_row + rows, device="cpu")[:, None]
    group = torch.arange(-(-length // 8), device="cpu")
    words = philox4x32((group, row & WORD, offset_low, offset_high ^ (row >> 32)), seed)
    return torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], -1).flatten(1)[:, :length]
