"""What the forward does differently on the FP8 tensor cores. `passes/quantise.py` prepares its inputs."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnkit.backends.hopper.products import by_rows, result_layout
from attnkit.backends.passes.quantise import V_SCALE, scales_at
from attnkit.backends.tiles.schedule import lane_block
from attnkit.backends.tiles.scores import LOG2E, Terms
from attnkit.backends.tiles.sequences import Batch, Sequence
from attnkit.backends.tiles.softmax import in_powers, power

HEADROOM = gl.constexpr(8)
"""Weights are 2^8 times too large, which puts them at the top of e4m3's range."""
DEPTH = gl.constexpr(24)
"""How far a tile's own maximum may lie under the row's, and still be what its weights are measured from."""
PACK = gl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    " mov.b32 $0, {low, high}; }"
)


class Scales(NamedTuple):
    gains: Any
    by_head: Any
    WIDTH: Any


@gluon.jit
def query_block(batch: Batch, sequence: Sequence, head: gl.tensor, row: gl.tensor) -> gl.tensor:
    return lane_block(batch.query_edges, batch.size, batch.queries, sequence, batch.heads, head, 64) + row // 64


@gluon.jit
def key_block(batch: Batch, sequence: Sequence, kv_head: gl.tensor, tile: gl.tensor) -> gl.tensor:
    return lane_block(batch.key_edges, batch.size, batch.keys, sequence, batch.heads // batch.group, kv_head, 64) + tile


@gluon.jit
def row_gains(
    scales: Scales, batch: Batch, sequence: Sequence, head: gl.tensor, row: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    at = scales.gains + query_block(batch, sequence, head, row).to(gl.int64) * 64 + gl.arange(0, 64, LAYOUT)
    return gl.load(at, mask=row < sequence.queries, other=1.0)


@gluon.jit
def channel_gains(scales: Scales, batch: Batch, sequence: Sequence, head: gl.tensor, channels: gl.tensor) -> gl.tensor:
    at = scales_at(scales.by_head, batch, sequence, head // batch.group, scales.WIDTH) + V_SCALE * scales.WIDTH
    return gl.load(at + channels) * 2.0**-HEADROOM


@gluon.jit
def absorb(s: gl.tensor, tile_max: gl.tensor, gain: gl.tensor, maxima: gl.tuple, terms: Terms) -> tuple:
    """The online softmax of gain * s, with a reference that may fall as well as rise.

    e4m3 spans 17 powers of 2. Measured from the row's maximum, a long tail of small weights would round to nothing.
    """
    reference, peak = maxima
    tile_max = in_powers(tile_max, terms) * gain
    peak = gl.maximum(peak, tile_max)
    new = gl.maximum(tile_max, peak - DEPTH)
    if terms.FOLDED:
        weights = gl.exp2(s * in_powers(gain, terms)[:, None] - (new - HEADROOM)[:, None])
    else:
        weights = gl.exp2((s - new[:, None]) * LOG2E + HEADROOM)
    return weights, power(reference - new, terms), (new, peak)


@gluon.jit
def packed(weights: gl.tensor) -> gl.tensor:
    """Four to a word. That moves no data between threads, as v's keys have been shuffled to match."""
    KEYS: gl.constexpr = weights.shape[1]
    even, odd = weights.reshape(64, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, KEYS // 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return gl.inline_asm_elementwise(PACK, "=r,r,r,r,r", [first, second, third, fourth], gl.int32, True, 1)


@gluon.jit
def unpacked(words: gl.tensor) -> gl.tensor:
    even, odd = (
        gl.join(words.to(gl.int8), (words >> 16).to(gl.int8)),
        gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8)),
    )
    return gl.join(even, odd).reshape(64, 4 * words.shape[1]).to(gl.float8e4nv, bitcast=True)


@gluon.jit
def start_values(weights: gl.tensor, v: gl.shared_memory_descriptor) -> tuple:
    """Issues one tile's p . v on its own. FP8 products are summed in only 14 bits, so a long sum would stop growing."""
    DV: gl.constexpr = v.shape[0]
    unused = gl.zeros([64, DV], gl.float32, result_layout(DV, 8))
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, unused.type.layout, 4), assert_trivial=True)
    return (warpgroup_mma(left, v.permute((1, 0)), unused, use_acc=False, is_async=True),)


@gluon.jit
def add_values(sums: gl.tuple, decay: gl.tensor, tile: gl.tuple) -> tuple:
    return (sums[0] * by_rows(decay, sums[0]) + tile[0],)
