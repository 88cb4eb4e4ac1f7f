"""Brings tiles of a mask or bias to the warpgroups.

One that varies by both query and key is as large as the scores, so TMA streams it through shared memory beside K or
Q. One that broadcasts, or whose rows TMA cannot address, is read from global memory as the portable kernels read it.
"""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.positions import Positions
from attnkit.backends.common.scores import Head, load_term
from attnkit.backends.common.sequences import Batch, Sequence
from attnkit.backends.common.strided import Strided, unravel
from attnkit.backends.hopper.channels import Channel, announce, open_channel, receive, release, stage_of
from attnkit.backends.hopper.tensor_maps import DTYPES, swizzled
from attnkit.backends.hopper.versions import tma_load
from attnkit.problem import Problem
from attnkit.runtime.cuda_driver import Descriptor
from attnkit.runtime.view import ALIGNMENT, View

STAGES = gl.constexpr(2)
UNIT_BITS = gl.constexpr(8 * ALIGNMENT)


def _planes(view: View) -> int:
    """A map's outer axis steps by 16 bytes, so that one coordinate reaches any plane under any broadcast."""
    reach = sum((size - 1) * stride for size, stride in zip(view.shape[:-2], view.strides[:-2], strict=True))
    return reach * view.dtype.itemsize // ALIGNMENT + 1


def is_staged(problem: Problem, view: View | None) -> bool:
    if view is None or problem.inputs.key_start is not None:  # The first key tile would start at an unaligned column.
        return False
    return (
        view.step(-2) != 0
        and view.step(-1) != 0
        and view.aligned_rows
        and view.dtype in DTYPES
        and _planes(view) < 2**31
    )


def staged_bytes(problem: Problem) -> int:
    """For each score."""
    return sum(x.dtype.itemsize for x in (problem.inputs.bias, problem.inputs.mask) if x and is_staged(problem, x))


def term_maps(problem: Problem, queries: int, keys: int, room: int) -> list[Descriptor | None]:
    """For the bias and the mask, as far as shared memory has `room` for them, in bytes for each score."""

    def term_map(view: View) -> Descriptor:
        shape, strides = (_planes(view), *view.shape[-2:]), (ALIGNMENT // view.dtype.itemsize, view.strides[-2], 1)
        block = (1, queries, keys)
        return Descriptor(replace(view, shape=shape, strides=strides), block, swizzled(block, view.dtype))

    maps: list[Descriptor | None] = []
    for view in (problem.inputs.bias, problem.inputs.mask):
        if view and is_staged(problem, view) and view.dtype.itemsize <= room:
            maps.append(term_map(view))
            room -= view.dtype.itemsize
        else:
            maps.append(None)
    return maps


@gluon.jit
def open_term(term_map: TensorMap, GROUPS: gl.constexpr) -> tuple:
    """A channel whose messages hold a tile for each warpgroup, or an empty tuple for a term that is not staged."""
    channel = ()
    if term_map is not None:
        SHAPE: gl.constexpr = [term_map.block_shape[1], term_map.block_shape[2]]
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, term_map.dtype)
        slots = gl.allocate_shared_memory(term_map.dtype, [STAGES * GROUPS, SHAPE[0], SHAPE[1]], LAYOUT)
        channel = open_channel(slots, STAGES, GROUPS)
    return channel


@gluon.jit
def send_term(
    channel: Channel,
    count: gl.tensor,
    term_map: TensorMap,
    term: Strided,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    key: gl.tensor,
    BY_KEY: gl.constexpr,
) -> None:
    """The warpgroups' tiles lie side by side if BY_KEY, and one above the other if not."""
    if term_map is not None:
        GROUPS: gl.constexpr = channel.slots.shape[0] // STAGES
        offset = unravel(sequence.batch, term.batch_sizes, term.batch_strides) + head * term.head
        outer = (offset // (UNIT_BITS // term_map.dtype.primitive_bitwidth)).to(gl.int32)
        barrier = announce(channel, count, GROUPS * term_map.block_type.nbytes)
        for group in gl.static_range(GROUPS):
            tile = channel.slots.index(stage_of(channel, count) * GROUPS + group)
            tma_load(
                term_map,
                [outer, row + (0 if BY_KEY else 64 * group), key + (64 * group if BY_KEY else 0)],
                barrier,
                tile,
            )


@gluon.jit
def skip_term(channel: Channel, count: gl.tensor) -> None:
    if len(channel) != 0:
        receive(channel, count)
        release(channel, count)


@gluon.jit
def take_term(
    channel: Channel,
    count: gl.tensor,
    term: Strided,
    batch: Batch,
    head: Head,
    positions: Positions,
    edge: gl.tensor,
    GROUP: gl.constexpr,
    BY_KEY: gl.constexpr,
) -> gl.tensor:
    """This warpgroup's tile, transposed if BY_KEY."""
    LAYOUT: gl.constexpr = positions.key.at.type.layout
    if term is None:
        tile = 1
    elif len(channel) == 0:
        if edge:
            tile = load_term(term, batch, head, positions, True)
        else:  # With no bound to check, the loads can be wider.
            tile = load_term(term, batch, head, positions, False)
    else:
        tile = staged_tile(channel, count, LAYOUT, GROUP, BY_KEY)
    return tile


@gluon.jit
def staged_tile(
    channel: Channel, count: gl.tensor, LAYOUT: gl.constexpr, GROUP: gl.constexpr, BY_KEY: gl.constexpr
) -> gl.tensor:
    receive(channel, count)
    stored = channel.slots.index(stage_of(channel, count) * (channel.slots.shape[0] // STAGES) + GROUP)
    tile = stored.permute((1, 0)).load(LAYOUT) if BY_KEY else stored.load(LAYOUT)
    release(channel, count)
    return tile
