"""One tile's scores, and their gradient. A tile is shaped (..., heads, rows, columns)."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cpu import dropout, e4m3
from attnkit.backends.cpu.mods import ScoreMod
from attnkit.backends.cpu.parts import Part, cut
from attnkit.backends.cpu.patterns import times_indexed
from attnkit.backends.cpu.tiling import Tile
from attnkit.problem import FILL, SCORE_FUNCTIONS, SHIFTED_SCORES, Inputs, Problem, drop_rule

TERMS = SHIFTED_SCORES | SCORE_FUNCTIONS | {"softcap", "fill_masked", "row_maxima"}
"""The features that `Scorer` knows, or leaves to the loops."""


class Scores(NamedTuple):
    values: Tensor
    """-inf where hidden."""
    gain: Tensor | None
    """Their derivative by scale * q . k, before the mask. None stands for 1."""
    filled: Tensor | None
    """True where `FILL` stands in for the score, which then has no gradient."""
    unmodified: Tensor | None
    """The scores after the softcap, where `score_mod` or `curvature` needs them."""


def by_group(x: Tensor, like: Tensor) -> Tensor:
    """(..., H, rows, n) as (..., Hk, group * rows, n), so that one product serves all heads that share `like`'s."""
    return x.reshape(*like.shape[:-2], -1, x.shape[-1])


def times(x: Tensor, shared: Tensor) -> Tensor:
    """(..., H, rows, n) @ (..., Hk, n, m)."""
    return (by_group(x, shared) @ shared).view(*x.shape[:-1], -1)


class Scorer:
    """Holds one part's q, k and v in the dtype of the arithmetic, which is the LSE's."""

    def __init__(self, problem: Problem, inputs: Inputs[Tensor], part: Part) -> None:
        self.problem, self.inputs, self.part = problem, inputs, part
        self.q = self._widened(part.of_queries(inputs.q), inputs.q_descale, part.heads)
        self.k = self._widened(self._own_keys(inputs.k), inputs.k_descale, part.kv_heads)
        self.v = self._widened(self._own_keys(inputs.v), inputs.v_descale, part.kv_heads)
        if inputs.key_indices is not None:  # A key that no query lists may hold NaN.
            is_listed = times_indexed(part.of_indices(inputs.key_indices).flatten(-2), self.k.shape[-2])[..., None] > 0
            self.k, self.v = self.k.where(is_listed, 0), self.v.where(is_listed, 0)
        self.lost = None
        if problem.options.fp8:
            keys = slice(part.extent.key_start, part.extent.key_end)
            self.q, self.k, self.v, self.lost = e4m3.rounded(
                self.q, self.k, self.v, keys, problem.features <= SHIFTED_SCORES
            )
        self.mod = ScoreMod(problem, inputs, part) if problem.options.score_mod else None
        self.streams = None
        self.threshold, self.keep_scale = drop_rule(problem.options.dropout_p)
        if problem.options.dropout_p > 0:
            assert inputs.rng_state is not None
            batch = torch.arange(problem.batch, device="cpu").view(problem.batch_shape)[part.batch]
            heads = torch.arange(part.heads.start, part.heads.stop, device="cpu")
            self.streams = dropout.head_streams(inputs.rng_state, batch[..., None], heads)

    def _own_keys(self, x: Tensor) -> Tensor:
        table, rows, part = self.inputs.block_table, self.inputs.cache_batch_idx, self.part
        if table is not None:
            pages = table[part.batch[0], 0, 0, : -(-part.extent.key_end // x.shape[-2])]
            return x[:, part.kv_heads][pages.clamp(0, len(x) - 1)].transpose(1, 2).flatten(2, 3)
        if rows is not None:
            rows = rows.flatten().expand(self.problem.batch)[part.batch]
            return x[:, part.kv_heads, : part.extent.key_end][rows.clamp(0, len(x) - 1)]
        return part.of_keys(x)[..., : part.extent.key_end, :]

    def _widened(self, x: Tensor, descale: Tensor | None, heads: slice) -> Tensor:
        x = x.to(self.problem.lse_dtype)
        if descale is None:
            return x
        return x * cut(descale, (*self.part.batch, heads, slice(None), slice(None))).to(x.dtype)

    def scores(self, tile: Tile, with_gain: bool = False, with_curvature: bool = False) -> Scores:
        problem, inputs, part = self.problem, self.inputs, self.part
        rows, columns, hidden, _ = tile
        values = times(self.q[..., rows, :], self.k[..., columns, :].mT)
        values = (values if self.lost is None else values.add_(self.lost[..., rows, :])).mul_(problem.scale)
        gain = filled = unmodified = None
        if cap := problem.options.softcap:
            tanh = values.div_(cap).tanh_()
            values, gain = tanh * cap, 1 - tanh.square_() if with_gain else None
            unmodified = values.clone() if with_curvature and self.mod is None else None
        if self.mod is not None:
            unmodified = values
            values, own_gain = self.mod.apply(unmodified, rows, columns, with_gain)
            gain = gain if own_gain is None else own_gain if gain is None else gain.mul_(own_gain)
        if inputs.alibi_slopes is not None:
            positions = torch.arange(rows.start, rows.stop, device="cpu") + part.extent.offset
            distance = (positions[:, None] - torch.arange(columns.start, columns.stop, device="cpu")).abs_()
            values.addcmul_(part.of_scores(inputs.alibi_slopes).to(values.dtype), distance.to(values.dtype), value=-1)
        for term in (inputs.bias, inputs.mask):
            if term is not None and term.is_floating_point():
                values += part.of_scores(term, rows, columns)
        if problem.options.fill_masked and inputs.mask is not None:
            filled = ~part.of_scores(inputs.mask, rows, columns)
            values.masked_fill_(filled, FILL)
        if hidden is not None:
            values.masked_fill_(hidden, -torch.inf)
        return Scores(values, gain, filled, unmodified)

    def curvature(self, tile: Tile, scores: Scores) -> Tensor:
        """For scores that have a gain: its derivative by scale * q . k."""
        assert scores.unmodified is not None and scores.gain is not None
        capped, cap = scores.unmodified, self.problem.options.softcap
        own = capped.new_zeros(()) if self.mod is None else self.mod.curvature(capped, tile.rows, tile.columns)
        return own * (1 - (capped / cap) ** 2) ** 2 - 2 / cap**2 * capped * scores.gain if cap else own

    def dropped(self, tile: Tile) -> Tensor | None:
        if self.streams is None:
            return None
        return dropout.dropped(self.streams, tile.rows, tile.columns, self.threshold)

    def keep_factors(self, tile: Tile) -> Tensor | None:
        """What dropout multiplies the probabilities by."""
        dropped = self.dropped(tile)
        return None if dropped is None else (~dropped).to(self.q.dtype).mul_(self.keep_scale)
