"""triangle_attention: a pair bias shared by rows, a key mask for each row, and -1e9 for a hidden score."""

import pytest
import torch
from support.compare import UNIT, assert_accurate, assert_near, describe, differentiate, random_dout
from torch import bfloat16, float16, float32

import attnkit


def make(backend, size, dtype, dim, bias_dtype=None):
    batch, rows, heads, length = size
    q, k, v = (backend.randn(batch, rows, heads, length, dim, dtype=dtype) for _ in range(3))
    bias = backend.randn(batch, 1, heads, length, length, dtype=bias_dtype or dtype)
    mask = backend.coins(batch, rows, 1, 1, length)
    mask[..., length - length // 3 :] = False
    mask[:, -1] = False  # a row of padding
    return {"q": 2 * q, "k": k, "v": v, "bias": bias}, mask


SMALL = (2, 2, 1, 21)  # (B, N, H, S)
ODD_SIZES = [SMALL, (2, 5, 4, 151), (2, 131, 4, 131)]
ALIGNED_SIZES = [(1, 2, 2, 32), (1, 9, 4, 144), (2, 80, 4, 80), (1, 20, 4, 512)]


def check_triangle(inputs, mask, scale=None):
    def oracle(dtype, q, k, v, bias):
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = scores + bias.to(torch.promote_types(dtype, float32))
        if mask is not None:
            scores = torch.where(mask, scores, -1e9)
        return scores.softmax(dim=-1).to(dtype) @ v, scores.logsumexp(dim=-1)

    dout = random_dout(inputs["q"], inputs["v"])
    got = differentiate(lambda **x: (attnkit.triangle_attention(**x, mask=mask, scale=scale), None), inputs, dout)
    assert got["out"].dtype == inputs["q"].dtype
    with torch.no_grad():  # It then works out no LSE.
        assert torch.equal(got["out"], attnkit.triangle_attention(**inputs, mask=mask, scale=scale))
    assert_accurate(got, oracle, inputs, dout, layout="bhsd", label=describe(**inputs, mask=mask, scale=scale))
    return got


@pytest.mark.parametrize(
    ("dtype", "dim", "bias_dtype", "sizes"),
    [
        (bfloat16, 32, float32, ALIGNED_SIZES),
        (bfloat16, 48, bfloat16, ALIGNED_SIZES),
        (bfloat16, 160, bfloat16, ALIGNED_SIZES[:2]),
        (float16, 8, float16, ODD_SIZES),
        (float32, 24, float32, ODD_SIZES),
    ],
    ids=["bf16-32", "bf16-48", "bf16-160", "fp16-8", "fp32-24"],
)
def test_against_the_eager_form(backend, dtype, dim, bias_dtype, sizes):
    backend.require(dtype)
    for size in sizes if backend.on_gpu else sizes[: 1 if backend.interpreted else 2]:
        check_triangle(*make(backend, size, dtype, dim, bias_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [16, 32])
def test_pair_rows_that_share_a_tile_of_the_bias(gpu_backend, dim):
    """Hopper takes four at a time. Here some are left over, a whole set is padding, and the bias is unaligned."""
    for size in ((2, 10, 4, 200), (1, 131, 2, 131), (1, 11, 1, 65), (1, 150, 4, 320)):
        inputs, mask = make(gpu_backend, size, bfloat16, dim)
        mask[:, 3:8] = False
        check_triangle(inputs, mask if dim == 32 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("trouble", ["a late key", "a low row", "a high hidden key", "a hiding bias"])
def test_pair_rows_whose_scores_lie_far_from_their_reference(gpu_backend, trouble):
    inputs, mask = make(gpu_backend, (1, 50, 4, 400), bfloat16, 32)
    q, k, bias = inputs["q"], inputs["k"], inputs["bias"]
    q[..., 0], k[..., 0] = 16, 0
    if trouble == "a late key":
        k[:, ::7, :, 200, 0], mask[:, ::7, ..., 200] = 40, True
    elif trouble == "a low row":
        k[:, 1::4, ..., 0] = -40
    elif trouble == "a high hidden key":
        k[..., 5, 0], mask[..., 5] = 1000, False
    else:
        bias[..., :100] = -torch.inf
    check_triangle(inputs, mask)


def test_without_a_mask_and_with_a_scale(backend):
    inputs, _ = make(backend, SMALL, float16, 16)
    check_triangle(inputs, None, scale=0.2)


def test_inputs_as_a_model_lays_them_out(backend):
    """Heads come out of a projection after the sequence axis, and the bias with its heads last."""
    inputs, mask = make(backend, SMALL, float16, 8)
    inputs |= {name: inputs[name].transpose(2, 3).contiguous().transpose(2, 3) for name in "qkv"}
    inputs["bias"] = inputs["bias"].movedim(2, -1).contiguous().movedim(-1, 2)
    check_triangle(inputs, mask)


def test_a_row_of_padding_is_the_mean_of_v(backend):
    inputs, mask = make(backend, SMALL, float16, 8)
    got = check_triangle(inputs, torch.zeros_like(mask))
    mean = inputs["v"].double().mean(dim=-2, keepdim=True).expand_as(got["out"])
    assert_near("out", got["out"], mean, 2 * UNIT[float16])
    for name in ("dq", "dk", "dbias"):
        assert_near(name, got[name], torch.zeros_like(got[name]), 0)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("bias", torch.zeros(1, 1, 2, 5, 6)),
        ("mask", torch.ones(1, 4, 1, 1, 5, dtype=torch.bool)),
        ("v", torch.zeros(1, 3, 2, 6, 8)),
    ],
    ids=["bias", "mask", "v"],
)
def test_a_wrong_shape_is_named(name, wrong):
    q = torch.zeros(1, 3, 2, 5, 8)
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        attnkit.triangle_attention(**{"q": q, "k": q, "v": q, "bias": torch.zeros(1, 1, 2, 5, 5), name: wrong})
