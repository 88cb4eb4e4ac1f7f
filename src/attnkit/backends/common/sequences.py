"""Where each sequence lies, and which of its keys each query may see."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.strided import Strided, broadcast, plane
from attnkit.problem import Problem
from attnkit.runtime.compiler import Long


class Batch(NamedTuple):
    """A call's geometry. An absent option is None, and compiles away."""

    size: int
    heads: int
    group: int
    queries: int
    keys: int
    query_edges: tl.tensor | None
    """(B + 2,): `cu_seqlens_q` as `check_edges.py` hands it on."""
    key_edges: tl.tensor | None
    verdicts: tl.tensor | None = None
    """With the next two, see `Faults`."""
    note: tl.tensor | None = None
    rotary_room: int | None = None
    score_rows: int | None = None
    """The extent of a packed batch's mask or bias."""
    score_columns: int | None = None
    left: Long | None = None
    right: Long | None = None
    bottom_right: int = 1
    """1 if Sk - Sq is added to `q_offset`, else 0."""
    q_offset: Long = Long(0)
    q_offsets: Strided | None = None  # (..., 1, 1, 1), like the next two
    key_start: Strided | None = None
    key_end: Strided | None = None
    appended: int | None = None
    """For a cache: the new keys, which `key_end` does not count yet. See `new_keys`."""
    LATE_START: tl.constexpr = tl.constexpr(False)
    """Whether a sequence's `key_start` may be more than 0."""


class Sequence(NamedTuple):
    """One sequence, in scalars. Positions count from its own first query and key.

    A packed batch has one more, numbered B, for the tokens after the caller's sequences. It is not `real` and sees no
    key, so the kernels fill it with zeros as they would any empty row.
    """

    number: tl.tensor
    batch: tl.tensor
    """`number`, made safe to index with."""
    real: tl.tensor
    query_begin: tl.tensor
    queries: tl.tensor
    key_begin: tl.tensor
    keys: tl.tensor
    key_start: tl.tensor
    """Only the keys from here up to `key_end` exist."""
    key_end: tl.tensor
    offset: tl.tensor
    behind: tl.tensor
    """Query i sees the keys from i + behind to i + ahead."""
    ahead: tl.tensor


def batch_of(problem: Problem) -> Batch:
    inputs, options = problem.inputs, problem.options
    return bare_batch(problem)._replace(
        note=problem.faults.note,
        rotary_room=problem.faults.rotary_room,
        score_rows=options.max_seqlen_q,
        score_columns=options.max_seqlen_k,
        left=None if options.left is None else Long(options.left),
        right=None if options.right is None else Long(options.right),
        bottom_right=int(options.q_offset is None and inputs.q_offset is None),
        q_offset=Long(0 if options.q_offset is None else options.q_offset),
        q_offsets=broadcast(inputs.q_offset, problem.batch_shape),
        key_start=broadcast(inputs.key_start, problem.batch_shape),
        key_end=broadcast(inputs.key_end, problem.batch_shape),
        appended=options.appended,
        LATE_START=tl.constexpr(inputs.key_start is not None or None not in (options.appended, options.left)),
    )


def bare_batch(problem: Problem) -> Batch:
    """For a pass that only needs to find the queries. Leaving out the rest saves compiling it for each option."""
    return Batch(
        size=problem.batch,
        heads=problem.heads,
        group=problem.group,
        queries=problem.queries,
        keys=problem.keys,
        query_edges=problem.inputs.cu_seqlens_q,
        key_edges=problem.inputs.cu_seqlens_k,
        verdicts=problem.faults.verdicts,
    )


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def _span(edges: tl.tensor, number: tl.tensor, total: tl.tensor) -> tuple:
    if edges is None:
        begin, length = number * 0, total
    else:
        begin = tl.load(edges + number)
        length = tl.load(edges + number + 1) - begin
    return begin, length


@triton.jit
def new_keys(batch: Batch, queries: tl.tensor) -> tl.tensor:
    """How many a sequence with this many queries appends to a cache."""
    return batch.appended if batch.query_edges is None else tl.minimum(batch.appended, queries)


@triton.jit
def open_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    index = number if batch.query_edges is None else tl.minimum(number, batch.size - 1)
    real = index == number
    query_begin, queries = _span(batch.query_edges, number, batch.queries)
    key_begin, keys = _span(batch.key_edges, number, batch.keys)

    key_start = _bound(batch.key_start, index, number * 0, keys)
    key_end = tl.where(real, _bound(batch.key_end, index, keys, keys), 0)
    if batch.appended is not None:
        keys = tl.minimum(key_end + new_keys(batch, queries), keys)
        key_end = tl.where(real, keys, 0)
    if batch.score_columns is not None:
        key_end = tl.minimum(key_end, batch.score_columns)

    offset = batch.q_offset.to(tl.int64) + batch.bottom_right * (keys - queries)
    if batch.q_offsets is not None:
        offset += tl.load(plane(batch.q_offsets, index, 0))
    behind = -queries if batch.left is None else clamp(offset - batch.left.to(tl.int64), -queries, keys)
    ahead = keys if batch.right is None else clamp(offset + batch.right.to(tl.int64), -queries, keys)
    if batch.appended is not None and batch.left is not None:  # A cache may hold NaN before the window.
        key_start = tl.maximum(key_start, behind)
    offset = clamp(offset, -(2**30), 2**30)
    return Sequence(
        number, index, real, query_begin, queries, key_begin, keys, key_start, key_end, offset, behind, ahead
    )


@triton.jit
def with_key_end(s: Sequence, key_end: tl.tensor) -> Sequence:
    return Sequence(
        s.number,
        s.batch,
        s.real,
        s.query_begin,
        s.queries,
        s.key_begin,
        s.keys,
        s.key_start,
        key_end,
        s.offset,
        s.behind,
        s.ahead,
    )


@triton.jit
def _bound(bounds: Strided, index: tl.tensor, default: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return default if bounds is None else clamp(tl.load(plane(bounds, index, 0)), 0, keys)


@triton.jit
def query_origin(x: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """A pointer to the sequence's first row in a tensor with a row for each query."""
    return plane(x, sequence.batch, head) + sequence.query_begin * x.row


@triton.jit
def key_origin(x: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return plane(x, sequence.batch, head) + sequence.key_begin * x.row
