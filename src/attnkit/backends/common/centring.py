"""Keeps dq accurate where the keys share an offset, as those of trained models do.

A row of ds sums to a known number, mostly 0, so an offset in k should leave dq = ds k alone. But ds is rounded to 16
bits, and its delta comes from a rounded output. The row's *excess* over the known sum then meets the whole offset,
which may be a hundred times what tells the keys apart. So the kernels sum the rounded ds, and take excess * centre from
dq. Any centre leaves the exact result unchanged. The best is the mean of the keys that the row attends to.

A term such as a softcap weighs each ds, and the sum is no longer known. There, and where no one centre is good
enough, `exact_delta.py` mends delta.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, key_origin, query_origin
from attnkit.backends.common.strided import Strided, load_rows, strided
from attnkit.problem import DROPOUT, PLAIN, RANGES, SHIFTED_SCORES, Problem
from attnkit.runtime.sizes import next_power_of_2
from attnkit.runtime.view import View

SAMPLE = tl.constexpr(32)
"""Keys to a centre."""
ENOUGH = tl.constexpr(8)
"""If so many of those are not hidden, no more are looked for."""
RECENT = tl.constexpr(256)
"""Under a causal mask they are drawn from the last so many. Those draw most attention, and are rotated most alike."""
EVEN = tl.constexpr(0.55)
"""A channel is centred only if the square of its mean size is this part of its mean square. Normal values give 0.64 or
more. A few huge keys, which would harm the rows that cannot see them, give their share of the sample."""
ALIKE = tl.constexpr(0.7)
"""The correlation of neighbouring outputs that shows an offset. Normal inputs give 1 / e."""
SAME_KEYS = PLAIN | RANGES | DROPOUT | {"sinks", "batch_invariant"}
"""Under these, neighbouring queries choose among nearly the same keys, by q . k alone."""


class Centring(NamedTuple):
    k: Strided  # (..., Hk, Sk, D)
    dv: Strided | None
    """(..., Hk, Sk, Dv), where keys may be hidden. One that no query attends to has 0 there, and may hold anything."""
    DV: tl.constexpr


def is_corrected(problem: Problem) -> bool:
    """In either way. The sum over only some of a row's keys is not known."""
    return problem.options.whole_rows and problem.dtype.itemsize == 2


def is_centred(problem: Problem) -> bool:
    return is_corrected(problem) and problem.features <= SHIFTED_SCORES | {"fill_masked", "score_shift"}


def may_mend_delta(problem: Problem, out: View) -> bool:
    return is_corrected(problem) and out.dtype.itemsize == 2


def twin_likeness(problem: Problem) -> float:
    """The correlation of outputs at which dq's error nears three times eager PyTorch's.

    It is lower where a term can send each query to keys far from the centre, or where there is no centre.
    """
    mask = problem.inputs.mask
    padding = {"bool_mask"} if mask and not mask.step(-2) else set()
    return 1 - 2**-10 if problem.features - padding <= SAME_KEYS else 1 - 2**-6


def may_hide_keys(problem: Problem) -> bool:
    """Within a query's range."""
    return not problem.features <= SAME_KEYS | {"softcap", "alibi_slopes"}


def centring_of(problem: Problem, dv: View | None, width: int) -> Centring | None:
    """`dv` must be complete before `sample_keys` runs."""
    if not is_centred(problem):
        return None
    shape, v_width = problem.batch_shape, next_power_of_2(problem.v_dim)
    probe = strided(dv, shape, v_width) if dv and may_hide_keys(problem) else None
    return Centring(strided(problem.inputs.k, shape, width), probe, tl.constexpr(v_width))


@triton.jit
def _spread(start: tl.tensor, end: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """[SAMPLE, 1]: a position from each equal part of a range, or -1 if that is empty.

    The place in a part goes by the golden ratio. So no mask with a period hides them all, and turns that draw twice
    as many as the range holds miss none. Each turn also moves the parts on by a slot.
    """
    part = ((tl.arange(0, SAMPLE)[:, None] + turn) % SAMPLE).to(tl.int64)
    within = ((part + turn) * 41475559 + 2**25) % 2**26
    at = start + ((part * 2**26 + within) * (end - start) // (SAMPLE * 2**26)).to(tl.int32)
    return tl.where(start < end, at, -1)


@triton.jit
def _load_keys(x: Strided, sequence: Sequence, kv_head: tl.tensor, keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return load_rows(x, key_origin(x, sequence, kv_head), keys, columns, keys >= 0).to(tl.float32)


@triton.jit
def shows_offset(x: Strided, sequence: Sequence, kv_head: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """1 if a head's keys mostly agree in sign: in one channel, or a little in all. Outliers cannot sway that, and
    padding with zeros has no say."""
    sample = _load_keys(
        x, sequence, kv_head, _spread(sequence.key_start, sequence.key_end, 0), tl.arange(0, D)[None, :]
    )
    signs = tl.where(sample > 0, 1.0, tl.where(sample < 0, -1.0, 0.0))
    lead, voters = tl.sum(signs, 0), tl.max(tl.sum(signs * signs, 0), 0)
    squares, whole = lead * lead, voters * voters
    return tl.where((tl.max(squares, 0) >= 0.6 * whole) | (tl.sum(squares, 0) >= 0.12 * x.width * whole), 1.0, 0.0)


@triton.jit
def outputs_agree(out: Strided, sequence: Sequence, head: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """1 if the values that queries attend to share an offset, whatever hides the rest, or if no sampled row tells."""
    origin, columns = query_origin(out, sequence, head), tl.arange(0, D)[None, :]
    rows = _spread(tl.minimum(1, sequence.queries - 1), sequence.queries, 0)
    own = load_rows(out, origin, rows, columns, None).to(tl.float32)
    before = load_rows(out, origin, tl.maximum(rows - 1, 0), columns, None).to(tl.float32)
    return tl.where(tl.sum(2 * own * before - ALIKE * (own * own + before * before)) < 0, 0.0, 1.0)


@triton.jit
def is_coarse(
    out: Strided,
    sequence: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
    D: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Whether a quarter of the outputs sampled from a tile have a near twin, or there are too few to tell."""
    origin, end = query_origin(out, sequence, head), tl.minimum((tile + 1) * BLOCK, sequence.queries)
    rows = _spread(tl.maximum(end - max(BLOCK, SAMPLE), 0), end, 0)
    products, sizes = tl.zeros([SAMPLE, SAMPLE], tl.float32), tl.zeros([SAMPLE, 1], tl.float32)
    CHUNK: tl.constexpr = min(D, 128)
    for first in tl.static_range(0, D, CHUNK):
        sample = load_rows(out, origin, rows, first + tl.arange(0, CHUNK)[None, :], None)
        products = tl.dot(sample, sample.T, products)
        sizes += tl.sum(sample.to(tl.float32) * sample.to(tl.float32), 1, keep_dims=True)
    twins = (2 * products > LIMIT * (sizes + sizes.T)) & (rows != rows.T)
    votes = tl.sum(4 * tl.max(twins.to(tl.int32), 1, keep_dims=True) - (sizes > 0).to(tl.int32))
    return (votes > 0) | ((sequence.queries < SAMPLE) & (sequence.key_end - sequence.key_start > SAMPLE))


@triton.jit
def sample_keys(
    centring: Centring, sequence: Sequence, kv_head: tl.tensor, row: tl.tensor, ROWS: tl.constexpr, matters: tl.tensor
) -> tl.tensor:
    """[SAMPLE, 1]: keys that are not hidden, spread over the range of ROWS queries from `row`. -1 is none.

    `matters` has a flag for each of the rows. Without any, a range that is all hidden is not searched to its end.
    """
    start, reach = tl.maximum(sequence.key_start, row + sequence.behind), tl.minimum(row + ROWS, sequence.queries)
    end = tl.minimum(sequence.key_end, reach + sequence.ahead)
    keys = _spread(tl.where(end == reach + sequence.ahead, tl.maximum(start, end - RECENT), start), end, 0)
    if centring.dv is not None:
        keys, turn = _attended(centring, sequence, kv_head, keys), row * 0
        turns = tl.max(matters.to(tl.int32)) * tl.cdiv(end - start, SAMPLE) * 2
        while (turn < turns) & (tl.sum((keys >= 0).to(tl.int32)) < ENOUGH):
            turn += 1
            keys = tl.maximum(keys, _attended(centring, sequence, kv_head, _spread(start, end, turn)))
    return keys


@triton.jit
def _attended(centring: Centring, sequence: Sequence, kv_head: tl.tensor, keys: tl.tensor) -> tl.tensor:
    dv = _load_keys(centring.dv, sequence, kv_head, keys, tl.arange(0, centring.DV)[None, :])
    return tl.max(tl.where(dv != 0, keys, -1), 1, keep_dims=True)


@triton.jit
def key_centre(
    centring: Centring, sequence: Sequence, kv_head: tl.tensor, keys: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """[1, n]: the mean of the `keys` that are not -1, shrunk by the part of it that is the sample's noise."""
    k, count = (
        _load_keys(centring.k, sequence, kv_head, keys, columns),
        tl.maximum(tl.sum((keys >= 0).to(tl.float32)), 1.0),
    )
    k = tl.where(tl.abs(k) < float("inf"), k, 0.0)
    size, square = tl.sum(tl.abs(k), 0, keep_dims=True) / count, tl.sum(k * k, 0, keep_dims=True) / count
    is_even = size * size > EVEN * square
    mean = tl.where(is_even, tl.sum(k, 0, keep_dims=True) / count, 0.0)
    energy, noise = tl.sum(mean * mean), tl.sum(tl.where(is_even, square - mean * mean, 0.0)) / count
    return mean * tl.where(energy > noise, 1 - noise / energy, 0.0)
