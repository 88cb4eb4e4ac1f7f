"""Where each sequence lies, and which of its keys each query may see."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.strided import Strided, broadcast, plane
from attnkit.problem import Problem
from attnkit.runtime.launch import Long
from attnkit.runtime.view import View


class Edges(NamedTuple):
    """A `cu_seqlens`."""

    pointer: Any
    stride: Any


class Batch(NamedTuple):
    """A call's geometry. An absent option is None, and compiles away."""

    size: Any
    heads: Any
    group: Any
    queries: Any
    keys: Any
    query_edges: Any
    key_edges: Any
    score_rows: Any
    """The extent of a packed batch's mask or bias."""
    score_columns: Any
    left: Any
    right: Any
    bottom_right: Any
    """1 if Sk - Sq is added to `q_offset`, else 0."""
    q_offset: Any
    q_offsets: Any
    key_start: Any
    key_end: Any
    appended: Any
    """For a cache: the new keys, which `key_end` does not count yet."""
    LATE_START: Any
    """Whether a sequence's `key_start` may be more than 0."""


class Sequence(NamedTuple):
    """One sequence. Positions count from its own first query and key.

    A packed batch has two more, numbered -1 and B, for the tokens before and after the caller's sequences. They are
    not `real` and see no key, so the kernels fill them with zeros as they would any empty row.
    """

    number: Any
    batch: Any
    """`number`, made safe to index with."""
    real: Any
    query_begin: Any
    queries: Any
    key_begin: Any
    keys: Any
    key_start: Any
    """Only the keys from here up to `key_end` exist."""
    key_end: Any
    offset: Any
    behind: Any
    """Query i sees the keys from i + behind to i + ahead."""
    ahead: Any


def batch_of(problem: Problem) -> Batch:
    inputs, options = problem.inputs, problem.options

    def edges(view: View | None) -> Edges | None:
        return None if view is None else Edges(view, Long(view.strides[0]))

    return Batch(
        problem.batch,
        problem.heads,
        problem.group,
        problem.queries,
        problem.keys,
        edges(inputs.cu_seqlens_q),
        edges(inputs.cu_seqlens_k),
        options.max_seqlen_q,
        options.max_seqlen_k,
        None if options.left is None else Long(options.left),
        None if options.right is None else Long(options.right),
        int(options.q_offset is None and inputs.q_offset is None),
        Long(options.q_offset or 0),
        *(broadcast(view, problem.batch_shape) for view in (inputs.q_offset, inputs.key_start, inputs.key_end)),
        options.appended,
        tl.constexpr(inputs.key_start is not None or None not in (options.appended, options.left)),
    )


def bare_batch(problem: Problem) -> Batch:
    """For a pass that only needs to find the queries. Leaving out the rest saves compiling it for each option."""
    unused = ("score_rows", "score_columns", "left", "right", "q_offsets", "key_start", "key_end", "appended")
    return batch_of(problem)._replace(**dict.fromkeys(unused), LATE_START=tl.constexpr(False))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def edge(edges: Edges, number: tl.tensor, size: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The first token of a packed sequence, for any number from -1 to size + 1. Never outside the tensor."""
    at = tl.load(edges.pointer + clamp(number, 0, size) * edges.stride)
    return tl.where(number < 0, 0, tl.where(number > size, total, clamp(at, 0, total)))


@triton.jit
def _span(edges: Edges, number: tl.tensor, size: tl.tensor, total: tl.tensor) -> tuple:
    if edges is None:
        begin, length = number * 0, total
    else:
        begin = edge(edges, number, size, total)
        length = tl.maximum(edge(edges, number + 1, size, total) - begin, 0)
    return begin, length


@triton.jit
def open_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    index = number if batch.query_edges is None else clamp(number, 0, batch.size - 1)
    real = index == number
    query_begin, queries = _span(batch.query_edges, number, batch.size, batch.queries)
    key_begin, keys = _span(batch.key_edges, number, batch.size, batch.keys)

    key_start = _bound(batch.key_start, index, number * 0, keys)
    key_end = tl.where(real, _bound(batch.key_end, index, keys, keys), 0)
    if batch.appended is not None:
        keys = tl.minimum(key_end + batch.appended, keys)
        key_end = keys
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
def _bound(bounds: Strided, index: tl.tensor, default: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return default if bounds is None else clamp(tl.load(plane(bounds, index, 0)), 0, keys)


@triton.jit
def query_origin(x: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """A pointer to the sequence's first row in a tensor with a row for each query."""
    return plane(x, sequence.batch, head) + sequence.query_begin * x.row


@triton.jit
def key_origin(x: Strided, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return plane(x, sequence.batch, head) + sequence.key_begin * x.row
