"""Many queries over a paged cache, which Hopper copies in runs. Every slot that no query sees holds NaN."""

import pytest
import torch
from support.backends import BACKENDS
from support.caches import check_cache
from support.shapes import Shape

import attnkit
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


@pytest.mark.skipif(BACKENDS[-1].name != "hopper", reason="there is a choice only on Hopper")
@pytest.mark.parametrize(("page", "window", "wanted"), [(16, None, "hopper"), (24, None, "triton"), (64, 9, "triton")])
def test_what_tma_cannot_copy_goes_to_the_portable_kernels(page, window, wanted):
    before, shape = dispatch.served[wanted], Shape(8, 384, 768, 8, 2)
    check_cache(BACKENDS[-1], shape, new=384, page=page, dim=128, dtype=torch.bfloat16, window=(window, 0))
    assert dispatch.served[wanted] == before + 1
