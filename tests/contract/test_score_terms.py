"""Softcap, ALiBi and sinks."""

import torch
from support.compare import assert_near, check
from support.shapes import FEW_SHAPES, MEDIUM, SHAPES, TINY, Shape
from support.strides import every_other
from torch import bfloat16, float32


def test_softcap(backend):
    for shape in backend.affordable(SHAPES):
        check(*backend.qkv(shape), softcap=3.0, lse_gradient=True)
    for shape in backend.affordable([TINY, MEDIUM]):
        check(*backend.qkv(shape), softcap=30.0, scale=-0.2)
        check(*backend.qkv(shape), softcap=2.0, scale=20.0)  # far into tanh's flat ends, where exp(2x) overflows


def test_alibi(backend):
    for index, shape in enumerate(backend.affordable(SHAPES)):
        slopes = backend.slopes(shape.batch, shape.heads) if index % 2 == 0 else backend.slopes(shape.heads)
        check(*backend.qkv(shape, bfloat16, 128), alibi_slopes=slopes, causal=True)


def test_alibi_measures_distance_both_ways_from_the_offset(backend):
    for shape in backend.affordable(FEW_SHAPES):
        slopes = every_other(backend.slopes(shape.heads))
        check(*backend.qkv(shape), alibi_slopes=slopes)
        check(*backend.qkv(shape), alibi_slopes=slopes, q_offset=-7, scale=-0.1)


def test_sinks(backend):
    for index, shape in enumerate(backend.affordable(SHAPES)):
        sinks = 4 + backend.randn(shape.heads, dtype=float32)
        check(*backend.qkv(shape), sinks=sinks, causal=True, lse_gradient=index % 2 == 0)


def test_sinks_that_are_extreme_or_alone_in_a_row(backend):
    sinks = torch.tensor([300.0, -300.0, 0.5], device=backend.device)
    lse = check(*backend.qkv(Shape(1, 20, 12, 3, 1)), sinks=sinks, causal=True, lse_gradient=True)["lse"]
    assert_near("lse of rows without keys", lse[0, :, :8], sinks[:, None].expand(3, 8), 1e-3)
    check(*backend.qkv(Shape(1, 20, 0, 3, 1)), sinks=sinks, causal=True, lse_gradient=True)


def test_terms_together(backend):
    """Also fixes their order: the cap applies to the scaled product alone."""
    for shape in backend.affordable(FEW_SHAPES):
        check(
            *backend.qkv(shape, bfloat16, 128),
            window=(shape.keys // 2, 9),
            softcap=4.0,
            alibi_slopes=backend.slopes(shape.heads),
            sinks=backend.randn(shape.heads, dtype=bfloat16),
            dropout_p=0.1,
        )


def test_terms_keep_fp32_precision(backend):
    backend.require(float32)
    for shape in backend.affordable([TINY, MEDIUM]):
        terms = {"alibi_slopes": backend.slopes(shape.heads), "sinks": backend.randn(shape.heads, dtype=float32)}
        check(*backend.qkv(shape, float32, 32), softcap=50.0, dropout_p=0.25, lse_gradient=True, **terms)
