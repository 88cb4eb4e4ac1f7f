"""Forward mode in one pass, which gives the output and its tangent. A name that ends in _t is a tangent.

    lse_t = sum(p s_t)        out_t = (p s_t) v + p v_t - lse_t out

The online softmax so has a second accumulator, and more sums for each row. In out_t, lse_t is that of the rounded
weights which went into the products. An offset that the values share then cancels exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.dropout import keep_scale
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.scores import Chain, Terms, terms_of, through_mask
from attnkit.backends.common.sequences import Batch, Sequence, query_origin
from attnkit.backends.common.softmax import Results, results_of, softmax_epilogue
from attnkit.backends.common.strided import Strided, broadcast, by_row, plane, strided
from attnkit.problem import Outputs, Problem, Tangents
from attnkit.runtime.view import View


class DualResults(NamedTuple):
    results: Results
    out_t: Strided
    lse_t: Strided
    sinks_t: Strided | None
    sinks: Terms
    """The terms without dropout, which does not count in a row's sums."""


def dual_results(
    problem: Problem, along: Tangents[View], outputs: Outputs[View], tangents: Outputs[View], width: int
) -> DualResults:
    shape, terms = problem.batch_shape, terms_of(problem)
    return DualResults(
        results_of(problem, outputs, lambda view: strided(view, shape, width)),
        strided(tangents.out, shape, width),
        by_row(tangents.lse, shape),
        broadcast(along.sinks, shape),
        Terms(sinks=terms.sinks, FOLDED=terms.FOLDED),
    )


@triton.jit
def where_it_counts(x: tl.tensor, p: tl.tensor, terms: Terms, chain: Chain) -> tl.tensor:
    """A filled score is a constant, and a hidden one's derivatives may be NaN."""
    return through_mask(tl.where(p == 0, 0.0, x), terms, chain)


@triton.jit
def dual_epilogue(
    row_max: tl.tensor,
    sums: tl.tuple,
    batch: Batch,
    terms: Terms,
    y: DualResults,
    sequence: Sequence,
    heads: tl.tensor,
    rows: tl.tensor,
) -> tuple:
    """Stores the LSE and its tangent. Returns each row's factor for both accumulators, and its lse_t for `out_t`.

    `sums` are those of the weights, of the weights times s_t, and of both again as they were rounded.
    """
    row_sum, sum_t, rounded, rounded_t = sums
    row_sum *= sequence_verdict(batch, sequence)
    factor = softmax_epilogue(row_max, row_sum, rounded, y.sinks, y.results, sequence, heads, rows)
    sink_share = 0.0
    if y.sinks_t is not None:
        sink_t = tl.load(plane(y.sinks_t, sequence.batch, heads)).to(tl.float32)
        sink_share = tl.where(sequence.real, (1 - row_sum * factor) * sink_t, 0.0)
    at = query_origin(y.lse_t, sequence, heads) + rows * y.lse_t.row
    tl.store(at, sum_t * factor + sink_share, mask=rows < sequence.queries)
    return factor * keep_scale(terms.dropout), (rounded_t * factor + sink_share) / (1 + (rounded - row_sum) * factor)
