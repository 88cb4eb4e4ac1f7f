"""TMA copies that stop at a sequence's end.

A tensor map clips a copy only at the end of an axis, but a packed sequence or a key range ends in the middle of the
token axis. What follows may be NaN, and 0 x NaN is NaN. So a map here has the token axis twice, as (end, row) with
the same stride. Token `end - n` is given the coordinates (end, FAR - n), and the row axis stops at FAR: from `end`
on, a load gives zeros and a store leaves memory alone.

Those FAR rows have to be taken off again. The map's base cannot do it, as it must be mapped memory, and strides cannot
be negative. So one more axis steps forward until the address wraps round 2^64. That leaves one of TMA's five axes,
the plane, for the batch and the head together. `triton.tools.ragged_tma` has the same idea.
"""

from dataclasses import replace
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.sequences import Sequence
from attnkit.backends.hopper.channels import Channel, announce, slot
from attnkit.backends.hopper.versions import reinterpret, tma_load, tma_store
from attnkit.problem import E4M3, Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, gcd, most
from attnkit.runtime.view import ALIGNMENT, Shape, View

FAR = gl.constexpr(2**30)

DTYPES = {
    E4M3: gl.float8e4nv,
    torch.bool: gl.uint8,
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
}


def swizzled(block: Shape, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), DTYPES[dtype])


def _batch_axes(problem: Problem, view: View) -> list[tuple[int, int]]:
    """A cache that a table points into has a batch size of its own."""
    return view.batch_axes(view.shape[:-3] if problem.indirect else problem.batch_shape)


def _planes_of(problem: Problem, view: View) -> tuple[int, int, int, int]:
    """The plane axis's size and stride, and how many planes apart two batch entries and two heads lie."""
    batch, batch_stride = _batch_axes(problem, view)[0]
    stride = gcd(batch_stride, view.step(-3))
    by_batch, by_head = (step // most(stride, 1) for step in (batch_stride, view.step(-3)))
    return (batch - 1) * by_batch + (view.shape[-3] - 1) * by_head + 1, stride, by_batch, by_head


def mappable(problem: Problem, view: View) -> bool:
    return view.aligned_rows and len(_batch_axes(problem, view)) == 1 and _planes_of(problem, view)[0] < FAR.value


def staged(plan: Plan, problem: Problem, view: View) -> View:
    """`view` if TMA can read it, or else a copy with aligned rows. A copy costs O(S), beside attention's O(S^2)."""
    return view if mappable(problem, view) and view.dtype == problem.dtype else aligned_copy(plan, view, problem.dtype)


def aligned_copy(plan: Plan, view: View, dtype: torch.dtype) -> View:
    (*leading, width), vector = view.shape, ALIGNMENT // dtype.itemsize
    copy = plan.empty((*leading, cdiv(width, vector) * vector), dtype).narrow(-1, 0, width)
    plan.call(torch.Tensor.copy_, copy, view)
    return copy


def token_map(problem: Problem, view: View, rows: int, width: int) -> Descriptor:
    """Axes (wrap, plane, end, row, column), for tiles of rows x width. Columns past the head size are clipped too.

    The wrap and end axes only have to be long enough, so their sizes also tell the kernel how to find a plane.
    """
    planes, plane, by_batch, by_head = _planes_of(problem, view)
    row, far = view.step(-2), FAR.value
    shape = (far + 1 + by_batch, planes, far + 1 + by_head, far, view.shape[-1])
    mapped = replace(view, shape=shape, strides=(2**64 // far - row, plane, row, row, 1))
    block = (1, 1, 1, rows, width)
    return Descriptor(mapped, block, swizzled(block, view.dtype))


@gluon.jit
def allocate_tiles(tokens: TensorMap, COUNT: gl.constexpr, SHAPE: gl.constexpr = None) -> gl.shared_memory_descriptor:
    """Room for COUNT tiles, each one copy of a token map, or several that make up SHAPE."""
    COPY: gl.constexpr = [tokens.block_shape[3], tokens.block_shape[4]]
    TILE: gl.constexpr = COPY if SHAPE is None else SHAPE
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(COPY, tokens.dtype)
    return gl.allocate_shared_memory(tokens.dtype, [COUNT, TILE[0], TILE[1]], LAYOUT)


@gluon.jit
def query_rows(sequence: Sequence, head: gl.tensor, row: gl.tensor) -> tuple:
    """Names the tile from `row`, as (batch, head, end, rows before the end)."""
    return sequence.batch, head, sequence.query_begin + sequence.queries, sequence.queries - row


@gluon.jit
def key_rows(sequence: Sequence, head: gl.tensor, start: gl.tensor, stop: gl.tensor) -> tuple:
    return sequence.batch, head, sequence.key_begin + stop, stop - start


@gluon.jit
def key_extent(sequence: Sequence, tile: gl.tensor, BLOCK: gl.constexpr, LATE_START: gl.constexpr) -> tuple:
    """Where a key tile starts and stops. Nothing clips a copy's front, so one that holds `key_start` begins there."""
    start = gl.maximum(tile * BLOCK, sequence.key_start) if LATE_START else tile * BLOCK
    return start, gl.minimum(tile * BLOCK + BLOCK, sequence.key_end)


@gluon.jit
def _coordinates(tokens: TensorMap, rows: gl.tuple, COLUMN: gl.constexpr) -> tuple:
    """A fifth member of `rows` is the wrap."""
    plane = rows[0] * (tokens.shape[0] - FAR - 1) + rows[1] * (tokens.shape[2] - FAR - 1)
    return rows[4] if len(rows) == 5 else FAR, plane, rows[2], FAR - rows[3], COLUMN


@gluon.jit
def load(
    tokens: TensorMap,
    rows: gl.tuple,
    COLUMN: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    tma_load(tokens, _coordinates(tokens, rows, COLUMN), barrier, tile)


@gluon.jit
def load_into(channel: Channel, count: gl.tensor, tokens: TensorMap, slices: gl.tuple) -> None:
    """Fills a slot from one run of rows, or from several.

    In shared memory a tile is a series of bands, each 128 bytes wide. So a run of rows is a copy for each band.
    """
    ROWS: gl.constexpr = tokens.block_shape[3]
    WIDTH: gl.constexpr = tokens.block_shape[4]
    tile = slot(channel, count)
    COPIES: gl.constexpr = len(tile) if isinstance(tile, gl.tuple) else tile.shape[0] * tile.shape[1] // (ROWS * WIDTH)
    full = announce(channel, count, COPIES * tokens.block_type.nbytes)
    if COPIES == 1 or isinstance(tile, gl.tuple):
        load_tile(tokens, slices[0], full, tile)
    else:
        parts = reinterpret(tile, tokens.dtype, [COPIES, ROWS, WIDTH], channel.slots.layout)
        for at in gl.static_range(COPIES):
            load(tokens, slices[at % len(slices)], at // len(slices) * WIDTH, full, parts.index(at))


@gluon.jit
def store(tokens: TensorMap, rows: gl.tuple, COLUMN: gl.constexpr, tile: gl.shared_memory_descriptor) -> None:
    tma_store(tokens, _coordinates(tokens, rows, COLUMN), tile)


@gluon.jit
def await_stores() -> None:
    """Until they have reached global memory, and not only left shared memory."""
    gl.inline_asm_elementwise(
        "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1
    )


@gluon.jit
def load_tile(tokens: TensorMap, rows: gl.tuple, barrier: gl.shared_memory_descriptor, tile: gl.base_value) -> None:
    """Into one tile, or into its bands."""
    if isinstance(tile, gl.tuple):
        for band in gl.static_range(len(tile)):
            load(tokens, rows, band * 64, barrier, tile[band])
    else:
        load(tokens, rows, 0, barrier, tile)
