"""The dropout mask, as a function of the RNG state and (batch, head, query, key) alone.

Each head draws 96 bits as its own key. One Philox call with that key then gives 16 bits to each of the four
scores {i, i + 8} x {j, j + 8}. A thread holds all four whether the queries run down the tile, as in the forward, or
across it, as in the backward. So the code below asks for a call for each score, and the compiler keeps one in four.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.philox import halves, philox2, philox4
from attnkit.backends.common.positions import Axis, Positions
from attnkit.backends.common.sequences import Sequence
from attnkit.problem import drop_rule
from attnkit.runtime.compiler import Long
from attnkit.runtime.cuda_driver import HostWord
from attnkit.runtime.view import View


class Dropout(NamedTuple):
    state: tl.tensor  # (2,): seed and offset
    stride: Long
    generator: tuple
    """Or, where `from_generator` is 1, the seed and offset of the CUDA generator that would draw that state."""
    from_generator: int
    threshold: int
    keep_scale: float


def dropout_of(state: View | None, p: float) -> Dropout | None:
    if not (state and p):
        return None
    if state.dtype == torch.int64:
        return Dropout(state, Long(state.strides[0]), (Long(0), Long(0)), 0, *drop_rule(p))
    words = HostWord(state.slot, 0), HostWord(state.slot, 1)
    return Dropout(View(-1, torch.int64, (2,), (1,)), Long(0), words, 1, *drop_rule(p))


@triton.jit
def _state(dropout: Dropout, INDEX: tl.constexpr) -> tuple:
    """The halves of the seed or of the offset. `torch.randint` gives thread i's first 64 bits, modulo 2^63 - 1."""
    if dropout.from_generator != 0:
        low, high = halves(tl.cast(dropout.generator[1], tl.int64) >> 2)
        seed_low, seed_high = halves(tl.cast(dropout.generator[0], tl.int64))
        high, low, _, _ = philox4(low, high, low * 0 + INDEX, low * 0, seed_low, seed_high)
        word = ((high & 0x7FFFFFFF).to(tl.int64) << 32 | low.to(tl.int64)) + (high >> 31).to(tl.int64)
    else:
        word = tl.load(dropout.state + INDEX * dropout.stride)
    return halves(word)


@triton.jit
def open_rng(dropout: Dropout, sequence: Sequence, head: tl.tensor) -> tuple:
    rng = (0, 0, 0, 0)
    if dropout is not None:
        seed_low, seed_high = _state(dropout, 0)
        offset_low, offset_high = _state(dropout, 1)
        rng = philox4(
            offset_low, offset_high, sequence.batch.to(tl.uint32), tl.cast(head, tl.uint32), seed_low, seed_high
        )
    return rng


@triton.jit
def _counter(axis: Axis, origin: tl.tensor) -> tuple:
    """The position without its bit 3, counted from `origin`; and that bit."""
    counter = origin + (axis.base & ~8).to(tl.uint32) + (axis.step & ~8).to(tl.uint32)
    return counter, ((axis.base | axis.step) & 8) != 0


@triton.jit
def kept(dropout: Dropout, rng: tl.tuple, positions: Positions) -> tl.tensor:
    """Which of the tile's probabilities survive."""
    keep = True
    if dropout is not None:
        query, second_word = _counter(positions.query, rng[0])
        key, high_half = _counter(positions.key, rng[1])
        x, y = philox2(query, key, rng[2])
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
