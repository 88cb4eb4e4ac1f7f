"""Workloads that are written as functions: masks, score functions, and the building of a pattern."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from attnkit.problem import SIDE
from attnkit.sparse import Pattern
from attnkit.sparse.rules import MaskMod
from attnkit.tools.bench.workloads import ALL, LAST, Attention, Draw, Expected, Forward, Inputs, short

DOCUMENTS = (311, 3907, 1024, 2500, 777, 4093, 1650, 2122)
"""Their lengths, which repeat."""
WIDTH, REACH = 128, 8
"""An image's, and how many rows and columns away a pixel sees."""
DISTANCES = 256


def document_starts(length: int, device: torch.device) -> Tensor:
    """For each token, its document's first, (S,)."""
    lengths = torch.tensor(DOCUMENTS * (length // sum(DOCUMENTS) + 1))
    return (lengths.cumsum(0) - lengths).repeat_interleave(lengths)[:length].int().to(device)


def in_documents(starts: Tensor) -> MaskMod:
    return lambda b, h, i, j: (j <= i) & (starts[i] == starts[j])


@dataclass(frozen=True)
class Masked(Attention):
    """One rule for all heads. Its pattern or mask is built once, untimed."""

    rule: Literal["documents", "prefix", "neighbours"] = "documents"
    given_as: Literal["function", "ranges", "mask"] = "function"

    @property
    def variant(self) -> str:
        return f"D{self.head_size} {self.rule}"

    def work(self, phase: str) -> float:
        """Of the scores that are kept."""
        starts, ends = self.spans(torch.device("cpu"))
        return super().work(phase) * int((ends - starts).clamp(min=0).sum()) / self.length**2

    def mask_mod(self, device: torch.device) -> MaskMod:
        prefix = self.length // 4
        if self.rule == "documents":
            return in_documents(document_starts(self.length, device))
        if self.rule == "prefix":
            return lambda b, h, i, j: (j <= i) | (j < prefix)
        return lambda b, h, i, j: ((i // WIDTH - j // WIDTH).abs() <= REACH) & ((i % WIDTH - j % WIDTH).abs() <= REACH)

    def spans(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The same rule as ranges, (S, R), which do not overlap."""
        i = torch.arange(self.length, device=device)[:, None]
        if self.rule == "documents":
            return document_starts(self.length, device)[:, None], i + 1
        if self.rule == "prefix":
            return i * 0, (i + 1).clamp(min=self.length // 4)
        rows = (i // WIDTH + torch.arange(-REACH, REACH + 1, device=device)) * WIDTH
        starts, ends = ((rows + (i % WIDTH + x).clamp(0, WIDTH)).clamp(0, self.length) for x in (-REACH, REACH + 1))
        return starts, ends

    def _mask(self, device: torch.device, rows: slice) -> Tensor:
        at = torch.arange(self.length, dtype=torch.int32, device=device)
        return self.mask_mod(device)(at[0], at[0], at[rows, None], at)[None, None]

    def options(self, inputs: Inputs) -> dict[str, Any]:
        device = inputs["q"].device
        if self.given_as == "mask":
            return {"mask": self._mask(device, ALL)}
        if self.given_as == "ranges":
            return {"sparsity": Pattern.from_ranges(*self.spans(device), self.length)}
        return {"sparsity": Pattern.from_function(self.mask_mod(device), self.length, self.length, device=device)}

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        return {"mask": self._mask(inputs["q"].device, rows)}


@dataclass(frozen=True)
class Scored(Attention):
    """A penalty that grows with the distance, or a learned (H, 256) table of distances."""

    function: Literal["arithmetic", "table"] = "arithmetic"

    @property
    def variant(self) -> str:
        return f"D{self.head_size} {self.function}"

    def inputs(self, draw: Draw) -> Inputs:
        if self.function == "arithmetic":
            return super().inputs(draw)
        return super().inputs(draw) | {"table": draw.leaf(draw.normal(self.heads, DISTANCES, dtype=torch.float32))}

    def score_mod(self, inputs: Inputs) -> Callable[..., Tensor]:
        if self.function == "arithmetic":
            return lambda score, b, h, i, j: score - (i - j).abs() * ((h + 1) / 4096)
        table = inputs["table"]
        return lambda score, b, h, i, j: score + table[h, (i - j).abs().clamp(max=DISTANCES - 1)]

    def options(self, inputs: Inputs) -> dict[str, Any]:
        return {"score_mod": self.score_mod(inputs)}

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        at = torch.arange(self.length, dtype=torch.int32, device=inputs["q"].device)
        with torch.no_grad():
            return {"bias": self.score_mod(inputs)(0, 0, self.heads - 1, at[rows, None], at)[None, None]}

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        expected = super().expected(inputs, gradients)
        dbias = expected.pop("dbias", None)
        if dbias is not None and "table" in inputs and "dk" in expected:
            by_score = dbias.value.sum((0, 1))
            near = [
                by_score.trace(),
                *(sum(by_score.diagonal(x).sum() for x in (n, -n)) for n in range(1, DISTANCES - 1)),
            ]
            dtable = torch.stack([*near, by_score.sum() - sum(near)])  # type: ignore[list-item]
            expected["dtable"] = Expected((LAST,), dtable[None])
        return expected


@dataclass(frozen=True)
class Building:
    """A pattern of documents, alone. Its result is the number of live blocks in each row."""

    unit: ClassVar[str] = "TFLOP/s"
    dropout_p: ClassVar[float] = 0.0

    length: int
    given_as: Literal["function", "ranges"]

    @property
    def label(self) -> str:
        return f"{short(self.length)} {self.variant}"

    @property
    def variant(self) -> str:
        return f"building from-{self.given_as}"

    def work(self, phase: str) -> float:
        return self.length**2 / 1e12

    def inputs(self, draw: Draw) -> Inputs:
        """The harness copies inputs until they outgrow L2, which `ballast` makes take only a few copies."""
        ends = torch.arange(1, self.length + 1, dtype=torch.int32, device=draw.device)
        ballast = torch.empty(2**25, dtype=torch.uint8, device=draw.device)
        return {"starts": document_starts(self.length, draw.device), "ends": ends, "ballast": ballast, "dout": ends[:0]}

    def call(self, inputs: Inputs) -> Forward:
        starts, ends, length = inputs["starts"], inputs["ends"], self.length

        def build() -> Tensor:
            if self.given_as == "ranges":
                pattern = Pattern.from_ranges(starts[:, None], ends[:, None], length)
            else:
                pattern = Pattern.from_function(in_documents(starts), length, length, device=starts.device)
            lists = pattern._tensors["by_query"]
            return lists[:, lists.shape[1] // 2]

        return build

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        first = inputs["starts"][::SIDE] // SIDE
        return {"out": Expected((ALL,), (torch.arange(len(first), device=first.device) + 1 - first).double(), 1e-9)}
