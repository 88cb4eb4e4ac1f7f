"""Latent heads: q and k of up to 576 channels, and a v that is a view of k's first ones."""

import pytest
import torch
from support.compare import assert_forward_accurate, assert_near, assert_same, assert_within, check
from support.serving import latent_step
from support.shapes import Shape
from torch import float16, float32, tensor, zeros

import attnkit
from attnkit import attention_with_kvcache, reference
from attnkit.compat import flash_attn_interface as fa3


@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(576, 512, float16), (72, 60, float32)], ids=str)
def test_paged_decoding(backend, dim, value_dim, dtype):
    backend.require(dtype)
    shapes = [Shape(1, 2, 64, 2, 1), Shape(3, 1, 1024, 16, 1), Shape(2, 2, 208, 128, 1)]
    shapes += [Shape(2, 70, 304, 6, 2), Shape(80, 1, 1104, 4, 1), Shape(150, 3, 208, 20, 1)]
    for shape in backend.affordable(shapes):
        q, keys, terms, got = latent_step(backend, shape, dim, value_dim, dtype)
        assert_forward_accurate(*got, q, keys, keys[..., :value_dim], label=str(shape), **terms)


@pytest.mark.gpu
def test_other_widths_with_a_window_a_softcap_and_sinks(gpu_backend):
    options = {"window": (100, 0), "softcap": 7.0, "sinks": gpu_backend.randn(12), "num_splits": 3}
    q, keys, terms, got = latent_step(gpu_backend, Shape(3, 9, 800, 12, 1), 360, 296, torch.bfloat16, **options)
    del options["num_splits"]
    assert_forward_accurate(*got, q, keys, keys[..., :296], label="360 and 296", **terms, **options)


def test_an_e4m3_cache(general_backend):
    shape = general_backend.affordable([Shape(1, 1, 64, 2, 1), Shape(3, 1, 1024, 16, 1)])[-1]
    q, keys, terms, (out, _) = latent_step(general_backend, shape, 576, 512, torch.bfloat16, descale=(None, 1.0, 1.0))
    assert_within("out", out, reference.attention(q, keys, keys[..., :512], **terms)[0], 3 * torch.finfo(q.dtype).eps)


@pytest.mark.parametrize(("dim", "value_dim"), [(576, 512), (520, 24)])
def test_forward_and_backward(backend, dim, value_dim):
    """The second has a bias, whose gradient needs the scores once more."""
    if backend.name == "hopper" and value_dim < 512:
        pytest.skip("hopper takes no bias at latent heads")
    shape = backend.affordable([Shape(1, 40, 50, 2, 1), Shape(2, 200, 330, 4, 1)])[-1]
    q, k, _ = backend.qkv(shape, dim=dim)
    k[..., 512:] += 3  # An offset in the last channels, which dq must not feel.
    bias = backend.randn(shape.queries, shape.keys) if value_dim < 512 else None
    check(q, k, k[..., :value_dim], causal=True, bias=bias)


def test_probabilities_and_what_a_score_function_captures(general_backend):
    q, k, v = general_backend.qkv(Shape(1, 20, 30, 1, 1), dim=576, value_dim=16)
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 24
    assert_near("probs", attnkit.attention_probs(q, k), scores.softmax(-1), 2e-3)
    gains = torch.ones(30, device=q.device, requires_grad=True)
    got, want = (
        torch.autograd.grad(f(q, k, v, score_mod=lambda s, b, h, i, j: s * gains[j])[0].sum(), gains)[0]
        for f in (attnkit.attention, reference.attention)
    )
    assert_within("gradient", got, want, 0.01)


def test_a_view_with_other_strides_is_not_taken_for_the_first_channels(general_backend):
    q, k, _ = general_backend.qkv(Shape(1, 2, 30, 1, 1))
    got = attnkit.attention(q, k, k[..., ::2], return_lse=True)
    assert_forward_accurate(*got, q, k, k[..., ::2], label="every other channel")


def test_flash_attention_3s_qv(backend):
    q, latent, _ = backend.qkv(Shape(1, 1, 40, 2, 1), dim=576)
    (v, k), (qv, rotary) = latent.split([512, 64], -1), q.split([512, 64], -1)
    out = fa3.flash_attn_with_kvcache(rotary, k, v, qv=qv, cache_seqlens=33)
    assert_within("out", out, reference.attention(q, latent[:, :33], v[:, :33])[0], 3e-3)


def small_step(q, cache, k, **options):
    return attention_with_kvcache(q, cache, cache[..., :16], k=k, cache_seqlens=tensor([3]), **options)


def test_new_values_are_those_of_the_new_keys():
    q, cache, k = torch.randn(1, 1, 2, 24), torch.randn(1, 8, 1, 24), torch.randn(1, 1, 1, 24)
    assert torch.equal(small_step(q, cache.clone(), k, v=k[..., :16]), small_step(q, cache.clone(), k))
    with pytest.raises(ValueError, match="v is given, and v_cache is a view"):
        small_step(q, cache, k, v=k[..., 8:])
    with pytest.raises(ValueError, match="rotary_cos is given, and v_cache is a view"):
        small_step(q, cache, k, rotary_cos=zeros(8, 4), rotary_sin=zeros(8, 4))
    with pytest.raises(TypeError, match="v is None"):
        attention_with_kvcache(q, cache, cache[..., 8:], k=k, cache_seqlens=3)
    with pytest.raises(ValueError, match="precision is 'fp8' with head size 576"):
        attnkit.attention(zeros(1, 1, 1, 576), zeros(1, 1, 1, 576), zeros(1, 1, 1, 512), precision="fp8")


def test_it_compiles_whole():
    q, cache, k = torch.randn(1, 1, 2, 24), torch.randn(1, 8, 1, 24), torch.randn(1, 1, 1, 24)
    got = torch.compile(small_step, fullgraph=True, backend="aot_eager")(q, copy := cache.clone(), k)
    assert_same({"out": got, "cache": copy}, {"out": small_step(q, cache, k), "cache": cache})
