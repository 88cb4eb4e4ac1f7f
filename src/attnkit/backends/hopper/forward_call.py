"""What the warps of a program that owns queries are told, and how each finds a tile's queries and keys from that."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor as TensorMap

from attnkit.backends.common.block_ranges import TileList, Walk, key_walk, list_row, step_of, tile_of
from attnkit.backends.common.fixed_splits import fixed_split_of, fixed_splits_in_use
from attnkit.backends.common.pages import Pages, pages_of, without_padding
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, clamp, open_sequence
from attnkit.backends.common.split_kv import Split, Splitting, open_split, queries_in_tile, split_of
from attnkit.backends.common.strided import Strided, broadcast, by_row, strided
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.channels import Channel
from attnkit.backends.hopper.page_runs import run_of
from attnkit.backends.hopper.serving import is_copyable
from attnkit.backends.hopper.tensor_maps import key_extent
from attnkit.backends.hopper.tuning import ForwardTiles
from attnkit.backends.hopper.wgmma import Spans, constant, spans_of, tile_width
from attnkit.backends.side_kernels.count_shares import count_shares
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.problem import Problem
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


class Gathered(NamedTuple):
    k: Strided
    v: Strided
    COPIED: gl.constexpr
    """They go straight to shared memory, and not through the producer's registers."""


class Indices(NamedTuple):
    entries: Strided  # (..., Hk, Sq, room)
    rows: int
    room: int


class Shares(NamedTuple):
    count: gl.tensor
    """From `count_shares`."""
    in_use: int
    """0 if all of `Split.count` are."""


class ForwardCall(NamedTuple):
    batch: Batch
    terms: Terms
    listed: TileList | None
    partial: PartialTiles
    pages: Pages | None
    scales: fp8.Scales | None
    """None but in FP8."""
    tree: Strided | None
    indices: Indices | None
    gathered: Gathered | None
    """None where TMA copies k and v."""
    q: Strided | None
    """Under PACKED, where the consumers fetch it themselves."""
    split: Split | None
    shares: Shares | None
    span: int | gl.constexpr
    """The queries in a warpgroup's 64 rows."""
    k_spans: Spans
    v_spans: Spans
    GROUPS: gl.constexpr
    STACKED: gl.constexpr
    """How many of them have rows of their own. At latent heads both take the same."""
    PING_PONG: gl.constexpr
    """How many of them take turns."""
    PACKED: gl.constexpr
    """Pack-GQA, and with it split-KV."""
    SPLIT_KEYS: gl.constexpr
    """In each split under `batch_invariant`, and else 0."""
    KEYS: gl.constexpr
    SLICES: gl.constexpr
    """A tile of keys is made of this many steps of the walk, which need not lie side by side."""
    RUN: gl.constexpr
    """The keys in one copy from a page, or 0 where TMA reads no pages."""
    STAGES: gl.constexpr
    D: gl.constexpr
    DV: gl.constexpr
    HELD: gl.constexpr
    """The spans of q that are kept in registers."""
    FIXED: gl.constexpr
    """The softmax has a fixed reference, and the consumers may ask for a tile again."""
    REGISTERS: gl.constexpr
    """For each thread of a consumer."""
    PRODUCER_REGISTERS: gl.constexpr


class ForwardShared(NamedTuple):
    queue: Channel
    requests: gl.shared_memory_descriptor
    q: Channel
    """Its messages go to the warpgroups in turn, so each has a slot of its own."""
    dout: Channel
    """Likewise. Empty in the forward."""
    k: Channel
    v: Channel
    """Empty at latent heads."""
    bias: Channel
    mask: Channel


class ForwardMaps(NamedTuple):
    q: TensorMap | None
    dout: TensorMap | None
    k: TensorMap | None
    v: TensorMap | None
    bias: TensorMap | None
    mask: TensorMap | None


class Place(NamedTuple):
    """Where a tile of work lies."""

    sequence: Sequence
    head: gl.tensor
    """Its first query head."""
    top: gl.tensor
    """Its first query."""
    share: gl.tensor
    """Which of the sequence's KV splits it takes."""
    shares: gl.tensor


def call_of(
    plan: Plan,
    problem: Problem,
    tiles: ForwardTiles,
    splitting: Splitting | None = None,
    scales: fp8.Scales | None = None,
) -> ForwardCall:
    inputs, widths = problem.inputs, (tile_width(problem.dim), tile_width(problem.v_dim))
    k_spans = spans_of(widths[0] if scales else problem.dim, 64 if tiles.bands > 1 else 128)
    v_spans = spans_of(widths[1] if scales else problem.v_dim, tiles.out_columns or 128)
    if tiles.latent:
        k_spans, v_spans = (tuple((at, 64) for at in range(0, int(size), 64)) for size in (problem.dim, problem.v_dim))
    split = splitting and open_split(plan, problem, splitting, widths[1])
    counted = split and count_shares(plan, problem, split)
    indices, gathered = inputs.key_indices, None
    if tiles.gathers:
        gathered = Gathered(in_tiles(inputs.k, tiles), in_tiles(inputs.v, tiles), gl.constexpr(is_copyable(problem)))
    return ForwardCall(
        batch=batch_of(problem),
        terms=terms_of(problem),
        listed=list_keys(plan, problem, tiles.keys // tiles.slices),
        partial=partial_tiles_of(problem),
        pages=pages_of(problem),
        scales=scales,
        tree=broadcast(inputs.tree_mask, problem.batch_shape),
        indices=indices and Indices(by_row(indices, problem.batch_shape), *indices.shape[-2:]),
        gathered=gathered,
        q=in_tiles(inputs.q, tiles) if tiles.packs else None,
        split=split,
        shares=split and Shares(counted or plan.unused((1,), torch.int32), int(counted is not None)),
        span=queries_in_tile(problem, 64, split.heads) if split and tiles.packs else gl.constexpr(64),
        k_spans=constant(k_spans),
        v_spans=constant(v_spans),
        GROUPS=gl.constexpr(tiles.groups),
        STACKED=gl.constexpr(1 if tiles.latent else tiles.groups),
        PING_PONG=gl.constexpr(tiles.groups if tiles.ping_pong else 1),
        PACKED=gl.constexpr(tiles.packs),
        SPLIT_KEYS=gl.constexpr(splitting.keys if splitting else 0),
        KEYS=gl.constexpr(tiles.keys),
        SLICES=gl.constexpr(tiles.slices),
        RUN=gl.constexpr(run_of(problem, tiles.keys) if inputs.block_table and not tiles.gathers else 0),
        STAGES=gl.constexpr(tiles.stages),
        D=gl.constexpr(widths[0]),
        DV=gl.constexpr(widths[1]),
        HELD=gl.constexpr(len(k_spans) if tiles.held and widths[0] <= 128 else min(tiles.held, len(k_spans))),
        FIXED=gl.constexpr(tiles.fixed),
        REGISTERS=gl.constexpr(((tiles.groups + 1) * tiles.registers - tiles.producer) // tiles.groups // 8 * 8),
        PRODUCER_REGISTERS=gl.constexpr(tiles.producer),
    )


def in_tiles(view: View, tiles: ForwardTiles) -> Strided:
    """For a tensor like q or k. A cache that a table points into has a batch size of its own."""
    size = int(view.shape[-1])
    return strided(view, view.shape[:-3], size + -size % 64 if tiles.latent else tile_width(size))


@gluon.jit
def most_shares(call: ForwardCall) -> gl.tensor:
    count = call.split.count
    if call.shares.in_use != 0:
        count = gl.load(call.shares.count)
    return count


@gluon.jit
def place_of(call: ForwardCall, work: Work) -> Place:
    """Under PACKED, `work.head` counts each set of packed heads once for each share."""
    sequence, head, share, shares = open_sequence(call.batch, work.sequence), work.head, 0, 1
    if call.PACKED:
        head, share = work.head // call.split.count * call.split.heads, work.head % call.split.count
        shares = fixed_splits_in_use(call.split, sequence) if call.SPLIT_KEYS else most_shares(call)
    sequence = without_padding(call.pages, call.batch, sequence)
    return Place(sequence, head, work.tile * call.span * call.STACKED, share, shares)


@gluon.jit
def walk_of(call: ForwardCall, place: Place, first: gl.tensor, COUNT: gl.constexpr) -> Walk:
    """That of COUNT warpgroups' queries, from `first`, over all the shares."""
    if call.indices is None:
        walk = key_walk(call.listed, place.sequence, place.head, first, call.span * COUNT, call.KEYS // call.SLICES)
    else:
        walk = Walk(first * 0, first * 0, first * 0, gl.where(place.sequence.real, gl.cdiv(call.indices.room, 64), 0))
    return walk


@gluon.jit
def loaded_walk(call: ForwardCall, place: Place) -> Walk:
    """That of all the warpgroups' queries, cut down to the tile's share."""
    walk = walk_of(call, place, place.top, call.STACKED)
    if call.PACKED:
        if call.SPLIT_KEYS:
            part = fixed_split_of(walk, call.split, place.share, call.listed, place.sequence, place.head, call.KEYS)
        else:
            part = split_of(walk, place.share, place.shares)
        walk = within(walk, part.first, part.last)
    return walk


@gluon.jit
def within(walk: Walk, low: gl.tensor, high: gl.tensor) -> Walk:
    first, last = clamp(walk.first, low, high), clamp(walk.last, low, high)
    return Walk(first, clamp(walk.clear_first, first, last), clamp(walk.clear_last, first, last), last)


@gluon.jit
def split_around(call: ForwardCall, place: Place, walk: Walk, step: gl.tensor) -> tuple:
    """Under SPLIT_KEYS: where the walk's steps in the same split as this one start and stop."""
    TILES: gl.constexpr = call.SPLIT_KEYS // call.KEYS
    tile = tile_of(call.listed, place.sequence, place.head, 0, step, call.KEYS)[0] // TILES * TILES
    low = step_of(call.listed, place.sequence, place.head, 0, tile, call.KEYS)
    high = step_of(call.listed, place.sequence, place.head, 0, tile + TILES, call.KEYS)
    return gl.maximum(low, walk.first), gl.minimum(high, walk.last)


@gluon.jit
def step_count(call: ForwardCall, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    return (last - first + call.SLICES - 1) // call.SLICES


@gluon.jit
def key_slice(call: ForwardCall, place: Place, step: gl.tensor, last: gl.tensor) -> tuple:
    """Where a step's keys start and stop, and its flags. A slice past the walk's end is empty."""
    SIZE: gl.constexpr = call.KEYS // call.SLICES
    SHIFTS: gl.constexpr = call.batch.LATE_START and call.scales is None and call.RUN == 0 and call.gathered is None
    inside = step if call.SLICES == 1 else gl.minimum(step, last - 1)
    tile, flags = tile_of(call.listed, place.sequence, place.head, place.top, inside, SIZE)
    start, stop = key_extent(place.sequence, tile, SIZE, SHIFTS)
    return start, stop if call.SLICES == 1 else gl.where(step < last, stop, start), flags


@gluon.jit
def index_entries(call: ForwardCall, place: Place, at: gl.tensor) -> gl.tensor:
    """Those at these places in the list of the tile's one query."""
    row = list_row(call.indices.entries, place.sequence, place.head // call.batch.group, place.top, call.indices.rows)
    return gl.load(row + at * call.indices.entries.column, mask=at < call.indices.room, other=-1)


@gluon.jit
def indexed_keys(call: ForwardCall, place: Place, step: gl.tensor, offsets: gl.tensor) -> tuple:
    """A step's keys, and which of them the query sees."""
    keys = index_entries(call, place, step * call.KEYS + offsets)
    return keys.to(gl.int32), is_seen(place, keys)


@gluon.jit
def is_seen(place: Place, keys: gl.tensor) -> gl.tensor:
    """By the tile's first query."""
    low = gl.maximum(place.sequence.key_start, place.top + place.sequence.behind)
    return (keys >= low) & (keys < gl.minimum(place.sequence.key_end, place.top + place.sequence.ahead + 1))
