"""Runs a graph in PyTorch, on tensors that broadcast against each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.mods.graph import NARROWINGS, Node, Traced, needed, parse


def evaluate(traced: Traced, *inputs: Tensor) -> Tensor:
    """The function's result for (score, b, h, i, j), or for (b, h, i, j). It broadcasts to their shape."""
    function = parse(traced.text)
    if len(inputs) == 4:
        inputs = (inputs[0].new_zeros((), dtype=torch.float32), *inputs)
    return values_of(function.nodes, [function.result], traced, inputs)[function.result]


def values_of(
    nodes: Sequence[Node], results: Sequence[int], traced: Traced, inputs: Sequence[Tensor]
) -> dict[int, Tensor]:
    """Those of `results`, and of all that they need. Floats have the score's dtype."""
    values, device = dict(enumerate(inputs)), inputs[0].device
    dtypes = {"b": torch.bool, "i": torch.int64, "f": inputs[0].dtype}
    for at in needed(nodes, results):
        op, kind, operands, value = nodes[at]
        x: list[Any] = [values[operand] for operand in operands]
        if at in values:
            continue
        if op == "load":
            values[at] = traced.tensors[value].take(flat_index(traced.tensors[value], x)).to(dtypes[kind])
        elif not operands:
            number = value if op == "const" else (traced.floats if kind == "f" else traced.ints)[value]
            values[at] = torch.full((), number, dtype=torch.float64 if kind == "f" else dtypes[kind], device=device)
            values[at] = values[at].to(dtypes[kind])
        elif op == "cast":
            values[at] = x[0].to(dtypes[kind])
        elif op in NARROWINGS:
            values[at] = x[0].to(getattr(torch, op)).to(dtypes[kind])
        elif op in ("floor_divide", "remainder") and kind == "i":  # At a hidden position the divisor may be 0.
            values[at] = getattr(torch, op)(x[0], x[1].masked_fill(x[1] == 0, 1))
        else:
            values[at] = getattr(torch, op)(*x)
    return values


def flat_index(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Into `tensor.flatten()`. A negative index counts from the end, and one out of range stands for the last."""
    flat = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for size, index in zip(tensor.shape, indices, strict=True):
        index = index.where(index >= 0, index + size)
        flat = flat * size + index.masked_fill_((index < 0) | (index >= size), size - 1)
    return flat
