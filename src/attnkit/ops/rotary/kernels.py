"""The rotary kernel. A tile's rows are consecutive (token, head) pairs, so a program moves one run of memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.faults import verdict
from attnkit.backends.common.strided import Strided, plane
from attnkit.runtime import faults
from attnkit.runtime.compiler import Long
from attnkit.runtime.launch import wait_for_previous

OFF_THE_TABLE = tl.constexpr(faults.cause(32, "tokens of sequence {} stood at positions that cos and sin do not have"))


class Places(NamedTuple):
    """What says where each token stands."""

    offset: int
    offsets: tl.tensor | None
    offsets_stride: Long | None
    edges: tl.tensor | None
    verdicts: tl.tensor | None
    """On the edges. The last is that of the rows past the last sequence."""
    sequences: int | None
    table_length: int
    note: tl.tensor | None
    """None where the host has checked the positions."""


class Work(NamedTuple):
    length: int
    heads: int
    tiles: int
    """In each entry of the batch."""
    direction: float
    ROWS: tl.constexpr
    PAIRS: tl.constexpr
    HALF: tl.constexpr
    """The pairs, rounded up to a power of 2."""
    REST: tl.constexpr
    """The channels that are only copied."""
    REST_WIDTH: tl.constexpr
    INTERLEAVED: tl.constexpr


@triton.jit
def rotate(x: Strided, out: Strided, cos: Strided, sin: Strided, places: Places, work: Work, PDL: tl.constexpr) -> None:
    wait_for_previous(PDL)
    batch = tl.program_id(0) // work.tiles
    row = tl.program_id(0) % work.tiles * work.ROWS + tl.arange(0, work.ROWS)[:, None]
    token, head = row // work.heads, row % work.heads
    live = token < work.length
    source, target = plane(x, batch, head) + token * x.row, plane(out, batch, head) + token * out.row
    pair = tl.arange(0, work.HALF)[None, :]
    paired = live & (pair < work.PAIRS)

    if work.INTERLEAVED:
        column = tl.arange(0, 2 * work.HALF)[None, :]
        wanted = live & (column < 2 * work.PAIRS)
        a, b = tl.split(tl.load(source + column * x.column, mask=wanted).reshape(work.ROWS, work.HALF, 2))
    else:
        a = tl.load(source + pair * x.column, mask=paired)
        b = tl.load(source + (work.PAIRS + pair) * x.column, mask=paired)
    if work.REST:
        other = tl.arange(0, work.REST_WIDTH)[None, :]
        copied = live & (other < work.REST)
        rest = tl.load(source + (2 * work.PAIRS + other) * x.column, mask=copied)

    position, turns, soundness = _position(places, batch, token, live)
    c = tl.load(cos.pointer + position * cos.row + pair * cos.column, mask=paired & turns, other=1.0).to(tl.float32)
    s = tl.load(sin.pointer + position * sin.row + pair * sin.column, mask=paired & turns, other=0.0).to(tl.float32)
    c, s = c * soundness, s * work.direction
    first, second = (a * c - b * s).to(a.dtype), (a * s + b * c).to(a.dtype)

    if work.INTERLEAVED:
        tl.store(target + column * out.column, tl.join(first, second).reshape(work.ROWS, 2 * work.HALF), mask=wanted)
    else:
        tl.store(target + pair * out.column, first, mask=paired)
        tl.store(target + (work.PAIRS + pair) * out.column, second, mask=paired)
    if work.REST:
        tl.store(target + (2 * work.PAIRS + other) * out.column, rest, mask=copied)


@triton.jit
def _position(places: Places, batch: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Each token's row of the tables, whether to read it, and a factor that is NaN after a fault."""
    sequence, position, soundness = batch, (token + places.offset).to(tl.int64), 1.0
    if places.edges is not None:
        sequence = _sequence(places, token)
        position -= tl.load(places.edges + sequence)
        soundness = tl.load(places.verdicts + sequence).to(tl.float32, bitcast=True)
        live &= sequence < places.sequences
    if places.offsets is not None:
        is_real = True if places.edges is None else live
        position += tl.load(places.offsets + sequence * places.offsets_stride, mask=is_real, other=0)
    if places.note is not None:
        is_outside = live & ((position < 0) | (position >= places.table_length))
        soundness *= verdict(places.note, is_outside, OFF_THE_TABLE, sequence + tl.zeros_like(token))
        live &= ~is_outside
    return position, live, soundness


@triton.jit
def _sequence(places: Places, token: tl.tensor) -> tl.tensor:
    """The last edge that is not past the token, by bisection."""
    low, span = tl.zeros_like(token), places.sequences + 1
    while span > 1:
        middle = low + span // 2
        low = tl.where(tl.load(places.edges + middle) <= token, middle, low)
        span -= span // 2
    return low
