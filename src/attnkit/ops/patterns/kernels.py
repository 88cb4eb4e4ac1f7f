"""The kernels that sort a pattern's blocks into empty, full and partial."""

import triton
import triton.language as tl

from attnkit.backends.common.partial_tiles import EMPTY, FULL, MIXED, SIDE, span_bits
from attnkit.backends.common.positions import Axis
from attnkit.backends.side_kernels.mask_tiles import kind_of, store_bits, store_constant_slots
from attnkit.mods.emit import Mod

CHUNK = tl.constexpr(16)
"""Words, each with a bit for 32 blocks of keys."""


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def sort_ranges(
    starts: tl.tensor, ends: tl.tensor, kinds: tl.tensor, queries: tl.tensor, keys: tl.tensor, spans: tl.tensor
) -> None:
    """A program takes a block of queries. Each query has a bit for every block of keys, so 32 are settled at once."""
    owner, owners, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(queries, SIDE), tl.cdiv(keys, SIDE)
    rows = tl.minimum(owner % owners * SIDE + tl.arange(0, SIDE), queries - 1)
    origins = (owner // owners * queries + rows)[:, None] * spans
    for first in range(0, blocks, 32 * CHUNK):
        words = first + 32 * tl.arange(0, CHUNK)
        touched, covered = tl.zeros([SIDE, CHUNK], tl.int32), tl.zeros([SIDE, CHUNK], tl.int32)
        for span in range(spans):
            start, end = tl.load(starts + origins + span), tl.load(ends + origins + span)
            end = tl.where(start < end, end, 0)
            touched |= span_bits(start // SIDE - words[None, :], tl.cdiv(end, SIDE) - words[None, :])
            stop = tl.where(end == keys, blocks, end // SIDE)
            covered |= span_bits(tl.cdiv(start, SIDE) - words[None, :], stop - words[None, :])
        bit = tl.arange(0, 32)[None, :]
        is_live = (tl.reduce(touched, 0, _either)[:, None] >> bit) & 1 != 0
        has_gap = (tl.reduce(~covered, 0, _either)[:, None] >> bit) & 1 != 0
        block = words[:, None] + bit
        kind = tl.where(has_gap, tl.where(is_live, MIXED, EMPTY), FULL)
        tl.store(kinds + owner * blocks + block, kind, mask=block < blocks)


@triton.jit
def evaluate_rule(
    mod: Mod,
    blocks: tl.tensor,
    slots: tl.tensor,
    bits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> None:
    """A program takes one of `blocks`."""
    if bits is None:  # Threads take the last axes, so each holds 8 x 8 scores, and reads little for them.
        rows = tl.arange(0, 8)[:, None, None, None] * 16 + tl.arange(0, 16)[None, None, :, None]
        columns = tl.arange(0, 8)[None, :, None, None] * 16 + tl.arange(0, 16)[None, None, None, :]
    else:
        rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    plane, i, j = _open_block(blocks, queries, keys, rows, columns)
    kept = mod.FUNCTION(mod, 0.0, plane // heads, plane % heads, Axis(i, i, i * 0), Axis(j, j, j * 0))
    _store_block(slots, bits, tl.where(kept, 1, (rows + columns) * 0) != 0)


@triton.jit
def pack_ranges(
    starts: tl.tensor,
    ends: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    bits: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
) -> None:
    plane, i, j = _open_block(blocks, queries, keys, tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :])
    origins, kept = (plane.to(tl.int64) * queries + i) * spans, i + j < 0
    for span in range(spans):
        kept |= (tl.load(starts + origins + span) <= j) & (j < tl.load(ends + origins + span))
    _store_block(slots, bits, kept)


@triton.jit
def _open_block(blocks: tl.tensor, queries: tl.tensor, keys: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple:
    """The plane of this program's block, and its positions. The last query and key stand in for those past the end."""
    block, down, across = tl.load(blocks + tl.program_id(0)).to(tl.int32), tl.cdiv(queries, SIDE), tl.cdiv(keys, SIDE)
    i = tl.minimum(block // across % down * SIDE + rows, queries - 1)
    return block // across // down, i, tl.minimum(block % across * SIDE + columns, keys - 1)


@triton.jit
def _store_block(slots: tl.tensor, bits: tl.tensor, kept: tl.tensor) -> None:
    own, slot = tl.program_id(0), kind_of(kept)
    if bits is not None:
        if slot == MIXED:
            slot += own
            store_bits(bits, slot, kept)
        if own == 0:
            store_constant_slots(bits)
    tl.store(slots + own, slot)
