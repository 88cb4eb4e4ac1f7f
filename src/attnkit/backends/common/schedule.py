"""The tile scheduler: it numbers a call's tiles of work, in the order in which they should start.

A *plane* is one head of one batch entry; in a packed batch, one head of them all. Planes are taken one at a time, so
that a plane's tiles run together and share what they read in L2. Where tiles differ in length, the last planes form one
*section*, whose longest tiles come first, so that the short ones fill the gaps at the end.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.problem import Problem
from attnkit.runtime.sizes import cdiv

SECTION_WAVES = 2.5
"""Enough tiles for each program to even out."""
CHAINED_WAVES = 1.5
"""Sections of this size start a plane's tiles three steps apart. Larger ones lose what those share from L2."""
FEW_WAVES = 4
"""Up to this many, all the planes form one section."""


class Schedule(NamedTuple):
    total: int
    heads: int
    tiles: int
    """In each plane."""
    section: int
    """How many planes are taken at a time, before the last section."""
    last: int
    """The plane at which that starts."""
    order: tl.tensor | None = None
    """(total,): the tile indices in another order."""


class Work(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    tile: tl.tensor
    """In a packed batch this may lie past the sequence's end, and there is then nothing to do."""


def plane_tiles(problem: Problem, length: int, block: int) -> int:
    """The tiles in a plane. The host does not know a packed batch's lengths, so each sequence gets one to spare."""
    return length // block + problem.batch + 1 if problem.packed else cdiv(length, block)


def plane_count(problem: Problem, heads: int) -> int:
    return heads if problem.packed else problem.batch * heads


def is_uneven(problem: Problem, length: int) -> bool:
    """Whether a causal mask or a wide window makes some tiles much longer than others."""
    left, right = problem.options.left, problem.options.right
    return (left is None) != (right is None) or (left is not None and left > length // 4)


def plane_by_plane(problem: Problem, heads: int, length: int, block: int) -> Schedule:
    tiles, count = plane_tiles(problem, length, block), plane_count(problem, heads)
    return Schedule(total=count * tiles, heads=heads, tiles=tiles, section=1, last=count)


def schedule_of(
    problem: Problem, heads: int, length: int, block: int, at_once: int = 1, chained: bool = False
) -> Schedule:
    """`at_once` programs share an SM. `chained` tiles wait for the one before, so they had better not start with it."""
    schedule, programs = plane_by_plane(problem, heads, length, block), problem.machine.processors * at_once
    if chained:
        schedule = schedule._replace(section=cdiv(math.ceil(CHAINED_WAVES * programs), schedule.tiles))
    if not (problem.packed or is_uneven(problem, length)):
        return schedule
    if problem.packed or schedule.total <= FEW_WAVES * programs:
        return schedule._replace(last=0)
    return schedule._replace(last=schedule.last - cdiv(math.ceil(SECTION_WAVES * programs), schedule.tiles))


@triton.jit
def first_tile(edges: tl.tensor, number: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Where in its plane a packed sequence's tiles start."""
    return tl.load(edges + number) // BLOCK + number


@triton.jit
def plane_block(
    edges: tl.tensor,
    size: tl.tensor,
    total: tl.tensor,
    sequence: Sequence,
    heads: tl.tensor,
    head: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where a sequence's head starts in a buffer shaped (planes, tiles, ...), counted in tiles."""
    if edges is None:
        tile = (sequence.batch * heads + head) * ((total + BLOCK - 1) // BLOCK)
    else:
        tile = head * (total // BLOCK + size + 1) + first_tile(edges, sequence.number, BLOCK)
    return tile


@triton.jit
def plane_and_rank(schedule: Schedule, index: tl.tensor) -> tuple:
    """A tile index's plane, and how many of that plane's tiles start before it."""
    if schedule.order is not None:
        index = tl.load(schedule.order + index)
    early = index < schedule.last * schedule.tiles
    first = tl.where(early, index // (schedule.tiles * schedule.section) * schedule.section, schedule.last)
    end = tl.where(early, tl.minimum(first + schedule.section, schedule.last), schedule.total // schedule.tiles)
    within = index - first * schedule.tiles
    return first + within % (end - first), within // (end - first)


@triton.jit
def _locate(
    schedule: Schedule, plane: tl.tensor, tile: tl.tensor, edges: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> Work:
    if edges is None:
        work = Work(plane // schedule.heads, plane % schedule.heads, tile)
    else:
        low, high = size * 0, size
        while low < high:
            middle = low + (high - low + 1) // 2
            reached = first_tile(edges, middle, BLOCK) <= tile
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        work = Work(low, plane, tile - first_tile(edges, low, BLOCK))
    return work


@triton.jit
def query_work(schedule: Schedule, batch: Batch, index: tl.tensor, BLOCK: tl.constexpr) -> Work:
    """The index's tile of queries. The last go first: under a causal mask they see the most."""
    plane, rank = plane_and_rank(schedule, index)
    return _locate(schedule, plane, schedule.tiles - 1 - rank, batch.query_edges, batch.size, BLOCK)


@triton.jit
def key_work(schedule: Schedule, batch: Batch, index: tl.tensor, BLOCK: tl.constexpr) -> Work:
    """The index's tile of keys, in rising order."""
    plane, rank = plane_and_rank(schedule, index)
    return _locate(schedule, plane, rank, batch.key_edges, batch.size, BLOCK)
