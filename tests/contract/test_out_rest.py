"""An accurate dq, where attention is spread over many values with an offset.

With delta from the rounded output alone, dq is several times as far off as eager's in these cases.
"""

from functools import partial

import pytest
import torch
from support.compare import random_dout, run
from support.offsets import assert_dq_beats_eager, clusters, two_kinds
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.sparse import Pattern


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256), (320, 320)])
def test_keys_in_clusters(backend, dim, value_dim):
    if backend.interpreted and dim > 72:
        pytest.skip("only Hopper has other kernels for wide heads")
    q, k, v = two_kinds(backend, 70, 700, dim)
    assert_dq_beats_eager(q, k, v[..., :value_dim], causal=True)


@pytest.mark.parametrize("queries", [16, 65])
def test_only_the_values_have_an_offset(backend, queries):
    keys = 1024 if backend.interpreted else 4096
    q, k, v = (backend.randn(1, length, 1, 64, dtype=torch.bfloat16) for length in (queries, keys, keys))
    assert_dq_beats_eager(q, k, v + 8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_rows(gpu_backend, dtype):
    """Tensor cores cut off what they add, so the output's error grows with the keys."""
    for keys in (2**11, 2**12, 2**14, 2**15, 2**18):
        for spread in (0.3, 1.0, 2.0):
            inputs = two_kinds(gpu_backend, 64, keys, spread=spread)
            assert_dq_beats_eager(*(x.to(dtype) for x in inputs), label=f"{keys} keys, spread {spread}")


@pytest.mark.parametrize("count", [8, 64])
def test_each_query_sees_a_cluster_of_its_own(backend, count):
    each = 40 if backend.interpreted and count > 8 else 200
    k, v = (clusters(backend, count, each * count, 64, size) for size in (1, 8))
    q = backend.randn(1, 64, 1, 64, dtype=k.dtype)
    rows, columns = (torch.arange(x.shape[1], device=q.device) % count for x in (q, k))
    assert_dq_beats_eager(q, k, v, mask=rows[:, None] == columns)


def test_two_documents_with_offsets_of_their_own(backend):
    k, v = (torch.cat([clusters(backend, 1, 640, 64, size) for _ in range(2)], 1) for size in (6, 0.7))
    q = backend.randn(1, 64, 1, 64, dtype=k.dtype)
    rows, columns = (torch.arange(x.shape[1], device=q.device) < x.shape[1] // 2 for x in (q, k))
    assert_dq_beats_eager(q, k, v, mask=rows[:, None] == columns)


def test_a_packed_batch(backend):
    q, k, v = (x[0] for x in two_kinds(backend, 110, 1000, heads=2))
    edges = {"cu_seqlens_q": backend.ints([0, 40, 40, 105]), "cu_seqlens_k": backend.ints([0, 400, 400, 990])}
    assert_dq_beats_eager(q, k, v, layout="thd", **edges)


@pytest.mark.parametrize("way", ["checkpoint", "compile", "vmap", "jvp"])
def test_through_pytorch(backend, way):
    q, k, v = two_kinds(backend, 40, 700)
    attend = partial(attnkit.attention, k=k, v=v)
    ways = {
        "checkpoint": lambda q: checkpoint(attend, q, use_reentrant=False),
        "compile": lambda q: torch.compile(attnkit.attention, backend="aot_eager", fullgraph=True)(q, k, v),
        "vmap": lambda q: torch.vmap(attend)(q[None])[0],
        "jvp": lambda q: torch.func.jvp(attend, (q,), (torch.ones_like(q),))[0],
    }
    assert_dq_beats_eager(q, k, v, attend=ways[way])


def test_the_backward_after_fp8(backend):
    q, k, v = two_kinds(backend, 40, 700)
    assert_dq_beats_eager(q, k, v, attend=partial(attnkit.attention, k=k, v=v, precision="fp8"))


@pytest.mark.gpu
def test_pair_rows_that_share_a_bias(gpu_backend):
    q, k, v = (x.transpose(1, 2).repeat(4, 1, 1, 1) for x in two_kinds(gpu_backend, 128, 704, 32))
    assert_dq_beats_eager(q, k, v, layout="bhsd", bias=gpu_backend.randn(1, 1, 128, 704, dtype=q.dtype))


@pytest.mark.gpu
def test_latent_heads_that_share_their_indices(gpu_backend):
    q, k, v = two_kinds(gpu_backend, 33, 512, 576, 64)
    k[..., :256] = v[..., :256]
    pattern = Pattern.from_indices(torch.arange(512, device=q.device).expand(1, 1, 33, -1))
    assert_dq_beats_eager(q, k, k[..., :512], sparsity=pattern)


@pytest.mark.parametrize("logit", [100, 900])
def test_a_row_that_attends_to_one_key_has_no_dq(backend, logit):
    """A fused multiply-add leaves its weight a little off 1, and the output a little off its value."""
    q, k, v = (backend.randn(1, length, 1, 64) for length in (70, 50, 50))
    q[..., 0], k[..., 0], k[:, 7, :, 0] = 16, 0, logit / 2
    assert run(q, k, v, random_dout(q, v))["dq"].abs().max() < 2e-6 * logit


def test_keeping_the_rest_leaves_the_output_alone(backend):
    q, k, v = two_kinds(backend, 70, 200)
    assert torch.equal(run(q, k, v, q, causal=True)["out"], attnkit.attention(q, k, v, causal=True))


def test_saved_tensors_that_a_hook_rounds(backend):
    """Some outputs become 0, beside a rest that was not theirs."""
    q, k, v = backend.randn(3, 1, 40, 1, 64, dtype=torch.bfloat16)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.round() if x.itemsize == 2 else x, lambda x: x):
        assert run(q, k, v, q)["dq"].isfinite().all()
