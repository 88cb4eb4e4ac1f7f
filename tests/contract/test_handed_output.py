"""An accurate dq from `attention_backward`, which must find out whether its `out` came from these keys alone."""

import pytest
import torch
from support.compare import UNIT, assert_within, differentiate, oracle_for, random_dout, to_rows
from support.offsets import assert_beats_eager, clusters, even, partly_even, two_kinds

import attnkit
from attnkit.sparse import Pattern


def shared_offset(backend, queries, keys, dim=64, heads=1):
    q = backend.randn(1, queries, heads, dim, dtype=torch.bfloat16)
    return q, clusters(backend, 1, keys, dim, 4), clusters(backend, 1, keys, dim, 8)


def assert_accurate_dq(q, k, v, dlse=None, *, out_dtype=None, **options):
    out, lse = attnkit.attention(q, k, v, return_lse=True, out_dtype=out_dtype, **options)
    dout = random_dout(q, v)
    dq = attnkit.attention_backward(dout, q, k, v, out, lse, dlse=dlse, **options).dq
    assert_beats_eager(dq, q, k, v, dout, dlse, **options)


@pytest.mark.parametrize("inputs", [shared_offset, two_kinds, even])
@pytest.mark.parametrize(("queries", "dim"), [(9, 64), (70, 72), (70, 128), (70, 256)])
def test_whole_rows(backend, inputs, queries, dim):
    if backend.interpreted and dim > 72:
        pytest.skip("only Hopper has other kernels for wide heads")
    assert_accurate_dq(*inputs(backend, queries, 512, dim))


@pytest.mark.parametrize("inputs", [even, partly_even])
def test_equal_weights_beside_an_fp32_output(backend, inputs):
    assert_accurate_dq(*inputs(backend, 70, 512), out_dtype=torch.float32)


@pytest.mark.parametrize("case", ["sinks", "bias", "packed", "dropout"])
def test_whole_rows_under_options(backend, case):
    q, k, v = shared_offset(backend, 70, 400, heads=2)
    dlse = 0.1 * to_rows(backend.randn(*q.shape[:-1], dtype=torch.float32), "bshd").contiguous()
    if case == "sinks":
        assert_accurate_dq(q, k, v, dlse, sinks=backend.randn(2, dtype=torch.float32), causal=True)
    elif case == "bias":
        assert_accurate_dq(q, k, v, dlse, bias=backend.randn(70, 400, dtype=q.dtype))
    elif case == "packed":
        edges = {"cu_seqlens_q": backend.ints([0, 50, 50, 68]), "cu_seqlens_k": backend.ints([0, 200, 200, 400])}
        assert_accurate_dq(q[0], k[0], v[0], layout="thd", **edges)
    else:
        assert_accurate_dq(q, k, v, dropout_p=0.001, rng_state=backend.ints([9, 4], torch.int64))


@pytest.mark.parametrize("way", ["mask", "pattern"])
def test_each_query_sees_a_cluster_of_its_own(backend, way):
    k, v = (clusters(backend, 64, 64 * (40 if backend.interpreted else 200), 64, size) for size in (1, 8))
    q = backend.randn(1, 64, 1, 64, dtype=k.dtype)
    if way == "mask":
        rows, columns = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        assert_accurate_dq(q, k, v, mask=rows[:, None] == columns % 64)
    else:
        pattern = Pattern.from_function(lambda b, h, i, j: i == j % 64, 64, k.shape[1], device=q.device)
        assert_accurate_dq(q, k, v, sparsity=pattern)


def test_heads_that_share_their_indices(general_backend):
    q, k, v = shared_offset(general_backend, 5, 256, heads=3)
    assert_accurate_dq(q, k, v, sparsity=Pattern.from_indices(torch.arange(256, device=q.device).expand(1, 1, 5, -1)))


@pytest.mark.gpu
def test_long_rows(gpu_backend):
    for dtype in (torch.bfloat16, torch.float16):
        for out_dtype in (None, torch.float32):
            assert_accurate_dq(*(x.to(dtype) for x in two_kinds(gpu_backend, 64, 2**17)), out_dtype=out_dtype)


@pytest.mark.parametrize("change", ["few keys", "most keys", "another output", "another lse"])
def test_other_rows_take_the_output_as_it_is(backend, change):
    """Their share follows from the handed delta, however far that is from their own."""
    q, k, v = shared_offset(backend, 40, 300)
    dout, (out, lse) = random_dout(q, v), attnkit.attention(q, k, v, return_lse=True)
    if change.endswith("keys"):
        k, v = (x[:, : 3 if change == "few keys" else 150] for x in (k, v))
    out, lse = 1.25 * out if change == "another output" else out, lse + 0.5 * (change == "another lse")
    got = attnkit.attention_backward(dout, q, k, v, out, lse, out_dtype=torch.float32).dq

    own_out, own_lse = oracle_for(q, k, {})(torch.float64, q, k, v)
    weight = (own_lse - lse).exp()
    dlse = weight * to_rows(((own_out - out) * dout).sum(-1), "bshd")
    oracle, weighed = oracle_for(q, k, {}), dout * to_rows(weight, "bshd")[..., None]
    want = differentiate(lambda q: oracle(q.dtype, q, k, v), {"q": q.double()}, weighed, dlse)["dq"]
    assert_within("dq", got, want, 2 * UNIT[q.dtype])


def test_a_row_that_is_nearly_whole_beside_an_fp32_output(backend):
    """Its first key has all but 1e-4 of the mass, so the other call's share is as large as the gradient."""
    q, k, v = (backend.randn(1, length, 1, 64) for length in (8, 128, 128))
    q[..., 0], k[..., 0], q[..., 1:] = 8, 0, q[..., 1:] / 8
    k[:, 0, :, 0] = 13
    dout, (out, lse) = random_dout(q, v), attnkit.attention(q, k, v, return_lse=True, out_dtype=torch.float32)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    got = sum(attnkit.attention_backward(dout, q, *half, out, lse, out_dtype=torch.float32).dq for half in halves)
    want = differentiate(lambda q: oracle_for(q, k, {})(q.dtype, q, k, v), {"q": q.double()}, dout)["dq"]
    assert_within("dq", got, want, 0.05)


@pytest.mark.parametrize("marker", [-torch.inf, torch.inf, 0])
def test_spare_tokens_do_not_reach_the_sinks(backend, marker):
    q, k, v, dout = backend.randn(4, 50, 2, 64)
    options = {"layout": "thd", "cu_seqlens_q": backend.ints([0, 45]), "sinks": backend.randn(2, dtype=torch.float32)}
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    want = attnkit.attention_backward(dout, q, k, v, out, lse, **options).dsinks
    dout[45:], lse[:, 45:] = torch.nan, marker
    assert torch.equal(attnkit.attention_backward(dout, q, k, v, out, lse, **options).dsinks, want)
