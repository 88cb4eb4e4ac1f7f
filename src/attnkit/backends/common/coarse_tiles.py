"""Finds the tiles of queries whose output is too coarse to give delta.

Delta's error is a fraction of the output's size. Eager PyTorch's errors are at least a rounding of what sets the
outputs apart. So a tile is coarse if many of its outputs are *twins*: closer together than that fraction, in roundings.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.sequences import Batch, Sequence, query_origin
from attnkit.backends.common.strided import Strided, load_rows
from attnkit.problem import PARTIAL_TILES, SCORE_FUNCTIONS, Problem, Saved
from attnkit.runtime.view import View

SAMPLE = tl.constexpr(32)
FARTHEST = tl.constexpr(2**-2.5)
"""Between twins, over their size. Outputs that lie further apart have too little offset to matter."""
SHORT = tl.constexpr(128)
"""Over fewer keys, eager's errors do not average out to less than those of `out_rest.py`."""


class Suspects(NamedTuple):
    ALL: tl.constexpr
    """No test can clear a tile."""
    SHARED: tl.constexpr
    """A row may be shared among calls. It must get the same flag in each, whatever its share of the keys."""
    DTYPE: tl.constexpr
    EPS: tl.constexpr


def suspects_of(problem: Problem, saved: Saved[View]) -> Suspects:
    is_rounded = saved.out.dtype.itemsize == 2 and saved.out_rest is None
    dtype = tl.bfloat16 if problem.dtype == torch.bfloat16 else tl.float16
    facts = (is_rounded and _picks_keys(problem), not problem.options.whole_rows, dtype, torch.finfo(problem.dtype).eps)
    return Suspects(*map(tl.constexpr, facts))


def _picks_keys(problem: Problem) -> bool:
    """Whether a query may have keys that no neighbour has, and so no twin."""
    by_query = any(x and x.step(-2) != 0 for x in (problem.inputs.mask, problem.inputs.bias))
    return by_query or not problem.features.isdisjoint(PARTIAL_TILES | SCORE_FUNCTIONS | {"key_indices"})


@triton.jit
def is_coarse(
    saved: Saved,
    suspects: Suspects,
    batch: Batch,
    sequence: Sequence,
    head: tl.tensor,
    tile: tl.tensor,
    sink: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whether a quarter of the tile's outputs have a twin, or there are too few to tell."""
    found, distance = sequence.queries < SAMPLE, FARTHEST
    if saved.out_gain is not None:  # It leaves the rounding of the rest, and tensor cores cut off each sum in fp32.
        keys = batch.keys if suspects.SHARED else sequence.key_end - sequence.key_start
        found, distance = found & (keys >= SHORT), tl.minimum(2**-7 + keys * (2**-25 / suspects.EPS), FARTHEST)
    if suspects.ALL:
        found |= True
    else:
        rows = _some_rows(sequence, tile, BLOCK)
        twins = _has_twin(saved.out, sequence, head, rows, distance, WIDTH, suspects.DTYPE)
        if tl.max(twins.to(tl.int32)) != 0:
            lse = tl.load(query_origin(saved.lse, sequence, head) + rows * saved.lse.row)
            twins &= lse > sink + 1.0  # No offset cancels where a sink holds over a third of the mass.
            found |= tl.sum(tl.where(_has_delta(saved, sequence, head, rows, WIDTH), 4 * twins.to(tl.int32) - 1, 0)) > 0
    return found


@triton.jit
def _some_rows(sequence: Sequence, tile: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """[SAMPLE, 1], spread over a tile. A short last tile borrows from the one before."""
    end = tl.minimum((tile + 1) * BLOCK, sequence.queries)
    first = tl.maximum(end - max(BLOCK, SAMPLE), 0)
    return first + (end - first) * tl.arange(0, SAMPLE)[:, None] // SAMPLE


@triton.jit
def _load(x: Strided, sequence: Sequence, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return load_rows(x, query_origin(x, sequence, head), rows, columns[None, :], None)


@triton.jit
def _has_twin(
    out: Strided,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    distance: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    products, sizes = tl.zeros([SAMPLE, SAMPLE], tl.float32), tl.zeros([SAMPLE, 1], tl.float32)
    CHUNK: tl.constexpr = min(WIDTH, 128)
    for first in tl.static_range(0, WIDTH, CHUNK):
        sample = _load(out, sequence, head, rows, first + tl.arange(0, CHUNK)).to(DTYPE)
        products = tl.dot(sample, sample.T, products)
        sizes += tl.sum(sample.to(tl.float32) * sample.to(tl.float32), 1, keep_dims=True)
    twins = (2 * products > (1 - distance * distance / 2) * (sizes + sizes.T)) & (rows != rows.T)
    return tl.max(twins.to(tl.int32), 1, keep_dims=True) != 0


@triton.jit
def _has_delta(saved: Saved, sequence: Sequence, head: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Padding mostly has none, and its outputs are often twins."""
    counts = tl.zeros([SAMPLE, 1], tl.int32)
    for first in range(0, WIDTH, 16):
        columns = first + tl.arange(0, 16)
        out, dout = _load(saved.out, sequence, head, rows, columns), _load(saved.dout, sequence, head, rows, columns)
        counts += tl.sum(((out != 0) & (dout != 0)).to(tl.int32), 1, keep_dims=True)
    return counts > 0
