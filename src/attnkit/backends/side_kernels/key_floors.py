"""Turns triangle attention's mask into *floors* to add to the scores, and serves the rows that it hides wholly."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.common.scores import FILL, Terms, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, bare_batch, key_origin, open_sequence
from attnkit.backends.common.softmax import Results, store_output
from attnkit.backends.common.strided import Strided, load_rows, plane, strided
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View

CHUNK = tl.constexpr(256)


class Floors(NamedTuple):
    added: View
    """(B, keys padded to whole tiles): 0 for a key that is kept, and else -inf."""
    ends: View
    """(B,): where each batch entry's kept keys end. 0 if there is none, and its results are stored already."""


def key_floors(plan: Plan, problem: Problem, results: Results, tile: int, width: int) -> Floors:
    """For a mask that varies only by batch entry and key. `width` covers v's columns."""
    padded = cdiv(problem.keys, tile) * tile
    floors = Floors(plan.empty((problem.batch, padded), torch.bfloat16), plan.empty((problem.batch,), torch.int32))
    terms, v = Terms(mask=terms_of(problem).mask), strided(problem.inputs.v, problem.batch_shape, width)
    arguments = (floors, padded, v, results, bare_batch(problem), terms, tl.constexpr(width))
    launch(plan, _make_floors, problem.batch, *arguments, num_warps=4)
    return floors


@triton.jit
def _make_floors(
    floors: Floors,
    padded: tl.tensor,
    v: Strided,
    results: Results,
    batch: Batch,
    terms: Terms,
    DV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    sequence, ends = open_sequence(batch, tl.program_id(0)), tl.zeros([CHUNK], tl.int32)
    for first in range(0, padded, CHUNK):
        keys = first + tl.arange(0, CHUNK)
        kept = keys < batch.keys
        if terms.mask is not None:
            kept = tl.load(plane(terms.mask, sequence.batch, 0) + keys * terms.mask.column, mask=kept, other=0) != 0
        at = floors.added + sequence.batch.to(tl.int64) * padded + keys
        tl.store(at, tl.where(kept, 0.0, float("-inf")), mask=keys < padded)
        ends = tl.where(kept, keys + 1, ends)
    end = tl.max(ends, 0)
    tl.store(floors.ends + sequence.batch, end)
    if end == 0:
        for head in range(batch.heads):
            _store_mean(v, results, terms, sequence, tl.cast(head, tl.int32), head // batch.group, DV)


@triton.jit
def _store_mean(
    v: Strided,
    results: Results,
    terms: Terms,
    sequence: Sequence,
    head: tl.tensor,
    kv_head: tl.tensor,
    DV: tl.constexpr,
) -> None:
    """Every score is `FILL`."""
    rows, columns, total = tl.arange(0, CHUNK), tl.arange(0, DV)[None, :], tl.zeros([CHUNK, DV], tl.float32)
    for first in range(0, sequence.keys, CHUNK):
        keys = first + rows[:, None]
        total += load_rows(v, key_origin(v, sequence, kv_head), keys, columns, keys < sequence.keys).to(tl.float32)
    total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), [CHUNK, DV])
    row_max, row_sum = tl.full([CHUNK], FILL, tl.float32), tl.full([CHUNK], sequence.keys, tl.float32)
    for first in range(0, sequence.queries, CHUNK):
        store_output(total, row_max, row_sum, row_sum, terms, results, sequence, head, kv_head, first + rows)
