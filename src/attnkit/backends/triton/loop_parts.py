"""The portable kernels take a walk in parts, each with a loop of its own, so that no loop tests for an edge."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit import problem as problems
from attnkit.backends.common.block_ranges import PARTIAL, TileList, Walk, key_walk, list_row, tile_of
from attnkit.backends.common.faults import LIST, verdict
from attnkit.backends.common.partial_tiles import PartialTiles, only_kept
from attnkit.backends.common.positions import Axis, Positions, across, unsplit
from attnkit.backends.common.sequences import Batch, Sequence, clamp
from attnkit.backends.common.strided import Strided, by_row
from attnkit.problem import Problem

CLEAR, EDGES, WHOLE, RUNS, COLUMNS, INDICES = (tl.constexpr(at) for at in range(6))
"""The parts: steps that hide nothing; the others; both together; a pattern's two lists; and a query's own keys."""

RUN = tl.constexpr(problems.RUN)


class Entries(NamedTuple):
    """A pattern's runs, or its columns."""

    count: Strided  # (..., H, NQ, 1)
    entries: Strided  # (..., H, NQ, room)
    room: int


class Sparse(NamedTuple):
    """A pattern, as it was given. It has a map, runs or indices, and a dense call has none of them.

    A kernel asks about its members, because Triton 3.6 cannot compile `is None` of a tuple that holds a None.
    """

    block_map: Strided | None = None
    runs: Entries | None = None
    columns: Entries | None = None
    rows: int | None = None
    BLOCK_Q: tl.constexpr = None
    BLOCK_K: tl.constexpr = None
    indices: Strided | None = None  # (..., Hk, Sq, room)
    room: int | None = None
    group: int | None = None


def lists_of(problem: Problem) -> Sparse:
    """For the kernels that walk a block map by its `TileList`."""
    return sparse_of(problem) if problem.gathers else Sparse()


def sparse_of(problem: Problem) -> Sparse:
    inputs, shape = problem.inputs, problem.batch_shape
    if indices := inputs.key_indices:
        rows, room = indices.shape[-2:]
        return Sparse(
            rows=rows, BLOCK_Q=tl.constexpr(1), indices=by_row(indices, shape), room=room, group=problem.group
        )
    if (model := inputs.block_map or inputs.run_count) is None:
        return Sparse()
    runs, columns = (
        entries and Entries(by_row(count, shape), by_row(entries, shape), entries.shape[-1])
        for count, entries in ((inputs.run_count, inputs.run_offset), (inputs.column_count, inputs.column_index))
    )
    sizes = map(tl.constexpr, (problem.options.block_q, problem.options.block_k))
    return Sparse(by_row(inputs.block_map, shape), runs, columns, model.shape[-2], *sizes)


def parts_of(problem: Problem) -> tuple[tl.constexpr, tl.constexpr]:
    """As a range."""
    if problem.inputs.key_indices:
        return INDICES, tl.constexpr(INDICES.value + 1)
    if problem.inputs.run_count is None:
        return CLEAR, WHOLE
    return RUNS, tl.constexpr(COLUMNS.value + (problem.inputs.column_count is not None))


@triton.jit
def walk_of(
    listed: TileList,
    sparse: Sparse,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    KEYS: tl.constexpr,
) -> Walk:
    """`key_walk`, or the steps through a query's indices."""
    if sparse.indices is None:
        walk = key_walk(listed, sequence, head, row, rows, KEYS)
    else:
        walk = Walk(row * 0, row * 0, row * 0, tl.where(sequence.real, tl.cdiv(sparse.room, KEYS), 0))
    return walk


@triton.jit
def walk_length(walk: Walk, PART: tl.constexpr) -> tl.tensor:
    clear, whole = walk.clear_last - walk.clear_first, walk.last - walk.first
    return clear if PART == CLEAR else whole if PART >= WHOLE else whole - clear


@triton.jit
def walk_step(walk: Walk, index: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    step = (walk.clear_first if PART == CLEAR else walk.first) + index
    if PART == EDGES:
        step += tl.where(step < walk.clear_first, 0, walk.clear_last - walk.clear_first)
    return step


@triton.jit
def _own(x: Strided, sparse: Sparse, sequence: Sequence, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return list_row(x, sequence, head, row // sparse.BLOCK_Q, sparse.rows)


@triton.jit
def _open(listed: Entries, sparse: Sparse, sequence: Sequence, head: tl.tensor, row: tl.tensor) -> tuple:
    """The number of live entries, and a pointer to the first."""
    count = clamp(tl.load(_own(listed.count, sparse, sequence, head, row)), 0, listed.room)
    return count, _own(listed.entries, sparse, sequence, head, row)


@triton.jit
def _indices(sparse: Sparse, sequence: Sequence, head: tl.tensor, row: tl.tensor, at: tl.tensor) -> tl.tensor:
    entries = _own(sparse.indices, sparse, sequence, head // sparse.group, row)
    return tl.load(entries + at * sparse.indices.column, mask=at < sparse.room, other=-1)


@triton.jit
def _position(entry: tl.tensor, sequence: Sequence) -> tl.tensor:
    """An entry out of range becomes the end of the keys, where all is hidden."""
    return tl.where(entry < 0, sequence.keys, tl.minimum(entry, sequence.keys)).to(tl.int32)


@triton.jit
def list_verdict(sparse: Sparse, batch: Batch, sequence: Sequence, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """On the lists of the block that holds `row`."""
    found, keys = 1.0, batch.keys if batch.score_columns is None else batch.score_columns
    if sparse.indices is not None:
        wrong = tl.zeros([256], tl.int32)
        for first in range(0, sparse.room, 256):
            entry = _indices(sparse, sequence, head, row, first + tl.arange(0, 256))
            wrong |= ((entry < -1) | (entry >= keys)).to(tl.int32)
        found = verdict(batch.note, (tl.max(wrong, 0) != 0) & sequence.real, LIST, sequence.batch)
    if sparse.runs is not None:
        is_wrong = _is_wrong(sparse.runs, sparse, sequence, head, row, keys)
        if sparse.columns is not None:
            is_wrong |= _is_wrong(sparse.columns, sparse, sequence, head, row, keys)
        found = verdict(batch.note, is_wrong & sequence.real, LIST, sequence.batch)
    return found


@triton.jit
def _is_wrong(
    listed: Entries, sparse: Sparse, sequence: Sequence, head: tl.tensor, row: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    count, entries = _open(listed, sparse, sequence, head, row)
    wrong = tl.zeros([256], tl.int32)
    for first in range(0, count, 256):
        at = first + tl.arange(0, 256)
        entry = tl.load(entries + at * listed.entries.column, mask=at < count, other=0)
        wrong |= ((entry < 0) | (entry >= keys)).to(tl.int32)
    return (tl.max(wrong, 0) != 0) | (count != tl.load(_own(listed.count, sparse, sequence, head, row)))


@triton.jit
def part_length(
    walk: Walk,
    sparse: Sparse,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    PART: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    if PART == RUNS:
        steps = _open(sparse.runs, sparse, sequence, head, row)[0] * (RUN // KEYS)
    elif PART == COLUMNS:
        steps = tl.cdiv(_open(sparse.columns, sparse, sequence, head, row)[0], KEYS)
    else:
        steps = walk_length(walk, PART)
    return steps


@triton.jit
def part_keys(
    walk: Walk,
    listed: TileList,
    sparse: Sparse,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    PART: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple:
    """A step's keys, as a position and the offsets from it, and its flags."""
    flags = 0
    index, offsets = tl.cast(index, tl.int32), tl.arange(0, KEYS)  # The interpreter counts loops in Python ints.
    if PART == RUNS:
        entry = _open(sparse.runs, sparse, sequence, head, row)[1] + index // (RUN // KEYS) * sparse.runs.entries.column
        first = _position(tl.load(entry), sequence) + index % (RUN // KEYS) * KEYS
    elif PART == COLUMNS:
        count, entries = _open(sparse.columns, sparse, sequence, head, row)
        at = index * KEYS + offsets
        found = tl.load(entries + at * sparse.columns.entries.column, mask=at < count, other=-1)
        first, offsets = 0, _position(found, sequence)
    elif PART == INDICES:
        found = _indices(sparse, sequence, head, row, walk_step(walk, index, PART) * KEYS + offsets)
        first, offsets = 0, _position(found, sequence)
    else:
        tile, flags = tile_of(listed, sequence, head, row, walk_step(walk, index, PART), KEYS)
        first = tile * KEYS
    return first, offsets, flags


@triton.jit
def kept_if_partial(
    s: tl.tensor,
    flags: tl.tensor,
    partial: PartialTiles,
    sequence: Sequence,
    head: tl.tensor,
    positions: Positions,
    row: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    """The branch spares full tiles. It also hides the loop over ranges, around which Triton would not pipeline."""
    if partial.rows is not None:
        if flags & PARTIAL != 0:
            s = only_kept(s, partial, sequence, head, positions, row, key, True)
    return s


@triton.jit
def key_axis(first: tl.tensor, offsets: tl.tensor, PART: tl.constexpr) -> Axis:
    return across(first, offsets) if PART < RUNS else unsplit(across(first, offsets))


@triton.jit
def repeated(
    p: tl.tensor, sparse: Sparse, sequence: Sequence, head: tl.tensor, row: tl.tensor, positions: Positions
) -> tl.tensor:
    """For a kernel that does not walk the pattern: each probability, times how often its key is listed."""
    if sparse.rows is not None:
        keys = positions.key.at
        times = keys * 0
        if sparse.indices is not None:
            times += positions.query.at * 0
            entries = _own(sparse.indices, sparse, sequence, head // sparse.group, positions.query.at)
            for at in range(sparse.room):
                times += (tl.load(entries + at * sparse.indices.column) == keys).to(tl.int32)
        if sparse.block_map is not None:
            blocks = _own(sparse.block_map, sparse, sequence, head, row) + keys // sparse.BLOCK_K
            times += tl.load(blocks, mask=keys < sequence.key_end, other=0)
        if sparse.runs is not None:
            times += _times(sparse.runs, sparse, sequence, head, row, keys, RUN)
        if sparse.columns is not None:
            times += _times(sparse.columns, sparse, sequence, head, row, keys, 1)
        p = tl.where(times > 0, p * times, 0.0)
    return p


@triton.jit
def _times(
    listed: Entries,
    sparse: Sparse,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    keys: tl.tensor,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    count, entries = _open(listed, sparse, sequence, head, row)
    times = keys * 0
    for first in range(0, count, 32):
        at = first + tl.arange(0, 32)[:, None]
        start = _position(tl.load(entries + at * listed.entries.column, mask=at < count, other=-1), sequence)
        times += tl.sum(((start <= keys) & (keys < start + LENGTH)).to(tl.int32), 0, keep_dims=True)
    return times
