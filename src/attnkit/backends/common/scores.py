"""The score pipeline: from a tile of q . k to its scores, and back. `modify` is all of it, for every kernel.

Where it can be, a positive scale is *folded*: the scores stay in the units of q . k, and one fused multiply-add in
front of exp2 applies the scale and log2(e) and subtracts the row's maximum. Otherwise they are true logits, and the
maximum is subtracted first, since the lowest float times log2(e) overflows.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit import problem as problems
from attnkit.backends.common.dropout import Dropout, dropout_of, kept, open_rng
from attnkit.backends.common.key_bits import has_key_bits
from attnkit.backends.common.mods import has_quick_tanh, mod_in
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.backends.common.strided import Strided, broadcast, by_row, plane
from attnkit.mods.derive import is_shift, is_tame
from attnkit.mods.device import tanh
from attnkit.mods.emit import Mod
from attnkit.problem import (
    PARTIAL_TILES,
    SCORE_FUNCTIONS,
    SCORE_MOD,
    SERVING,
    SHIFTED_SCORES,
    UNCHANGED_SCORES,
    Problem,
)

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
FILL = tl.constexpr(problems.FILL)

TERMS = SHIFTED_SCORES - PARTIAL_TILES - SERVING | SCORE_FUNCTIONS | {"softcap", "fill_masked", "row_maxima"}
"""The features that `modify` knows, or leaves to the kernels."""
FOLDABLE = UNCHANGED_SCORES | {"softcap", "alibi_slopes", "row_maxima"}
"""Those that it can apply in the units of q . k."""


class Terms(NamedTuple):
    """A call's score terms. An absent one is None, and compiles away."""

    scale: float | None = None
    cap_input: float | None = None
    """scale / softcap."""
    factor: float | None = None
    """What turns q . k, or its tanh, into a logit."""
    slopes: Strided | None = None  # (..., H, 1, 1)
    sinks: Strided | None = None  # (H, 1, 1)
    bias: Strided | None = None  # (..., H, Sq, Sk)
    mask: Strided | None = None  # (..., H, Sq, Sk)
    q_descale: Strided | None = None  # (..., H, 1, 1)
    k_descale: Strided | None = None  # (..., Hk, 1, 1)
    v_descale: Strided | None = None  # (..., Hk, 1, 1)
    shifts: Strided | None = None
    """See `Problem.shifts`."""
    dropout: Dropout | None = None
    mod: Mod | None = None
    MODIFIED: tl.constexpr = None
    """There is a `mod`. Triton 3.6 cannot compile `is None` of a tuple that holds a None."""
    WILD: tl.constexpr = None
    """It may give NaN where a score is hidden or does not exist: see `is_tame`."""
    GAINED: tl.constexpr = None
    """Its derivative is not the constant 1."""
    FOLDED: tl.constexpr = None
    BARE: tl.constexpr = None
    """Folded, and the scores are q . k itself wherever they are not hidden."""
    FILLED: tl.constexpr = None
    """Masked scores become `FILL`."""
    QUICK_TANH: tl.constexpr = None
    KEY_BITS: tl.constexpr = None
    """`key_bits` can read the mask."""


class Head(NamedTuple):
    """What the terms need of one sequence's query head. Where a tile's rows are of several heads, these are [M, 1]."""

    sequence: Sequence
    index: tl.tensor
    slope: tl.tensor
    """ALiBi's, in the scores' units."""
    rng: tuple


class Chain(NamedTuple):
    """What `modify` leaves for the way back. Each is a tile, or the constant 1."""

    gain: tl.tensor
    """The derivative of a score by scale * q . k, before the mask."""
    mask: tl.tensor


def terms_of(problem: Problem, wanted: tuple[int, ...] = ()) -> Terms:
    """`wanted` lists the captured tensors that `slopes_of` is to cover."""
    inputs, softcap, text = problem.inputs, problem.options.softcap, problem.options.score_mod
    factor = softcap or problem.scale
    folded = problem.features <= FOLDABLE and factor > 2**-20  # ALiBi's slopes are divided by it.
    tensors = ("sinks", "bias", "mask", "q_descale", "k_descale", "v_descale")
    return Terms(
        scale=problem.scale,
        cap_input=softcap and problem.scale / softcap,
        factor=factor,
        slopes=broadcast(inputs.alibi_slopes, problem.batch_shape),
        **{name: broadcast(getattr(inputs, name), problem.batch_shape) for name in tensors},
        shifts=by_row(problem.shifts, problem.batch_shape),
        dropout=dropout_of(inputs.rng_state, problem.options.dropout_p),
        mod=mod_in(problem, SCORE_MOD, wanted),
        MODIFIED=tl.constexpr(text is not None),
        WILD=tl.constexpr(text is not None and not is_tame(text)),
        GAINED=tl.constexpr(text is not None and not is_shift(text)),
        FOLDED=tl.constexpr(folded),
        BARE=tl.constexpr(folded and problem.features <= UNCHANGED_SCORES),
        FILLED=tl.constexpr(problem.options.fill_masked),
        QUICK_TANH=tl.constexpr(has_quick_tanh(problem)),
        KEY_BITS=tl.constexpr(has_key_bits(problem)),
    )


@triton.jit
def open_head(terms: Terms, sequence: Sequence, index: tl.tensor) -> Head:
    slope = 0.0
    if terms.slopes is not None:
        slope = tl.load(plane(terms.slopes, sequence.batch, index)).to(tl.float32)
        if terms.FOLDED:
            slope /= terms.factor
    return Head(sequence, index, slope, open_rng(terms.dropout, sequence, index))


@triton.jit
def modify(
    products: tl.tensor,
    terms: Terms,
    head: Head,
    positions: Positions,
    bias: tl.tensor,
    mask: tl.tensor,
    MASKED: tl.constexpr,
) -> tuple:
    """From a tile of q . k, [M, N], to its scores and their `Chain`. `bias` and `mask` broadcast to it.

    A kernel that applies the mask only to some tiles, by calling `masked` itself, passes False for MASKED.
    """
    s, gain = _capped(products, terms)
    if terms.MODIFIED:
        s, own_gain, _ = _call_mod(s, terms, head, positions)
        gain *= own_gain
    elif not terms.FOLDED:
        s *= terms.factor
    if terms.slopes is not None:
        query, key = positions.query, positions.key
        distance = (query.base + head.sequence.offset - key.base).to(tl.float32)
        s -= head.slope * tl.abs(distance + (query.step - key.step).to(tl.float32))
    if terms.bias is not None:
        s += bias.to(tl.float32)
    if MASKED and terms.mask is not None:
        s = masked(s, terms, mask)
    return s, Chain(gain, mask)


@triton.jit
def _capped(products: tl.tensor, terms: Terms) -> tuple:
    s, gain = products, 1.0
    if terms.cap_input is not None:
        s = tanh(s * terms.cap_input, terms.QUICK_TANH)
        gain = 1 - s * s
    return s, gain


@triton.jit
def _call_mod(s: tl.tensor, terms: Terms, head: Head, positions: Positions) -> tuple:
    b, h = head.sequence.batch, head.index
    return terms.mod.FUNCTION(terms.mod, s, b, h, positions.query, positions.key, terms.factor)


@triton.jit
def slopes_of(products: tl.tensor, terms: Terms, head: Head, positions: Positions) -> tuple:
    """For each load from a wanted tensor: its indices, and the score's derivative by it, before the mask."""
    return _call_mod(_capped(products, terms)[0], terms, head, positions)[2]


@triton.jit
def modify_backward(ds: tl.tensor, terms: Terms, chain: Chain) -> tl.tensor:
    """From the scores' gradient to that of scale * q . k."""
    ds = through_mask(ds, terms, chain)
    return tl.where(ds == 0, 0.0, ds * chain.gain) if terms.WILD and terms.GAINED else ds * chain.gain


@triton.jit
def through_mask(ds: tl.tensor, terms: Terms, chain: Chain) -> tl.tensor:
    """The first step of that, which gives the bias's gradient. A filled score is a constant."""
    return tl.where(chain.mask != 0, ds, 0.0) if terms.FILLED else ds


@triton.jit
def masked(s: tl.tensor, terms: Terms, mask: tl.tensor) -> tl.tensor:
    if mask.dtype.is_floating():
        s += mask.to(tl.float32)
    else:
        s = tl.where(mask != 0, s, FILL if terms.FILLED else float("-inf"))
    return s


@triton.jit
def survivors(terms: Terms, head: Head, positions: Positions) -> tl.tensor:
    """Of dropout."""
    return kept(terms.dropout, head.rng, positions)


@triton.jit
def descale(factors: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return 1.0 if factors is None else tl.load(plane(factors, sequence.batch, head)).to(tl.float32)


@triton.jit
def load_term(term: Strided, batch: Batch, head: Head, positions: Positions, EDGE: tl.constexpr) -> tl.tensor:
    """A tile of a mask or bias, with an axis of size 1 where it broadcasts. EDGE: the keys may run past the last."""
    tile = 1
    if term is not None:
        sequence, keys = head.sequence, positions.key.at
        pointers = plane(term, sequence.batch, head.index)
        if term.BY_ROW:
            rows = sequence.queries if batch.score_rows is None else tl.minimum(sequence.queries, batch.score_rows)
            pointers += tl.minimum(positions.query.at, rows - 1) * term.row
        if not term.BY_COLUMN:
            tile = tl.load(pointers)
        elif EDGE:
            tile = tl.load(pointers + keys * term.column, mask=keys < sequence.key_end, other=0)
        else:
            tile = tl.load(pointers + keys * term.column)
    return tile


@triton.jit
def only_visible(
    s: tl.tensor, batch: Batch, sequence: Sequence, positions: Positions, key_stop: tl.tensor
) -> tl.tensor:
    """Hides the keys from `key_stop` on, those before the key range, and those outside each query's window."""
    query, key = positions.query, positions.key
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
    products: tl.tensor, batch: Batch, terms: Terms, head: Head, positions: Positions, EDGE: tl.constexpr
) -> tuple:
    """`modify`, with the terms read from global memory, and at an EDGE `only_visible`."""
    bias, mask = (
        load_term(terms.bias, batch, head, positions, EDGE),
        load_term(terms.mask, batch, head, positions, EDGE),
    )
    s, chain = modify(products, terms, head, positions, bias, mask, True)
    if EDGE:
        s = only_visible(s, batch, head.sequence, positions, head.sequence.key_end)
    return s, chain


@triton.jit
def curvature_of(
    products: tl.tensor, terms: Terms, gain_mod: Mod, head: Head, positions: Positions, chain: Chain
) -> tl.tensor:
    """The derivative of `Chain.gain` by scale * q . k. `gain_mod` is the score function's own derivative."""
    s, gain = _capped(products, terms)
    curvature = 0.0
    if terms.GAINED:
        b, h = head.sequence.batch, head.index
        curvature = gain_mod.FUNCTION(gain_mod, s, b, h, positions.query, positions.key, terms.factor)[1] * gain * gain
    if terms.cap_input is not None:
        curvature -= 2 / terms.factor * s * chain.gain
    return curvature
