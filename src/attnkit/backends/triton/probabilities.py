"""Writes out the probabilities that a forward used, for inspection."""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.partial_tiles import PartialTiles, only_kept, partial_tiles_of
from attnkit.backends.common.positions import Positions, across, down
from attnkit.backends.common.scores import LOG2E, Terms, open_head, scores_of, survivors, terms_of
from attnkit.backends.common.sequences import Batch, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.common.softmax import recompute_p, row_shift, shift_of
from attnkit.backends.common.strided import Strided, by_row
from attnkit.backends.side_kernels.quantise import rounded
from attnkit.backends.triton.loop_parts import Sparse, repeated, sparse_of
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    config_of,
    like_queries,
    load_tile,
    operands_of,
    widen_queries,
    with_tail,
)
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.problem import Outputs, Problem
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View


def probabilities(plan: Plan, problem: Problem, outputs: Outputs[View], probs: View) -> None:
    assert probs.dtype == torch.float32
    problem = rounded(plan, problem)
    tiles = choose_tiles(problem, "dbias")
    rows, columns = probs.shape[-2:]
    programs = problem.batch * problem.heads * cdiv(rows, tiles.owned) * cdiv(columns, tiles.streamed)
    lse, lse_rest = (by_row(view, problem.batch_shape) for view in (outputs.lse, outputs.lse_rest))
    arguments = (operands_of(problem), lse, lse_rest, batch_of(problem), terms_of(problem), sparse_of(problem))
    rest = (partial_tiles_of(problem), probs, rows, columns, config_of(problem, tiles.owned, tiles.streamed))
    launch(plan, portable_probabilities, programs, *arguments, *rest, num_warps=tiles.warps)


@triton.jit
def portable_probabilities(
    x: Operands,
    lse: Strided,
    lse_rest: Strided,
    batch: Batch,
    terms: Terms,
    sparse: Sparse,
    partial: PartialTiles,
    probs: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    config: Config,
) -> None:
    row_tiles, key_tiles = tl.cdiv(rows, config.QUERIES), tl.cdiv(columns, config.KEYS)
    key = tl.program_id(0) % key_tiles * config.KEYS
    row = tl.program_id(0) // key_tiles % row_tiles * config.QUERIES
    plane = tl.program_id(0) // key_tiles // row_tiles
    sequence, head = open_sequence(batch, plane // batch.heads), plane % batch.heads
    positions = Positions(down(row, tl.arange(0, config.QUERIES)), across(key, tl.arange(0, config.KEYS)))
    live = positions.query.at < sequence.queries

    q = load_tile(x.q, query_origin(x.q, sequence, head), row, 0, sequence.queries, config.QUERIES, config.D, True)
    keys = key_origin(x.k, sequence, head // batch.group)
    k = load_tile(x.k, keys, key, sequence.key_start, sequence.key_end, config.KEYS, config.D, True)
    q, gain = widen_queries(q, x, terms, sequence, head, head // batch.group, config)
    products = tl.dot(q, like_queries(k, q, config).T, input_precision=config.PRECISION) * gain
    offsets = tl.arange(0, config.KEYS)
    products = with_tail(products, x, terms, sequence, head, head // batch.group, row, key, offsets, config)
    own = open_head(terms, sequence, head)
    s = scores_of(products, batch, terms, own, positions, True)[0]
    if partial.rows is not None:
        s = only_kept(s, partial, sequence, head, positions, row, key, True)
    own_lse = tl.load(query_origin(lse, sequence, head) + positions.query.at * lse.row, mask=live, other=0.0)
    if terms.shifts is not None:
        own_lse -= row_shift(terms, sequence, head, positions.query.at)
    rest = 0.0
    if lse_rest is not None:
        rest = tl.load(query_origin(lse_rest, sequence, head) + positions.query.at * lse_rest.row, mask=live, other=0.0)
    times = repeated(tl.full(positions.key.at.shape, 1.0, tl.float32), sparse, sequence, head, row, positions)
    p, listed = recompute_p(s, shift_of(own_lse, terms), rest * LOG2E, terms) * times, times > 0
    if terms.dropout is not None:
        p = tl.where(survivors(terms, own, positions), p, p * -1.0)
    p = tl.where(live & (s != float("-inf")) & listed, p, 0.0)
    p *= sequence_verdict(batch, sequence)
    at = (plane.to(tl.int64) * rows + positions.query.at) * columns + positions.key.at
    tl.store(probs + at, p, mask=(positions.query.at < rows) & (positions.key.at < columns))
