"""An accurate dq, where attention is spread over many values with an offset.

With delta from the rounded output, dq is 4 to 8 times as far off as eager's in these cases.
"""

import pytest
import torch
from support.compare import assert_within, differentiate, oracle_for, random_dout, run, to_rows

from attnkit.sparse import Pattern


def assert_dq_beats_eager(q, k, v, dlse=None, **options):
    """With no floor, and no allowance for what the output's rounding brings."""
    __tracebackhide__ = True
    dout, oracle = random_dout(q, v), oracle_for(q, k, options)
    terms = {name: options[name] for name in ("sinks", "bias") if name in options}
    want, eager = (
        differentiate(lambda q: oracle(q.dtype, q, k, v, **terms), {"q": x}, dout, dlse)["dq"] for x in (q.double(), q)
    )
    allowed = 1.5 * (eager - want).norm() / want.norm()
    assert_within("dq", run(q, k, v, dout, dlse, **options)["dq"], want, allowed.item())


def clusters(backend, count, length, dim, size):
    """(1, length, 1, dim): rows take turns among `count` offsets."""
    offsets = size * backend.randn(count, 1, dim, dtype=torch.bfloat16).sign()
    return (backend.randn(length, 1, dim, dtype=torch.bfloat16) + offsets[torch.arange(length) % count])[None]


def two_kinds(backend, queries, keys, dim=64, heads=1):
    """The queries attend evenly to every second key, so their mean key is far from the centre."""
    k, v = clusters(backend, 2, keys, dim, 1), clusters(backend, 1, keys, dim, 8)
    lean = (k[:, ::2].float().mean(1) - k[:, 1::2].float().mean(1)) * 2 / dim**0.5
    return (0.3 * backend.randn(1, queries, heads, dim, dtype=k.dtype) + lean).to(k.dtype), k, v


@pytest.mark.parametrize("queries", [1, 16, 65])
def test_only_the_values_have_an_offset(backend, queries):
    keys = 1024 if backend.interpreted else 4096
    q, k, v = (backend.randn(1, length, 1, 64, dtype=torch.bfloat16) for length in (queries, keys, keys))
    assert_dq_beats_eager(q, k, v + 8)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_keys_in_clusters(backend, dim):
    if backend.interpreted and dim > 64:
        pytest.skip("only Hopper has other kernels for wide heads")
    assert_dq_beats_eager(*two_kinds(backend, 70, 700, dim), causal=True)


@pytest.mark.parametrize(("queries", "count"), [(64, 8), (8, 8)])
def test_each_query_sees_a_cluster_of_its_own(backend, queries, count):
    """Neighbouring outputs are then unlike, and among so few queries none has a twin."""
    k, v = (clusters(backend, count, 200 * count, 64, size) for size in (1, 8))
    q = 0.3 * backend.randn(1, queries, 1, 64, dtype=k.dtype)
    rows, columns = (torch.arange(x.shape[1], device=q.device) % count for x in (q, k))
    assert_dq_beats_eager(q, k, v, mask=rows[:, None] == columns)


def test_two_documents_with_offsets_of_their_own(backend):
    """That of the values is well within their spread, so the outputs are less alike."""
    k, v = (torch.cat([clusters(backend, 1, 640, 64, size) for _ in range(2)], 1) for size in (6, 0.7))
    q = backend.randn(1, 64, 1, 64, dtype=k.dtype)
    rows, columns = (torch.arange(x.shape[1], device=q.device) < x.shape[1] // 2 for x in (q, k))
    assert_dq_beats_eager(q, k, v, mask=rows[:, None] == columns)


def test_with_sinks_and_a_gradient_of_the_lse(backend):
    q, k, v = two_kinds(backend, 70, 700)
    dlse = 0.1 * to_rows(backend.randn(*q.shape[:-1], dtype=torch.float32), "bshd").contiguous()
    assert_dq_beats_eager(q, k, v, dlse, sinks=backend.randn(1, dtype=torch.float32), causal=True)


def test_behind_a_padding_mask(backend):
    q, k, v = two_kinds(backend, 40, 900)
    seen = torch.arange(900, device=q.device) // 200 != 1
    v[:, ~seen] *= -1
    assert_dq_beats_eager(q, k, v, mask=seen)


def test_one_sequence_of_a_packed_batch(backend):
    (q, k, v), others = two_kinds(backend, 70, 700), backend.randn(3, 40, 1, 64, dtype=torch.bfloat16)
    q, k, v = (torch.cat([other, x[0], other]) for x, other in zip((q, k, v), others, strict=True))
    edges = {"cu_seqlens_q": backend.ints([0, 40, 40, 110, 150]), "cu_seqlens_k": backend.ints([0, 40, 40, 740, 780])}
    assert_dq_beats_eager(q, k, v, layout="thd", **edges)


def listed_keys(backend, dim, heads):
    """The first head attends to single keys, and needs no mending."""
    q, k, v = two_kinds(backend, 33, 256, dim, heads)
    q[:, :, 0] = 30 * backend.randn(33, dim, dtype=q.dtype)
    return q, k, v, Pattern.from_indices(torch.arange(256, device=q.device).expand(1, 1, 33, -1))


@pytest.mark.slow
def test_heads_that_share_their_indices(general_backend):
    q, k, v, pattern = listed_keys(general_backend, 64, 3)
    assert_dq_beats_eager(q, k, v, sparsity=pattern)


@pytest.mark.gpu
def test_latent_heads_that_share_their_indices(gpu_backend):
    q, k, v, pattern = listed_keys(gpu_backend, 576, 64)
    k[..., :256] = v[..., :256]
    assert_dq_beats_eager(q, k, k[..., :512], sparsity=pattern)
