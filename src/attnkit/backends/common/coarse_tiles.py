"""Finds the tiles of queries whose output is too coarse to give delta, even with `out_rest.py`.

A forward rounds its weights to 16 bits, and their errors meet any offset in the values. Mostly they cancel, as eager
PyTorch's do. But weights that are nearly equal all round one way, and so do a long row's sums. And where keys
cannot be centred, all of their own offset meets what is left.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.centring import weighs_scores
from attnkit.backends.common.faint_queries import Probe, has_faint_query
from attnkit.backends.common.out_rest import with_rest
from attnkit.backends.common.scores import Terms
from attnkit.backends.common.sequences import Sequence, query_origin
from attnkit.backends.common.strided import Strided, load_rows, plane
from attnkit.problem import PARTIAL_TILES, SCORE_FUNCTIONS, Problem, Saved
from attnkit.runtime.view import View

SAMPLE = tl.constexpr(32)
TWINS = tl.constexpr(1 - 2**-6)
"""The correlation of two outputs that are nearly all offset."""
SHORT = tl.constexpr(128)
"""Over fewer keys, errors that all go one way are not much larger than those that cancel."""


class Suspects(NamedTuple):
    """Which tiles may be coarse, besides those with nearly equal weights."""

    ALL: tl.constexpr
    """No test can clear a tile."""
    FEWEST_KEYS: tl.constexpr
    """A sequence with so many takes the test of `_has_twins`."""


def suspects_of(problem: Problem, saved: Saved[View]) -> Suspects:
    """Tensor cores cut off each sum in fp32. Past 16k keys in bf16, or 2k in fp16, that may outgrow eager's error.

    A row that is shared among calls must get the same flag in each, whatever its share of the keys.
    """
    long = int(2**21 * torch.finfo(problem.dtype).eps) + 1
    is_rounded = saved.out.dtype.itemsize == 2 and saved.out_rest is None
    is_shared = not (is_rounded or problem.options.whole_rows) and problem.keys >= long
    fewest = 0 if is_rounded or is_shared or weighs_scores(problem) else long
    return Suspects(tl.constexpr(is_rounded and _picks_keys(problem)), tl.constexpr(fewest))


def _picks_keys(problem: Problem) -> bool:
    """Whether a query may have keys that no neighbour has, and so no twin."""
    by_query = any(x and x.step(-2) != 0 for x in (problem.inputs.mask, problem.inputs.bias))
    return by_query or not problem.features.isdisjoint(PARTIAL_TILES | SCORE_FUNCTIONS | {"key_indices"})


@triton.jit
def _some_rows(sequence: Sequence, tile: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """[SAMPLE], spread over a tile. A short last tile borrows from the one before."""
    end = tl.minimum((tile + 1) * BLOCK, sequence.queries)
    first = tl.maximum(end - max(BLOCK, SAMPLE), 0)
    return first + (end - first) * tl.arange(0, SAMPLE) // SAMPLE


@triton.jit
def empty_lse(terms: Terms, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """That of a row that sees no key. Within 1 of it, the sink holds so much of the mass that no offset cancels."""
    return float("-inf") if terms.sinks is None else tl.load(plane(terms.sinks, sequence.batch, head)).to(tl.float32)


@triton.jit
def is_coarse(
    saved: Saved,
    probe: Probe,
    suspects: Suspects,
    tile: tl.tensor,
    lse: tl.tensor,
    empty: tl.tensor,
    delta: tl.tensor,
    WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    REST_SHIFT: tl.constexpr,
) -> tl.tensor:
    """`lse` and `delta` are those of the tile's rows."""
    BLOCK: tl.constexpr = lse.shape[0]
    sequence, head, keys = probe.sequence, probe.head, probe.sequence.key_end - probe.sequence.key_start
    whole = _first_channels(saved.out, probe)
    out = whole.to(probe.q.pointer.dtype.element_ty)
    counted = (delta != 0) & (lse > empty + 1.0)  # Padding often has a query of 0, and mostly no gradient.
    found = (sequence.queries < SAMPLE) & (keys >= SHORT)  # Too few to compare, and one may set the whole error.
    found |= _is_flat(saved.lse, empty, sequence, head, tile, BLOCK, 2 * EPS)
    found |= has_faint_query(probe, counted, KEY_WIDTH, EPS / 2)
    if _has_repeats(out, probe.rows < sequence.queries):  # Seldom, so the rest is read only then.
        exact = whole.to(tl.float32)
        if saved.out_rest is not None:
            exact = with_rest(exact, _first_channels(saved.out_rest, probe), lse, REST_SHIFT)
        found |= _has_repeats(out, counted & _is_blend(exact, out, EPS))
    if suspects.ALL:
        found |= True
    elif not suspects.FEWEST_KEYS or keys >= suspects.FEWEST_KEYS:
        found |= _has_twins(saved.out, sequence, head, tile, BLOCK, WIDTH)
    return found


@triton.jit
def _first_channels(x: Strided, probe: Probe) -> tl.tensor:
    origin, rows = query_origin(x, probe.sequence, probe.head), probe.rows[:, None]
    return load_rows(x, origin, rows, tl.arange(0, 16)[None, :], rows < probe.sequence.queries)


@triton.jit
def _is_flat(
    lse: Strided,
    empty: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Whether a tile's LSEs lie within LIMIT, as those of nearly equal weights do, and no sink is the cause.

    Rows that see no key are left out.
    """
    sample = tl.load(query_origin(lse, sequence, head) + _some_rows(sequence, tile, BLOCK) * lse.row)
    highest = tl.max(sample)
    return (highest > empty + 1.0) & (highest - tl.min(tl.where(sample > empty + 2**-10, sample, highest)) < LIMIT)


@triton.jit
def _has_repeats(out: tl.tensor, counted: tl.tensor) -> tl.tensor:
    """Whether two `counted` rows of these 16-bit outputs are equal, as they are if they weigh the same keys alike."""
    factors = (tl.arange(0, out.shape[1])[None, :] + 1) * 0x2545F491
    hashes = tl.sum(out.to(tl.int16, bitcast=True) * (factors ^ factors >> 15), 1)
    hashes = tl.where(counted, hashes, tl.arange(0, out.shape[0]))
    return tl.sum((hashes[:, None] == hashes[None, :]).to(tl.int32)) > out.shape[0]


@triton.jit
def _is_blend(exact: tl.tensor, out: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    """The rows that lost bits in their rounding from `exact` to `out`. A copy of one key's value loses none."""
    return tl.sum((tl.abs(exact - out) > EPS / 16 * tl.abs(exact)).to(tl.int32), 1) * 3 > out.shape[1]


@triton.jit
def _has_twins(
    out: Strided, sequence: Sequence, head: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Whether a quarter of a tile's outputs have a twin, or there are too few to tell."""
    origin, rows = query_origin(out, sequence, head), _some_rows(sequence, tile, BLOCK)[:, None]
    products, sizes = tl.zeros([SAMPLE, SAMPLE], tl.float32), tl.zeros([SAMPLE, 1], tl.float32)
    CHUNK: tl.constexpr = min(D, 128)
    for first in tl.static_range(0, D, CHUNK):
        sample = load_rows(out, origin, rows, first + tl.arange(0, CHUNK)[None, :], None)
        products = tl.dot(sample, sample.T, products)
        sizes += tl.sum(sample.to(tl.float32) * sample.to(tl.float32), 1, keep_dims=True)
    twins = (2 * products > TWINS * (sizes + sizes.T)) & (rows != rows.T)
    votes = tl.sum(4 * tl.max(twins.to(tl.int32), 1, keep_dims=True) - (sizes > 0).to(tl.int32))
    return (votes > 0) | (sequence.queries < SAMPLE)
