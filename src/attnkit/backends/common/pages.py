"""Where a cache keeps a sequence's keys, if a table has to say."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.faults import CACHE_ROW, PAGE, verdict
from attnkit.backends.common.sequences import Batch, Sequence, clamp, key_origin, with_key_end
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.problem import Problem


class Pages(NamedTuple):
    table: Strided  # (B, 1, 1, pages of a sequence)
    count: int
    SIZE: tl.constexpr
    """0 where a sequence has a whole row of the cache, as under `cache_batch_idx`."""


def pages_of(problem: Problem) -> Pages | None:
    inputs = problem.inputs
    table = by_row(inputs.block_table or inputs.cache_batch_idx, problem.batch_shape)
    return table and Pages(table, inputs.k.shape[0], tl.constexpr(inputs.k.shape[-2] if inputs.block_table else 0))


@triton.jit
def locate(pages: Pages, sequence: Sequence, keys: tl.tensor, live: tl.tensor) -> tuple:
    """Each key's page, which may be out of range, and its row there."""
    table = plane(pages.table, sequence.batch, 0)
    if pages.SIZE == 0:
        page, row = tl.load(table), keys
    else:
        page, row = tl.load(table + keys // pages.SIZE * pages.table.column, mask=live, other=0), keys % pages.SIZE
    return page, row


@triton.jit
def key_pointers(
    x: Strided, pages: Pages, sequence: Sequence, head: tl.tensor, first: tl.tensor, offsets: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """To the first column of the keys at first + offsets."""
    if pages is None:
        pointers = key_origin(x, sequence, head) + first * x.row + offsets * x.row
    else:
        page, row = locate(pages, sequence, first + offsets, live)
        pointers = plane(x, clamp(page, 0, pages.count - 1), head) + row * x.row
    return pointers


@triton.jit
def is_padding(pages: Pages, batch: Batch, sequence: Sequence) -> tl.tensor:
    """Servers fill up a CUDA graph's batch with sequences of length 0 whose page is -1."""
    length = tl.load(plane(batch.key_end, sequence.batch, 0))
    return (length == 0) & (tl.load(plane(pages.table, sequence.batch, 0)) == -1)


@triton.jit
def without_padding(pages: Pages, batch: Batch, sequence: Sequence) -> Sequence:
    """Such a sequence has no keys, not even new ones."""
    if pages is not None:
        sequence = with_key_end(sequence, tl.where(is_padding(pages, batch, sequence), 0, sequence.key_end))
    return sequence


@triton.jit
def page_verdict(pages: Pages, batch: Batch, sequence: Sequence, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """On the pages of the keys from `start` up to `stop`."""
    found = 1.0
    if pages is not None:
        table, start, stop = (
            plane(pages.table, sequence.batch, 0),
            tl.maximum(start, sequence.key_start),
            tl.minimum(stop, sequence.key_end),
        )
        if pages.SIZE == 0:
            page = tl.load(table)
            found = verdict(
                batch.note, ((page < 0) | (page >= pages.count)) & (start < stop), CACHE_ROW, sequence.batch
            )
        else:
            wrong, end = tl.zeros([128], tl.int32), tl.where(start < stop, tl.cdiv(stop, pages.SIZE), 0)
            for first in range(start // pages.SIZE, end, 128):
                at = first + tl.arange(0, 128)
                page = tl.load(table + at * pages.table.column, mask=at < end, other=0)
                wrong |= ((page < 0) | (page >= pages.count)).to(tl.int32)
            found = verdict(batch.note, tl.max(wrong, 0) != 0, PAGE, sequence.batch)
    return found
