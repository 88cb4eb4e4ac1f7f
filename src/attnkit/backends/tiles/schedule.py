"""Numbers a call's tiles of work, in the order in which they should start.

A lane is one head of one batch entry; in a packed batch, one head of them all. Lanes are taken a section at a time,
so that what a section reads stays in L2. Within a section the longest tiles come first, so that the short ones fill
the gaps at the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.tiles.sequences import Batch, Edges, Sequence, edge
from attnkit.problem import Problem


class Schedule(NamedTuple):
    total: Any
    heads: Any
    tiles: Any
    """In each lane."""
    section: Any
    shortfall: Any
    """The first section has this many lanes fewer: a small one would do most harm at the end."""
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


def schedule_of(problem: Problem, heads: int, length: int, block: int, at_once: int = 1) -> Schedule:
    """`at_once` programs share an SM."""
    tiles, count = lane_tiles(problem, length, block), lanes(problem, heads)
    options, section = problem.options, 1
    if problem.packed:
        section = count
    elif (options.left is None) != (options.right is None) or (options.left or 0) > length // 4:
        # Tiles differ in length. A few waves of them are enough to even out.
        section = min(count, -(-5 * problem.machine.processors * at_once // (2 * tiles)))
    return Schedule(count * tiles, heads, tiles, section, -count % section)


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
    end = ((ticket // schedule.tiles + schedule.shortfall) // schedule.section + 1) * schedule.section
    end -= schedule.shortfall
    first = tl.maximum(end - schedule.section, 0)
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
