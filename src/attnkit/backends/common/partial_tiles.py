"""Hides the scores that a pattern drops inside a partial block, given its bits or its ranges.

Either way, each row of a tile gets one word for every 32 columns. A score then costs a test against an immediate and a
select, since only bits 1 and 2 of a column differ between threads (see `positions.py`).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit import problem as problems
from attnkit.backends.common.mods import mod_in
from attnkit.backends.common.positions import Positions
from attnkit.backends.common.sequences import Sequence
from attnkit.backends.common.strided import Strided, by_row, plane
from attnkit.mods.emit import Mod
from attnkit.problem import MASK_MOD, Problem

SIDE, WORDS = tl.constexpr(problems.SIDE), tl.constexpr(problems.SIDE // 32)
FULL, EMPTY, MIXED = (tl.constexpr(slot) for slot in (problems.FULL, problems.EMPTY, problems.MIXED))
HIDE = tl.constexpr(
    "{ .reg .pred p; .reg .b32 x; and.b32 x, $2, $3; setp.ne.u32 p, x, 0; selp.b32 $0, $1, 0xFF800000, p; }"
)
"""$1 if $2 has the bit $3, and else -inf. LLVM would join a tile's tests into one vector, at twice the cost."""


class PartialTiles(NamedTuple):
    """Bits, ranges, a rule or none of them. Kernels ask whether `rows` is None."""

    slots: Strided | None = None  # (..., H, NQ, NK)
    bits: tl.tensor | None = None  # (slots, 2, SIDE, WORDS)
    starts: Strided | None = None  # (..., H, Sq, R)
    ends: Strided | None = None
    rows: int | None = None
    """NQ and NK, or Sq and R."""
    columns: int | None = None
    rule: Mod | None = None
    """With slots, in place of the bits."""
    NVIDIA: tl.constexpr = None


def partial_tiles_of(problem: Problem) -> PartialTiles:
    inputs = problem.inputs
    if (model := inputs.tile_slots or inputs.range_starts) is None:
        return PartialTiles()
    slots, starts, ends = (
        by_row(view, problem.batch_shape) for view in (inputs.tile_slots, inputs.range_starts, inputs.range_ends)
    )
    is_nvidia = tl.constexpr(problem.machine.kind == "cuda")
    return PartialTiles(slots, inputs.tile_bits, starts, ends, *model.shape[-2:], mod_in(problem, MASK_MOD), is_nvidia)


@triton.jit
def only_kept(
    s: tl.tensor,
    partial: PartialTiles,
    sequence: Sequence,
    head: tl.tensor,
    positions: Positions,
    query: tl.tensor,
    key: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A tile of scores, 16 to 128 on a side and either way round, with -inf where the pattern drops one.

    `query` and `key` are its first positions, as scalars. `query` is a multiple of the tile's extent, and if ALIGNED so
    is `key`. It is right for full and empty blocks too. Scores past the pattern's lengths are the caller's to hide.
    The axis across the tile must be as `across` made it, and not `unsplit`.
    """
    if partial.slots is not None and partial.bits is None:
        slot = _slot(partial, sequence, head, query, key if ALIGNED else positions.key.at)
        kept = partial.rule.FUNCTION(partial.rule, 0.0, sequence.batch, head, positions.query, positions.key)
        kept = tl.where(slot >= MIXED, kept, tl.where(slot == FULL, True, False))
        s = tl.where(kept, s, float("-inf"))
    else:
        s = _kept_by_words(s, partial, sequence, head, positions, query, key, ALIGNED)
    return s


@triton.jit
def _kept_by_words(
    s: tl.tensor,
    partial: PartialTiles,
    sequence: Sequence,
    head: tl.tensor,
    positions: Positions,
    query: tl.tensor,
    key: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if positions.key.at.shape[0] == 1:
        columns, first = positions.key, key
        if partial.slots is None:
            words = _spans_of_queries(s, partial, sequence, head, positions.query.at, key)
        elif ALIGNED:
            words = _words(partial, _slot(partial, sequence, head, query, key), 0, positions.query.at, key, s.shape[1])
        else:
            words = _shifted_words(partial, sequence, head, query, positions.query.at, key, s.shape[1])
    else:
        columns, first = positions.query, query
        if partial.slots is None:
            words = _spans_of_keys(s, partial, sequence, head, positions, query)
        else:
            slot = _slot(partial, sequence, head, query, key if ALIGNED else positions.key.at)
            words = _words(partial, slot, 1, positions.key.at, query, s.shape[1])
    lane = columns.base - first
    own = words[0] >> lane
    for at in tl.static_range(1, len(words)):
        own = tl.where(columns.step >> 5 == at, words[at] >> lane, own)
    bit = 1 << (columns.step & 31)
    if partial.NVIDIA:
        s = tl.inline_asm_elementwise(HIDE, "=r,r,r,r", [s, own, bit], tl.float32, True, 1)
    else:
        s = tl.where(own & bit != 0, s, float("-inf"))
    return s


@triton.jit
def span_bits(start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A word with the bits from `start` up to `end` set. Either may lie outside it."""
    return _bits_from(start) & ~_bits_from(end)


@triton.jit
def _bits_from(first: tl.tensor) -> tl.tensor:
    return tl.where(first < 32, -1 << (tl.maximum(first, 0) & 31), 0)


@triton.jit
def _slot(partial: PartialTiles, sequence: Sequence, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    row, column = tl.minimum(query // SIDE, partial.rows - 1), tl.minimum(key // SIDE, partial.columns - 1)
    return tl.load(plane(partial.slots, sequence.batch, head) + row * partial.slots.row + column * partial.slots.column)


@triton.jit
def _words(
    partial: PartialTiles, slot: tl.tensor, WAY: tl.constexpr, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr
) -> tuple:
    """The bits of `rows`, [M, 1], from the column `first` on, which is a multiple of COLUMNS."""
    at = partial.bits + (slot.to(tl.int64) * 2 + WAY) * (SIDE * WORDS) + (rows & (SIDE - 1)) * WORDS
    if COLUMNS < SIDE:
        at += (first & (SIDE - 1)) >> 5
    words = (tl.load(at) >> (first & 16) if COLUMNS < 32 else tl.load(at),)
    for word in tl.static_range(1, COLUMNS // 32):
        words += (tl.load(at + word),)
    return words


@triton.jit
def _shifted_words(
    partial: PartialTiles,
    sequence: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    queries: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple:
    """The same from any key. Each word is cut from two, which may be of different blocks."""
    words, shift = (), key & 31
    low = _words(partial, _slot(partial, sequence, head, query, key), 0, queries, key, 32)[0]
    for word in tl.static_range((KEYS + 31) // 32):
        after = key + 32 * (word + 1)
        high = _words(partial, _slot(partial, sequence, head, query, after), 0, queries, after, 32)[0]
        words += ((low >> shift) & ~_bits_from(32 - shift) | (high << 1 << (31 - shift)),)
        low = high
    return words


@triton.jit
def load_span(partial: PartialTiles, sequence: Sequence, head: tl.tensor, queries: tl.tensor, span: tl.tensor) -> tuple:
    rows, starts, ends = tl.minimum(queries, partial.rows - 1), partial.starts, partial.ends
    return (
        tl.load(plane(starts, sequence.batch, head) + span * starts.column + rows * starts.row),
        tl.load(plane(ends, sequence.batch, head) + span * ends.column + rows * ends.row),
    )


@triton.jit
def next_span(partial: PartialTiles, span: tl.tensor) -> tl.tensor:
    """span + 1, in a form that keeps the compilers from unrolling the loop, which would spill."""
    return span + tl.where(partial.rows >= 0, 1, partial.columns)


@triton.jit
def _no_bits(s: tl.tensor) -> tuple:
    """Zeros, made from `s` so that Triton gives them its layout. Otherwise a whole tile would cross shared memory."""
    words, zeros = (), tl.sum((s.to(tl.int32, bitcast=True) & 1) >> 1, 1)[:, None]
    for _ in tl.static_range((s.shape[1] + 31) // 32):
        words += (zeros,)
    return words


@triton.jit
def _spans_of_queries(
    s: tl.tensor, partial: PartialTiles, sequence: Sequence, head: tl.tensor, queries: tl.tensor, key: tl.tensor
) -> tuple:
    """Words over the keys from `key`, for `queries` [M, 1]."""
    words, span = _no_bits(s), 0
    while span < partial.columns:
        start, end = load_span(partial, sequence, head, queries, span)
        joined = ()
        for word in tl.static_range(len(words)):
            joined += (words[word] | span_bits(start - key - 32 * word, end - key - 32 * word),)
        words, span = joined, next_span(partial, span)
    return words


@triton.jit
def _spans_of_keys(
    s: tl.tensor, partial: PartialTiles, sequence: Sequence, head: tl.tensor, positions: Positions, query: tl.tensor
) -> tuple:
    """Words over the queries, for keys down the rows. The loop carries those, and not a register for each score."""
    keys, steps, lane = positions.key.at, positions.query.step, positions.query.base - query
    words, span = _no_bits(s), 0
    while span < partial.columns:
        # The term in `span` is 0. It stops the compiler from keeping an address for each query in registers.
        start, end = load_span(partial, sequence, head, positions.query.at + (span >> 30), span)
        bits = tl.where((keys >= start) & (keys < end), (1 << (steps & 31)) << lane, 0)
        joined = ()
        for word in tl.static_range(len(words)):
            joined += (words[word] | tl.sum(tl.where(steps >> 5 == word, bits, 0), 1)[:, None],)
        words, span = joined, next_span(partial, span)
    return words
