"""Deals the tiles of work to a persistent grid, with as many programs as can run at once.

In each program the loading warp draws tickets, and posts the work that they stand for on a board in shared memory,
where the other warps read it. It runs ahead of them, so the next tile's loads overlap this one's end.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkit.backends.common.schedule import FEW_WAVES, Schedule, Work
from attnkit.backends.hopper.channels import Channel, open_channel, receive, release, reserve, stage_of
from attnkit.problem import Problem
from attnkit.runtime.plan import Plan

FIELDS = gl.constexpr(len(Work._fields))
NO_MORE = gl.constexpr(-1)
"""The tile that ends a program."""


class Tickets(NamedTuple):
    counter: Any
    """Starts at zero."""
    drawn: Any
    """1 if tickets come from the counter, to whoever is ready. 0 if they are dealt in turn, which needs no counter."""
    ORDERED: Any
    """Even the first is drawn. A program may then wait for any lower ticket, as its holder is sure to be running."""


def tickets_of(plan: Plan, problem: Problem, schedule: Schedule, programs: int, ordered: bool = False) -> Tickets:
    """Clearing the counter takes a launch, which only pays when there is enough work to even out."""
    if schedule.order is not None:
        return Tickets(schedule.order.narrow(0, schedule.total + -schedule.total % 4, 1), 1, gl.constexpr(ordered))
    drawn = ordered or schedule.total > (1 if problem.packed else FEW_WAVES) * programs
    counter = (plan.zeros if drawn else plan.unused)((1,), torch.int32)
    return Tickets(counter, int(drawn), gl.constexpr(ordered))


@gluon.jit
def first_ticket(tickets: Tickets) -> gl.tensor:
    return gl.atomic_add(tickets.counter, 1, sem="relaxed") if tickets.ORDERED else gl.program_id(0)


@gluon.jit
def next_ticket(tickets: Tickets, ticket: gl.tensor) -> gl.tensor:
    count = gl.num_programs(0)
    if tickets.drawn != 0:
        ticket = (0 if tickets.ORDERED else count) + gl.atomic_add(tickets.counter, 1, sem="relaxed")
    else:
        # Every other round is dealt backwards, so that whoever had the longest tile gets the shortest.
        ticket = 2 * count * (ticket // count + 1) - 1 - ticket
    return ticket


@gluon.jit
def open_board(READERS: gl.constexpr) -> Channel:
    return open_channel(gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], mbarrier.MBarrierLayout()), 2, READERS)


@gluon.jit
def post(board: Channel, count: gl.tensor, work: Work) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    reserve(board, count)
    for field in gl.static_range(FIELDS):
        board.slots.index(stage_of(board, count) * FIELDS + field).store(gl.full([1], work[field], gl.int32, ONE))
    mbarrier.arrive(board.full.index(stage_of(board, count)))


@gluon.jit
def close_board(board: Channel, count: gl.tensor) -> None:
    post(board, count, Work(count, count, count * 0 + NO_MORE))


@gluon.jit
def _field(board: Channel, at: gl.tensor) -> gl.tensor:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(board.slots.index(at).load(ONE), 0)


@gluon.jit
def read(board: Channel, count: gl.tensor) -> Work:
    receive(board, count)
    at = stage_of(board, count) * FIELDS
    work = Work(_field(board, at), _field(board, at + 1), _field(board, at + 2))
    release(board, count)
    return work
