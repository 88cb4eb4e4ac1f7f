"""The backward's first pass: what each query's row needs from the forward, padded to whole tiles.

The padding has a shift of +inf, so its probabilities are 0 and the main kernels need no mask for it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.centring import find_centre, is_centred, is_corrected
from attnkit.backends.common.coarse_tiles import Suspects, is_coarse, suspects_of
from attnkit.backends.common.out_rest import exact_out, rest_shift
from attnkit.backends.common.schedule import Schedule, plane_block, plane_by_plane, plane_count, plane_tiles, query_work
from attnkit.backends.common.scores import LOG2E, Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, bare_batch, batch_of, open_sequence, query_origin
from attnkit.backends.common.softmax import shift_of, sink_of
from attnkit.backends.common.strided import Strided, by_row, load_rows, strided
from attnkit.problem import Problem, Saved
from attnkit.runtime.compiler import Long, Multiple
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv, next_power_of_2
from attnkit.runtime.view import View

SHIFT, DELTA, REST = (tl.constexpr(at) for at in range(3))
"""The fields. DELTA holds delta - dlse, and REST is there only if the forward kept an `lse_rest`."""


class RowStats(NamedTuple):
    """An fp32 buffer shaped (fields, planes, tiles, BLOCK)."""

    pointer: tl.tensor
    stride: Multiple
    """Between fields."""
    excess: tl.tensor | None
    """Shaped like a field, for `centring.py`. A row's starts at minus its known sum."""
    offsets: tl.tensor | None
    """Shaped like a field too. It starts with a value for each tile, of which a head's first says whether the head has
    a centre. Then come the `coarse_flags`. The fields after it hold the centres, BLOCK channels to a field."""
    BLOCK: tl.constexpr
    FIELDS: tl.constexpr
    CENTRED: tl.constexpr


def prepare_rows(
    plan: Plan, problem: Problem, saved: Saved[View], delta: View, block: int, clear: tuple[View, ...] = ()
) -> RowStats:
    """Also zeros the contiguous buffers in `clear`, each shaped (planes * tiles, at most 4)."""
    fields, tiles = 2 if saved.lse_rest is None else 3, plane_tiles(problem, problem.queries, block)
    corrected, centred, shape = is_corrected(problem), is_centred(problem), problem.batch_shape
    width, key_width = max(next_power_of_2(problem.v_dim), 16), next_power_of_2(problem.dim)
    more = 2 * corrected + cdiv(key_width, block) * centred
    buffer = plan.empty((fields + more, plane_count(problem, problem.heads), tiles, block), torch.float32)
    excess, offsets = (buffer.select(fields + at) if corrected else None for at in range(2))
    constants = map(tl.constexpr, (block, fields, centred))
    stats = RowStats(buffer, Multiple(Long(buffer.strides[0]), block), excess, offsets, *constants)
    given = Saved(
        dout=strided(saved.dout, shape, width),
        out=strided(saved.out, shape, width),
        dlse=by_row(saved.dlse, shape),
        lse=by_row(saved.lse, shape),
        lse_rest=by_row(saved.lse_rest, shape),
        out_rest=saved.out_rest and _in_halves(strided(saved.out_rest, shape, width)),
        out_gain=by_row(saved.out_gain, shape),
    )
    schedule, terms = plane_by_plane(problem, problem.heads, problem.queries, block), terms_of(problem)
    terms = Terms(terms.scale, sinks=terms.sinks if corrected else None, FOLDED=terms.FOLDED)  # For fewer variants.
    batch, whole = bare_batch(problem), batch_of(problem)
    batch = batch._replace(key_start=whole.key_start, key_end=whole.key_end) if corrected else batch
    cleared = tuple((view, tl.constexpr(view.shape[1])) for view in clear)
    k = strided(problem.inputs.k, shape, key_width) if centred else None
    suspects = suspects_of(problem, saved) if corrected else None
    arguments = (given, k, by_row(delta, shape), stats, cleared, batch, terms, schedule, suspects)
    sizes = map(tl.constexpr, (width, key_width * centred))
    is_tuned = problem.machine.kind == "cuda" and corrected and block == 64
    options = {"maxnreg": min(max(width, 72), 168)} if is_tuned else {}  # For 7, 4 or 3 programs on an SM.
    launch(plan, _prepare_rows, schedule.total, *arguments, *sizes, rest_shift(saved.out.dtype), num_warps=4, **options)
    return stats


def _in_halves(x: Strided) -> Strided:
    """With vectors of 16 bytes, a thread would take 32 of the output, in two loads that half use their sectors."""
    return x._replace(row=Multiple(x.row.value, min(x.row.factor, 8)))


@triton.jit
def stats_tile(stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """The number, within a field, of the sequence's first tile."""
    return plane_block(batch.query_edges, batch.size, batch.queries, sequence, batch.heads, head, stats.BLOCK)


@triton.jit
def stats_origin(stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return stats.pointer + stats_tile(stats, batch, sequence, head).to(tl.int64) * stats.BLOCK


@triton.jit
def load_stats(stats: RowStats, at: tl.tensor) -> tuple:
    """(shift, delta, rest) for the rows at these addresses in the first field. Without its field, rest is 0."""
    rest = tl.load(at + REST * stats.stride) if stats.FIELDS > REST else 0.0
    return tl.load(at + SHIFT * stats.stride), tl.load(at + DELTA * stats.stride), rest


@triton.jit
def excess_origin(stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return stats.excess + stats_tile(stats, batch, sequence, head).to(tl.int64) * stats.BLOCK


@triton.jit
def has_offset(stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """Kernels that would pay much for the excess sum it only where it matters."""
    return tl.load(stats.offsets + stats_tile(stats, batch, sequence, head), mask=sequence.queries > 0, other=0.0) != 0


@triton.jit
def _centre_at(stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor, columns: tl.tensor) -> tl.tensor:
    tile = stats_tile(stats, batch, sequence, head).to(tl.int64) * stats.BLOCK
    return stats.offsets + tile + ((1 + columns // stats.BLOCK) * stats.stride + columns % stats.BLOCK)


@triton.jit
def key_centre(
    stats: RowStats, batch: Batch, sequence: Sequence, head: tl.tensor, columns: tl.tensor, dq: Strided
) -> tl.tensor:
    """These channels of a query head's centre, or 0 if it has none."""
    return tl.load(_centre_at(stats, batch, sequence, head, columns), mask=columns < dq.width, other=0.0)


@triton.jit
def coarse_flags(stats: RowStats, schedule: Schedule) -> tl.tensor:
    """For each of this pass's programs: whether `coarse_tiles.py` finds its tile."""
    return stats.offsets + schedule.total


@triton.jit
def _load(x: Strided, sequence: Sequence, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    at = query_origin(x, sequence, head) + rows * x.row
    return tl.load(at, mask=rows < sequence.queries, other=0.0).to(tl.float32)


@triton.jit
def _load_tile(x: Strided, sequence: Sequence, head: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return load_rows(x, query_origin(x, sequence, head), rows[:, None], columns, rows[:, None] < sequence.queries)


@triton.jit
def _prepare_rows(
    saved: Saved,
    k: Strided,
    deltas: Strided,
    stats: RowStats,
    cleared: tl.tuple,
    batch: Batch,
    terms: Terms,
    schedule: Schedule,
    suspects: Suspects,
    WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    REST_SHIFT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    for index in tl.static_range(len(cleared)):
        own = cleared[index][0] + tl.program_id(0).to(tl.int64) * cleared[index][1]
        tl.store(own + tl.arange(0, 4), 0, mask=tl.arange(0, 4) < cleared[index][1])

    work = query_work(schedule, batch, tl.program_id(0), stats.BLOCK)
    sequence, kv_head = open_sequence(batch, work.sequence), work.head // batch.group
    if work.tile * stats.BLOCK >= sequence.queries:
        if stats.offsets is not None:
            tl.store(coarse_flags(stats, schedule) + tl.program_id(0), 0.0)
        return
    rows = work.tile * stats.BLOCK + tl.arange(0, stats.BLOCK)
    live, lse = rows < sequence.queries, _load(saved.lse, sequence, work.head, rows)
    gain = 1.0 if saved.out_gain is None else _load(saved.out_gain, sequence, work.head, rows)[:, None]
    CHUNK: tl.constexpr = min(WIDTH, 128)
    delta = tl.zeros([stats.BLOCK], tl.float32)
    for first in tl.static_range(0, WIDTH, CHUNK):
        columns = first + tl.arange(0, CHUNK)[None, :]
        out = _load_tile(saved.out, sequence, work.head, rows, columns)
        dout = _load_tile(saved.dout, sequence, work.head, rows, columns)
        out_rest = None if saved.out_rest is None else _load_tile(saved.out_rest, sequence, work.head, rows, columns)
        exact = exact_out(out.to(tl.float32), out_rest, gain, lse[:, None], REST_SHIFT)
        delta += tl.sum(exact * dout.to(tl.float32), 1)
    sink = sink_of(terms, sequence, work.head)
    if stats.offsets is not None:
        coarse = is_coarse(saved, suspects, batch, sequence, work.head, work.tile, sink, stats.BLOCK, WIDTH)
        tl.store(coarse_flags(stats, schedule) + tl.program_id(0), coarse.to(tl.float32))
    tl.store(query_origin(deltas, sequence, work.head) + rows * deltas.row, delta, mask=live)

    known = tl.zeros([stats.BLOCK], tl.float32)
    shift, rest = tl.where(live, shift_of(lse, terms), float("inf")), 0.0
    if saved.dlse is not None:
        known = _load(saved.dlse, sequence, work.head, rows)
        delta -= known
    at = stats_origin(stats, batch, sequence, work.head) + rows
    tl.store(at + SHIFT * stats.stride, shift)
    tl.store(at + DELTA * stats.stride, tl.where(shift == float("inf"), 0.0, delta))
    if saved.lse_rest is not None:
        rest = _load(saved.lse_rest, sequence, work.head, rows)
        tl.store(at + REST * stats.stride, rest * LOG2E)
    if terms.sinks is not None:  # With the sink's own ds, which is -p * delta, the row would sum to dlse.
        known += tl.exp(sink - lse - rest) * delta
    if stats.excess is not None:
        tl.store(excess_origin(stats, batch, sequence, work.head) + rows, tl.where(shift == float("inf"), 0.0, -known))
    if stats.CENTRED and work.tile == 0:
        centre, found = find_centre(k, sequence, kv_head, KEY_WIDTH)
        tl.store(_centre_at(stats, batch, sequence, work.head, tl.arange(0, KEY_WIDTH)[None, :]), centre)
        tl.store(stats.offsets + stats_tile(stats, batch, sequence, work.head), found.to(tl.float32))
