"""Index values out of range are loud on every back end. The CPU raises at once. A kernel makes the rows concerned NaN,
leaves the others right, and the next call raises, once."""

from functools import partial

import pytest
import torch
from support.caches import rotary_tables
from support.compare import assert_near, assert_same, check, random_dout
from support.faults import assert_only_spoiled, faulty
from support.shapes import Shape

import attnkit
from attnkit import reference
from attnkit.problem import E4M3
from attnkit.sparse import Pattern


@pytest.mark.parametrize(
    "edges", [[0, 30, 90, 0, 0], [0, 70, 20, 90, 90], [5, 30, 60, 90, 90], [0, 30, 60, 90, 2**32 + 90]]
)
def test_edges_out_of_order(backend, edges):
    q, k, v = (x[0] for x in backend.qkv(Shape(1, 90, 90, 2, 2)))
    good, bad = backend.ints([0, 30, 60, 90, 90], torch.int64), backend.ints(edges, torch.int64)
    out, lse = attnkit.attention(q, k, v, layout="thd", cu_seqlens_q=good, return_lse=True)
    for side, given in (("q", (bad, good)), ("k", (good, bad))):
        options = {"layout": "thd", "cu_seqlens_q": given[0], "cu_seqlens_k": given[1], "deterministic": True}
        for call in (
            lambda: attnkit.attention(q, k, v, **options, return_lse=True),  # noqa: B023
            lambda: attnkit.attention_backward(out, q, k, v, out, lse, **options)[:3],  # noqa: B023
        ):
            assert all(x.isnan().all() for x in faulty(backend, call, f"cu_seqlens_{side}") or ())


def test_a_max_seqlen_that_is_too_short(backend):
    q, k, v = (x[0] for x in backend.qkv(Shape(1, 60, 60, 2, 2)))
    options = {"layout": "thd", "cu_seqlens_q": backend.ints([0, 10, 40, 60]), "bias": backend.randn(1, 1)}
    want = attnkit.attention(q, k, v, **options, max_seqlen_q=30, max_seqlen_k=30)
    for side, other in ("qk", "kq"):
        lengths = {f"max_seqlen_{side}": 29, f"max_seqlen_{other}": 30}
        got = faulty(backend, lambda: attnkit.attention(q, k, v, **options, **lengths), f"max_seqlen_{side}")  # noqa: B023
        assert_only_spoiled(got, want, slice(10, 40))


@pytest.mark.parametrize(
    ("length", "cause"), [(31, "cache_seqlens"), (-1, "cache_seqlens"), (2**33, "cache_seqlens"), (19, "rotary_cos")]
)
def test_a_length_past_the_cache_or_its_tables(backend, length, cause):
    (q, k, v), caches = backend.qkv(Shape(2, 2, 2, 2, 1)), backend.randn(2, 2, 32, 1, 64)
    tables = rotary_tables(backend, 20, 64, torch.float16) if cause == "rotary_cos" else {}

    def call(caches, lengths):
        return attnkit.attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=lengths, causal=True, **tables)

    before, want = caches.clone(), call(caches.clone(), backend.ints([7, 7], torch.int64))
    assert_only_spoiled(faulty(backend, lambda: call(caches, backend.ints([7, length], torch.int64)), cause), want, 1)
    assert torch.equal(caches[:, 1], before[:, 1])
    with pytest.raises(
        ValueError, match=f"^cache_seqlens holds {length}"
    ):  # The host sees an int, so it raises at once.
        call(caches, length)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_page_or_a_cache_row_out_of_range(backend, wrong, num_splits):
    q, pages = backend.randn(2, 1, 2, 64), backend.randn(2, 6, 16, 1, 64)

    def call(name, table, length):
        lengths = backend.ints([length] * 2)
        return attnkit.attention_with_kvcache(q, *pages, cache_seqlens=lengths, num_splits=num_splits, **{name: table})

    for name, good, length in (("block_table", [[0, 1, 2], [3, 4, 5]], 40), ("cache_batch_idx", [0, 3], 9)):
        want = call(name, table := backend.ints(good), length)
        table.view(-1)[-1 if name == "cache_batch_idx" else -2] = wrong
        assert_only_spoiled(faulty(backend, partial(call, name, table, length), name), want, 1)


def test_padding_and_pages_that_no_query_sees_are_no_fault(backend):
    (q, k, v), pages = backend.qkv(Shape(2, 1, 1, 2, 1)), backend.randn(2, 3, 16, 1, 64)
    pages[:, 0] = torch.nan
    for where in (
        {"block_table": backend.ints([[-1, 2, -1], [-1, -1, -1]])},
        {"cache_batch_idx": backend.ints([2, -1])},
    ):
        lengths, want = backend.ints([26 if "block_table" in where else 10, 0]), pages.clone()
        want[0, 2, 10], want[1, 2, 10] = k[0, 0], v[0, 0]
        out = attnkit.attention_with_kvcache(q, *pages, k=k, v=v, cache_seqlens=lengths, window=(8, 0), **where)
        assert torch.equal(pages.nan_to_num(), want.nan_to_num()) and not out[1].any()
        assert_near("out", out[:1], reference.attention(q[:1], *want[:, 2:, 2:11])[0], 5e-3)
    attnkit.attention(q, k, v)


@pytest.mark.parametrize(
    ("name", "value"), [("block_count", 3), ("block_offset", 100), ("column_index", -1), ("column_count", -1)]
)
def test_a_list_out_of_range(general_backend, name, value):
    backend = general_backend
    q, k, v = backend.qkv(Shape(1, 100, 100, 1, 1))
    lists = {
        "block_count": [1, 1],
        "block_offset": [[0, -5], [30, 999]],
        "column_count": [1, 1],
        "column_index": [[70], [3]],
    }
    lists = {name: backend.ints(x) for name, x in lists.items()}
    want = attnkit.attention(q, k, v, sparsity=Pattern.from_lists(**lists))
    lists[name][1] = value
    got = faulty(
        backend, lambda: attnkit.attention(q, k, v, sparsity=Pattern.from_lists(**lists)), f"({name}|sparsity)"
    )
    assert_only_spoiled(got, want, (0, slice(64, None)))


def test_a_key_range_may_reach_past_the_keys(backend):
    check(*backend.qkv(Shape(3, 20, 30, 2, 2)), key_range=(backend.ints([-4, 3, 50]), backend.ints([99, -2, 60])))


def test_the_check_raises_before_anything_is_written(backend, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CHECK", "1")
    (q, k, v), caches = backend.qkv(Shape(2, 1, 1, 2, 1)), backend.randn(2, 2, 8, 1, 64)
    before = caches.clone()
    with pytest.raises(ValueError, match=r"^cache_seqlens holds 8"):
        attnkit.attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=backend.ints([3, 8]))
    assert torch.equal(caches, before)


@pytest.mark.gpu
def test_a_fault_is_raised_once_without_waiting_and_again_after_each_replay(gpu_backend):
    (q, k, v), lengths = gpu_backend.qkv(Shape(2, 1, 32, 2, 1)), gpu_backend.ints([5, 5])

    def call():
        return attnkit.attention_with_kvcache(q, k, v, cache_seqlens=lengths)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    for _ in range(2):
        lengths.fill_(33), graph.replay(), torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000), graph.replay(), lengths.fill_(5)  # The same fault, still on its way.
        with pytest.raises(ValueError, match="cache_seqlens"):
            call()
        assert not torch.cuda.current_stream().query()
        call(), torch.cuda.synchronize()
        assert call().isfinite().all()


def test_an_e4m3_append_keeps_a_diverged_value_visible(backend):
    (q, k, v), caches = backend.qkv(Shape(1, 1, 1, 1, 1)), backend.randn(2, 1, 4, 1, 64).to(E4M3)
    v[..., :3] = torch.tensor([torch.inf, -torch.inf, 6e4])
    out = attnkit.attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=0)
    assert out[..., :2].isnan().all() and out[..., 2] == 448


@pytest.mark.parametrize("size", [3e2, 3e3, 2e4])
def test_huge_logits_are_right_or_nan(backend, size):
    q, k, v = backend.randn(3, 1, 64, 2, 64, dtype=torch.bfloat16)
    q, k = (x.clamp(-3, 3) * size for x in (q, k))
    got, want = attnkit.attention(q, k, v), reference.attention(q, k, v)[0]
    is_nan = got.isnan().all(-1, keepdim=True)
    assert size > 1e3 or not is_nan.any()
    assert_near("out", torch.where(is_nan, want, got), want, 0.1)


@pytest.mark.parametrize("large", [-1e9, torch.finfo(torch.float32).min])
def test_attention_backward_on_rows_that_a_finite_mask_covers(backend, large):
    q, k, v = (x.requires_grad_() for x in backend.qkv(Shape(1, 20, 40, 2, 2)))
    mask, dout = torch.zeros(20, 40, device=q.device), random_dout(q, v)
    mask[5] = large
    out, lse = attnkit.attention(q, k, v, mask=mask, return_lse=True)
    got = attnkit.attention_backward(dout, q, k, v, out, lse, mask=mask)
    assert_same(dict(enumerate(got[:3])), dict(enumerate(torch.autograd.grad(out, (q, k, v), dout))))

    # Over some of the keys the row's weight is unknown. That only counts if the row has a gradient.
    def share(dout):
        return attnkit.attention_backward(dout, q, k[:, :10], v[:, :10], out, lse, mask=mask[:, :10]).dq

    assert share(dout)[0, 5].isnan().all()
    dout[0, 5] = 0
    assert share(dout).isfinite().all()
