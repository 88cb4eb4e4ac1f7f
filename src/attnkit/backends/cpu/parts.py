"""Cuts a call into parts: runs of heads and batch entries that see the same keys, and are worked on together."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.problem import Inputs, Problem
from attnkit.runtime.view import Shape

FURTHEST = 2**61
"""An offset is clamped to this, so that a distance fits in 64 bits."""


class Extent(NamedTuple):
    """Where a sequence lies in q and k, and which keys exist. Positions count from the sequence's start."""

    q_rows: slice
    k_rows: slice
    offset: int
    key_start: int
    key_end: int

    @property
    def queries(self) -> int:
        return self.q_rows.stop - self.q_rows.start


@dataclass(frozen=True)
class Part:
    batch: tuple[slice, ...]
    heads: slice
    kv_heads: slice
    extent: Extent

    def of_queries(self, x: Tensor) -> Tensor:
        """This part of a tensor with q's heads and rows."""
        return cut(x, (*self.batch, self.heads, slice(None), slice(None)))[..., self.extent.q_rows, :]

    def of_keys(self, x: Tensor) -> Tensor:
        return cut(x, (*self.batch, self.kv_heads, slice(None), slice(None)))[..., self.extent.k_rows, :]

    def of_indices(self, x: Tensor) -> Tensor:
        """This part of `Inputs.key_indices`."""
        return cut(x, (*self.batch, self.kv_heads, slice(None), slice(None)))[..., : self.extent.queries, :]

    def of_scores(self, x: Tensor, rows: slice = slice(None), columns: slice = slice(None)) -> Tensor:
        """A tile of a tensor that broadcasts to the scores."""
        return cut(x, (*self.batch, self.heads, rows, columns))


def cut(x: Tensor, index: tuple[slice, ...]) -> Tensor:
    """`x[index]`, except that an axis which broadcasts stays whole."""
    return x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, index, strict=True))]


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def boxes(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Covers `shape` with boxes of at most `most` entries, or of one. Each is a run of the flattened shape."""
    steps = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return itertools.product(*(spans(0, size, step) for size, step in zip(shape, steps, strict=True)))


def parts(problem: Problem, inputs: Inputs[Tensor], most_heads: int) -> Iterator[Part]:
    """A part holds whole groups of heads, and otherwise at most `most_heads`, counted over its batch entries."""
    extents, group = _extents(problem, inputs), problem.group
    most = most_heads // group
    if any(extent != extents[0] for extent in extents):
        most = min(most, problem.kv_heads)
    for *batch, kv_heads in boxes((*problem.batch_shape, problem.kv_heads), most):
        first = 0
        for size, span in zip(problem.batch_shape, batch, strict=True):
            first = first * size + span.start
        yield Part(tuple(batch), slice(kv_heads.start * group, kv_heads.stop * group), kv_heads, extents[first])


def is_padding(problem: Problem, inputs: Inputs[Tensor]) -> Tensor:
    """(B,): the sequences in a cache that have length 0 and the page -1. They have no keys, not even new ones."""
    table = inputs.cache_batch_idx if inputs.block_table is None else inputs.block_table
    if table is None or inputs.key_end is None:
        return torch.zeros(problem.batch, dtype=torch.bool, device="cpu")
    return ((inputs.key_end == 0) & (table[..., :1] == -1)).flatten().expand(problem.batch)


def _extents(problem: Problem, inputs: Inputs[Tensor]) -> list[Extent]:
    def rows(edges: Tensor | None, total: int) -> list[slice]:
        if edges is None:
            return [slice(0, total)] * problem.batch
        return [slice(*pair) for pair in itertools.pairwise(edges.tolist())]

    def values(x: Tensor | None, default: int | None) -> list[int | None]:
        if x is None:
            return [default] * problem.batch
        return torch.broadcast_to(x, (*problem.batch_shape, 1, 1, 1)).flatten().tolist()

    extents = []
    for q_rows, k_rows, offset, start, end, padding in zip(
        rows(inputs.cu_seqlens_q, problem.queries),
        rows(inputs.cu_seqlens_k, problem.keys),
        values(inputs.q_offset, problem.options.q_offset),
        values(inputs.key_start, None),
        values(inputs.key_end, None),
        is_padding(problem, inputs).tolist(),
        strict=True,
    ):
        queries, keys = q_rows.stop - q_rows.start, k_rows.stop - k_rows.start
        if problem.options.appended is not None:
            new = min(problem.options.appended, queries) if problem.packed else problem.options.appended
            keys = end = 0 if padding or not queries else (end or 0) + new
        offset = keys - queries if offset is None else max(-FURTHEST, min(offset, FURTHEST))
        extents.append(
            Extent(
                q_rows, k_rows, offset, min(max(start or 0, 0), keys), keys if end is None else min(max(end, 0), keys)
            )
        )
    return extents
