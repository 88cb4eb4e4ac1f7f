"""Workloads that skip most scores: a given block map, the selectors, and Sparse-Linear Attention."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import sparse
from attnkit.nn import SparseLinearAttention
from attnkit.tools.bench.workloads import ALL, LAST, Attention, Draw, Expected, Forward, Inputs
from attnkit.tools.exact import exact_attention, start_autograd


def _by_score(block_map: Tensor, blocks: tuple[int, int], length: int, rows: slice) -> Tensor:
    """The last head's map as a mask, (B, 1, rows, keys)."""
    positions = torch.arange(length, device=block_map.device)
    return block_map[:, LAST, positions[rows] // blocks[0]][..., positions // blocks[1]]


@dataclass(frozen=True)
class _Blocks(Attention):
    kept: float = 0.1  # of each row of blocks
    blocks: tuple[int, int] = (128, 64)  # queries, keys

    @property
    def label(self) -> str:
        return f"{super().label} {self.kept:.0%}"

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.length / self.blocks[0]), math.ceil(self.length / self.blocks[1])

    @property
    def each_row(self) -> int:
        return max(1, int(self.kept * self.grid[1]))

    def best(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(self.each_row).indices, True)

    def work(self, phase: str) -> float:
        return super().work(phase) * self.each_row / self.grid[1]

    def select(self, inputs: Inputs) -> Tensor:
        block_q, block_k = self.blocks
        block_map = sparse.topk_blocks(inputs["q"], inputs["k"], self.kept, block_q=block_q, block_k=block_k).block_map
        assert block_map is not None
        return block_map


@dataclass(frozen=True)
class BlockSparse(_Blocks):
    """Attention over a random map, with as many blocks in each row. The pattern is built once, untimed."""

    @property
    def variant(self) -> str:
        return f"D{self.head_size} {self.blocks[0]}x{self.blocks[1]}"

    def inputs(self, draw: Draw) -> Inputs:
        scores = draw.normal(self.batch, self.heads, *self.grid, dtype=torch.float32)
        return super().inputs(draw) | {"block_map": self.best(scores)}

    def options(self, inputs: Inputs) -> dict[str, Any]:
        return {"sparsity": sparse.Pattern.from_block_map(inputs["block_map"], *self.blocks)}

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        return {"mask": _by_score(inputs["block_map"], self.blocks, self.length, rows)}


@dataclass(frozen=True)
class TopK(_Blocks):
    """`topk_blocks` alone, with the building of its pattern."""

    @property
    def variant(self) -> str:
        return f"D{self.head_size} top-k"

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        return lambda: self.select(inputs)

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last head's map. Near ties may fall either way: this tolerance lets 3% of the kept blocks differ."""
        q, k = (inputs[name][:, :, -1].double() for name in "qk")
        pooled_q, pooled_k = (
            torch.stack([block.mean(1) for block in x.split(size, 1)], 1)
            for x, size in zip((q, k - k.mean(1, keepdim=True)), self.blocks, strict=True)
        )
        return {"out": Expected((ALL, -1), self.best(pooled_q @ pooled_k.mT).double(), 0.25)}


@dataclass(frozen=True)
class SparseLinear(_Blocks):
    """The whole module: selection, both branches and the projection, whose weights are not left at zero."""

    heads_first: bool = True

    @property
    def variant(self) -> str:
        return f"D{self.head_size} sla"

    def inputs(self, draw: Draw) -> Inputs:
        made, size = super().inputs(draw), self.head_size
        for name, shape, scale in (("weight", (size, size), size**-0.5), ("shift", (size,), 0.01)):
            made[name] = torch.nn.Parameter(scale * draw.normal(*shape, dtype=torch.float32), draw.gradients)
        return made

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        module: Any = SparseLinearAttention(self.head_size, self.kept, BLKQ=self.blocks[0], BLKK=self.blocks[1])
        module.proj_l.weight, module.proj_l.bias = inputs["weight"], inputs["shift"]
        q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
        return lambda: module(q, k, v).transpose(1, 2)

    def terms(self, inputs: Inputs, rows: slice) -> dict[str, Any]:
        """The selection is taken as given. `TopK` checks it."""
        return {"mask": _by_score(self.select(inputs), self.blocks, self.length, rows)}

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        q, k, v = leaves = [inputs[name][:, :, -1].detach().double().requires_grad_() for name in "qkv"]
        features_q, features_k = q.softmax(-1), k.softmax(-1)
        linear = features_q @ (features_k.mT @ v) / (1e-5 + features_q @ features_k.sum(1)[..., None])
        out = linear @ inputs["weight"].detach().double().T + inputs["shift"].detach()
        start_autograd(out.device)
        found = torch.autograd.grad(out, leaves, inputs["dout"][:, :, -1].double())
        linear_branch = dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *found), strict=True))
        return {
            name: Expected(part, value + linear_branch[name][:, :, None][part])
            for name, (part, value, _) in super().expected(inputs, gradients).items()
        }


@dataclass(frozen=True)
class VerticalSlash(Attention):
    """`vertical_slash`, and then causal attention over its pattern. Its work is counted as dense attention's."""

    causal: bool = True
    columns: int = 1000
    diagonals: int = 64

    @property
    def variant(self) -> str:
        return f"D{self.head_size} vertical-slash"

    def select(self, inputs: Inputs) -> sparse.Pattern:
        return sparse.vertical_slash(inputs["q"], inputs["k"], columns=self.columns, diagonals=self.diagonals)

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        q, k, v = (inputs[name] for name in "qkv")
        return lambda: attnkit.attention(q, k, v, causal=True, sparsity=self.select(inputs))

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last head's last two blocks of queries, over the keys that the selector lists."""
        pattern = self.select(inputs)
        assert pattern.lists is not None
        block_count, block_offset, column_count, column_index = (x[:, LAST, -2:] for x in pattern.lists)
        listed = sparse.Pattern.from_lists(block_count, block_offset, column_count, column_index).counts(self.length)
        rows = slice((math.ceil(self.length / pattern.block_q) - 2) * pattern.block_q, None)
        q, k, v = inputs["q"][:, rows, LAST], inputs["k"][:, :, LAST], inputs["v"][:, :, LAST]
        weights = listed.repeat_interleave(pattern.block_q, 2)[:, :, : q.shape[1]].double()
        exact = exact_attention(q, k, v, causal=True, mask=weights.log())
        return {"out": Expected((ALL, rows, LAST), exact["out"])}
