"""TMA copies that stop at a sequence's end.

A tensor map clips a copy only at the end of an axis, but a packed sequence or a key range ends in the middle of the
token axis. What follows may be NaN, and 0 x NaN is NaN. So a map here has the token axis twice, as (end, row) with
the same stride, and starts T tokens early, T being the axis's length. Token `end - n` then has the coordinates
(end, T - n), and every row from `end` on is out of bounds: a load gives zeros, and a store leaves memory alone.
"""

from dataclasses import replace
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnkit.backends.hopper.channels import Channel, announce, slot
from attnkit.backends.hopper.versions import tma_load, tma_store
from attnkit.backends.launch import Descriptor
from attnkit.backends.tiles.sequences import Sequence
from attnkit.plan import Plan
from attnkit.problem import Problem
from attnkit.view import ALIGNMENT, Shape, View

TensorMap = tma.tensor_descriptor

DTYPES = {torch.bool: gl.uint8, torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def swizzled(block: Shape, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), DTYPES[dtype])


def mappable(problem: Problem, view: View) -> bool:
    return view.tidy and len(view.batch_axes(problem.batch_shape)) == 1


def staged(plan: Plan, problem: Problem, view: View) -> View:
    """`view` if TMA can read it, or else a copy with aligned rows. A copy costs O(S), beside attention's O(S^2)."""
    if mappable(problem, view) and view.dtype == problem.dtype:
        return view
    *leading, width = view.shape
    vector = ALIGNMENT // problem.dtype.itemsize
    copy = plan.empty((*leading, -(-width // vector) * vector), problem.dtype).narrow(-1, 0, width)
    plan.call(torch.Tensor.copy_, copy, view)
    return copy


def token_map(problem: Problem, view: View, rows: int, width: int) -> Descriptor:
    """Axes (batch, head, end, row, column), for tiles of rows x width. Columns past the head size are clipped too."""
    ((batch, batch_stride),) = view.batch_axes(problem.batch_shape)
    heads, tokens, columns = view.shape[-3:]
    row = view.step(-2)
    shape, strides = (batch, heads, tokens + 1, tokens, columns), (batch_stride, view.step(-3), row, row, 1)
    block = (1, 1, 1, rows, width)
    mapped = replace(view, shape=shape, strides=strides, offset=view.offset - tokens * row)
    return Descriptor(mapped, block, swizzled(block, view.dtype))


@gluon.jit
def allocate_tiles(tokens: TensorMap, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for COUNT tiles of a token map."""
    SHAPE: gl.constexpr = [tokens.block_shape[3], tokens.block_shape[4]]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, tokens.dtype)
    return gl.allocate_shared_memory(tokens.dtype, [COUNT, SHAPE[0], SHAPE[1]], LAYOUT)


@gluon.jit
def query_rows(sequence: Sequence, head: gl.tensor, row: gl.tensor) -> tuple:
    """Names the tile from `row`, as (batch, head, end, rows before the end)."""
    return sequence.batch, head, sequence.query_begin + sequence.queries, sequence.queries - row


@gluon.jit
def key_rows(sequence: Sequence, head: gl.tensor, start: gl.tensor, stop: gl.tensor) -> tuple:
    return sequence.batch, head, sequence.key_begin + stop, stop - start


@gluon.jit
def key_extent(sequence: Sequence, tile: gl.tensor, BLOCK: gl.constexpr) -> tuple:
    """Where a key tile starts and stops. Nothing clips a copy's front, so a tile that holds `key_start` begins there."""
    return gl.maximum(tile * BLOCK, sequence.key_start), gl.minimum(tile * BLOCK + BLOCK, sequence.key_end)


@gluon.jit
def load(tokens: TensorMap, rows: gl.tuple, barrier: gl.shared_memory_descriptor, tile: gl.shared_memory_descriptor) -> None:
    tma_load(tokens, [rows[0], rows[1], rows[2], tokens.shape[3] - rows[3], 0], barrier, tile)


@gluon.jit
def load_into(channel: Channel, count: gl.tensor, tokens: TensorMap, rows: gl.tuple) -> None:
    load(tokens, rows, announce(channel, count, tokens.block_type.nbytes), slot(channel, count))


@gluon.jit
def store(tokens: TensorMap, rows: gl.tuple, tile: gl.shared_memory_descriptor) -> None:
    tma_store(tokens, [rows[0], rows[1], rows[2], tokens.shape[3] - rows[3], 0], tile)
