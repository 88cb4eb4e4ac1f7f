"""A tensor as a kernel addresses it: (batch..., head, row, column), in any strides."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.runtime.compiler import Long, Multiple
from attnkit.runtime.view import ALIGNMENT, Shape, View


class Strided(NamedTuple):
    pointer: tl.tensor
    batch_sizes: tuple[int, ...]
    """The batch axes that could not be merged, innermost first and without the outermost."""
    batch_strides: tuple[Multiple, ...]
    head: Multiple
    """A stride, like the next two."""
    row: Multiple
    column: Long | tl.constexpr
    width: Multiple | int = 0
    NARROW: tl.constexpr = tl.constexpr(False)
    """It has `width` columns, which is less than a tile."""
    BY_ROW: tl.constexpr = tl.constexpr(True)
    """False where a mask or bias broadcasts, like the next."""
    BY_COLUMN: tl.constexpr = tl.constexpr(True)


def strided(view: View, batch_shape: Shape, tile_width: int) -> Strided:
    """For q, k, v and their like, whose columns one tile covers."""
    vector = ALIGNMENT // view.dtype.itemsize
    width = view.shape[-1]
    # With other widths, whether the strides are aligned could change with the length, and so would the kernel.
    factor = vector if view.aligned_rows and width % vector == 0 else 1
    whole = _strided(view, batch_shape, factor)
    return whole._replace(width=Multiple(width, factor), NARROW=tl.constexpr(width < tile_width))


def broadcast(view: View | None, batch_shape: Shape) -> Strided | None:
    """For a mask or bias, or a value for each row, head or sequence."""
    if view is None:
        return None
    by_row, by_column = view.step(-2) != 0, view.step(-1) != 0
    whole = _strided(view, batch_shape, ALIGNMENT // view.dtype.itemsize if by_column and view.aligned_rows else 1)
    return whole._replace(BY_ROW=tl.constexpr(by_row), BY_COLUMN=tl.constexpr(by_column))


def by_row(view: View | None, batch_shape: Shape) -> Strided | None:
    """For a tensor shaped like the LSE."""
    return None if view is None else _strided(view, batch_shape, 1)


def _strided(view: View, batch_shape: Shape, factor: int) -> Strided:
    sizes, strides = zip(*view.batch_axes(batch_shape), strict=True)
    head, row, *batch = (Multiple(Long(stride), factor) for stride in (view.step(-3), view.step(-2), *strides))
    column = tl.constexpr(1) if view.strides[-1] == 1 or view.shape[-1] == 1 else Long(view.strides[-1])
    return Strided(view, batch_sizes=sizes[:-1], batch_strides=tuple(batch), head=head, row=row, column=column)


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offset of the element that a flat index names."""
    offset = 0
    for axis in tl.static_range(len(sizes)):
        offset += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return offset + index * strides[len(sizes)]


@triton.jit
def plane(x: Strided, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A pointer to x[batch, head, 0, 0]."""
    return x.pointer + unravel(batch, x.batch_sizes, x.batch_strides) + head * x.head


@triton.jit
def load_rows(x: Strided, origin: tl.tensor, rows: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The tile at `rows` [M, 1] and `columns` [1, N] from `origin`. Rows not `live` are 0. It may be None."""
    pointers = origin + (rows * x.row + columns * x.column)
    if x.NARROW:
        tile = tl.load(pointers, mask=columns < x.width if live is None else live & (columns < x.width), other=0.0)
    elif live is not None:
        tile = tl.load(pointers, mask=live, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(
    x: Strided,
    origin: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    ADD: tl.constexpr = False,
) -> None:
    pointers = origin + (rows * x.row + columns * x.column)
    if x.NARROW:
        live = live & (columns < x.width)
    if ADD:
        tl.atomic_add(pointers, tile, mask=live, sem="relaxed")
    else:
        tl.store(pointers, tile, mask=live)
