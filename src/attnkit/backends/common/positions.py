"""The positions of a tile's scores, in a form that costs no registers.

A thread holds 64 or so scores of a tile. Their positions differ by constants: on NVIDIA's tensor cores, bit 3 of the
row, and every bit of the column but 1 and 2. With each position split into a `base`, which a thread's scores share,
and a `step`, which the compiler folds to a constant, a mask is one comparison with an immediate for each score.
The split is only a rewriting of a sum, so under any other layout it is slower and still right.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Axis(NamedTuple):
    at: tl.tensor
    """base + step, in the form that Triton can see is contiguous."""
    base: tl.tensor
    step: tl.tensor


class Positions(NamedTuple):
    """Of a tile's queries and keys, in their sequence. Each axis is shaped [n, 1] or [1, n]."""

    query: Axis
    key: Axis


@triton.jit
def down(start: tl.tensor, offsets: tl.tensor) -> Axis:
    """The positions start + offsets, down a tile's rows."""
    return Axis(start + offsets[:, None], start + (offsets & ~8)[:, None], (offsets & 8)[:, None])


@triton.jit
def across(start: tl.tensor, offsets: tl.tensor) -> Axis:
    """The same across its columns."""
    return Axis(start + offsets[None, :], start + (offsets & 6)[None, :], (offsets & ~6)[None, :])


@triton.jit
def unsplit(axis: Axis) -> Axis:
    """For an axis whose start may be no multiple of 16, where `base` and `step` could share bits."""
    return Axis(axis.at, axis.at, axis.step * 0)
