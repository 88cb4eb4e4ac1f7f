"""Deals the rows of a softmax out to GPU programs, for tensors of any rank and strides.

A tile is a few neighbouring rows along one axis. So a program divides only scalars to find its place, and each row
then costs it one multiplication.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.runtime.compiler import Long, Multiple
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import ALIGNMENT, Shape, View

WIDTHS = (32, 128, 256, 512, 1024, 2048, 4096, 8192)
"""The classes of row length. A longer row is cut into pieces."""

GRID_AXES, LOOP_AXES = 3, 2
"""Fewer axes are padded to this many, so that a new shape or broadcast rarely needs a new kernel."""


class Tile(NamedTuple):
    rows: int
    width: int
    warps: int
    registers: int | None
    """What a thread of the forward may use, on NVIDIA."""


def choose_tile(length: int, itemsize: int, aligned: bool) -> Tile:
    """`aligned` says that every input has x's dtype, and is read 16 bytes at a time."""
    width = next((width for width in WIDTHS if width >= length), 4096)
    # Short rows share a program, so that starting it costs little beside its memory traffic.
    elements = max(width, 2048)
    # Enough to spread the cost of a thread's indexing and reductions, and few enough not to spill.
    per_thread = 32 if aligned and itemsize == 2 else 16
    # Left to itself, ptxas saves a few registers by loading the bias only after x has arrived.
    return Tile(elements // width, width, elements // (32 * per_thread), 80 if aligned else None)


class Steps(NamedTuple):
    """How far a position moves for one step along each axis."""

    grid: tuple[Multiple, ...]
    loop: tuple[Multiple, ...]
    row: Multiple
    """From one row of a tile to the next."""


class Operand(NamedTuple):
    pointer: tl.tensor
    steps: Steps
    column: Long | tl.constexpr
    ONE_ROW: tl.constexpr
    """Whether all of a tile's rows are the same, as in a key mask."""


class Layout(NamedTuple):
    """A `Grid`, as a kernel sees it."""

    grid_sizes: Shape
    """Innermost first and without the outermost, like `loop_sizes`."""
    loop_sizes: Shape
    position: Steps
    """The `Steps` of a row's position along the axis that tiles lie on, which has `extent` rows."""
    extent: Long
    length: Multiple
    pieces: int | None
    """The tiles that one row takes, or None for one."""
    ROWS: tl.constexpr
    WIDTH: tl.constexpr


class AxisRun(NamedTuple):
    """A run of x's leading axes that every tensor can index as one."""

    size: int
    innermost: int
    """The number of the last of those axes. A tensor's stride there is its stride for the run."""
    shared: bool


class Grid:
    """`shared` marks the leading axes that a program loops over. Along the others, each tile has its own program."""

    def __init__(self, x: View, views: Sequence[View], tile: Tile, shared: Sequence[bool] | None = None) -> None:
        self.tile, self.length = tile, x.shape[-1]
        vector = ALIGNMENT // x.dtype.itemsize
        self.vector = vector if self.length % vector == 0 else 1
        axes = _merge(x.shape[:-1], views, shared or [False] * len(x.shape[:-1])) or [AxisRun(1, -1, False)]
        # The innermost axis that fills its tiles well, or else the one that fills them best.
        self.tiled = next(
            (axis for axis in axes if 5 * axis.size >= 4 * tile.rows * self._count(axis, axis)), None
        ) or max(axes, key=lambda axis: int(axis.size) / int(self._count(axis, axis)))
        self.grid = [axis for axis in axes if not axis.shared]
        self.loop = [axis for axis in axes if axis.shared]
        self.pieces = cdiv(self.length, tile.width)
        self.programs = self.pieces * math.prod(self._count(axis, self.tiled) for axis in self.grid)
        self.turns = math.prod(self._count(axis, self.tiled) for axis in self.loop)

    def _count(self, axis: AxisRun, tiled: AxisRun) -> int:
        return cdiv(axis.size, self.tile.rows) if axis.innermost == tiled.innermost else axis.size

    def layout(self) -> Layout:
        def sizes(axes: list[AxisRun], least: int) -> Shape:
            return _padded([self._count(axis, self.tiled) for axis in axes], least, 1)[:-1]

        return Layout(
            sizes(self.grid, GRID_AXES),
            sizes(self.loop, LOOP_AXES),
            self.steps({self.tiled.innermost: 1}),
            Long(self.tiled.size),
            Multiple(self.length, self.vector),
            self.pieces if self.pieces > 1 else None,
            tl.constexpr(self.tile.rows),
            tl.constexpr(self.tile.width),
        )

    def steps(self, strides: dict[int, int], factor: int = 1) -> Steps:
        """From the strides along x's leading axes, by number. A missing one is 0."""

        def along(axes: list[AxisRun], least: int) -> tuple[Multiple, ...]:
            steps = [
                strides.get(axis.innermost, 0) * (self.tile.rows if axis.innermost == self.tiled.innermost else 1)
                for axis in axes
            ]
            return tuple(Multiple(Long(step), factor) for step in _padded(steps, least, 0))

        row = Multiple(Long(strides.get(self.tiled.innermost, 0)), factor)
        return Steps(along(self.grid, GRID_AXES), along(self.loop, LOOP_AXES), row)

    def term(self, view: View | None) -> Operand | None:
        """A mask or bias."""
        operand = self.operand(view)
        if operand and operand.steps.row.value.value == 0 and self.tile.rows > 1:
            return operand._replace(ONE_ROW=tl.constexpr(True))
        return operand

    def operand(self, view: View | None) -> Operand | None:
        if view is None:
            return None
        strides = {axis: view.step(axis) for axis in range(len(view.shape) - 1)}
        factor = 1 if any(stride % self.vector for stride in strides.values()) else self.vector
        column = tl.constexpr(1) if view.step(-1) == 1 or self.length == 1 else Long(view.step(-1))
        return Operand(view, self.steps(strides, factor), column, tl.constexpr(False))


def _merge(shape: Shape, views: Sequence[View], shared: Sequence[bool]) -> list[AxisRun]:
    """Innermost first, without the axes of size 1."""
    axes: list[AxisRun] = []
    for number in reversed(range(len(shape))):
        if shape[number] == 1:
            continue
        last = axes[-1] if axes and axes[-1].shared == shared[number] else None
        if last and all(view.step(number) == last.size * view.step(last.innermost) for view in views):
            axes[-1] = last._replace(size=last.size * shape[number])
        else:
            axes.append(AxisRun(shape[number], number, shared[number]))
    return axes


def _padded(values: list[int], least: int, filler: int) -> Shape:
    return (*values, *[filler] * (least - len(values)))


class TileAt(NamedTuple):
    """Where one tile lies."""

    grid: tuple
    """Its index along each axis, like `loop`."""
    loop: tuple
    piece: tl.tensor
    rows: tl.tensor
    """[ROWS, 1], counted from the tile's first."""
    columns: tl.tensor
    """[1, WIDTH]"""


@triton.jit
def _indices(flat: tl.tensor, sizes: tl.tuple) -> tuple:
    # Unsigned, since that division takes fewer instructions.
    flat, indices = tl.cast(flat, tl.uint32), ()
    for axis in tl.static_range(len(sizes)):
        size = tl.cast(sizes[axis], tl.uint32)
        indices += (flat % size,)
        flat //= size
    return indices + (flat,)  # noqa: RUF005, as Triton cannot unpack into a tuple


@triton.jit
def locate(layout: Layout, program: tl.tensor, turn: tl.tensor) -> TileAt:
    """The tile of a program, at one turn of its loop. `turn` is None outside the loop."""
    piece = 0
    if layout.pieces is not None:
        piece = program % layout.pieces
        program //= layout.pieces
    loop = () if turn is None else _indices(turn, layout.loop_sizes)
    columns = piece * layout.WIDTH + tl.arange(0, layout.WIDTH)[None, :]
    return TileAt(_indices(program, layout.grid_sizes), loop, piece, tl.arange(0, layout.ROWS)[:, None], columns)


@triton.jit
def _origin(steps: Steps, place: TileAt) -> tl.tensor:
    origin = place.grid[0].to(tl.int64) * steps.grid[0]
    for axis in tl.static_range(1, len(place.grid)):
        origin += place.grid[axis].to(tl.int64) * steps.grid[axis]
    for axis in tl.static_range(len(place.loop)):
        origin += place.loop[axis].to(tl.int64) * steps.loop[axis]
    return origin


@triton.jit
def row_offsets(steps: Steps, place: TileAt) -> tl.tensor:
    """[ROWS, 1]"""
    return _origin(steps, place) + place.rows * steps.row


@triton.jit
def _address(x: Operand, place: TileAt) -> tl.tensor:
    rows = _origin(x.steps, place) if x.ONE_ROW else row_offsets(x.steps, place)
    return x.pointer + rows + place.columns * x.column


@triton.jit
def live_rows(layout: Layout, place: TileAt) -> tl.tensor:
    return place.rows < tl.minimum(layout.extent - _origin(layout.position, place), layout.ROWS).to(tl.int32)


@triton.jit
def load(x: Operand, layout: Layout, place: TileAt, OUTSIDE: tl.constexpr) -> tl.tensor:
    """The tile in fp32, or its one row if all are the same, with `OUTSIDE` past the tensor's edges."""
    inside = place.columns < layout.length
    if not x.ONE_ROW:
        inside = inside & live_rows(layout, place)
    tile = tl.load(_address(x, place), mask=inside, other=OUTSIDE)
    if tile.dtype.is_bf16():
        tile = (tile.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tile.to(tl.float32)


@triton.jit
def store(x: Operand, layout: Layout, place: TileAt, tile: tl.tensor, shift: tl.tensor) -> None:
    tl.store(_address(x, place) + shift, tile, mask=live_rows(layout, place) & (place.columns < layout.length))
