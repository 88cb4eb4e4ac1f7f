"""Each option at head sizes above 128, where Hopper's backward has other kernels."""

import pytest
import torch
from support.compare import check
from support.patterns import map_pattern
from support.shapes import CROWDED, FEW_PACKINGS, MEDIUM, TINY, Shape, aligned

SHAPES = [TINY, MEDIUM, Shape(1, 640, 129, 3, 1), CROWDED._replace(batch=9)]


@pytest.mark.parametrize("dims", [(256, 256), (64, 160), (136, 24)], ids=str)
def test_a_window_over_a_range_of_keys(backend, dims):
    for shape in backend.affordable(SHAPES):
        ends = backend.randint(shape.keys // 2, shape.keys, shape.batch)
        options = {"window": (150, 9), "key_range": (ends // 3, ends), "lse_gradient": True}
        check(*backend.qkv(shape, torch.bfloat16, *dims), **options)


def test_every_score_term_and_dropout(backend):
    for shape in backend.affordable(aligned(SHAPES)):
        mask = backend.coins(shape.batch, 1, 1, shape.keys)
        mask[::2, ..., shape.keys // 4 : shape.keys * 3 // 4] = False
        mask[1::3] = True
        terms = {"bias": backend.randn(shape.heads, shape.queries, shape.keys), "sinks": backend.randn(shape.heads)}
        terms |= {"mask": mask, "alibi_slopes": backend.slopes(shape.heads), "softcap": 6.0, "dropout_p": 0.25}
        check(*backend.qkv(shape, dim=192), causal=True, **terms)


def test_packed(backend):
    for packing in backend.affordable(FEW_PACKINGS):
        inputs, options = backend.packed(packing, dim=192, value_dim=128)
        check(*inputs, causal=True, deterministic=True, **options)


@pytest.mark.parametrize("blocks", [(64, 128), (128, 64)], ids=str)
def test_a_block_map(backend, blocks):
    for shape in backend.affordable(SHAPES):
        pattern = map_pattern(backend, (shape.batch, shape.heads), shape.queries, shape.keys, *blocks)
        check(*backend.qkv(shape, dim=256), sparsity=pattern, causal=True)
