"""The dropout mask, as a function of the RNG state and (batch, head, query, key) alone.

Each head draws 96 bits that name its stream. One Philox call on that stream then gives 16 bits to each of the four
scores {i, i + 8} x {j, j + 8}. A thread holds all four whether the queries run down the tile, as in the forward, or
across it, as in the backward. So the code below asks for a call for each score, and the compiler keeps one in four.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.philox import halves, philox2, philox4
from attnkit.backends.common.positions import Axis, Place
from attnkit.backends.common.sequences import Sequence
from attnkit.problem import drop_rule
from attnkit.runtime.launch import Long
from attnkit.runtime.view import View


class Dropout(NamedTuple):
    state: Any
    stride: Any
    threshold: Any
    keep_scale: Any


def dropout_of(state: View | None, p: float) -> Dropout | None:
    return Dropout(state, Long(state.strides[0]), *drop_rule(p)) if state and p else None


@triton.jit
def open_stream(dropout: Dropout, sequence: Sequence, head: tl.tensor) -> tuple:
    stream = (0, 0, 0, 0)
    if dropout is not None:
        seed_low, seed_high = halves(tl.load(dropout.state))
        offset_low, offset_high = halves(tl.load(dropout.state + dropout.stride))
        stream = philox4(
            offset_low, offset_high, sequence.batch.to(tl.uint32), tl.cast(head, tl.uint32), seed_low, seed_high
        )
    return stream


@triton.jit
def _counter(axis: Axis, origin: tl.tensor) -> tuple:
    """The position without its bit 3, counted from `origin`; and that bit."""
    counter = origin + (axis.base & ~8).to(tl.uint32) + (axis.step & ~8).to(tl.uint32)
    return counter, ((axis.base | axis.step) & 8) != 0


@triton.jit
def kept(dropout: Dropout, stream: tl.tuple, place: Place) -> tl.tensor:
    """Which of the tile's probabilities survive."""
    keep = True
    if dropout is not None:
        query, second_word = _counter(place.query, stream[0])
        key, high_half = _counter(place.key, stream[1])
        x, y = philox2(query, key, stream[2])
        word = tl.where(second_word, y, x)
        keep = tl.where(high_half, word >> 16, word & 0xFFFF).to(tl.int32) >= dropout.threshold
    return keep


@triton.jit
def dropped(p: tl.tensor, dropout: Dropout, keep: tl.tensor) -> tl.tensor:
    """Zeros the dropped entries. The survivors' scale is left to `keep_scale`, once for each row of the result."""
    return p if dropout is None else tl.where(keep, p, 0.0)


@triton.jit
def keep_scale(dropout: Dropout) -> tl.tensor:
    return 1.0 if dropout is None else dropout.keep_scale
