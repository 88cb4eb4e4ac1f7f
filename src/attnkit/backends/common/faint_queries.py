"""Finds a query that is too faint to tell the keys apart. Its weights are nearly equal, whatever its neighbours' are.

The spread of its scores is estimated from the gaps between neighbouring keys, as if their channels were independent.
The channels' shares then only add up, so a glance at the first few clears nearly every tile, and the rest stay unread.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, key_origin, query_origin
from attnkit.backends.common.strided import Strided, load_rows

GLANCE = tl.constexpr(16)
"""Channels, of the three keys after the first."""
PLACES = tl.constexpr(16)
WIDEST_GAP = tl.constexpr(1.0)
"""A hidden key may hold anything, and must not drown the others."""
FEWEST_CHANNELS = tl.constexpr(4)
"""It takes so many to clear a row. Fewer may only choose its keys, or cancel each other."""


class Probe(NamedTuple):
    """A tile's queries, and their keys."""

    q: Strided
    k: Strided
    sequence: Sequence
    head: tl.tensor
    kv_head: tl.tensor
    rows: tl.tensor
    scale: tl.tensor


@triton.jit
def _gaps(probe: Probe, places: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The least gap among the three keys from each place on, or 0 if there are fewer.

    A channel with two values then has none. It may hold a mask, and the keys that it leaves still weigh the same.
    """
    origin, keys = key_origin(probe.k, probe.sequence, probe.kv_head), probe.sequence.key_start + places
    exist = keys + 2 < probe.sequence.key_end
    a = load_rows(probe.k, origin, keys, columns, exist).to(tl.float32)
    b = load_rows(probe.k, origin, keys + 1, columns, exist).to(tl.float32)
    c = load_rows(probe.k, origin, keys + 2, columns, exist).to(tl.float32)
    gaps = tl.minimum(tl.abs(a - b), tl.minimum(tl.abs(b - c), tl.abs(a - c)))
    return tl.where(gaps < WIDEST_GAP, gaps, WIDEST_GAP)


@triton.jit
def _variances(probe: Probe, gaps: tl.tensor, columns: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    origin, rows = query_origin(probe.q, probe.sequence, probe.head), tl.minimum(probe.rows, probe.sequence.queries - 1)
    spreads = load_rows(probe.q, origin, rows[:, None], columns, None).to(tl.float32) * (gaps * probe.scale)
    return tl.sum(tl.minimum(spreads * spreads, LIMIT * LIMIT / FEWEST_CHANNELS), 1)


@triton.jit
def has_faint_query(probe: Probe, counted: tl.tensor, D: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Whether the scores of any `counted` row have a deviation under about 2 * LIMIT."""
    # Padding mostly comes last. Each row loads the keys itself, as a broadcast would go through shared memory.
    place, columns = tl.full([counted.shape[0], 1], 1, tl.int32), tl.arange(0, min(D, GLANCE))[None, :]
    found = tl.min(_variances(probe, _gaps(probe, place, columns), columns, LIMIT)) < LIMIT * LIMIT
    if found:
        CHUNK: tl.constexpr = min(D, 32)
        span = tl.maximum(probe.sequence.key_end - probe.sequence.key_start - 2, 0).to(tl.int64)
        places = span * (2 * tl.arange(0, PLACES)[:, None] + 1) // (2 * PLACES)
        variances = tl.zeros(counted.shape, tl.float32)
        for first in range(0, probe.q.width, CHUNK):
            chunk = first + tl.arange(0, CHUNK)[None, :]
            gaps = tl.sum(_gaps(probe, places, chunk), 0, keep_dims=True) / PLACES
            variances += _variances(probe, gaps, chunk, LIMIT)
        found = tl.min(tl.where(counted, variances, float("inf"))) < LIMIT * LIMIT
    return found
