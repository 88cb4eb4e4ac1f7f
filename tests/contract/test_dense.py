"""Dense attention: dtypes, head sizes, lengths, layouts and scales."""

import pytest
import torch
from support.compare import UNIT, assert_accurate, assert_near, check, differentiate, oracle_for, random_dout, run
from support.shapes import CROWDED, EDGE_SHAPES, FEW_SHAPES, MEDIUM, SHAPES, TINY, Shape
from torch import bfloat16, float16, float32

import attnkit


@pytest.mark.parametrize(
    ("dtype", "dim", "causal"),
    [(float16, 64, False), (float16, 64, True), (bfloat16, 128, False), (bfloat16, 128, True)],
    ids=str,
)
def test_lengths_and_head_groups(backend, dtype, dim, causal):
    for index, shape in enumerate(backend.affordable(SHAPES + EDGE_SHAPES)):
        check(*backend.qkv(shape, dtype, dim), causal=causal, lse_gradient=index % 2 == 1)


@pytest.mark.parametrize(
    ("dtype", "dims", "causal"),
    [
        (float16, (16,), False),
        (bfloat16, (8,), True),
        (bfloat16, (24,), False),
        (float16, (32,), True),
        (float16, (40, 48), True),
        (bfloat16, (72, 80), False),
        (float16, (88, 96), True),
        (float16, (1, 3, 13), False),
        (float16, (33, 63), False),
        (float32, (32,), False),
        (float32, (128,), True),
        (bfloat16, (160, 192), False),
        (float16, (192,), True),
        (bfloat16, (256,), True),
        (float16, (200, 256), False),
        (float16, (512,), False),
    ],
    ids=str,
)
def test_head_sizes(backend, dtype, dims, causal):
    backend.require(dtype)
    for dim in backend.sample(dims, 3):
        large = CROWDED if dim <= 128 else CROWDED._replace(batch=6)
        for shape in backend.affordable([TINY, MEDIUM, large, Shape(1, 1200, 1500, 4, 1)]):
            check(*backend.qkv(shape, dtype, dim), causal=causal)


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [
        (bfloat16, 128, 64),
        (bfloat16, 256, 64),
        (float16, 256, 192),
        (float16, 24, 120),
        (bfloat16, 192, 128),
        (float32, 64, 8),
        (float32, 16, 32),
    ],
    ids=str,
)
def test_values_of_another_head_size(backend, dtype, dim, value_dim):
    backend.require(dtype)
    for shape in backend.affordable(FEW_SHAPES):
        check(*backend.qkv(shape, dtype, dim, value_dim), causal=True)


@pytest.mark.parametrize("dim", [24, 40, 64])
def test_many_queries_over_few_keys(gpu_backend, dim):
    """Cross-attention has tiles of its own, of which each program takes several."""
    for shape in (Shape(6, 2100, 77, 8, 8), Shape(200, 128, 128, 6, 2)):
        check(*gpu_backend.qkv(shape, bfloat16, dim))


def test_heads_before_sequence(backend):
    for shape in backend.affordable(FEW_SHAPES):
        q, k, v = (x.transpose(1, 2).contiguous() for x in backend.qkv(shape))
        check(q, k, v, layout="bhsd", causal=True, lse_gradient=True)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_any_number_of_batch_axes(backend, layout):
    inputs = [x if layout == "bshd" else x.transpose(1, 2) for x in backend.qkv(Shape(4, 9, 21, 2, 1))]
    check(*(x[0] for x in inputs), layout=layout)
    check(*(x.unflatten(0, (2, 1, 2)) for x in inputs), layout=layout, lse_gradient=True)
    # No single stride steps through these two batch axes.
    check(*(x.unflatten(0, (2, 2)).transpose(0, 1) for x in inputs), layout=layout)


@pytest.mark.parametrize("scale", [0.0, -0.17, 0.4])
def test_scale(backend, scale):
    for shape in backend.affordable([TINY, MEDIUM]):
        check(*backend.qkv(shape), scale=scale, causal=True)


@pytest.mark.parametrize("shift", [2048, -2048, 983_040, -983_040])
def test_scores_far_from_zero(backend, shift):
    """One channel adds the same large number to every score, which softmax ignores."""

    def shifted(q, k, v):
        q = torch.cat([q, torch.full_like(q[..., :1], 2048)], dim=-1)
        k = torch.cat([k, torch.full_like(k[..., :1], shift / 256)], dim=-1)
        out, lse = attnkit.attention(q, k, v, scale=1 / 8, causal=True, return_lse=True)
        assert_near("lse", lse.detach(), torch.full_like(lse, shift), 20)
        return out, None

    for shape in backend.affordable([TINY, MEDIUM]):
        q, k, v = backend.qkv(shape, dim=63, value_dim=64)
        inputs, dout = {"q": q, "k": k, "v": v}, random_dout(q, v)
        oracle = oracle_for(q, k, {"scale": 1 / 8, "causal": True})
        # fp32 holds a score of this size only to a few parts in 2^23.
        slack = abs(shift) * 2**-21
        assert_accurate(differentiate(shifted, inputs, dout), oracle, inputs, dout, label=shape, slack=slack)


def test_one_score_far_above_the_rest(backend):
    """The running maximum jumps by thousands, in whichever tile a row's best key lies."""
    keys = 150 if backend.interpreted else 1500
    _, k, v = backend.qkv(Shape(1, 1, keys, 1, 1))
    k = k.sign()  # equal norms, so each key matches itself best
    best = torch.randperm(keys, device=backend.device)[:60]
    dout = random_dout(k[:, best], v)
    got = run(512 * k[:, best], k, v, dout)
    assert_near("out", got["out"], v[:, best], 4 * UNIT[float16])
    assert_near("dv", got["dv"], torch.zeros_like(v).index_copy(1, best, dout), 8 * UNIT[float16])


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_tensors(backend, empty):
    check(*backend.qkv(TINY._replace(**{empty: 0})), causal=True)


def test_fp32_output_is_not_rounded_on_the_way(backend):
    for shape in backend.affordable(FEW_SHAPES):
        out = check(*backend.qkv(shape), causal=True, out_dtype=float32)["out"]
        assert (out != out.half()).float().mean() > 0.4


def test_lse_is_returned_only_on_request(backend):
    q, k, v = backend.qkv(TINY)
    assert torch.equal(attnkit.attention(q, k, v), attnkit.attention(q, k, v, return_lse=True)[0])
