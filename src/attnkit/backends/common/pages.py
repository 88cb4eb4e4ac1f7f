"""Where a cache keeps a sequence's keys, if a table has to say."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence, clamp, key_origin
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.problem import Problem


class Pages(NamedTuple):
    table: Any
    count: Any
    SIZE: Any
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
