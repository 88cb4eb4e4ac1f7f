"""`softmax_dropout` in Triton: one kernel each way, which holds whole rows in registers.

A row too long for that is cut into pieces. `measure` then runs first, to find what each piece must know of the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.dropout import Dropout, keep_scale
from attnkit.backends.common.philox import halves, philox4
from attnkit.backends.common.scores import LOG2E
from attnkit.backends.common.softmax import LOWEST
from attnkit.ops.softmax.grid import Layout, Operand, Steps, TileAt, live_rows, load, locate, row_offsets, store
from attnkit.runtime.compiler import Multiple


class Source(NamedTuple):
    """What a pass reads."""

    x: Operand
    mask: Operand | None
    bias: Operand | None
    dout: Operand | None
    dropout: Dropout | None
    numbers: Steps
    """The `Steps` of a row's number among all of x's rows."""
    FROM_OUTPUT: tl.constexpr
    BOOL_MASK: tl.constexpr


class Moments(NamedTuple):
    """For each row, or piece of a row, with weights w = exp(score - peak)."""

    peak: tl.tensor
    total: tl.tensor
    """sum(w)"""
    dot: tl.tensor
    """sum(w * dout) over the survivors of dropout, or 0 in a forward."""


class Turns(NamedTuple):
    """The backward's loop over the tiles that share a tile of the bias."""

    total: int
    each: int
    """The turns that one program takes. Programs that are `programs` apart take different ones."""
    programs: int
    stride: Multiple
    """Between the partial sums of such programs."""


@triton.jit
def _weights(source: Source, layout: Layout, place: TileAt, known: Moments) -> tuple:
    """The softmax's numerators, and the peak that they are relative to. `known` is None if the tile has whole rows."""
    if source.FROM_OUTPUT:
        weights, peak = load(source.x, layout, place, 0.0), tl.zeros([layout.ROWS, 1], tl.float32)
    else:
        scores = load(source.x, layout, place, float("-inf"))
        if source.mask is not None:
            mask = load(source.mask, layout, place, 0)
            if not source.BOOL_MASK:
                scores += mask
        if source.bias is not None:
            scores += load(source.bias, layout, place, 0.0)
        if source.BOOL_MASK:  # Last, so that it hides NaN in the bias too.
            scores = tl.where(mask != 0, scores, float("-inf"))
        # With a finite peak, a row of -inf comes out as zeros and not as NaN.
        peak = tl.maximum(tl.max(scores, 1, keep_dims=True), LOWEST) if known is None else known.peak
        # Subtract first: a finite mask times log2(e) may overflow.
        weights = tl.exp2((scores - peak) * LOG2E)
    return weights, peak


@triton.jit
def _dropped(tile: tl.tensor, source: Source, layout: Layout, place: TileAt) -> tl.tensor:
    """Zeros what dropout removes. One Philox call gives 16 bits to each of 8 adjacent elements."""
    if source.dropout is not None:
        seed_low, seed_high = halves(tl.load(source.dropout.state))
        offset_low, offset_high = halves(tl.load(source.dropout.state + source.dropout.stride))
        row_low, row_high = halves(row_offsets(source.numbers, place))
        group = (place.piece * (layout.WIDTH // 8) + tl.arange(0, layout.WIDTH // 8)[None, :]).to(tl.uint32)
        a, b, c, d = philox4(group, row_low, offset_low, offset_high ^ row_high, seed_low, seed_high)
        words = tl.join(tl.join(a, c), tl.join(b, d))
        bits = tl.join(words & 0xFFFF, words >> 16).reshape(layout.ROWS, layout.WIDTH)
        tile = tl.where(bits.to(tl.int32) >= source.dropout.threshold, tile, 0.0)
    return tile


@triton.jit
def _load_moments(moments: Moments, source: Source, layout: Layout, place: TileAt) -> Moments:
    rows, inside = row_offsets(source.numbers, place), live_rows(layout, place)
    peak = tl.load(moments.peak + rows, mask=inside, other=0.0)
    total = tl.load(moments.total + rows, mask=inside, other=0.0)
    return Moments(peak, total, tl.load(moments.dot + rows, mask=inside, other=0.0))


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def measure(source: Source, layout: Layout, moments: Moments) -> None:
    """Writes the moments of each piece of each row."""
    place = locate(layout, tl.program_id(0), None)
    inside = live_rows(layout, place)
    weights, peak = _weights(source, layout, place, None)
    at = row_offsets(source.numbers, place) * layout.pieces + place.piece
    dot = 0.0
    if source.dout is not None:
        dout = _dropped(load(source.dout, layout, place, 0.0), source, layout, place)
        dot = tl.sum(weights * dout, 1, keep_dims=True)
    tl.store(moments.peak + at, peak, mask=inside)
    tl.store(moments.total + at, tl.sum(weights, 1, keep_dims=True), mask=inside)
    tl.store(moments.dot + at, dot, mask=inside)


@triton.jit
def forward(source: Source, layout: Layout, moments: Moments, out: Operand) -> None:
    place = locate(layout, tl.program_id(0), None)
    known = None if moments is None else _load_moments(moments, source, layout, place)
    weights, _ = _weights(source, layout, place, known)
    total = tl.sum(weights, 1, keep_dims=True) if known is None else known.total
    result = _dropped(weights * (_reciprocal(total) * keep_scale(source.dropout)), source, layout, place)
    store(out, layout, place, result, 0)


@triton.jit
def _gradient(source: Source, layout: Layout, moments: Moments, dx: Operand, place: TileAt) -> tl.tensor:
    """Writes one tile of dx, and returns it unrounded."""
    known = None if moments is None else _load_moments(moments, source, layout, place)
    # Asked for first and used last, so that the waits for dout and for x overlap.
    dout = load(source.dout, layout, place, 0.0)
    weights, _ = _weights(source, layout, place, known)
    dout = _dropped(dout, source, layout, place)
    # A saved output is normalised again, so that a row of dx still sums to 0 after the output's rounding.
    share = _reciprocal(tl.sum(weights, 1, keep_dims=True) if known is None else known.total)
    dot = tl.sum(weights * dout, 1, keep_dims=True) if known is None else known.dot
    result = weights * (share * keep_scale(source.dropout)) * (dout - dot * share)
    store(dx, layout, place, result, 0)
    return result


@triton.jit
def backward(source: Source, layout: Layout, moments: Moments, dx: Operand, dbias: Operand, turns: Turns) -> None:
    """A program owns a tile of the bias's gradient, and adds to it in a fixed order, in registers."""
    if dbias is None:
        _gradient(source, layout, moments, dx, locate(layout, tl.program_id(0), None))
    else:
        program, part = tl.program_id(0) % turns.programs, tl.program_id(0) // turns.programs
        total = tl.zeros([layout.ROWS, layout.WIDTH], tl.float32)
        for turn in range(part * turns.each, tl.minimum((part + 1) * turns.each, turns.total)):
            total += _gradient(source, layout, moments, dx, locate(layout, program, turn))
        store(dbias, layout, locate(layout, program, None), total, part * turns.stride)
