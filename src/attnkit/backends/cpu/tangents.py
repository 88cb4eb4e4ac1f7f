"""Forward mode and the Hessian's product, tile by tile. Their Triton kernels have the formulas."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cpu.loops import finished, never_empty, normalise, repeated, void_coarse_rows
from attnkit.backends.cpu.scores import Scorer, Scores, by_group, times
from attnkit.backends.cpu.tiling import Block, Tile, walk
from attnkit.problem import Inputs, Outputs, Problem, Saved, Tangents


class _Step(NamedTuple):
    """A tile. A name that ends in _t is a tangent."""

    tile: Tile
    scores: Scores
    p: Tensor
    keep: Tensor | float
    z_t: Tensor
    """Of scale * q . k."""
    s_t: Tensor


class _Rows:
    """A block of queries."""

    def __init__(self, scorer: Scorer, block: Block, along: Tangents[Tensor]) -> None:
        self.scorer, self.tiles, self.rows, self.along = scorer, list(block.tiles), block.rows, along
        self.dtype, self.q = scorer.q.dtype, scorer.q[..., block.rows, :]
        self.q_t = None if along.q is None else self.of(along.q).to(self.dtype)
        self.sink_logit = self.q.new_full((*self.q.shape[:-1], 1), -torch.inf)
        self.sink_t = torch.zeros_like(self.sink_logit)
        for own, given in ((self.sink_logit, scorer.inputs.sinks), (self.sink_t, along.sinks)):
            if given is not None:
                own.copy_(scorer.part.of_scores(given))

    def of(self, x: Tensor) -> Tensor:
        return self.scorer.part.of_queries(x)[..., self.rows, :]

    def keys_of(self, x: Tensor, tile: Tile) -> Tensor:
        return self.scorer.part.of_keys(x)[..., tile.columns, :].to(self.dtype)

    def step(self, tile: Tile, scores: Scores, p: Tensor) -> _Step:
        """`p` need not be normalised."""
        scorer, along, keep, z_t = self.scorer, self.along, self.scorer.keep_factors(tile), torch.zeros_like(p)
        if self.q_t is not None:
            z_t += times(self.q_t, scorer.k[..., tile.columns, :].mT)
        if along.k is not None:
            z_t += times(self.q, self.keys_of(along.k, tile).mT)
        z_t *= scorer.problem.scale
        s_t = z_t if scores.gain is None else z_t * scores.gain
        if along.bias is not None:
            s_t = s_t + scorer.part.of_scores(along.bias, tile.rows, tile.columns).to(self.dtype)
        return _Step(tile, scores, p, 1.0 if keep is None else keep, z_t, _where_it_counts(s_t, p, scores))

    def steps(self, saved: Saved[Tensor]) -> Iterator[tuple[_Step, Tensor, Tensor | float]]:
        """Each with dp and its tangent. `saved` holds these rows alone."""
        for tile in self.tiles:
            scores, v_t = self.scorer.scores(tile, with_gain=True, with_curvature=True), self.along.v
            step = self.step(tile, scores, repeated(normalise(scores.values, saved.lse, saved.lse_rest), tile))
            dp = times(saved.dout, self.scorer.v[..., tile.columns, :].mT) * step.keep
            yield step, dp, 0.0 if v_t is None else times(saved.dout, self.keys_of(v_t, tile).mT) * step.keep


def _where_it_counts(x: Tensor, p: Tensor, scores: Scores) -> Tensor:
    """A filled score is a constant, and a hidden one's derivatives may be NaN."""
    return x.masked_fill(p == 0 if scores.filled is None else scores.filled | (p == 0), 0)


def _blocks(problem: Problem, inputs: Inputs[Tensor], along: Tangents[Tensor]) -> Iterator[_Rows]:
    for part, blocks in walk(problem, inputs, False):
        scorer = Scorer(problem, inputs, part)
        yield from (_Rows(scorer, block, along) for block in blocks)


@torch.autocast("cpu", enabled=False)
def dual(
    problem: Problem,
    inputs: Inputs[Tensor],
    along: Tangents[Tensor],
    outputs: Outputs[Tensor],
    tangents: Outputs[Tensor],
) -> None:
    """The forward's online softmax, with a second total and a second sum."""
    for x in (*outputs, *tangents):
        if x is not None:
            x.fill_(-torch.inf if x is outputs.lse else 0)
    for rows in _blocks(problem, inputs, along):
        row_max = rows.sink_logit.clamp_min(torch.finfo(rows.dtype).min)
        row_sum = (rows.sink_logit - row_max).exp_()
        sum_t, (total, total_t) = row_sum * rows.sink_t, rows.q.new_zeros((2, *rows.q.shape[:-1], problem.v_dim))
        for tile in rows.tiles:
            scores = rows.scorer.scores(tile, with_gain=True)
            old_max, row_max = row_max, torch.maximum(row_max, scores.values.amax(-1, keepdim=True))
            step = rows.step(tile, scores, repeated(scores.values.sub_(row_max).exp_(), tile))
            v, weights, decay = rows.scorer.v[..., tile.columns, :], step.p * step.keep, (old_max - row_max).exp_()
            row_sum = row_sum * decay + step.p.sum(-1, keepdim=True)
            sum_t = sum_t * decay + (step.p * step.s_t).sum(-1, keepdim=True)
            total, total_t = total * decay + times(weights, v), total_t * decay + times(weights * step.s_t, v)
            if along.v is not None:
                total_t += times(weights, rows.keys_of(along.v, tile))
        results = finished(total, row_max, row_sum)
        lse_t = sum_t / row_sum  # An empty row's sum has become 1.
        found = (*results[:3], total_t / row_sum - lse_t * results.out, lse_t)
        for x, result in zip((*outputs[:3], *tangents[:2]), found, strict=True):
            if x is not None and result is not None:
                rows.of(x).copy_(result)
    if outputs.lse_rest is None:
        void_coarse_rows(outputs, inputs.sinks)
        for x in tangents[:2]:
            x.masked_fill_(outputs.lse.isnan(), torch.nan)


@torch.autocast("cpu", enabled=False)
def hessian(
    problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], along: Tangents[Tensor], product: Tangents[Tensor]
) -> None:
    sums = [None if x is None else torch.zeros_like(x, dtype=problem.lse_dtype) for x in product]
    saved = saved._replace(lse=never_empty(saved.lse))
    for rows in _blocks(problem, inputs, along):
        own: Saved[Tensor] = Saved._make(None if x is None else rows.of(x).to(rows.dtype) for x in saved)
        _add_product(rows, own, Tangents(*sums))
    for x, total in zip(product, sums, strict=True):
        if x is not None and total is not None:
            x.copy_(total)


def _add_product(rows: _Rows, saved: Saved[Tensor], sums: Tangents[Tensor]) -> None:
    assert sums.q is not None and sums.k is not None and sums.v is not None
    scorer, part, sink = rows.scorer, rows.scorer.part, normalise(rows.sink_logit, saved.lse, saved.lse_rest)
    lse_t, delta, delta_t = sink * rows.sink_t, torch.zeros_like(saved.lse), torch.zeros_like(saved.lse)
    for step, dp, dp_t in rows.steps(saved):
        for total, term in ((lse_t, step.s_t), (delta, dp), (delta_t, step.s_t * dp + dp_t)):
            total += (step.p * term).sum(-1, keepdim=True)
    delta_t -= lse_t * delta
    if saved.dlse is not None:
        delta -= saved.dlse.masked_fill(saved.lse.isinf(), 0)
    if sums.sinks is not None:
        rows.of(sums.sinks).copy_(-sink * ((rows.sink_t - lse_t) * delta + delta_t))

    for step, dp, dp_t in rows.steps(saved):
        tile, scores, p = step[:3]
        k, scale = scorer.k[..., tile.columns, :], scorer.problem.scale
        p_t = p * (step.s_t - lse_t)
        dz, dz_t = p * (dp - delta), _where_it_counts(p_t * (dp - delta) + p * (dp_t - delta_t), p, scores)
        if sums.bias is not None:
            share = part.of_scores(sums.bias, tile.rows, tile.columns)
            share += dz_t.sum_to_size(share.shape)
        if scores.gain is not None:
            dz, dz_t = dz * scores.gain, dz_t * scores.gain + dz * scorer.curvature(tile, scores) * step.z_t
        dz, dz_t = (_where_it_counts(x, p, scores).mul_(scale) for x in (dz, dz_t))
        dq, (dk, dv) = rows.of(sums.q), (part.of_keys(x)[..., tile.columns, :] for x in (sums.k, sums.v))
        dq += times(dz_t, k)
        dk += by_group(dz_t, k).mT @ by_group(rows.q, k)
        dv += by_group(p_t * step.keep, k).mT @ by_group(saved.dout, k)
        if rows.along.k is not None:
            dq += times(dz, rows.keys_of(rows.along.k, tile))
        if rows.q_t is not None:
            dk += by_group(dz, k).mT @ by_group(rows.q_t, k)
