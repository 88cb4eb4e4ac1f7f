"""Patterns from indices: each query has keys of its own, which the heads of a key head share."""

import pytest
import torch
from support.caches import Storage
from support.compare import assert_forward_accurate, assert_near, assert_within, check, random_dout, run
from support.faults import assert_only_spoiled, faulty
from support.patterns import picks
from support.shapes import Shape
from torch import tensor, zeros

import attnkit
from attnkit.sparse import Pattern


@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(6, 2, 64), (128, 1, 576)], ids=str)
def test_forward_and_backward(general_backend, heads, key_heads, dim):
    backend = general_backend
    batch, queries, keys, count = (1, 3, 50, 40) if backend.interpreted else (2, 70, 300, 100)
    q, k, v = backend.qkv(Shape(batch, queries, keys, heads if backend.on_gpu else min(heads, 6), key_heads), dim=dim)
    pattern = Pattern.from_indices(picks(backend, batch, key_heads, queries, count, keys=keys))
    check(q, k, k[..., :512] if dim > 512 else v, sparsity=pattern)


@pytest.mark.gpu
@pytest.mark.parametrize(("dims", "options"), [((576, 512), {"causal": True}), ((328, 320), {})], ids=str)
def test_latent_heads(gpu_backend, dims, options):
    """Hopper has kernels of its own for these. The keys share an offset, and the first shapes split their lists."""
    for shape, count in (
        (Shape(1, 3, 900, 128, 1), 700),
        (Shape(2, 5, 90, 40, 2), 9),
        (Shape(2, 170, 300, 64, 1), 130),
    ):
        q, k, _ = gpu_backend.qkv(shape, torch.bfloat16, dims[0])
        k[..., -8:] += 4
        indices = picks(gpu_backend, shape.batch, shape.key_heads, shape.queries, count, keys=shape.keys)
        sinks = None if options else gpu_backend.randn(shape.heads)
        check(
            q, k, k[..., : dims[1]], sparsity=Pattern.from_indices(indices), sinks=sinks, lse_gradient=True, **options
        )


@pytest.mark.gpu
def test_packed_latent_heads_and_an_explicit_backward(gpu_backend):
    q, k, _ = (x[0] for x in gpu_backend.qkv(Shape(1, 75, 210, 24, 1), torch.bfloat16, 576))
    pattern, v = Pattern.from_indices(picks(gpu_backend, 2, 1, 70, 90, keys=150)), k[..., :512]
    options = {"cu_seqlens_q": gpu_backend.ints([0, 70, 73]), "cu_seqlens_k": gpu_backend.ints([0, 150, 200])}
    options |= {"sparsity": pattern, "layout": "thd", "max_seqlen_q": 70, "max_seqlen_k": 150}
    check(q, k, v, **options)
    want = run(q, k, v, dout := random_dout(q, v), **options)
    got = attnkit.attention_backward(dout, q, k, v, want["out"], want["lse"], **options)
    for name in ("dq", "dk", "dv"):
        assert_within(name, getattr(got, name), want[name], 0.02)


def test_with_score_terms_and_a_repeatable_backward(general_backend):
    backend = general_backend
    queries, heads = (3, 2) if backend.interpreted else (70, 80)
    q, k, v = backend.qkv(Shape(1, queries, 75, heads, 1))
    indices = picks(backend, queries, 20, keys=75, dtype=torch.int64).T.contiguous().T
    terms = {
        "bias": backend.randn(heads, queries, 75),
        "mask": backend.coins(heads, 1, 75),
        "sinks": backend.randn(heads),
    }
    check(q, k, v, sparsity=Pattern.from_indices(indices), causal=True, deterministic=True, **terms)


def test_a_softcap_over_keys_and_values_with_an_offset(general_backend):
    """A pass of its own then mends delta."""
    q, k, v = general_backend.qkv(Shape(1, 1, 30, 6, 2))
    check(q / 8, k + 8, v + 30, sparsity=Pattern.from_indices(picks(general_backend, 2, 1, 20, keys=30)), softcap=20.0)


def test_packed_sequences(general_backend):
    backend = general_backend
    q, k, v = (x[0] for x in backend.qkv(Shape(1, 5, 41, 2, 1)))
    edges = {"cu_seqlens_q": backend.ints([0, 3, 4]), "cu_seqlens_k": backend.ints([0, 30, 40])}
    pattern = Pattern.from_indices(picks(backend, 2, 1, 3, 12, keys=30))
    check(q, k, v, sparsity=pattern, layout="thd", max_seqlen_q=3, max_seqlen_k=30, **edges)


@pytest.mark.parametrize("is_packed", [False, True])
def test_over_pages_in_which_only_the_listed_keys_are_numbers(backend, is_packed):
    dim, width = (576, 512) if backend.name == "hopper" else (80, 64)
    (q, k, _), ends = backend.qkv(Shape(2, 3, 320, 4, 1), dim=dim), backend.ints([320, 200])
    pattern, storage = Pattern.from_indices(picks(backend, 2, 1, 3, 40, keys=320)), Storage(ends, 320, 16)
    cache = storage.holding(k.where(pattern.counts(320).any(-2).mT[..., None], torch.nan))
    options = {"sparsity": pattern, "causal": True, "cache_seqlens": ends, "return_lse": True} | storage.options
    if is_packed:
        options["cu_seqlens_q"] = backend.ints([0, 3, 6])
        out, lse = attnkit.attention_with_kvcache(q.flatten(0, 1), cache, cache[..., :width], num_splits=2, **options)
        out, lse = out.view(2, 3, 4, width), lse.view(4, 2, 3).transpose(0, 1)
    else:
        out, lse = attnkit.attention_with_kvcache(q, cache, cache[..., :width], **options)
    terms = {"sparsity": pattern, "causal": True, "key_range": (None, ends), "q_offset": ends - 3}
    assert_forward_accurate(out, lse, q, k, k[..., :width], label="pages", **terms)


def test_probabilities(general_backend):
    q = general_backend.randn(1, 2, 2, 64) * 0
    pattern = Pattern.from_indices(general_backend.ints([[[0, 0, 1, -1], [-1] * 4], [[1, -1, -1, -1], [1, 0, -1, -1]]]))
    want = tensor([[[[2 / 3, 1 / 3], [0, 0]], [[0, 1], [0.5, 0.5]]]], device=q.device)
    assert_near("probs", attnkit.attention_probs(q, q, sparsity=pattern), want, 1e-5)


@pytest.mark.parametrize("wrong", [-2, 20, 2**32 + 3])
def test_an_index_out_of_range(backend, wrong):
    q, k, v = backend.qkv(Shape(1, 2, 20, 2, 1), dim=576 if backend.name == "hopper" else 64)
    v = k[..., :512] if backend.name == "hopper" else v

    def call(last):
        indices = backend.ints([[3, 19], [4, last]], torch.int64)
        return attnkit.attention(q, k, v, sparsity=Pattern.from_indices(indices))[0]

    want = call(5)
    assert_only_spoiled(faulty(backend, lambda: call(wrong), "sparsity"), want, 1)


def test_errors_and_what_a_pattern_tells():
    q, k = zeros(1, 2, 4, 16), zeros(1, 4, 2, 16)
    for indices, message in (
        (zeros(2, 3), "indices has dtype"),
        (zeros(3).int(), "indices has shape"),
        (zeros(2, 0).int(), "K at least 1"),
        (zeros(4, 2, 3).int(), "by key head"),
        (zeros(1, 3).int(), r"expected \(1, 2, 2, 3\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            attnkit.attention(q, k, k, sparsity=Pattern.from_indices(indices))
    pattern = Pattern.from_indices(tensor([[3, 3, -1], [0, 1, 2]]))
    assert pattern.counts(4).tolist() == [[0, 0, 0, 2], [1, 1, 1, 0]] and pattern.density(4) == 0.5
    assert repr(pattern) == "Pattern(indices (2, 3))"
    with pytest.raises(ValueError, match="precision is 'fp8' with a pattern from indices"):
        attnkit.attention(q, k, k, sparsity=pattern, precision="fp8")
