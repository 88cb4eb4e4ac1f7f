"""Where the FP8 forward finds the blocks and scales that `side_kernels/quantise.py` has made."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.schedule import plane_block
from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.backends.side_kernels.quantise import V_SCALE, scales_at


class Scales(NamedTuple):
    gains: gl.tensor  # (blocks of q, 64)
    by_head: gl.tensor  # (B, Hk, ENTRIES, WIDTH)
    WIDTH: gl.constexpr


@gluon.jit
def query_block(batch: Batch, sequence: Sequence, head: gl.tensor, row: gl.tensor) -> gl.tensor:
    return plane_block(batch.query_edges, batch.size, batch.queries, sequence, batch.heads, head, 64) + row // 64


@gluon.jit
def key_block(batch: Batch, sequence: Sequence, kv_head: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return (
        plane_block(batch.key_edges, batch.size, batch.keys, sequence, batch.heads // batch.group, kv_head, 64) + tile
    )


@gluon.jit
def row_gains(
    scales: Scales, batch: Batch, sequence: Sequence, head: gl.tensor, row: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    at = scales.gains + query_block(batch, sequence, head, row).to(gl.int64) * 64 + gl.arange(0, 64, LAYOUT)
    return gl.load(at, mask=row < sequence.queries, other=1.0)


@gluon.jit
def channel_gains(scales: Scales, batch: Batch, sequence: Sequence, head: gl.tensor, channels: gl.tensor) -> gl.tensor:
    at = scales_at(scales.by_head, batch, sequence, head // batch.group, scales.WIDTH) + V_SCALE * scales.WIDTH
    return gl.load(at + channels)
