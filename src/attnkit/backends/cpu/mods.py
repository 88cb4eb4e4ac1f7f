"""A score function or a mask rule on one tile, and the tile's share in the gradients of what the first captures."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.backends.cpu.parts import Part
from attnkit.mods.derive import derive, gain_of, is_shift
from attnkit.mods.evaluate import evaluate, flat_index, values_of
from attnkit.mods.graph import Traced, parse
from attnkit.mods.words import numbers_of
from attnkit.problem import MASK_MOD, SCORE_MOD, Inputs, ModFields, Problem


def _traced(problem: Problem, inputs: Inputs[Tensor], fields: ModFields) -> Traced:
    text = getattr(problem.options, fields.text)
    return Traced(text, fields.tensors_in(inputs), *numbers_of(getattr(inputs, fields.words), parse(text).floats))


def _indices(problem: Problem, part: Part, rows: slice, columns: slice) -> tuple[Tensor, ...]:
    """b, h, i and j."""
    batch = torch.arange(problem.batch, device="cpu").view(*problem.batch_shape, 1, 1, 1)[part.batch]
    heads, queries, keys = (torch.arange(x.start, x.stop, device="cpu") for x in (part.heads, rows, columns))
    return batch, heads[:, None, None], queries[:, None], keys


def kept_by_rule(problem: Problem, inputs: Inputs[Tensor], part: Part, rows: slice, columns: slice) -> Tensor:
    return evaluate(_traced(problem, inputs, MASK_MOD), *_indices(problem, part, rows, columns))


class ScoreMod:
    def __init__(self, problem: Problem, inputs: Inputs[Tensor], part: Part) -> None:
        self.problem, self.part, self.traced = problem, part, _traced(problem, inputs, SCORE_MOD)
        self.derived, self.is_shift = derive(self.traced.text), is_shift(self.traced.text)

    def _values(self, scores: Tensor, rows: slice, columns: slice, results: Sequence[int]) -> dict[int, Tensor]:
        inputs = (scores, *_indices(self.problem, self.part, rows, columns))
        return values_of(self.derived.nodes, results, self.traced, inputs)

    def apply(self, scores: Tensor, rows: slice, columns: slice, with_gain: bool) -> tuple[Tensor, Tensor | None]:
        """The new scores, which may be written to, and their derivative by the old. None stands for 1."""
        result, gain = self.derived.result, self.derived.gain if with_gain and not self.is_shift else None
        values = self._values(scores, rows, columns, [result] if gain is None else [result, gain])
        return torch.empty_like(scores).copy_(values[result]), None if gain is None else values[gain]

    def curvature(self, scores: Tensor, rows: slice, columns: slice) -> Tensor:
        """The second derivative of the new scores by the old."""
        nodes, _, at, _ = derive(gain_of(self.traced.text))
        return values_of(nodes, [at], self.traced, (scores, *_indices(self.problem, self.part, rows, columns)))[at]

    def add_gradients(
        self, scores: Tensor, rows: slice, columns: slice, ds: Tensor, sums: Sequence[Tensor | None]
    ) -> None:
        """`scores` are the old ones and `ds` is the gradient of the new. `sums` are contiguous."""
        nodes, slopes = self.derived.nodes, self.derived.slopes
        loads = [(nodes[at], slope, total) for at, slope in slopes if (total := sums[nodes[at].value]) is not None]
        values = self._values(scores, rows, columns, [at for load, slope, _ in loads for at in (*load.operands, slope)])
        for load, slope, total in loads:
            places = flat_index(total, [values[at] for at in load.operands])
            shares = (ds * values[slope]).masked_fill_(ds == 0, 0).sum_to_size(places.shape)
            total.view(-1).scatter_add_(0, places.flatten(), shares.flatten().to(total.dtype))
