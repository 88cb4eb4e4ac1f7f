"""The bias and its gradient."""

from itertools import product

import pytest
import torch
from support.compare import assert_same, check, random_dout, run
from support.shapes import FEW_SHAPES, MEDIUM, SHAPES, TINY, Shape, aligned
from support.strides import last_axis_outermost, unaligned
from torch import bfloat16, float32

import attnkit


@pytest.mark.parametrize(("by_query", "by_key"), list(product([True, False], repeat=2)))
def test_gradient_under_every_broadcast(backend, by_query, by_key):
    """Softmax ignores a bias that is constant along keys, but the LSE does not."""
    for shape in backend.affordable([TINY, MEDIUM]):
        inputs = backend.qkv(shape)
        for batch, heads in backend.sample([(1, shape.heads), (1, 1), (shape.batch, 1), (shape.batch, shape.heads)], 2):
            bias = backend.randn(batch, heads, shape.queries if by_query else 1, shape.keys if by_key else 1)
            check(*inputs, bias=bias, lse_gradient=True)


def test_bias_shared_by_the_batch(backend):
    for shape in backend.affordable(aligned(SHAPES)):
        check(*backend.qkv(shape), bias=backend.randn(1, shape.heads, shape.queries, shape.keys))


def test_bias_of_lower_rank_or_other_strides(backend):
    shape = backend.affordable([TINY, MEDIUM])[-1]
    inputs = backend.qkv(shape)
    bias = backend.randn(shape.heads, shape.queries, shape.keys)
    forms = [last_axis_outermost(bias), bias[0], bias[0, 0], unaligned(bias), bias.expand(shape.batch, -1, -1, -1)]
    for form in backend.sample(forms, 4):
        check(*inputs, bias=form)


def test_bias_with_minus_infinity(backend):
    shape = backend.affordable([TINY, MEDIUM])[-1]
    size = (1, shape.heads, shape.queries, shape.keys)
    bias = backend.randn(*size).masked_fill(~backend.coins(*size), -torch.inf)
    bias[:, :, 3] = -torch.inf
    check(*backend.qkv(shape), bias=bias)


def test_fp32_bias_with_a_mask_and_hidden_tiles(backend):
    """The gradient must be written, as zeros, in the tiles that are skipped."""
    for shape in backend.affordable(aligned([Shape(1, 100, 100, 1, 1), *FEW_SHAPES[1:]])):
        bias = backend.randn(1, shape.heads, shape.queries, shape.keys, dtype=float32)
        mask = backend.coins(shape.batch, 1, 1, shape.keys)
        check(*backend.qkv(shape, bfloat16, 128), bias=bias, mask=mask, causal=True, softcap=5.0)


def test_mask_and_bias_broadcast_over_different_batch_axes(backend):
    queries, keys, heads = (5, 9, 1) if backend.interpreted else (70, 150, 2)
    inputs = [
        x.unflatten(0, (2, 3)).transpose(2, 3) for x in backend.qkv(Shape(6, queries, keys, heads, heads), dim=32)
    ]
    for bias_batch, mask_batch in backend.sample([((1, 3), (2, 1)), ((2, 1), (2, 3)), ((2, 3), (3,)), ((), (1, 3))], 4):
        bias = backend.randn(*bias_batch, heads, queries, keys)
        check(*inputs, layout="bhsd", bias=bias, mask=backend.coins(*mask_batch, 1, 1, keys))


def test_only_one_input_needs_a_gradient(backend):
    q, k, v = backend.qkv(TINY)
    inputs = {"q": q, "k": k, "v": v, "bias": backend.randn(1, TINY.heads, TINY.queries, TINY.keys)}
    dout = random_dout(q, v)
    want = run(**inputs, dout=dout)
    for name in backend.sample(["bias", "q", "k", "v"], 4):
        leaf = inputs[name].detach().requires_grad_()
        attnkit.attention(**inputs | {name: leaf}).backward(dout)
        assert_same({name: leaf.grad}, {name: want[f"d{name}"]})


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16])
def test_an_fp32_bias_beside_a_mask(backend, dim, mask_dtype):
    """Hopper's shared memory does not hold both at every head size."""
    bias, mask = backend.randn(70, 144, dtype=float32), backend.coins(70, 144).to(mask_dtype)
    check(*backend.qkv(Shape(1, 70, 144, 2, 2), dim=dim), bias=bias, mask=mask)
