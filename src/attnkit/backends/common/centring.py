"""Keeps dq accurate where the keys share a large offset, as those of some trained models do.

A row of ds sums to a known number, mostly 0, so an offset in k should leave dq = ds k alone. But ds is rounded to 16
bits. The row's *excess* over the known sum then meets the whole offset, which may be a hundred times what tells the
keys apart. So the kernels sum the rounded ds, and take excess * centre from dq.

Each error in ds so meets k - centre in place of k. A head gets a centre only if that makes every one of its keys
shorter, so no row can lose by it, whichever keys it attends to. Behind a term such as a softcap the sum is not known.
"""

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, key_origin
from attnkit.backends.common.strided import Strided, load_rows
from attnkit.problem import SHIFTED_SCORES, Problem

SAMPLE = tl.constexpr(32)
"""Keys to a centre."""
WORTHWHILE = tl.constexpr(0.75)
"""The part of the keys' mean square that a centre must hold. It then halves the error, and summing ds costs time."""


def is_corrected(problem: Problem) -> bool:
    """Here or by `exact_delta.py`."""
    return (problem.options.whole_rows or problem.options.checks_delta) and problem.dtype.itemsize == 2


def weighs_scores(problem: Problem) -> bool:
    return not problem.features <= SHIFTED_SCORES | {"fill_masked", "score_shift"}


def is_centred(problem: Problem) -> bool:
    """The sum over only some of a row's keys is not known."""
    return is_corrected(problem) and problem.options.whole_rows and not weighs_scores(problem)


@triton.jit
def find_centre(k: Strided, sequence: Sequence, kv_head: tl.tensor, D: tl.constexpr) -> tuple:
    """[1, D], and whether there is one. If not, it is 0."""
    origin, columns = key_origin(k, sequence, kv_head), tl.arange(0, D)[None, :]
    first, end = sequence.key_start, sequence.key_end
    keys = first + (end - first).to(tl.int64) * (2 * tl.arange(0, SAMPLE)[:, None] + 1) // (2 * SAMPLE)
    sample = load_rows(k, origin, keys, columns, keys < end).to(tl.float32)
    centre = tl.sum(sample, 0, keep_dims=True) / SAMPLE
    energy = tl.sum(centre * centre)
    found = energy > WORTHWHILE * tl.sum(sample * sample) / SAMPLE
    STEP: tl.constexpr = min(2**13 // D, 128)
    if found:
        least = tl.zeros([STEP, 1], tl.float32) + energy
        for key in range(first, end, STEP):
            rows = key + tl.arange(0, STEP)[:, None]
            along = tl.sum(load_rows(k, origin, rows, columns, rows < end).to(tl.float32) * centre, 1, keep_dims=True)
            least = tl.where((rows < end) & (along < least), along, least)
        found = 2 * tl.min(least) >= energy
    return tl.where(found, centre, 0.0), found
