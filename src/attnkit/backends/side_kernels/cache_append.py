"""Writes new keys and values to a cache, and rotates those keys and the queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.e4m3 import is_native, to_e4m3
from attnkit.backends.common.faults import CACHE_ROW, PAGE, passed, sequence_verdict, verdict
from attnkit.backends.common.pages import Pages, is_padding, locate, pages_of
from attnkit.backends.common.schedule import Schedule, plane_by_plane, query_work
from attnkit.backends.common.scores import descale
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, clamp, open_sequence, query_origin
from attnkit.backends.common.strided import Strided, broadcast, by_row, load_rows, plane, store_rows, strided
from attnkit.problem import NewKV, Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, most, next_power_of_2
from attnkit.runtime.view import View

ROWS = tl.constexpr(8)
"""A program takes this many of one sequence's (token, head) pairs. In a packed batch they are of one token."""


class Move(NamedTuple):
    source: Strided  # (B, heads, new, width)
    target: Strided
    descale: Strided | None
    WIDTH: tl.constexpr


class Rotary(NamedTuple):
    cos: Strided  # (positions, pairs)
    sin: Strided
    positions: int
    pairs: int
    query_step: int
    """1 if each query has its own position, and 0 if all stand at the first new key."""
    INTERLEAVED: tl.constexpr


def append(plan: Plan, problem: Problem, new: NewKV[View], interleaved: bool) -> View:
    """Returns the queries to attend with."""
    inputs, k, v, cos, sin = problem.inputs, new.new_k, new.new_v, new.rotary_cos, new.rotary_sin
    assert k is not None

    def move(source: View, target: View, factors: View | None) -> Move:
        width = next_power_of_2(source.shape[-1])
        ends = (strided(view, view.shape[:1], width) for view in (source, target))
        return Move(*ends, broadcast(factors, problem.batch_shape), tl.constexpr(width))

    q, rotary, rows = inputs.q, None, (1 if problem.packed else k.shape[-2]) * problem.kv_heads
    if cos and sin:
        tables = (by_row(table.widen(3), ()) for table in (cos, sin))
        rotary = Rotary(*tables, *cos.shape, int(problem.windowed), tl.constexpr(interleaved))
        q, rows = plan.empty(q.shape, q.dtype), most(rows, (1 if problem.packed else problem.queries) * problem.heads)
    moves = (
        rotary and move(inputs.q, q, None),
        move(k, inputs.k, inputs.k_descale),
        v and move(v, inputs.v, inputs.v_descale),
    )
    tiles = cdiv(rows, ROWS.value)
    batch = batch_of(problem)._replace(left=None, right=None, key_start=None)
    if problem.heads == 0:  # A call that only appends.
        batch = batch._replace(heads=problem.kv_heads, group=1)
    schedule = plane_by_plane(problem, tiles, problem.queries, 1) if problem.packed else None
    arguments = (*moves, rotary, batch, pages_of(problem), tiles, schedule, is_native(problem.machine))
    launch(plan, _append, schedule.total if schedule else problem.batch * tiles, *arguments, tl.constexpr(v is None))
    return q


@triton.jit
def _append(
    q: Move,
    k: Move,
    v: Move,
    rotary: Rotary,
    batch: Batch,
    pages: Pages,
    tiles: tl.tensor,
    schedule: Schedule,
    NATIVE: tl.constexpr,
    ONLY_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    if batch.query_edges is None:
        sequence = open_sequence(batch, tl.program_id(0) // tiles)
        first, pair = 0, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
        queries, new = batch.queries, batch.appended
    else:
        work = query_work(schedule, batch, tl.program_id(0), 1)
        sequence = open_sequence(batch, work.sequence)
        if (work.tile >= sequence.queries) | (work.sequence == batch.size):
            return
        first, pair = work.tile, work.head * ROWS + tl.arange(0, ROWS)[:, None]
        queries, new = first + 1, first + 1
    length = clamp(tl.load(plane(batch.key_end, sequence.batch, 0)), -batch.appended, batch.keys)
    if rotary is not None:
        token, head = first + pair // batch.heads, pair % batch.heads
        x = _read(q, rotary, sequence, head, token, length + token * rotary.query_step, token < queries)
        _write(q, sequence, sequence.batch, head, sequence.query_begin + token, token < queries, x, NATIVE)

    kv_heads = batch.heads // batch.group
    token, head = first + pair // kv_heads, pair % kv_heads
    at = length + token
    live = (token < new) & passed(sequence_verdict(batch, sequence))
    page, row = sequence.batch, at
    if pages is not None:
        page, row = locate(pages, sequence, at, live)
        live &= ~is_padding(pages, batch, sequence)
        is_wrong = live & ((page < 0) | (page >= pages.count))
        verdict(batch.note, tl.max(is_wrong.to(tl.int32)) != 0, CACHE_ROW if pages.SIZE == 0 else PAGE, sequence.batch)
        live &= ~is_wrong
    _write(k, sequence, page, head, row, live, _read(k, rotary, sequence, head, token, at, live), NATIVE)
    if not ONLY_KEYS:
        _write(v, sequence, page, head, row, live, _read(v, None, sequence, head, token, at, live), NATIVE)


@triton.jit
def _read(
    move: Move, rotary: Rotary, sequence: Sequence, head: tl.tensor, token: tl.tensor, at: tl.tensor, live: tl.tensor
) -> tl.tensor:
    origin, columns = query_origin(move.source, sequence, head), tl.arange(0, move.WIDTH)[None, :]
    x = load_rows(move.source, origin, token, columns, live)
    if rotary is not None:
        if rotary.INTERLEAVED:
            second, angle, partner = columns % 2 != 0, columns // 2, columns ^ 1
        else:
            second, angle = columns >= rotary.pairs, columns % rotary.pairs
            partner = tl.where(second, angle, angle + rotary.pairs)
        turned, at = live & (columns < 2 * rotary.pairs), clamp(at, 0, rotary.positions - 1)
        other = tl.load(origin + token * move.source.row + partner * move.source.column, mask=turned, other=0.0)
        cos, sin = _angles(rotary.cos, at, angle, turned, 1.0), _angles(rotary.sin, at, angle, turned, 0.0)
        x = x.to(tl.float32) * cos + other.to(tl.float32) * tl.where(second, sin, -sin)
    return x


@triton.jit
def _angles(table: Strided, at: tl.tensor, angle: tl.tensor, turned: tl.tensor, STILL: tl.constexpr) -> tl.tensor:
    return tl.load(table.pointer + at * table.row + angle * table.column, mask=turned, other=STILL).to(tl.float32)


@triton.jit
def _write(
    move: Move,
    sequence: Sequence,
    page: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    x: tl.tensor,
    NATIVE: tl.constexpr,
) -> None:
    if move.target.pointer.dtype.element_ty == tl.uint8 and x.dtype != tl.uint8:
        x = x.to(tl.float32)
        x = to_e4m3(x / descale(move.descale, sequence, head) + x * 0, NATIVE)  # e4m3 has no infinity, so that is NaN.
    store_rows(move.target, plane(move.target, page, head), row, tl.arange(0, move.WIDTH)[None, :], live, x)
