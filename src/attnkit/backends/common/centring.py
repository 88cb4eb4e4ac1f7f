"""Keeps dq accurate where the keys share an offset, as those of trained models do.

A row of ds sums to a known number, mostly 0, so an offset in k should leave dq = ds k alone. But ds is rounded to 16
bits, and its delta comes from a rounded output. The row's *excess* over the known sum then meets the whole offset,
which may be a hundred times what tells the keys apart. So the kernels sum the rounded ds, and take excess * centre from
dq. Any centre leaves the exact result unchanged. The best is the mean of the keys that the row attends to.

A term such as a softcap weighs each ds, and the sum is no longer known. If the values share an offset, a pass of its
own then finds the excess before that term, and mends delta by it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, key_origin
from attnkit.backends.common.strided import Strided, load_rows, strided
from attnkit.problem import SHIFTED_SCORES, Problem
from attnkit.runtime.view import View

SAMPLE = tl.constexpr(32)
"""Keys to a centre."""
RECENT = tl.constexpr(256)
"""Under a causal mask they are drawn from the last so many. Those draw most attention, and are rotated most alike."""
EVEN = tl.constexpr(0.55)
"""A channel is centred only if the square of its mean size is this part of its mean square. Normal values give 0.64 or
more. A few huge keys, which would harm the rows that cannot see them, give their share of the sample."""
PROBE = tl.constexpr(8)
"""The channels of dv that tell whether any query attends to a key."""


class Centring(NamedTuple):
    k: Strided  # (..., Hk, Sk, D)
    dv: Strided | None
    """(..., Hk, Sk, Dv), if it is complete by then. A key that is hidden from all may hold anything."""


def is_corrected(problem: Problem) -> bool:
    """In either way. The sum over only some of a row's keys is not known."""
    return problem.options.whole_rows and problem.dtype.itemsize == 2


def is_centred(problem: Problem) -> bool:
    return is_corrected(problem) and problem.features <= SHIFTED_SCORES | {"fill_masked", "score_shift"}


def centring_of(problem: Problem, dv: View | None, width: int) -> Centring | None:
    if not is_centred(problem):
        return None
    return Centring(strided(problem.inputs.k, problem.batch_shape, width), dv and strided(dv, problem.batch_shape, 8))


@triton.jit
def _spread(start: tl.tensor, span: tl.tensor) -> tuple:
    """[SAMPLE, 1]: a key from each equal part of the span, and whether there are any."""
    part = tl.arange(0, SAMPLE)[:, None]
    within = (part * 40503 + 2**15) % 2**16  # By the golden ratio. A mask with a period could hide evenly spaced keys.
    keys = start + ((part * 2**16 + within).to(tl.int64) * span // (SAMPLE * 2**16)).to(tl.int32)
    return keys, keys * 0 < span


@triton.jit
def shows_offset(k: Strided, sequence: Sequence, kv_head: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """1 if a head's k or v mostly agree in sign: in one channel, or a little in all. Outliers cannot sway that."""
    keys, live = _spread(sequence.key_start, sequence.key_end - sequence.key_start)
    x = load_rows(k, key_origin(k, sequence, kv_head), keys, tl.arange(0, D)[None, :], live).to(tl.float32)
    agreement = tl.sum(tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0)), 0) / SAMPLE
    squares = agreement * agreement
    return tl.where((tl.max(squares, 0) > 0.6) | (tl.sum(squares, 0) > 0.12 * k.width), 1.0, 0.0)


@triton.jit
def key_centre(
    centring: Centring, sequence: Sequence, kv_head: tl.tensor, row: tl.tensor, ROWS: tl.constexpr, columns: tl.tensor
) -> tl.tensor:
    """[1, n]: the mean of some keys, spread over those that ROWS queries from `row` can see."""
    start, reach = tl.maximum(sequence.key_start, row + sequence.behind), tl.minimum(row + ROWS, sequence.queries)
    end = tl.minimum(sequence.key_end, reach + sequence.ahead)
    start = tl.where(end == reach + sequence.ahead, tl.maximum(start, end - RECENT), start)
    keys, live = _spread(start, end - start)
    k = load_rows(centring.k, key_origin(centring.k, sequence, kv_head), keys, columns, live).to(tl.float32)
    if centring.dv is not None:
        dv = load_rows(
            centring.dv, key_origin(centring.dv, sequence, kv_head), keys, tl.arange(0, PROBE)[None, :], live
        )
        # As the bits of one word. Otherwise k would be spread over the threads like the probe, and fill the registers.
        word = tl.sum(tl.max((dv != 0).to(tl.int32), 1) << tl.arange(0, SAMPLE), 0)
        live = word >> tl.arange(0, SAMPLE)[:, None] & 1 != 0
    k, count = tl.where(live & (tl.abs(k) < float("inf")), k, 0.0), tl.maximum(tl.sum(live.to(tl.float32)), 1.0)
    size, square = tl.sum(tl.abs(k), 0, keep_dims=True), tl.sum(k * k, 0, keep_dims=True)
    return tl.where(size * size > EVEN * count * square, tl.sum(k, 0, keep_dims=True) / count, 0.0)
