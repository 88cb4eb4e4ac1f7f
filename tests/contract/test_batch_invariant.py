"""Under `batch_invariant`, a row has the same bits however it is batched, packed, chunked, paged or decoded."""

from contextlib import nullcontext

import pytest
import torch
from support.backends import BACKENDS
from support.caches import Storage
from support.compare import assert_forward_accurate, assert_same, run
from support.shapes import Shape

import attnkit
from attnkit.runtime import plan_cache
from attnkit.sparse import Pattern

pytest.importorskip("triton")


def product_in_one_order(builder, a, b, total, *_):
    """For the interpreter. NumPy's own rounds a row by where it stands in the tile, as tensor cores do not."""
    terms = a.data.astype("float32")[:, :, None] * b.data.astype("float32")
    return type(total)(terms.cumsum(1)[:, -1] + total.data, total.dtype.scalar)


@pytest.fixture(params=BACKENDS[1:], ids=lambda backend: backend.name)
def kernels(request, monkeypatch):
    """The interpreter gets shorter splits, so that a short sequence has several."""
    backend = request.param
    if backend.interpreted:
        monkeypatch.setattr("attnkit.backends.common.fixed_splits.SPLIT_KEYS", 64)
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", product_in_one_order)
    plan_cache.clear()
    with attnkit.use_backend(backend.name):
        yield backend
    plan_cache.clear()


@pytest.mark.parametrize("kind", [pytest.param("causal", marks=pytest.mark.gpu), "terms"])
def test_a_row_has_the_same_bits_however_it_is_served(kernels, kind):
    """In the first call one program takes all of a row's splits. In the short ones each split has its own."""
    queries, keys, heads, key_heads = (66, 140, 1, 1) if kernels.interpreted else (2100, 2100, 6, 2)
    dtype, dim = (torch.bfloat16, 128) if kind == "causal" else (torch.float32, 32)
    if kernels.name == "hopper" and kind == "terms":
        dtype, dim = torch.float16, 96
    q, k, v = kernels.qkv(Shape(2, keys, keys, heads, key_heads), dtype, dim)
    terms = {"causal": True}
    if kind == "terms":
        terms |= {"window": (keys * 2 // 3, 0), "softcap": 9.0, "alibi_slopes": kernels.slopes(heads) / 64}
        terms["sinks"] = kernels.randn(heads)
    options = terms | {"batch_invariant": True, "return_lse": True}
    out, lse = attnkit.attention(q[:1, -queries:], k[:1], v[:1], **options)
    assert_forward_accurate(out, lse, q[:1, -queries:], k[:1], v[:1], label=kind, **terms)

    def assert_rows(got, stop, label):
        rows = slice(stop - keys + queries - len(got[0]), stop - keys + queries)
        assert_same({"out": got[0], "lse": got[1]}, {"out": out[0, rows], "lse": lse[0, :, rows]}, label, exactly=True)

    end = keys - 3
    if kernels.on_gpu:
        got = attnkit.attention(*(x.repeat(9, 1, 1, 1) for x in (q, k, v)), **options)
        assert_rows([x[0] for x in got], keys, "a batch")
        got = attnkit.attention(q[:1, 700:1000], k[:1, :1000], v[:1, :1000], **options)
        assert_rows([x[0] for x in got], 1000, "a chunk")
    packed = torch.cat([q[1, :1], q[0, end - 2 : end]]), *(torch.cat([x[1, :11], x[0, :end]]) for x in (k, v))
    edges = {"cu_seqlens_q": kernels.ints([0, 1, 3]), "cu_seqlens_k": kernels.ints([0, 11, 11 + end])}
    got = attnkit.attention(*packed, layout="thd", **edges, **options)
    assert_rows((got[0][1:], got[1][:, 1:]), end, "packed")

    ends = kernels.ints([end, 9])
    got = attnkit.attention_with_kvcache(q[:, end - 1 : end], k, v, cache_seqlens=ends, **options)
    assert_rows([x[0] for x in got], end, "decoding")
    for page, new in kernels.sample([(24, 3), (256, keys // 2)], 2):
        storage, edges = Storage(ends, keys, page), kernels.ints([0, new, new + 1])
        own = [torch.cat([x[0, end - new : end], x[1, 8:9]]) for x in (q, k, v)]
        places = {"cache_seqlens": ends - edges.diff(), "cu_seqlens_q": edges, "k": own[1], "v": own[2]}
        caches = map(storage.holding, (k, v))
        got = attnkit.attention_with_kvcache(own[0], *caches, **places, **storage.options, **options)
        assert_rows((got[0][:new], got[1][:, :new]), end, f"pages of {page}")


def test_splits_skip_what_a_key_mask_hides(kernels):
    keys = 200 if kernels.interpreted else 3000
    q, k, v = kernels.qkv(Shape(1, 1, keys, 2, 1))
    mask = kernels.coins(keys)
    mask[keys // 7 : keys // 2] = False
    got = attnkit.attention(q, k, v, mask=mask, batch_invariant=True, return_lse=True)
    assert_forward_accurate(*got, q, k, v, mask=mask, label="a key mask")


def test_it_has_a_backward():
    """On a GPU that of any back end."""
    backend = BACKENDS[1]
    q, k, v = (x.requires_grad_() for x in backend.qkv(Shape(1, 20, 20, 1, 1)))
    with attnkit.use_backend("triton") if backend.interpreted else nullcontext():
        got = run(q, k, v, dout := torch.randn_like(q), causal=True, batch_invariant=True)
        assert_same(got, run(q, k, v, dout, causal=True))


def test_what_cannot_keep_the_promise_is_refused():
    q = torch.zeros(1, 4, 1, 16)
    pattern = Pattern.from_block_map(torch.ones(1, 1, dtype=torch.bool))
    for options in ({"sparsity": pattern}, {"precision": "fp8"}):
        with pytest.raises(ValueError, match=f"batch_invariant is given with {next(iter(options))}"):
            attnkit.attention(q, q, q, batch_invariant=True, **options)
    with pytest.raises(ValueError, match="batch_invariant is given with num_splits"):
        attnkit.attention_with_kvcache(q, q, q, cache_seqlens=4, num_splits=2, batch_invariant=True)
    with pytest.raises(ValueError, match=r"cpu back end.*batch_invariant"):
        attnkit.attention(q, q, q, batch_invariant=True)
