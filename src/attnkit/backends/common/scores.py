"""From q . k to the scores of a tile: softcap, ALiBi, bias and masks, and their derivative.

Where it can be, a positive scale is *folded*: the scores stay in the units of q . k, and one fused multiply-add in
front of exp2 applies the scale and log2(e) and subtracts the row's maximum. Otherwise they are true logits, and the
maximum is subtracted first, since the lowest float times log2(e) overflows.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit import problem as problems
from attnkit.backends.common.dropout import dropout_of
from attnkit.backends.common.key_bits import has_key_bits
from attnkit.backends.common.positions import Place
from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.backends.common.strided import Strided, broadcast, by_row, plane
from attnkit.problem import Problem

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
FILL = tl.constexpr(problems.FILL)


class Terms(NamedTuple):
    """A call's score terms. An absent one is None, and compiles away."""

    scale: Any
    cap_input: Any
    """scale / softcap."""
    factor: Any
    """What turns q . k, or its tanh, into a logit."""
    slopes: Any
    sinks: Any
    bias: Any
    mask: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    shifts: Any
    """See `Problem.shifts`."""
    dropout: Any
    FOLDED: Any
    BARE: Any
    """Folded, and the scores are q . k itself wherever they are not hidden."""
    FILLED: Any
    """Masked scores become `FILL`."""
    QUICK_TANH: Any
    KEY_BITS: Any
    """`key_bits` can read the mask."""


def terms_of(problem: Problem) -> Terms:
    inputs, softcap = problem.inputs, problem.options.softcap
    factor = softcap or problem.scale
    folded = not problem.additive and factor > 2**-20  # ALiBi's slopes are divided by it.
    return Terms(
        problem.scale,
        softcap and problem.scale / softcap,
        factor,
        *(broadcast(x, problem.batch_shape) for x in (inputs.alibi_slopes, inputs.sinks, inputs.bias, inputs.mask)),
        *(broadcast(x, problem.batch_shape) for x in (inputs.q_descale, inputs.k_descale, inputs.v_descale)),
        by_row(problem.shifts, problem.batch_shape),
        dropout_of(inputs.rng_state, problem.options.dropout_p),
        tl.constexpr(folded),
        tl.constexpr(folded and not softcap and inputs.alibi_slopes is None),
        tl.constexpr(problem.options.fill_masked),
        tl.constexpr(problem.machine.kind == "cuda" and problem.dtype != torch.float32),
        tl.constexpr(has_key_bits(problem)),
    )


@triton.jit
def _tanh(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if QUICK:
        # One instruction, and as accurate as fp16.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # The closed form cancels near zero, where the series is exact to fp32.
        x2 = x * x
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835 - x2 * (1382 / 155925)))))
        y = tl.where(x2 < 0.125, series, 1 - 2 / (tl.exp2(tl.minimum(x, 20.0) * (2 * LOG2E)) + 1))
        y = tl.where(x == x, y, x)
    return y


@triton.jit
def descale(factors: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return 1.0 if factors is None else tl.load(plane(factors, sequence.batch, head)).to(tl.float32)


@triton.jit
def alibi_slope(terms: Terms, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """The head's slope, in the scores' units."""
    slope = 0.0
    if terms.slopes is not None:
        slope = tl.load(plane(terms.slopes, sequence.batch, head)).to(tl.float32)
        if terms.FOLDED:
            slope /= terms.factor
    return slope


@triton.jit
def load_term(
    term: Strided, batch: Batch, sequence: Sequence, head: tl.tensor, place: Place, EDGE: tl.constexpr
) -> tl.tensor:
    """A tile of a mask or bias, with an axis of size 1 where it broadcasts. EDGE: the keys may run past the last."""
    pointers = plane(term, sequence.batch, head)
    if term.BY_ROW:
        rows = sequence.queries if batch.score_rows is None else tl.minimum(sequence.queries, batch.score_rows)
        pointers += tl.minimum(place.query.at, rows - 1) * term.row
    if not term.BY_COLUMN:
        tile = tl.load(pointers)
    elif EDGE:
        tile = tl.load(pointers + place.key.at * term.column, mask=place.key.at < sequence.key_end, other=0)
    else:
        tile = tl.load(pointers + place.key.at * term.column)
    return tile


@triton.jit
def capped(products: tl.tensor, terms: Terms) -> tl.tensor:
    """The softcap, short of its final factor."""
    return products if terms.cap_input is None else _tanh(products * terms.cap_input, terms.QUICK_TANH)


@triton.jit
def with_terms(
    s: tl.tensor, terms: Terms, sequence: Sequence, place: Place, slope: tl.tensor, bias: tl.tensor
) -> tl.tensor:
    """The scores, given what `capped` returned and a tile of the bias or None."""
    if not terms.FOLDED:
        s *= terms.factor
    if terms.slopes is not None:
        distance = (place.query.base + sequence.offset - place.key.base).to(tl.float32)
        s -= slope * tl.abs(distance + (place.query.step - place.key.step).to(tl.float32))
    if bias is not None:
        s += bias.to(tl.float32)
    return s


@triton.jit
def masked(s: tl.tensor, terms: Terms, mask: tl.tensor) -> tl.tensor:
    """Applies a tile of the mask."""
    if mask.dtype.is_floating():
        s += mask.to(tl.float32)
    else:
        s = tl.where(mask != 0, s, FILL if terms.FILLED else float("-inf"))
    return s


@triton.jit
def only_visible(s: tl.tensor, batch: Batch, sequence: Sequence, place: Place, key_stop: tl.tensor) -> tl.tensor:
    """Hides the keys from `key_stop` on, those before the key range, and those outside each query's window."""
    query, key = place.query, place.key
    if key.at.shape[0] == 1:  # Each row sees a range of the keys across it...
        high = key_stop if batch.right is None else tl.minimum(key_stop, query.at + sequence.ahead + 1)
        visible = key.step < high - key.base
        if batch.left is not None:
            visible &= key.step >= tl.maximum(sequence.key_start, query.at + sequence.behind) - key.base
        elif batch.key_start is not None:
            visible &= key.step >= sequence.key_start - key.base
    else:  # ...or is seen by a range of the queries across it.
        exists = (key.at >= sequence.key_start) & (key.at < key_stop)
        visible = exists
        if batch.right is not None:
            visible = query.step >= tl.where(exists, key.at - sequence.ahead, 2**30) - query.base
        if batch.left is not None:
            visible &= query.step <= key.at - sequence.behind - query.base
    return tl.where(visible, s, float("-inf"))


@triton.jit
def scores_of(
    products: tl.tensor,
    batch: Batch,
    terms: Terms,
    sequence: Sequence,
    head: tl.tensor,
    place: Place,
    slope: tl.tensor,
    EDGE: tl.constexpr,
) -> tuple:
    """All of the above, with the terms read from global memory: the scores, and what the two functions below need."""
    tanh = capped(products, terms)
    if terms.bias is None:
        s = with_terms(tanh, terms, sequence, place, slope, None)
    else:
        s = with_terms(tanh, terms, sequence, place, slope, load_term(terms.bias, batch, sequence, head, place, EDGE))
    mask = 1
    if terms.mask is not None:
        mask = load_term(terms.mask, batch, sequence, head, place, EDGE)
        s = masked(s, terms, mask)
    if EDGE:
        s = only_visible(s, batch, sequence, place, sequence.key_end)
    return s, tanh, mask


@triton.jit
def through_mask(ds: tl.tensor, terms: Terms, mask: tl.tensor) -> tl.tensor:
    """The gradient of the scores before the mask, which is also the bias's. A filled score is a constant."""
    return tl.where(mask != 0, ds, 0.0) if terms.FILLED else ds


@triton.jit
def through_cap(ds: tl.tensor, terms: Terms, tanh: tl.tensor) -> tl.tensor:
    """The gradient of q . k, short of the scale, given what `capped` returned."""
    return ds if terms.cap_input is None else ds * (1 - tanh * tanh)
