"""The kernels that sort a pattern's blocks into empty, full and partial."""

import triton
import triton.language as tl

from attnkit.backends.common.partial_tiles import EMPTY, FULL, MIXED, SIDE, span_bits
from attnkit.backends.common.positions import across, down, unsplit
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
    """A program takes one of `blocks`. The last query and key stand in for those past the end."""
    own, rows, columns = tl.program_id(0), tl.cdiv(queries, SIDE), tl.cdiv(keys, SIDE)
    block, offsets = tl.load(blocks + own).to(tl.int32), tl.arange(0, SIDE)
    query = unsplit(down(0, tl.minimum(block // columns % rows * SIDE + offsets, queries - 1)))
    key = unsplit(across(0, tl.minimum(block % columns * SIDE + offsets, keys - 1)))
    plane = block // columns // rows
    kept = (
        tl.where(mod.FUNCTION(mod, 0.0, plane // heads, plane % heads, query, key), 1, tl.zeros([SIDE, SIDE], tl.int32))
        != 0
    )
    slot = kind_of(kept)
    if bits is not None:
        if slot == MIXED:
            slot += own
            store_bits(bits, slot, kept)
        if own == 0:
            store_constant_slots(bits)
    tl.store(slots + own, slot)
