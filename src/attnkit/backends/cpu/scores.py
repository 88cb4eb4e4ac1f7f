"""One tile's scores, and their gradient. A tile is shaped (..., heads, rows, columns)."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.backends.cpu import dropout
from attnkit.backends.cpu.parts import Part
from attnkit.backends.cpu.tiling import Tile
from attnkit.problem import FILL, Inputs, Problem


class Scores(NamedTuple):
    values: Tensor
    """-inf where hidden."""
    tanh: Tensor | None
    """Under a softcap, which needs it again for its gradient."""
    filled: Tensor | None
    """True where `FILL` stands in for the score, which then has no gradient."""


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
        self.q = part.of_queries(inputs.q).to(problem.lse_dtype)
        self.k, self.v = (part.of_keys(x).to(problem.lse_dtype) for x in (inputs.k, inputs.v))
        self.streams = None
        if problem.options.dropout_p > 0:
            assert inputs.rng_state is not None
            batch = torch.arange(problem.batch, device="cpu").view(problem.batch_shape)[part.batch]
            heads = torch.arange(part.heads.start, part.heads.stop, device="cpu")
            self.streams = dropout.head_streams(inputs.rng_state, batch[..., None], heads)

    def scores(self, tile: Tile) -> Scores:
        problem, inputs, part = self.problem, self.inputs, self.part
        rows, columns, hidden = tile
        values = times(self.q[..., rows, :], self.k[..., columns, :].mT).mul_(problem.scale)
        tanh = filled = None
        if cap := problem.options.softcap:
            tanh = values.div_(cap).tanh_()
            values = tanh * cap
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
        return Scores(values, tanh, filled)

    def dropped(self, tile: Tile) -> Tensor | None:
        if self.streams is None:
            return None
        return dropout.dropped(self.streams, tile.rows, tile.columns, self.problem.drop_threshold)

    def keep_factors(self, tile: Tile) -> Tensor | None:
        """What dropout multiplies the probabilities by."""
        dropped = self.dropped(tile)
        return None if dropped is None else (~dropped).to(self.q.dtype).mul_(self.problem.keep_scale)
