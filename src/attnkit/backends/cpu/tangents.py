"""Forward mode and the Hessian's product, tile by tile. Their Triton kernels have the formulas."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cpu.loops import never_empty, normalise, repeated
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

    def __init__(self, scorer: Scorer, block: Block, saved: Saved[Tensor], along: Tangents[Tensor]) -> None:
        self.scorer, self.tiles, self.rows, self.along = scorer, list(block.tiles), block.rows, along
        self.dtype, part = scorer.q.dtype, scorer.part
        self.saved: Saved[Tensor] = Saved._make(None if x is None else self.of(x).to(self.dtype) for x in saved)
        self.q, self.q_t = scorer.q[..., self.rows, :], None if along.q is None else self.of(along.q).to(self.dtype)
        self.sink, self.sink_t = torch.zeros_like(self.saved.lse), torch.zeros_like(self.saved.lse)
        """The sink's probability, and its logit's tangent."""
        if scorer.inputs.sinks is not None:
            normalise(self.sink.copy_(part.of_scores(scorer.inputs.sinks)), self.saved.lse, self.saved.lse_rest)
        if along.sinks is not None:
            self.sink_t.copy_(part.of_scores(along.sinks))

    def of(self, x: Tensor) -> Tensor:
        return self.scorer.part.of_queries(x)[..., self.rows, :]

    def keys_of(self, x: Tensor, tile: Tile) -> Tensor:
        return self.scorer.part.of_keys(x)[..., tile.columns, :].to(self.dtype)

    def steps(self) -> Iterator[_Step]:
        scorer, along = self.scorer, self.along
        for tile in self.tiles:
            scores, keep = scorer.scores(tile, with_gain=True, with_curvature=True), scorer.keep_factors(tile)
            p = repeated(normalise(scores.values, self.saved.lse, self.saved.lse_rest), tile)
            z_t = torch.zeros_like(p)
            if self.q_t is not None:
                z_t += times(self.q_t, scorer.k[..., tile.columns, :].mT)
            if along.k is not None:
                z_t += times(self.q, self.keys_of(along.k, tile).mT)
            z_t *= scorer.problem.scale
            s_t = z_t if scores.gain is None else z_t * scores.gain
            if along.bias is not None:
                s_t = s_t + scorer.part.of_scores(along.bias, tile.rows, tile.columns).to(self.dtype)
            yield _Step(tile, scores, p, 1.0 if keep is None else keep, z_t, _where_it_counts(s_t, p, scores))

    def probability_gradients(self, step: _Step) -> tuple[Tensor, Tensor | float]:
        """dp and its tangent."""
        dout, v_t = self.saved.dout, self.along.v
        dp = times(dout, self.scorer.v[..., step.tile.columns, :].mT) * step.keep
        return dp, 0.0 if v_t is None else times(dout, self.keys_of(v_t, step.tile).mT) * step.keep


def _where_it_counts(x: Tensor, p: Tensor, scores: Scores) -> Tensor:
    """A filled score is a constant, and a hidden one's derivatives may be NaN."""
    return x.masked_fill(p == 0 if scores.filled is None else scores.filled | (p == 0), 0)


def _blocks(problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], along: Tangents[Tensor]) -> Iterator[_Rows]:
    saved = saved._replace(lse=never_empty(saved.lse))
    for part, blocks in walk(problem, inputs, False):
        scorer = Scorer(problem, inputs, part)
        yield from (_Rows(scorer, block, saved, along) for block in blocks)


@torch.autocast("cpu", enabled=False)
def tangent(
    problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], along: Tangents[Tensor], outputs: Outputs[Tensor]
) -> None:
    outputs.out.zero_()
    outputs.lse.zero_()
    for rows in _blocks(problem, inputs, saved, along):
        out, out_t, lse_t = torch.zeros_like(rows.saved.out), torch.zeros_like(rows.saved.out), rows.sink * rows.sink_t
        for step in rows.steps():
            v, weights = rows.scorer.v[..., step.tile.columns, :], step.p * step.keep
            lse_t += (step.p * step.s_t).sum(-1, keepdim=True)
            out += times(weights, v)
            out_t += times(weights * step.s_t, v)
            if along.v is not None:
                out_t += times(weights, rows.keys_of(along.v, step.tile))
        rows.of(outputs.out).copy_(out_t - lse_t * out)
        rows.of(outputs.lse).copy_(lse_t)


@torch.autocast("cpu", enabled=False)
def hessian(
    problem: Problem, inputs: Inputs[Tensor], saved: Saved[Tensor], along: Tangents[Tensor], product: Tangents[Tensor]
) -> None:
    sums = [None if x is None else torch.zeros_like(x, dtype=problem.lse_dtype) for x in product]
    for rows in _blocks(problem, inputs, saved, along):
        _add_product(rows, Tangents(*sums))
    for x, total in zip(product, sums, strict=True):
        if x is not None and total is not None:
            x.copy_(total)


def _add_product(rows: _Rows, sums: Tangents[Tensor]) -> None:
    assert sums.q is not None and sums.k is not None and sums.v is not None
    scorer, saved, part = rows.scorer, rows.saved, rows.scorer.part
    lse_t, delta, delta_t = rows.sink * rows.sink_t, torch.zeros_like(saved.lse), torch.zeros_like(saved.lse)
    for step in rows.steps():
        dp, dp_t = rows.probability_gradients(step)
        for total, term in ((lse_t, step.s_t), (delta, dp), (delta_t, step.s_t * dp + dp_t)):
            total += (step.p * term).sum(-1, keepdim=True)
    delta_t -= lse_t * delta
    if saved.dlse is not None:
        delta -= saved.dlse.masked_fill(saved.lse.isinf(), 0)
    if sums.sinks is not None:
        rows.of(sums.sinks).copy_(-rows.sink * ((rows.sink_t - lse_t) * delta + delta_t))

    for step in rows.steps():
        tile, scores, p = step[:3]
        k, scale = scorer.k[..., tile.columns, :], scorer.problem.scale
        dp, dp_t = rows.probability_gradients(step)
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
