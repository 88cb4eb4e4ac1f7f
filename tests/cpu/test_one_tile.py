"""Calls whose results are those of PyTorch's fused kernel, taken over or copied."""

import random

import pytest
import torch
from support.compare import check

import attnkit
from attnkit.runtime import internals


@pytest.mark.parametrize("seed", range(40))
def test_any_order_in_memory(seed):
    dice = random.Random(seed)
    batch, length, heads, group = (dice.choice(sizes) for sizes in ((1, 2), (1, 3, 37), (1, 3), (1, 1, 2)))
    dim, layout = dice.choice([1, 3, 8]), dice.choice(["bshd", "bhsd"])

    def draw(heads):
        shape = (batch, length, heads, dim) if layout == "bshd" else (batch, heads, length, dim)
        order = [*dice.sample(range(3), 3), 3] if dice.random() < 0.8 else dice.sample(range(4), 4)
        return torch.empty_permuted(shape, order, dtype=torch.float64).normal_()

    q, dout, k, v = draw(heads * group), draw(heads * group), draw(heads), draw(heads)
    check(q, k, v, dout=dout, layout=layout, causal=dice.random() < 0.5, scale=dice.choice([None, 0.4, 0.0, -0.4]))


@pytest.mark.parametrize("causal", [False, True])
def test_results_are_not_copied_and_may_be_changed_in_place(causal, monkeypatch):
    made = []

    def noting(kernel):
        return lambda *given, **named: made.append(kernel(*given, **named)) or made[-1]

    for name in ("cpu_attention", "cpu_attention_backward"):
        monkeypatch.setattr(internals, name, noting(getattr(internals, name)))
    inputs = [torch.randn(2, 40, 3, 8, requires_grad=True) for _ in range(3)]
    out = attnkit.attention(*inputs, causal=causal)
    results = (out, *torch.autograd.grad(out, inputs, torch.randn_like(out)))
    assert [x.data_ptr() for x in results] == [x.data_ptr() for x in (made[0][0], *made[1])]
    assert not any(x.mul_(0).any() for x in results)
