"""The online softmax, and how the backward recomputes its probabilities.

A row's maximum, and the `shift` that the backward subtracts, are in powers of 2 where the scale is folded and in
powers of e where it is not.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.dropout import dropped, keep_scale
from attnkit.backends.common.out_rest import rest_of, rest_shift
from attnkit.backends.common.scores import LN2, LOG2E, Terms, descale
from attnkit.backends.common.sequences import Sequence, query_origin
from attnkit.backends.common.strided import Strided, by_row, plane, store_rows
from attnkit.problem import Outputs, Problem
from attnkit.runtime.view import View

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
"""A row's maximum starts here and not at -inf, so that a row which has seen no key never computes -inf + inf."""

LARGEST = tl.constexpr(2.0**21)
"""Of a row's maximum. Beyond it, its rounding error reaches exp2 and the backward. Additive calls keep `lse_rest`."""


class Results(NamedTuple):
    """Where a forward writes."""

    out: Strided | None  # (..., H, Sq, Dv), or None where TMA stores it
    lse: Strided  # (..., H, Sq, 1)
    lse_rest: Strided | None
    row_max: Strided | None
    out_gain: Strided | None
    out_rest: Strided | None
    REST_SHIFT: tl.constexpr


def results_of(problem: Problem, outputs: Outputs[View], in_tiles: Callable[[View], Strided]) -> Results:
    shape = problem.batch_shape
    by_rows = (by_row(x, shape) for x in (outputs.lse, outputs.lse_rest, outputs.row_max, outputs.out_gain))
    rest = outputs.out_rest and in_tiles(outputs.out_rest)
    return Results(in_tiles(outputs.out), *by_rows, rest, rest_shift(outputs.out.dtype))


@triton.jit
def power(x: tl.tensor, terms: Terms) -> tl.tensor:
    return tl.exp2(x if terms.FOLDED else x * LOG2E)


@triton.jit
def in_powers(s: tl.tensor, terms: Terms) -> tl.tensor:
    return s * (terms.factor * LOG2E) if terms.FOLDED else s


@triton.jit
def softmax_step(s: tl.tensor, tile_max: tl.tensor, row_max: tl.tensor, terms: Terms) -> tuple:
    """Takes in a tile of scores. Returns their weights, the factor that shrinks earlier ones, and the new maximum."""
    new_max = tl.maximum(row_max, in_powers(tile_max, terms))
    return power(in_powers(s, terms) - new_max[:, None], terms), power(row_max - new_max, terms), new_max


@triton.jit
def sum_as_rounded(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For each row, by a product with ones. To convert them back, the compiler would round them one by one."""
    return tl.max(tl.dot(weights.to(DTYPE), tl.full([weights.shape[1], 8], 1, DTYPE)), 1)


@triton.jit
def row_shift(terms: Terms, sequence: Sequence, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    at = query_origin(terms.shifts, sequence, head) + rows * terms.shifts.row
    return tl.load(at, mask=rows < sequence.queries, other=0.0)


@triton.jit
def sink_of(terms: Terms, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return float("-inf") if terms.sinks is None else tl.load(plane(terms.sinks, sequence.batch, head)).to(tl.float32)


@triton.jit
def softmax_epilogue(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rounded: tl.tensor,
    terms: Terms,
    results: Results,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """Counts the sink, stores the LSE, and returns the factor that turns each row's weighted sum into its output.

    `rounded` is the weighted sum that a value of 1 would have, without dropout. Only `out_gain` needs it, so a forward
    in inference spends nothing on it.
    """
    gain, live = keep_scale(terms.dropout), rows < sequence.queries
    if results.out_gain is not None:  # An exact division would be a call, and cost the kernel its uniform registers.
        at = query_origin(results.out_gain, sequence, head) + rows * results.out_gain.row
        tl.store(at, tl.where(rounded == 0, 1.0, 1 + (row_sum - rounded) / rounded), mask=live)
    if results.lse_rest is None:
        row_sum = tl.where((tl.abs(row_max) > LARGEST) & (row_max != LOWEST), float("nan"), row_sum)
    if terms.shifts is not None:
        shift = row_shift(terms, sequence, head, rows) * (LOG2E if terms.FOLDED else 1.0)
        row_max = tl.where(row_sum == 0, row_max, row_max + shift)
    if terms.sinks is not None:
        sink = sink_of(terms, sequence, head) * (LOG2E if terms.FOLDED else 1.0)
        sink = tl.where(sequence.real, sink, float("-inf"))
        new_max = tl.maximum(row_max, sink)
        decay = power(row_max - new_max, terms)
        row_max, row_sum, gain = new_max, row_sum * decay + power(sink - new_max, terms), gain * decay
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    log_sum = tl.log2(row_sum)
    lse = (row_max + log_sum) * LN2 if terms.FOLDED else row_max + log_sum * LN2
    at = query_origin(results.lse, sequence, head) + rows * results.lse.row
    tl.store(at, tl.where(empty, float("-inf"), lse), mask=live)
    if results.lse_rest is not None:
        at = query_origin(results.lse_rest, sequence, head) + rows * results.lse_rest.row
        tl.store(at, (row_max - lse) + log_sum * LN2, mask=live)
    if results.row_max is not None:
        at = query_origin(results.row_max, sequence, head) + rows * results.row_max.row
        tl.store(at, tl.where(empty, float("-inf"), row_max * LN2 if terms.FOLDED else row_max), mask=live)
    return gain / row_sum


@triton.jit
def store_output(
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rounded: tl.tensor,
    terms: Terms,
    results: Results,
    sequence: Sequence,
    heads: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
) -> None:
    """The whole epilogue, for an accumulator [M, DV] in plain Triton. `heads` is one head, or one for each row."""
    gain = softmax_epilogue(row_max, row_sum, rounded, terms, results, sequence, heads, rows)
    gain *= descale(terms.v_descale, sequence, kv_head)
    heads, rows = heads if len(heads.shape) == 0 else heads[:, None], rows[:, None]
    store_out(results, sequence, heads, rows, rows < sequence.queries, out * gain[:, None])


@triton.jit
def store_out(
    results: Results, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, live: tl.tensor, out: tl.tensor
) -> None:
    columns = tl.arange(0, out.shape[1])[None, :]
    store_rows(results.out, query_origin(results.out, sequence, heads), rows, columns, live, out)
    if results.out_rest is not None:
        origin = query_origin(results.out_rest, sequence, heads)
        store_rows(results.out_rest, origin, rows, columns, live, rest_of(out, results.REST_SHIFT))


@triton.jit
def shift_of(lse: tl.tensor, terms: Terms) -> tl.tensor:
    """What `recompute_p` subtracts. An empty row gets +inf, which makes every probability 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse * LOG2E if terms.FOLDED else lse)


@triton.jit
def recompute_p(s: tl.tensor, shift: tl.tensor, rest: tl.tensor, terms: Terms) -> tl.tensor:
    """The probabilities. `rest` is `lse_rest` in powers of 2."""
    p = tl.exp2(in_powers(s, terms) - shift if terms.FOLDED else (s - shift) * LOG2E - rest)
    return tl.where(shift == float("inf"), 0.0, p) if terms.WILD else p


@triton.jit
def score_gradient(p: tl.tensor, dp: tl.tensor, delta: tl.tensor, terms: Terms, keep: tl.tensor) -> tl.tensor:
    """Back through dropout and the softmax."""
    return p * (dropped(dp, terms.dropout, keep) * keep_scale(terms.dropout) - delta)
