"""How the warps of a program hand shared memory to each other.

A channel is a ring of slots with two barriers for each: one says that the slot is full, the other that it is free
again. Each side counts the messages that it has handled, and that count alone gives the slot and the phase to wait for.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

FIRST_TURN_BARRIER = gl.constexpr(12)
"""Of the 16 named barriers, Triton takes the lowest few."""


class Channel(NamedTuple):
    slots: Any
    full: Any
    free: Any


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    ring = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), count=ARRIVALS)
    return ring


@gluon.jit
def open_channel(slots: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Channel:
    return Channel(slots, barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def stage_of(channel: Channel, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % channel.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(channel: Channel, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // channel.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def slot(channel: Channel, count: gl.tensor) -> gl.shared_memory_descriptor:
    return channel.slots.index(stage_of(channel, count))


@gluon.jit
def reserve(channel: Channel, count: gl.tensor) -> None:
    """Writer: waits until the slot is free. A new barrier lets a wait for phase 1 pass, so the first round does not."""
    mbarrier.wait(channel.free.index(stage_of(channel, count)), _phase(channel, count) ^ 1)


@gluon.jit
def announce(channel: Channel, count: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Writer: reserves the slot for TMA copies of this size in all. Returns the barrier that they must signal."""
    reserve(channel, count)
    full = channel.full.index(stage_of(channel, count))
    mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def send(channel: Channel, count: gl.tensor) -> None:
    """Writer: the slot is filled, by ordinary stores. The fence shows them to TMA and to the tensor cores."""
    fence_async_shared()
    mbarrier.arrive(channel.full.index(stage_of(channel, count)))


@gluon.jit
def receive(channel: Channel, count: gl.tensor) -> None:
    """Reader: waits until the slot is full."""
    mbarrier.wait(channel.full.index(stage_of(channel, count)), _phase(channel, count))


@gluon.jit
def release(channel: Channel, count: gl.tensor) -> None:
    """Reader: has finished with the slot."""
    mbarrier.arrive(channel.free.index(stage_of(channel, count)))


@gluon.jit
def await_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """A turn goes round the warpgroups, like a channel that carries nothing."""
    if GROUPS > 1:
        barrier = gl.to_tensor(FIRST_TURN_BARRIER + GROUP)
        gl.inline_asm_elementwise("bar.sync $1, 256; mov.b32 $0, 0;", "=r,r", [barrier], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    if GROUPS > 1:
        barrier = gl.to_tensor(FIRST_TURN_BARRIER + (GROUP + 1) % GROUPS)
        gl.inline_asm_elementwise("bar.arrive $1, 256; mov.b32 $0, 0;", "=r,r", [barrier], gl.int32, False, 1)
