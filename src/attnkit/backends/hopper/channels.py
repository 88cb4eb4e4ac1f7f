"""How the warps of a program hand shared memory to each other.

A channel is a pipeline: a ring of slots with two signals each, one that it is full and one that it is free again.
Each side counts the messages that it has handled, and that count alone gives the slot and the phase to wait for.

A signal is a ring of mbarriers, which TMA can signal too, or of the SM's 16 named barriers. Triton stops a whole
warpgroup before and after it arrives at an mbarrier, so the main loops arrive only at named ones.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

FIRST_NAME = gl.constexpr(6)
"""Triton takes those below."""
FIRST_TURN = gl.constexpr(13)


class Named(NamedTuple):
    """Named barriers from `first`, at which some warpgroups arrive and the other side waits."""

    first: gl.constexpr
    threads: gl.constexpr


class Channel(NamedTuple):
    slots: gl.shared_memory_descriptor  # (stages, ...)
    full: gl.shared_memory_descriptor | Named
    free: gl.shared_memory_descriptor | Named


@gluon.jit
def arrive(name: gl.tensor, threads: gl.tensor) -> None:
    operands = [gl.to_tensor(name), gl.to_tensor(threads)]
    gl.inline_asm_elementwise("bar.arrive $1, $2; mov.b32 $0, 0;", "=r,r,r", operands, gl.int32, False, 1)


@gluon.jit
def meet(name: gl.tensor, threads: gl.tensor) -> None:
    """Arrives, and waits until this many threads have."""
    operands = [gl.to_tensor(name), gl.to_tensor(threads)]
    gl.inline_asm_elementwise("bar.sync $1, $2; mov.b32 $0, 0;", "=r,r,r", operands, gl.int32, False, 1)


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
def open_inbox(
    slots: gl.shared_memory_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr, NAME: gl.constexpr
) -> Channel:
    """From one warp to some warpgroups. It takes a named barrier for each stage, and must be `drain`ed."""
    return Channel(slots, barriers(STAGES, 1), Named(NAME, 128 * READERS + 32))


@gluon.jit
def open_outbox(slots: gl.shared_memory_descriptor, STAGES: gl.constexpr, NAME: gl.constexpr) -> Channel:
    """From a warpgroup to one warp. It takes a named barrier for each stage."""
    return Channel(slots, Named(NAME, 128 + 32), barriers(STAGES, 1))


@gluon.jit
def _ring(channel: Channel) -> gl.shared_memory_descriptor:
    """One of the two signals is always a ring of mbarriers, as long as the channel has stages."""
    return channel.free if isinstance(channel.full, gl.tuple) else channel.full


@gluon.jit
def stage_of(channel: Channel, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % _ring(channel).shape[0]).to(gl.int32)


@gluon.jit
def slot(channel: Channel, count: gl.tensor) -> gl.shared_memory_descriptor:
    """A tuple of bands, where a message takes several of the slots."""
    return bands(channel.slots, stage_of(channel, count), channel.slots.shape[0] // _ring(channel).shape[0])


@gluon.jit
def bands(tiles: gl.shared_memory_descriptor, at: gl.tensor, BANDS: gl.constexpr) -> gl.base_value:
    if BANDS == 1:
        tile = tiles.index(at)
    else:
        tile = ()
        for band in gl.static_range(BANDS):
            tile += (tiles.index(at * BANDS + band),)
    return tile


@gluon.jit
def _signal(channel: Channel, signal: gl.base_value, count: gl.tensor) -> None:
    if isinstance(signal, gl.tuple):
        arrive(signal.first + stage_of(channel, count), signal.threads)
    else:
        mbarrier.arrive(signal.index(stage_of(channel, count)))


@gluon.jit
def _wait(channel: Channel, signal: gl.base_value, count: gl.tensor, LAST_ROUND: gl.constexpr) -> None:
    """For the signal of this message, or of the one before it in the same slot."""
    if isinstance(signal, gl.tuple):
        if not LAST_ROUND or count >= _ring(channel).shape[0]:
            meet(signal.first + stage_of(channel, count), signal.threads)
    else:  # A new mbarrier lets a wait for phase 1 pass.
        phase = (count.to(gl.uint32) // _ring(channel).shape[0] & 1).to(gl.int32)
        mbarrier.wait(signal.index(stage_of(channel, count)), phase ^ 1 if LAST_ROUND else phase)


@gluon.jit
def reserve(channel: Channel, count: gl.tensor) -> None:
    """Writer: waits until the slot is free."""
    _wait(channel, channel.free, count, True)


@gluon.jit
def announce(channel: Channel, count: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Writer: reserves the slot for TMA copies of this size in all. Returns the barrier that they must signal."""
    reserve(channel, count)
    full = channel.full.index(stage_of(channel, count))
    mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def send(channel: Channel, count: gl.tensor) -> None:
    """Writer: the slot is filled, by ordinary stores. A reader that hands it to TMA needs a fence first."""
    _signal(channel, channel.full, count)


@gluon.jit
def drain(channel: Channel, count: gl.tensor) -> None:
    """Writer: waits until every slot is free, which leaves the named barriers as they were found."""
    for later in range(_ring(channel).shape[0]):
        reserve(channel, count + later)


@gluon.jit
def receive(channel: Channel, count: gl.tensor) -> None:
    """Reader: waits until the slot is full."""
    _wait(channel, channel.full, count, False)


@gluon.jit
def release(channel: Channel, count: gl.tensor) -> None:
    """Reader: has finished with the slot."""
    _signal(channel, channel.free, count)


@gluon.jit
def await_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """Ping-pong: a turn goes round this many warpgroups, like a message that carries nothing."""
    if GROUPS > 1:
        meet(FIRST_TURN + GROUP, 256)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    if GROUPS > 1:
        arrive(FIRST_TURN + (GROUP + 1) % GROUPS, 256)
