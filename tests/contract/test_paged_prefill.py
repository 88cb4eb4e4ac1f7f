"""Many queries over a paged cache, which Hopper copies in runs or gathers. Every slot that no query sees holds NaN."""

import pytest
import torch
from support.backends import BACKENDS
from support.caches import E4M3, Storage, check_cache
from support.compare import assert_within
from support.shapes import Shape

import attnkit
from attnkit import reference
from attnkit.backends import dispatch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("page", "dim", "window"), [(16, 128, None), (48, 64, 16), (256, 128, 200), (64, 256, None), (32, 80, 100)]
)
def test_pages_against_the_reference(gpu_backend, page, dim, window):
    options = {"causal": True} if window is None else {"window": (window, 0)}
    for shape in (Shape(3, 384, 1500, 4, 2), Shape(24, 190, 1000, 8, 2)):
        check_cache(gpu_backend, shape, new=shape.queries, page=page, dim=dim, dtype=torch.bfloat16, **options)


def test_a_padding_sequence_gives_zeros(gpu_backend):
    (q, k, v), pages = gpu_backend.qkv(Shape(2, 20, 20, 2, 1)), gpu_backend.randn(2, 3, 16, 1, 64)
    pages[:, 0] = torch.nan
    places = {"cache_seqlens": gpu_backend.ints([0, 0]), "block_table": gpu_backend.ints([[2, 1], [-1, -1]])}
    out = attnkit.attention_with_kvcache(q, *pages, k=k, v=v, causal=True, **places)
    torch.cuda.synchronize()
    torch.testing.assert_close(out[:1], attnkit.attention(q[:1], k[:1], v[:1], causal=True), atol=4e-3, rtol=0)
    assert not out[1].any() and pages[:, 0].isnan().all()


@pytest.mark.parametrize(("page", "window"), [(16, None), (24, None), (64, 9)])
def test_the_fastest_back_end_takes_any_pages(page, window):
    """On Hopper TMA copies the first, and the others are gathered."""
    best, shape = BACKENDS[-1], Shape(8, 384, 768, 8, 2)
    before = dispatch.served[best.name]
    check_cache(best, shape, new=384, page=page, dim=128, dtype=torch.bfloat16, window=(window, 0))
    assert dispatch.served[best.name] == before + 1


def test_an_e4m3_cache(gpu_backend):
    options = {"page": 16, "dim": 128, "dtype": torch.bfloat16, "descale": (None, 0.03, 0.05), "causal": True}
    check_cache(gpu_backend, Shape(8, 384, 1000, 8, 2), new=384, **options)


def test_e4m3_queries_follow_the_table():
    gpu, shape = BACKENDS[-1], Shape(8, 384, 768, 8, 2)
    q, k, v = (x.to(E4M3) for x in gpu.qkv(shape))
    ends = gpu.ints([shape.keys] * shape.batch)
    storage = Storage(ends, shape.keys, 64)
    pages = (storage.holding(x.half()).to(E4M3) for x in (k, v))
    out = attnkit.attention_with_kvcache(q, *pages, cache_seqlens=ends, **storage.options)
    assert_within("out", out, reference.attention(q.half(), k.half(), v.half())[0], 0.035)
