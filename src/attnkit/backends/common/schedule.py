"""Numbers a call's tiles of work, in the order in which they should start.

A lane is one head of one batch entry; in a packed batch, one head of them all. Lanes are taken one at a time, so that
a lane's tiles run together and share what they read in L2. Where tiles differ in length, the last lanes form one
*section*, whose longest tiles come first, so that the short ones fill the gaps at the end.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.sequences import Batch, Edges, Sequence, edge
from attnkit.problem import Problem

SECTION_WAVES = 2.5
"""Enough tiles for each program to even out."""
CHAINED_WAVES = 1.5
"""Sections of this size start a lane's tiles three steps apart. Larger ones lose what those share from L2."""
FEW_WAVES = 4
"""Up to this many, a persistent grid takes its tiles in a fixed order, which only evens out within one section."""


class Schedule(NamedTuple):
    total: Any
    heads: Any
    tiles: Any
    """In each lane."""
    section: Any
    """How many lanes are taken at a time, before the last section."""
    last: Any
    """The lane at which that starts."""
    order: Any = None
    """The tickets in another order, and then four zeros, of which the aligned one can serve as a counter."""


class Work(NamedTuple):
    sequence: Any
    head: Any
    tile: Any
    """In a packed batch this may lie past the sequence's end, and there is then nothing to do."""


def lane_tiles(problem: Problem, length: int, block: int) -> int:
    """The tiles in a lane. The host does not know a packed batch's lengths, so each sequence gets one to spare."""
    return length // block + problem.batch + 2 if problem.packed else -(-length // block)


def lanes(problem: Problem, heads: int) -> int:
    return heads if problem.packed else problem.batch * heads


def is_uneven(problem: Problem, length: int) -> bool:
    """Whether a causal mask or a wide window makes some tiles much longer than others."""
    options = problem.options
    return (options.left is None) != (options.right is None) or (options.left or 0) > length // 4


def lane_by_lane(problem: Problem, heads: int, length: int, block: int) -> Schedule:
    tiles, count = lane_tiles(problem, length, block), lanes(problem, heads)
    return Schedule(count * tiles, heads, tiles, 1, count)


def schedule_of(
    problem: Problem, heads: int, length: int, block: int, at_once: int = 1, chained: bool = False
) -> Schedule:
    """`at_once` programs share an SM. `chained` tiles wait for the one before, so they had better not start with it."""
    schedule, programs = lane_by_lane(problem, heads, length, block), problem.machine.processors * at_once
    if chained:
        schedule = schedule._replace(section=math.ceil(CHAINED_WAVES * programs / schedule.tiles))
    if not (problem.packed or is_uneven(problem, length)):
        return schedule
    if problem.packed or schedule.total <= FEW_WAVES * programs:
        return schedule._replace(last=0)
    return schedule._replace(last=schedule.last - math.ceil(SECTION_WAVES * programs / schedule.tiles))


@triton.jit
def first_tile(edges: Edges, number: tl.tensor, size: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Where in its lane a packed sequence's tiles start."""
    return edge(edges, number, size, total) // BLOCK + number + 1


@triton.jit
def lane_block(
    edges: Edges,
    size: tl.tensor,
    total: tl.tensor,
    sequence: Sequence,
    heads: tl.tensor,
    head: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where a sequence's head starts in a buffer shaped (lanes, tiles, ...), counted in tiles."""
    if edges is None:
        tile = (sequence.batch * heads + head) * ((total + BLOCK - 1) // BLOCK)
    else:
        tile = head * (total // BLOCK + size + 2) + first_tile(edges, sequence.number, size, total, BLOCK)
    return tile


@triton.jit
def deal(schedule: Schedule, ticket: tl.tensor) -> tuple:
    """A ticket's lane, and its turn there."""
    if schedule.order is not None:
        ticket = tl.load(schedule.order + ticket)
    early = ticket < schedule.last * schedule.tiles
    first = tl.where(early, ticket // (schedule.tiles * schedule.section) * schedule.section, schedule.last)
    end = tl.where(early, tl.minimum(first + schedule.section, schedule.last), schedule.total // schedule.tiles)
    within = ticket - first * schedule.tiles
    return first + within % (end - first), within // (end - first)


@triton.jit
def _locate(
    schedule: Schedule,
    lane: tl.tensor,
    tile: tl.tensor,
    edges: Edges,
    size: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> Work:
    if edges is None:
        work = Work(lane // schedule.heads, lane % schedule.heads, tile)
    else:
        low, high = size * 0 - 1, size
        while low < high:
            middle = low + (high - low + 1) // 2
            reached = first_tile(edges, middle, size, total, BLOCK) <= tile
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        work = Work(low, lane, tile - first_tile(edges, low, size, total, BLOCK))
    return work


@triton.jit
def query_work(schedule: Schedule, batch: Batch, ticket: tl.tensor, BLOCK: tl.constexpr) -> Work:
    """The ticket's tile of queries. The last go first: under a causal mask they see the most."""
    lane, turn = deal(schedule, ticket)
    return _locate(schedule, lane, schedule.tiles - 1 - turn, batch.query_edges, batch.size, batch.queries, BLOCK)


@triton.jit
def key_work(schedule: Schedule, batch: Batch, ticket: tl.tensor, BLOCK: tl.constexpr) -> Work:
    """The ticket's tile of keys, in rising order."""
    lane, turn = deal(schedule, ticket)
    return _locate(schedule, lane, turn, batch.key_edges, batch.size, batch.keys, BLOCK)
