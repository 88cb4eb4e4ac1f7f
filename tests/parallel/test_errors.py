"""A bad call raises on every rank, and leaves the group fit for the next."""

import re

import pytest
import torch
from parallel import jobs
from torch import tensor, zeros

from attnkit import parallel


def shards(tokens=6, heads=4, **options):
    return dict.fromkeys("qkv", zeros(1, tokens, heads, 8)) | options


def packed(*edges, **options):
    return dict.fromkeys("qkv", zeros(6, 4, 8)) | {"layout": "thd", "cu_seqlens_q": tensor(edges)} | options


def assert_all_raise(ranks, kind, pattern, function, *arguments):
    __tracebackhide__ = True
    for result in ranks.attempt(function, *arguments):
        assert isinstance(result, kind) and re.search(pattern, str(result)), repr(result)
    mine = [("gather", {"x": tensor([[rank]])}) for rank in range(ranks.size)]
    assert [x.tolist() for x in ranks.run(jobs.call, mine)] == [[list(range(ranks.size))]] * ranks.size


@pytest.mark.parametrize(
    ("last", "pattern"),
    [
        (shards(tokens=4), r"q is .*\(1, 6, 4, 8\) on rank 0 but .*\(1, 4, 4, 8\) on rank [13]"),
        (shards(tokens=0), r"q is .*\(1, 0, 4, 8\) on rank [13]"),
        (shards(heads=3), r"q is .*\(1, 6, 3, 8\) on rank [13]"),
        (shards(v=zeros(1, 6, 4, 8).half()), "v is .*float32.* but .*float16"),
        (shards(k=zeros(1, 6, 4, 8, requires_grad=True)), "k is .* but .*requiring a gradient"),
        (shards(k=None), "k is .* but None"),
        (shards(causal=True), "causal is None on rank 0 but True"),
        (shards(zigzag=True), "zigzag is False on rank 0 but True"),
        (shards(return_lse=True), "return_lse is False on rank 0 but True"),
    ],
)
def test_one_rank_differs(ranks, method, last, pattern):
    calls = [(method, shards())] * (ranks.size - 1) + [(method, last)]
    assert_all_raise(ranks, ValueError, pattern, jobs.call, calls)


def test_one_rank_calls_another_function(ranks):
    calls = [("ring_attention", shards())] * (ranks.size - 1) + [("ulysses_attention", shards())]
    assert_all_raise(ranks, ValueError, "function is ring_attention .* but ulysses_attention", jobs.call, calls)


def test_one_rank_fails_its_own_checks(ranks, method):
    calls = [(method, packed(0, 5, 12))] * (ranks.size - 1) + [(method, packed(0, 5, 99))]
    assert_all_raise(ranks, ValueError, "cu_seqlens_q is .*99", jobs.call, calls)


@pytest.mark.parametrize(
    ("keywords", "kind", "pattern"),
    [
        (shards(tokens=5, zigzag=True), ValueError, "q has 5 tokens; expected an even number"),
        (shards(zigzag="yes"), TypeError, "zigzag is 'yes'"),
        (shards(return_lse="yes"), TypeError, "return_lse is 'yes'"),
        (shards(q=[1.0]), TypeError, "q is a list"),
        (shards(q=zeros(8)), ValueError, r"q has shape \(8,\)"),
        (shards(layout="sbhd"), ValueError, "layout is 'sbhd'"),
        (shards(window=(-2, 0)), ValueError, "window"),
        (shards(mask=zeros(6, 6)), ValueError, r"mask has shape \(6, 6\), which does not broadcast"),
        (shards(sinks=zeros(8)), ValueError, "sinks has shape"),
        (shards(key_range=(None, tensor([9.0]))), TypeError, "key_range"),
        (shards(alibi_slopes=zeros(4, requires_grad=True)), ValueError, "alibi_slopes requires a gradient"),
        (shards(sparsity=object()), TypeError, "sparsity is not an option"),
        (shards(precision="fp8"), TypeError, "precision is not an option"),
        (shards(casual=True), TypeError, "casual is not an option"),
        (shards(group="cp"), TypeError, "group is 'cp'"),
    ],
)
def test_a_bad_argument_is_named(ranks, method, keywords, kind, pattern):
    assert_all_raise(ranks, kind, pattern, jobs.call, [(method, keywords)] * ranks.size)


def test_a_ring_refuses_a_score_function(ranks):
    calls = [("ring_attention", shards(score_mod=jobs.tilted))] * ranks.size
    assert_all_raise(ranks, TypeError, "score_mod is not an option of ring_attention", jobs.call, calls)


def test_ulysses_needs_heads_that_the_ranks_divide(ranks):
    calls = [("ulysses_attention", shards(heads=5))] * ranks.size
    assert_all_raise(
        ranks, ValueError, f"q has 5 heads; expected a multiple of .* {ranks.size} ranks", jobs.call, calls
    )


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_ring_refuses_packed_score_terms(ranks, name):
    calls = [("ring_attention", packed(0, 12, max_seqlen_q=12, max_seqlen_k=12, **{name: zeros(12)}))] * ranks.size
    assert_all_raise(ranks, ValueError, f"{name} is given with layout 'thd'", jobs.call, calls)


@pytest.mark.parametrize(
    ("function", "keywords", "pattern"),
    [
        ("shard", {"x": zeros(1, 7)}, "x has length 7 on dim 1; expected a multiple of [24],"),
        ("shard", {"x": zeros(1, 6), "zigzag": True}, "expected a multiple of [48],"),
        ("shard", {"x": zeros(8)}, "dim is 1"),
        ("gather", {"x": zeros(1, 3), "zigzag": True}, "x has 3 tokens"),
    ],
)
def test_shard_and_gather_need_even_parts(ranks, function, keywords, pattern):
    assert_all_raise(ranks, ValueError, pattern, jobs.call, [(function, keywords)] * ranks.size)


def test_gather_refuses_uneven_shards(ranks):
    calls = [("gather", {"x": zeros(1, 1 + rank)}) for rank in range(ranks.size)]
    assert_all_raise(ranks, ValueError, r"x is .*\(1, 1\) on rank 0 but .*\(1, 2\) on rank 1", jobs.call, calls)


def test_a_mesh_needs_one_dimension(ranks):
    assert_all_raise(ranks, ValueError, "mesh of 2 dimensions", jobs.call_with_whole_mesh)


def test_a_dtensor_is_refused(ranks, method):
    assert_all_raise(ranks, TypeError, "q is a DTensor", jobs.call_with_dtensor, method)


def test_a_double_backward_raises_in_the_ring_and_is_right_in_ulysses(ranks):
    assert_all_raise(ranks, NotImplementedError, "double backward", jobs.second_derivative, "ring_attention")
    ranks.run(jobs.second_derivative, "ulysses_attention")


def test_without_a_process_group(method):
    assert not torch.distributed.is_initialized()
    with pytest.raises(RuntimeError, match="init_process_group"):
        getattr(parallel, method)(**shards())
