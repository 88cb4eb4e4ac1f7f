"""An accurate dq, where weights are nearly equal. It takes the gain, or working delta out again.

With delta from the output alone, dq is several times as far off as eager's in these cases.
"""

from functools import partial

import pytest
import torch
from support.compare import random_dout, run, to_rows
from support.offsets import assert_beats_eager, assert_dq_beats_eager, disguised, even, partly_even
from torch.nn.functional import one_hot, pad

from attnkit.sparse import Pattern


def check_rows(rows, q, k, v, **options):
    """Only their own gradient is compared. dout leans along the values' offset, where it does most harm."""
    dout = random_dout(q, v) + v[:, :1].sign()
    assert_beats_eager(run(q, k, v, dout, **options)["dq"][:, rows], q[:, rows], k, v, dout[:, rows], **options)


def faint_case(backend, keys, lone):
    """Inputs with many faint queries or one, and their check."""
    if not lone:
        return partly_even(backend, 40, keys, step=8), assert_dq_beats_eager
    faint, k, v = even(backend, 1, keys)
    q = backend.randn(1, 40, 1, 64, dtype=k.dtype)
    q[:, 17:18] = faint
    return (q, k, v), partial(check_rows, [17])


@pytest.mark.parametrize(("queries", "dim"), [(1, 64), (16, 64), (65, 64), (65, 128), (65, 256)])
def test_nearly_equal_weights(backend, queries, dim):
    if backend.interpreted and dim > 64:
        pytest.skip("only Hopper has other kernels for wide heads")
    assert_dq_beats_eager(*even(backend, queries, 1024, dim))


@pytest.mark.parametrize(("dim", "step"), [(16, 2), (64, 64), (72, 2), (128, 3), (256, 64)])
def test_faint_queries_among_ordinary_ones(backend, dim, step):
    if backend.interpreted and dim > 72:
        pytest.skip("only Hopper has other kernels for wide heads")
    assert_dq_beats_eager(*partly_even(backend, 60, 1024, dim, step=step))


def test_a_lone_faint_query(backend):
    """It is in the last head and tile, and only its own gradient is compared."""
    faint, k, v = even(backend, 1, 1024)
    q, k, v = backend.randn(1, 4, 70, 64, dtype=k.dtype).transpose(1, 2), *(x.repeat(1, 1, 2, 1) for x in (k, v))
    q[0, 67, 3], k[:, :, 0] = faint, 1e3 * k[:, :, 0]
    dout = random_dout(q, v)
    dq = run(q, k, v, dout)["dq"]
    assert_beats_eager(dq[:, 67:68, 3:], faint, k[:, :, 1:], v[:, :, 1:], dout[:, 67:68, 3:])


@pytest.mark.parametrize("way", [1, 8, "cancelling", "orthogonal"])
@pytest.mark.parametrize(("rows", "queries"), [(slice(1, None, 5), 40), ([2], 4)], ids=["some", "one_of_few"])
def test_equal_weights_that_no_query_shows(backend, way, rows, queries):
    check_rows(rows, *disguised(backend, way, rows, queries, 2048))


def test_equal_weights_over_each_querys_own_keys(backend):
    q, k, v = disguised(backend, "orthogonal", slice(None), 40, 2048)
    q[..., -1] = 0
    assert_dq_beats_eager(q, k, v, mask=torch.rand(40, 2048, device=q.device).argsort() < 512)


@pytest.mark.parametrize("way", [1, 3, "cancelling"])
def test_a_lone_query_that_is_faint_but_for_a_few_channels(backend, way):
    check_rows([17], *disguised(backend, way, [17], 40, 2048))


@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize("way", ["mask", "key_range"])
def test_huge_hidden_keys_do_not_hide_a_faint_query(backend, way, lone):
    (q, k, v), check = faint_case(backend, 1024, lone)
    at = torch.arange(1024, device=q.device)
    seen = at % 2 == 0 if way == "mask" else at >= 512
    k[:, ~seen] *= 3e3
    check(q, k, v, **{way: seen if way == "mask" else (backend.ints([512]), None)})


@pytest.mark.parametrize(("lone", "count"), [(False, 4), (True, 8)])
@pytest.mark.parametrize("order", ["runs", "turns", "shuffled"])
def test_faint_queries_whose_first_channels_hold_a_mask(backend, order, lone, count):
    """Each query hides all but one of `count` segments."""
    (q, k, v), check = faint_case(backend, 2048, lone)
    at = (torch.randperm if order == "shuffled" else torch.arange)(2048, device=q.device)
    k[0, :, 0, :count] = -16 * one_hot(at // (2048 // count) if order == "runs" else at % count)
    q[0, :, 0, :count] = 16 * (1 - one_hot(at[:40] % count, count))
    check(q, k, v)


def test_with_sinks_and_a_gradient_of_the_lse(backend):
    q, k, v = even(backend, 70, 512)
    dlse = 0.1 * to_rows(backend.randn(*q.shape[:-1], dtype=torch.float32), "bshd").contiguous()
    assert_dq_beats_eager(q, k, v, dlse, sinks=backend.randn(1, dtype=torch.float32) - 4)


def test_behind_a_padding_mask(backend):
    q, k, v = even(backend, 40, 712)
    seen = torch.arange(712, device=q.device) // 200 != 1
    v[:, ~seen] *= -1
    assert_dq_beats_eager(q, k, v, mask=seen)


@pytest.mark.parametrize("own_keys", [False, True])
def test_equal_weights_over_far_keys_that_have_no_centre(backend, own_keys):
    """Padding lacks the keys' offset, so all of that meets the rounding of the output's rest."""
    q, k, v = even(backend, 40, 2052)
    k, v = (x + 24 * x.mean(1, keepdim=True).sign() for x in (k, v))
    k[:, :4] = 0
    order = torch.rand(40 if own_keys else 1, 2048, device=q.device).argsort()
    assert_dq_beats_eager(q / 8, k, v, mask=pad(order < 1024, (4, 0)))


@pytest.mark.gpu
@pytest.mark.parametrize("way", [8, "orthogonal"])
def test_a_mean_that_looks_like_a_copy_of_one_value(gpu_backend, way):
    """The output is far less than a rounding away from the values' offset, which 16 bits hold exactly."""
    q, k, v = disguised(gpu_backend, way, [], 64, 2**16)
    assert_dq_beats_eager(q / 10, k, v)


@pytest.mark.parametrize("inputs", [even, partly_even])
def test_one_sequence_of_a_packed_batch(backend, inputs):
    (q, k, v), others = inputs(backend, 70, 512), backend.randn(3, 40, 1, 64, dtype=torch.bfloat16)
    q, k, v = (torch.cat([other, x[0], other]) for x, other in zip((q, k, v), others, strict=True))
    edges = {"cu_seqlens_q": backend.ints([0, 40, 40, 110, 150]), "cu_seqlens_k": backend.ints([0, 40, 40, 552, 592])}
    assert_dq_beats_eager(q, k, v, layout="thd", **edges)


def listed_keys(backend, dim, heads):
    """The first head attends to single keys, and needs no mending."""
    q, k, v = even(backend, 33, 256, dim, heads)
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
