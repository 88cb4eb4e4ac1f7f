"""The persistent tile scheduler: a grid of as many programs as can run at once, which draw their tiles from a counter.

In each program the producer draws tile indices, and posts the work that they stand for on a queue in shared memory,
where the other warps read it. It runs ahead of them, so the next tile's loads overlap this one's end. No tile is bound
to a program in advance, so one that starts late, because another kernel holds its SM, just finds less to do.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkit.backends.common.schedule import Schedule, Work
from attnkit.backends.hopper.channels import Channel, open_channel, receive, release, reserve, stage_of
from attnkit.runtime.plan import Plan

FIELDS = gl.constexpr(len(Work._fields))
NO_MORE = gl.constexpr(-1)
"""The tile that ends a program."""


class TileCounter(NamedTuple):
    pointer: gl.tensor
    """To a zero, which the last draw puts back."""
    in_use: int
    """0 if each program has just one tile, and need not wait for a draw."""


def tile_counter(plan: Plan, schedule: Schedule, programs: int, ordered: bool = False) -> TileCounter:
    """With `ordered`, a program may wait for any lower tile index, as its holder is sure to be running."""
    return TileCounter(plan.counter(), int(ordered or schedule.total > programs))


@gluon.jit
def first_index(counter: TileCounter, schedule: Schedule) -> gl.tensor:
    index = gl.program_id(0)
    if counter.in_use != 0:
        index = next_index(counter, schedule)
    return index


@gluon.jit
def next_index(counter: TileCounter, schedule: Schedule) -> gl.tensor:
    """Each program draws until it gets an index past the end, so the number of draws is known."""
    index = schedule.total
    if counter.in_use != 0:
        index = gl.atomic_add(counter.pointer, 1, sem="relaxed")
        gl.store(counter.pointer, 0, mask=index == schedule.total + gl.num_programs(0) - 1)
    return index


@gluon.jit
def open_queue(READERS: gl.constexpr) -> Channel:
    return open_channel(gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], mbarrier.MBarrierLayout()), 2, READERS)


@gluon.jit
def post(queue: Channel, count: gl.tensor, work: Work) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    reserve(queue, count)
    for field in gl.static_range(FIELDS):
        queue.slots.index(stage_of(queue, count) * FIELDS + field).store(gl.full([1], work[field], gl.int32, ONE))
    mbarrier.arrive(queue.full.index(stage_of(queue, count)))


@gluon.jit
def close_queue(queue: Channel, count: gl.tensor) -> None:
    post(queue, count, Work(count, count, count * 0 + NO_MORE))


@gluon.jit
def _field(queue: Channel, at: gl.tensor) -> gl.tensor:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(queue.slots.index(at).load(ONE), 0)


@gluon.jit
def read(queue: Channel, count: gl.tensor) -> Work:
    receive(queue, count)
    at = stage_of(queue, count) * FIELDS
    work = Work(_field(queue, at), _field(queue, at + 1), _field(queue, at + 2))
    release(queue, count)
    return work
