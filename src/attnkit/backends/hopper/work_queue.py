"""The persistent tile scheduler: a grid of as many programs as can run at once, which draw their tiles from a counter.

In each program the producer draws tile indices, and posts the work that they stand for on a queue in shared memory,
where the other warps read it. It runs ahead of them, so the next tile's loads overlap this one's end. No tile is bound
to a program in advance, so one that starts late, because another kernel holds its SM, just finds less to do.

A consumer can ask for a tile again. Each of its warps leaves a word for each tile, which the producer reads `LAG`
messages later, when it knows that all the consumers are done with that tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkit.backends.common.schedule import Work
from attnkit.backends.hopper.channels import Channel, open_channel, receive, release, reserve, stage_of
from attnkit.runtime.plan import Plan

SEQUENCE, HEAD, TILE, AGAIN, FIELDS = (gl.constexpr(at) for at in range(5))
"""A message's fields. AGAIN has a bit for each consumer that asked for this tile."""
LAG = gl.constexpr(3)
NO_MORE = gl.constexpr(-1)
"""The tile that ends a program."""
NOBODY = gl.constexpr(8)
"""The AGAIN of a message that only keeps a program going until the last requests are in. A branch on it would make a
loop that ptxas takes for a spin lock, after which it trusts no value to be uniform."""


class TileCounter(NamedTuple):
    pointer: gl.tensor
    """To a zero, which the last draw puts back."""
    in_use: int
    """0 if each program has just one tile, and need not wait for a draw."""


def tile_counter(plan: Plan, total: int, programs: int, ordered: bool = False) -> TileCounter:
    """With `ordered`, a program may wait for any lower tile index, as its holder is sure to be running."""
    return TileCounter(plan.counter(in_use := ordered or total > programs), int(in_use))


@gluon.jit
def first_index(counter: TileCounter, total: gl.tensor) -> gl.tensor:
    index = gl.program_id(0)
    if counter.in_use != 0:
        index = next_index(counter, total)
    return index


@gluon.jit
def next_index(counter: TileCounter, total: gl.tensor) -> gl.tensor:
    """Each program draws until it gets an index past the end, so the number of draws is known."""
    index = total
    if counter.in_use != 0:
        index = gl.atomic_add(counter.pointer, 1, sem="relaxed")
        gl.store(counter.pointer, 0, mask=index == total + gl.num_programs(0) - 1)
    return index


@gluon.jit
def open_queue(READERS: gl.constexpr) -> Channel:
    """Two messages are on their way at a time, and the last four are kept."""
    return open_channel(gl.allocate_shared_memory(gl.int32, [4 * FIELDS, 1], mbarrier.MBarrierLayout()), 2, READERS)


@gluon.jit
def _put(queue: Channel, count: gl.tensor, FIELD: gl.constexpr, value: gl.tensor) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    queue.slots.index((count & 3) * FIELDS + FIELD).store(gl.full([1], value, gl.int32, ONE))


@gluon.jit
def _get(queue: Channel, count: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(queue.slots.index((count & 3) * FIELDS + FIELD).load(ONE), 0)


@gluon.jit
def work_of(queue: Channel, count: gl.tensor) -> Work:
    return Work(_get(queue, count, SEQUENCE), _get(queue, count, HEAD), _get(queue, count, TILE))


@gluon.jit
def post(queue: Channel, count: gl.tensor, work: Work, again: gl.tensor = None) -> None:
    reserve(queue, count)
    for field in gl.static_range(len(work)):
        _put(queue, count, field, work[field])
    if again is not None:
        _put(queue, count, AGAIN, again)
    mbarrier.arrive(queue.full.index(stage_of(queue, count)))


@gluon.jit
def close_queue(queue: Channel, count: gl.tensor) -> None:
    post(queue, count, Work(count, count, count * 0 + NO_MORE))


@gluon.jit
def read(queue: Channel, count: gl.tensor) -> Work:
    receive(queue, count)
    work = work_of(queue, count)
    release(queue, count)
    return work


@gluon.jit
def asked_again(queue: Channel, count: gl.tensor) -> gl.tensor:
    """Consumer: the AGAIN of the message that it has read last."""
    return _get(queue, count, AGAIN)


@gluon.jit
def is_wanted(again: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    return (gl.to_tensor(again) == 0) | (gl.to_tensor(again) >> GROUP & 1 != 0)


@gluon.jit
def open_requests() -> gl.shared_memory_descriptor:
    """(message, consumer), and a word for each of its warps."""
    return gl.allocate_shared_memory(gl.int32, [4 * 4, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def request(words: gl.shared_memory_descriptor, count: gl.tensor, wanted: gl.tensor, GROUP: gl.constexpr) -> None:
    """Consumer: says which of its 64 rows want a message's tile again, before it reads the next."""
    words.index((count & 3) * 4 + GROUP).store(gl.max(wanted.to(gl.int32).reshape(4, 16), 1) << GROUP)


@gluon.jit
def requests(queue: Channel, words: gl.shared_memory_descriptor, count: gl.tensor, GROUPS: gl.constexpr) -> gl.tensor:
    """Producer: before it posts a message, who wants the tile of the one `LAG` before it."""
    reserve(queue, count)
    ALL: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    again = count * 0
    if count >= LAG:
        for group in gl.static_range(GROUPS):
            again |= gl.max(words.index((count - LAG & 3) * 4 + group).load(ALL), 0)
    return again
