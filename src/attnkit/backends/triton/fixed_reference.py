"""The portable forward's clear steps without a running maximum, as in `hopper/forward_loop.py`.

Each row's reference is its maximum in the first clear tile, which holds a sink at the first key. If a sum overflows,
the result is dropped, and the forward takes those steps as it does the edges.
"""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList, Walk, tile_of
from attnkit.backends.common.fixed_splits import no_keys_yet
from attnkit.backends.common.pages import Pages
from attnkit.backends.common.positions import Axis, Positions, across
from attnkit.backends.common.scores import Head, Terms, scores_of
from attnkit.backends.common.sequences import Batch
from attnkit.backends.common.softmax import in_powers, sum_as_rounded
from attnkit.backends.triton.operands import Config, Operands, load_keys
from attnkit.problem import BLOCKS, PAGES, PLAIN, RANGES, Problem

KNOWN = PLAIN | RANGES | BLOCKS | PAGES | {"sinks", "softcap"}
"""With these, each row sees all of a clear tile."""
LARGEST_SUM = tl.constexpr(2.0**64)
"""The edges may raise the maximum until the decay underflows. Under this, what that loses is negligible."""


def can_fix_reference(problem: Problem) -> bool:
    """fp16 has too little range, and wider heads hide the softmax. Triton 3.6 cannot compile it for tensor memory."""
    suits = problem.inputs.q.dtype == problem.inputs.k.dtype == torch.bfloat16 and not problem.machine.has_tensor_memory
    return suits and problem.features <= KNOWN and max(problem.dim, problem.v_dim) <= 128


@triton.jit
def clear_steps(
    x: Operands,
    q: tl.tensor,
    queries: Axis,
    batch: Batch,
    terms: Terms,
    head: Head,
    listed: TileList,
    pages: Pages,
    walk: Walk,
    row: tl.tensor,
    config: Config,
    TRACKED: tl.constexpr,
) -> tuple:
    """The running softmax after them, and the walk whose edges are left to do."""
    sequence, kv_head, offsets = head.sequence, head.index // batch.group, tl.arange(0, config.KEYS)
    out, reference, _, rounded = no_keys_yet(config.QUERIES, config.DV)
    sums, peaks = tl.zeros([config.QUERIES, 4], tl.float32), tl.zeros([config.QUERIES, 4], tl.int32)
    for step in range(walk.clear_first, walk.clear_last):
        key = tile_of(listed, sequence, head.index, row, tl.cast(step, tl.int32), config.KEYS)[0] * config.KEYS
        k = load_keys(x.k, pages, sequence, kv_head, key, offsets, config.D, False)
        s = scores_of(tl.dot(q, k.T), batch, terms, head, Positions(queries, across(key, offsets)), False)[0]
        if step == walk.clear_first:
            reference = in_powers(tl.max(s, 1), terms)
        weights = tl.exp2(in_powers(s, terms) - reference[:, None])
        sums += tl.sum(_by_thread(weights), 2)
        if TRACKED:
            rounded += sum_as_rounded(weights, q.dtype)
        peaks = tl.maximum(peaks, tl.max(_by_thread(weights).to(tl.int32, bitcast=True), 2))
        v = load_keys(x.v, pages, sequence, kv_head, key, offsets, config.DV, False)
        out = tl.dot(weights.to(q.dtype), v, out)

    # The largest weights were rounded on their way into p . v, so the output's divisor must have the same rounding.
    row_sum, peak = tl.sum(sums, 1), peaks.to(tl.float32, bitcast=True)
    rounding = tl.sum(peak.to(q.dtype).to(tl.float32) - peak, 1)
    factor = tl.where(row_sum == 0, 1.0, row_sum / (row_sum + rounding))
    out, rounded = out * factor[:, None], rounded * factor
    is_sound = (row_sum < LARGEST_SUM) & (tl.sum(tl.abs(out), 1) < float("inf"))
    if tl.min(is_sound.to(tl.int32), 0) == 0:
        out, reference, row_sum, rounded = no_keys_yet(config.QUERIES, config.DV)
        walk = Walk(walk.first, walk.last, walk.last, walk.last)
    return (out, reference, row_sum, rounded), walk


@triton.jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    """[M, N] as [M, 4, N / 4]. On NVIDIA's tensor cores a thread then holds all of the last axis."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    return x.reshape(M, N // 8, 4, 2).permute(0, 2, 1, 3).reshape(M, 4, N // 4)
