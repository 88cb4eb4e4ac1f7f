"""Adds the launch of kernels.py to a plan."""

import torch
import triton.language as tl

from attnkit.backends.common.strided import Strided, strided
from attnkit.backends.side_kernels.check_edges import Side, check_edges
from attnkit.ops.rotary import kernels
from attnkit.ops.rotary.problem import Rotation
from attnkit.runtime.compiler import Long
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, next_power_of_2
from attnkit.runtime.view import View

TILE_BYTES = 4096
"""Two vectors for each thread: enough loads in flight to fill the memory bus, in few enough registers."""


def rotate(plan: Plan, rotation: Rotation[View]) -> None:
    x, out, cos, sin, offsets, edges, *_ = rotation
    batch, length, heads, size = x.shape
    pairs = int(cos.shape[1])
    rest = 0 if out.slot == x.slot else int(size) - 2 * pairs
    half, rest_width = next_power_of_2(pairs), rest and next_power_of_2(rest)
    rows = max(TILE_BYTES // x.dtype.itemsize // max(2 * half, rest_width), 1)
    tiles = cdiv(length * heads, rows)
    constants = (rows, pairs, half, rest, rest_width, rotation.interleaved)
    work = kernels.Work(length, heads, tiles, -1.0 if rotation.conjugate else 1.0, *map(tl.constexpr, constants))
    places = kernels.Places(
        rotation.offset,
        offsets,
        offsets and Long(offsets.strides[0]),
        *((None, None, None) if edges is None else _checked(plan, edges, length)),
        cos.shape[0],
        None if offsets is None and edges is None else plan.fault_note,
    )
    tables = (strided(table.widen(3), (), half) for table in (cos, sin))
    launch(plan, kernels.rotate, batch * tiles, _tokens(x), _tokens(out), *tables, places, work, num_warps=4)


def _tokens(x: View) -> Strided:
    return strided(x.swap(1, 2), x.shape[:1], 0)


def _checked(plan: Plan, edges: View, total: int) -> tuple[View, View, int]:
    """A copy of the edges that is sure to rise, each sequence's verdict, and the count of sequences."""
    count = edges.shape[0] - 1
    buffer = plan.empty((2, cdiv(count + 2, 4) * 4), torch.int32)
    copy, verdicts = buffer.select(0), buffer.select(1)
    side = Side(edges, Long(edges.strides[0]), total, total, copy)
    launch(plan, check_edges, 1, side, None, verdicts, plan.fault_note, count, num_warps=4)
    return copy, verdicts, count
