"""FlashAttention-3's and -4's drop-ins, against one sequence at a time of eager PyTorch."""

import contextlib
import inspect

import pytest
import torch
from compat.cases import DEVICE, dense, ints, leaves, packed, paged, randn, rotated

import attnkit
from attnkit.compat import flash_attn_interface as fa3
from attnkit.compat.flash_attn import cute

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["default", "triton"][: 1 if DEVICE == "cuda" else 2])
def kernels(request, monkeypatch):
    """Without a GPU the test runs on the interpreter too, whose products need fp16."""
    if request.param == "triton":
        monkeypatch.setattr("compat.cases.DTYPE", torch.float16)
    with attnkit.use_backend("triton") if request.param == "triton" else contextlib.nullcontext():
        yield


def one(q, k, v, *, qv=None, causal=False, window=(-1, -1), chunk=0, scale=None, softcap=0.0, sink=None):
    """(out, lse) of one sequence, in fp64."""
    q, k, v = q.double(), *(x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, size = torch.einsum("ihd,jhd->hij", q, k), q.shape[-1]
    if qv is not None:
        scores, size = scores + torch.einsum("ihd,jhd->hij", qv.double(), v), size + v.shape[-1]
    scores = scores * (scale or size**-0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    j = torch.arange(len(k), device=q.device)
    p = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q)
    left, right = window[0], 0 if causal else window[1]
    keep = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    scores = scores.masked_fill(~(keep & (j // chunk == p // chunk) if chunk else keep), -torch.inf)
    extra = scores.new_full((*scores.shape[:2], 1), -1e300) if sink is None else sink.double()[:, None, None]
    scores = torch.cat([scores, extra.expand(*scores.shape[:2], 1)], -1)
    lse = scores.logsumexp(-1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., :-1], v), lse.masked_fill(lse < -1e299, -torch.inf)


def cut(x, edges=None):
    return list(x) if edges is None else list(x.tensor_split(edges.tolist()[1:]))[:-1]


def exact(q, k, v, cu_q=None, cu_k=None, used_q=None, used_k=None, qv=None, **options):
    """(out, lse) in q's layout, with 0 and -inf in the rows that are not used."""
    outs, lses, qs = [], [], cut(q, cu_q)
    qvs = [None] * len(qs) if qv is None else cut(qv, cu_q)
    for b, (x, keys, values, xv) in enumerate(zip(qs, cut(k, cu_k), cut(v, cu_k), qvs, strict=True)):
        n, m = (len(rows) if used is None else int(used[b]) for rows, used in ((x, used_q), (keys, used_k)))
        out, lse = one(x[:n], keys[:m], values[:m], qv=None if xv is None else xv[:n], **options)
        outs.append(torch.nn.functional.pad(out, (0, 0, 0, 0, 0, len(x) - n)))
        lses.append(torch.nn.functional.pad(lse, (0, len(x) - n), value=-torch.inf))
    return (torch.stack(outs), torch.stack(lses)) if cu_q is None else (torch.cat(outs), torch.cat(lses, 1))


def assert_close(got, want, tolerance=0.01):
    assert got.shape == want.shape
    assert torch.equal(got.isneginf(), want.isneginf())
    got, want = (x.double().nan_to_num(torch.nan, neginf=0) for x in (got, want))
    assert (got - want).norm() <= tolerance * want.norm()


def assert_agree(ours, theirs, *inputs, through_lse=False):
    """Both give (out, lse), and the same gradients."""
    results = []
    for function in (ours, theirs):
        given = leaves(*inputs)
        out, lse = function(*given)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
        loss = (out * weights).sum() + (lse.sin().sum() if through_lse else 0)
        results.append((out, lse, *torch.autograd.grad(loss, given)))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 0.02)


def test_arguments_come_in_upstreams_order():
    tail = (
        "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits "
        "pack_gqa deterministic sm_margin return_attn_probs"
    )
    edges = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    for function, names in {
        fa3.flash_attn_func: f"q k v {tail}",
        fa3.flash_attn_varlen_func: f"q k v {edges} seqused_q seqused_k {tail}",
        fa3.flash_attn_with_kvcache: (
            "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
            "cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale"
        ),
        cute.flash_attn_func: "q k v qv gather_kv_indices softmax_scale causal window_size learnable_sink softcap",
        cute.flash_attn_varlen_func: f"q k v qv {edges} min_seqlen_k seqused_q seqused_k gather_kv_indices page_table",
    }.items():
        assert inspect.getfullargspec(function).args[: len(names.split())] == names.split()


@pytest.mark.parametrize("lengths", [(50, 77), (77, 50)])
@pytest.mark.parametrize(("chunk", "causal"), [(0, True), (16, True), (16, False), (1, True), (500, True)])
def test_dense(lengths, chunk, causal):
    ours = {"softmax_scale": 0.2, "causal": causal, "window_size": (9, 5), "attention_chunk": chunk, "softcap": 8.0}
    theirs = {"scale": 0.2, "causal": causal, "window": (9, 5), "chunk": chunk, "softcap": 8.0}
    qkv = dense(*lengths)
    if chunk == 1:  # A softmax of one key has no gradient for q or k.
        assert_close(fa3.flash_attn_func(*qkv, **ours), exact(*qkv, **theirs)[0])
    else:
        assert_agree(
            lambda *x: fa3.flash_attn_func(*x, **ours, return_attn_probs=True), lambda *x: exact(*x, **theirs), *qkv
        )


@pytest.mark.parametrize(
    ("kernels", "chunk", "used"),
    [("default", 0, "q"), ("default", 0, "qk"), ("default", 24, ""), ("default", 24, "qk"), ("triton", 24, "qk")],
    indirect=["kernels"],
)
def test_packed_with_rows_that_are_not_used(kernels, chunk, used):
    (q, k, v), (cu_q, cu_k, *longest), _ = packed()
    used_q, used_k = ints(22, 0, 41) if "q" in used else None, ints(60, 5, 35) if "k" in used else None

    def ours(q, k, v):
        q = q.index_fill(0, ints(25, 99).long(), torch.nan) if "q" in used else q
        k, v = (x.index_fill(0, ints(60, 119).long(), torch.nan) if "k" in used else x for x in (k, v))
        return fa3.flash_attn_varlen_func(
            q, k, v, cu_q, cu_k, *longest, used_q, used_k, causal=True, attention_chunk=chunk, return_attn_probs=True
        )

    assert_agree(ours, lambda *x: exact(*x, cu_q, cu_k, used_q, used_k, causal=True, chunk=chunk), q, k, v)


def test_packed_queries_with_dense_keys_and_the_reverse():
    (q, k, v), (cu_q, cu_k, *_), _ = packed()
    used, whole = ints(20, 3, 40), [randn(3, 40, heads, 64) for heads in (4, 2, 2)]
    assert_agree(
        lambda *x: cute.flash_attn_varlen_func(*x, cu_seqlens_q=cu_q, seqused_k=used, causal=True),
        lambda *x: exact(*x, cu_q, used_k=used, causal=True),
        *(q, *whole[1:]),
    )
    assert_agree(
        lambda *x: cute.flash_attn_varlen_func(*x, cu_seqlens_k=cu_k, seqused_q=used, causal=True),
        lambda *x: exact(*x, None, cu_k, used, causal=True),
        *(whole[0], k, v),
    )


def test_qv():
    q, k, v = (x[..., :size] for x, size in zip(dense(), (16, 16, 48), strict=True))
    assert_agree(
        lambda q, k, v, qv: fa3.flash_attn_func(q, k, v, qv=qv, causal=True, return_attn_probs=True),
        lambda q, k, v, qv: exact(q, k, v, qv=qv, causal=True),
        *(q, k, v, randn(2, 50, 4, 48)),
    )


def test_qv_reads_a_latent_cache_where_it_lies():
    latent, q, qv, used = randn(2, 4000, 1, 64), randn(2, 1, 4, 16), randn(2, 1, 4, 48), ints(33, 70)
    v, k = latent.split([48, 16], -1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=used)
    assert_close(out, exact(q, k, v, used_k=used, qv=qv)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as apart:
        assert torch.equal(fa3.flash_attn_with_kvcache(q, k.clone(), v, qv=qv, cache_seqlens=used), out)
    joins = [sum(event.name == "aten::cat" for event in p.events()) for p in (profile, apart)]
    assert joins[0] == joins[1] - 1


@pytest.mark.parametrize("chunk", [0, 32])
def test_fp8_factors_go_by_key_head(chunk):
    qkv, factors = [x.to(E4M3) for x in dense()], [0.3 + torch.rand(2, 2, device=DEVICE) for _ in range(3)]
    out = fa3.flash_attn_func(*qkv, None, True, None, *factors, attention_chunk=chunk)
    real = [
        x.float() * f.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None] for x, f in zip(qkv, factors, strict=True)
    ]
    assert out.dtype == torch.bfloat16
    assert_close(out, exact(*real, causal=True, chunk=chunk)[0], 0.05)
    if not chunk:
        assert torch.equal(cute.flash_attn_func(*qkv, causal=True, scales=cute.TensorwiseScales(*factors))[0], out)


def test_factors_are_not_read_for_other_dtypes():
    qkv, factors = dense(), [torch.full((2, 2), 3.0, device=DEVICE)] * 3
    assert_close(fa3.flash_attn_func(*qkv, None, True, None, *factors), exact(*qkv, causal=True)[0])


def test_qkv_packed_by_head():
    q, k, v = dense(50, 50)
    out = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    assert_close(out, exact(q, k, v, causal=True)[0])


@pytest.mark.parametrize("chunk", [0, 24])
def test_packed_queries_over_pages(kernels, chunk):
    (q, k, v), (cu_q, cu_k, *longest), _ = packed()
    *pages, table = paged(k, v)
    plan = fa3.get_scheduler_metadata(3, *longest, 4, 2, 64, cu_k.diff(), cu_seqlens_q=cu_q)
    where = {"cache_seqlens": cu_k.diff(), "page_table": table, "cu_seqlens_q": cu_q, "scheduler_metadata": plan}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *pages, **where, causal=True, attention_chunk=chunk, return_softmax_lse=True
    )
    for got, want in zip((out, lse), exact(q, k, v, cu_q, cu_k, causal=True, chunk=chunk), strict=True):
        assert_close(got, want)


def test_pages_as_megatron_passes_them_and_only_the_backward_refuses():
    (q, k, v), (cu_q, cu_k, *_), _ = packed()
    *pages, table = paged(k, v)
    where = {"cu_seqlens_q": cu_q, "seqused_k": cu_k.diff(), "page_table": table, "causal": True, "num_splits": 0}
    out = cute.flash_attn_varlen_func(q.requires_grad_(), *pages, **where, window_size=(-1, -1))[0]
    assert_close(out, exact(q, k, v, cu_q, cu_k, causal=True)[0])
    assert torch.equal(fa3._flash_attn_forward(q, *pages, **where)[0], out)
    with pytest.raises(NotImplementedError, match="page_table has no backward"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("packing", "causal", "chunk", "own_positions"),
    [
        (True, True, 0, False),
        (True, False, 0, True),
        (False, True, 16, False),
        (False, False, 0, True),
        (False, True, 0, False),
    ],
)
def test_append_with_rotary(kernels, packing, causal, chunk, own_positions):
    caches, lengths, rows, left = randn(2, 4, 80, 2, 64), ints(30, 7, 61), ints(2, 0, 3), ints(3, 0, 20)
    edges, lead = (ints(0, 5, 5, 14), (14,)) if packing else (None, (3, 4))
    q, k, v = 2 * randn(*lead, 4, 64), randn(*lead, 2, 64), randn(*lead, 2, 64)
    angles, positions = torch.rand(80, 16, device=DEVICE) * 6, lengths // 2 if own_positions else lengths
    want_caches, wanted = caches.clone(), []
    for b, (x, keys, values) in enumerate(zip(*(cut(x, edges) for x in (q, k, v)), strict=True)):
        at, end = positions[b] + torch.arange(len(x), device=DEVICE), lengths[b] + len(x)
        want_caches[:, rows[b], lengths[b] : end] = torch.stack([rotated(keys, angles[at], True).to(v.dtype), values])
        x = rotated(x, angles[at if causal else positions[b].expand(len(x))], True)
        wanted.append(one(x, *want_caches[:, rows[b], left[b] : end], causal=causal, chunk=chunk)[0])
    where = (lengths, rows, left, None, edges, edges, None, positions if own_positions else None)
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, angles.cos(), angles.sin(), *where, causal=causal, attention_chunk=chunk
    )
    assert_close(out, torch.cat(wanted) if packing else torch.stack(wanted))
    torch.testing.assert_close(caches, want_caches, atol=0.02, rtol=0.01)


def test_a_packed_append_crosses_pages_and_skips_padding(kernels):
    pools, table, edges = randn(2, 6, 8, 2, 64), ints(4, 1, 5, 0, 3, 2).view(2, 3), ints(0, 11, 13)
    q, k, v, want = randn(16, 4, 64), randn(16, 2, 64), randn(16, 2, 64), pools.clone()
    places = torch.cat(
        [torch.arange(38, 40), torch.arange(8, 16), torch.arange(40, 41), torch.arange(31, 32), torch.arange(16, 17)]
    )
    want.view(2, 48, 2, 64)[:, places] = torch.stack([k[:13], v[:13]])
    where = {"cache_seqlens": ints(6, 15), "page_table": table, "cu_seqlens_q": edges, "cu_seqlens_k_new": edges}
    out = fa3.flash_attn_with_kvcache(q, *pools, k, v, **where, causal=True)
    assert torch.equal(pools, want)
    assert_close(out[:13], exact(q, *want[:, table].flatten(2, 3), edges, used_k=ints(17, 17), causal=True)[0])


def test_the_private_pair_and_combine_make_a_ring():
    q, k, v = dense()
    shards = (slice(0, 40), slice(40, None))
    outs, lses = zip(*(fa3._flash_attn_forward(q, k[:, at], v[:, at])[:2] for at in shards), strict=True)
    out, lse = fa3.flash_attn_combine(torch.stack(outs).float(), torch.stack(lses).mT, out_dtype=q.dtype)
    dout, dq, dk, dv = torch.randn_like(q), q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for share, at in zip(dq, shards, strict=True):
        fa3._flash_attn_backward(dout, q, k[:, at], v[:, at], out, lse.mT, dq=share, dk=dk[:, at], dv=dv[:, at])
    given = leaves(q, k, v)
    want = exact(*given)[0]
    for got, x in zip((out, dq.sum(0), dk, dv), (want, *torch.autograd.grad(want, given, dout.double())), strict=True):
        assert_close(got, x, 0.02)


def test_the_private_backward_with_rows_that_are_not_used():
    qkv, (cu_q, cu_k, *_), _ = packed()
    used = ints(22, 0, 41), ints(60, 5, 35)
    out, lse = fa3.flash_attn_varlen_func(*qkv, cu_q, cu_k, 70, 75, *used, causal=True, return_attn_probs=True)
    dout, found, given = torch.randn_like(out), [torch.empty_like(x) for x in qkv], leaves(*qkv)
    fa3._flash_attn_backward(dout, *qkv, out, lse, cu_q, cu_k, *used, 70, 75, *found, None, True)
    wanted = torch.autograd.grad(exact(*given, cu_q, cu_k, *used, causal=True)[0], given, dout.double())
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, 0.02)


def test_fa4_has_sinks_and_a_gradient_through_the_lse():
    assert_agree(
        lambda q, k, v, sink: cute.flash_attn_func(q, k, v, window_size=(20, None), learnable_sink=sink, causal=True),
        lambda q, k, v, sink: exact(q, k, v, window=(20, -1), sink=sink, causal=True),
        *dense(),
        3 + randn(4),
        through_lse=True,
    )


def test_fa4_turns_the_lse_with_qv_and_needs_no_q():
    qv, _, v = dense()
    out, lse = cute.flash_attn_func(None, None, v, qv)
    want = exact(qv, v, v)
    assert_close(out, want[0]), assert_close(lse, want[1].mT)


@pytest.mark.parametrize(
    "name", ["score_mod", "score_mod_bwd", "mask_mod", "block_sparse_tensors", "gather_kv_indices", "scales"]
)
@pytest.mark.parametrize("function", [cute.flash_attn_func, cute.flash_attn_varlen_func])
def test_what_fa4_alone_can_do_is_refused_by_name(function, name):
    with pytest.raises(ValueError, match=f"^{name} is"):
        function(*dense(), **{name: print})


def test_bad_input_is_named():
    (q, k, v), edges, _ = packed()
    for call, named in [
        (lambda: fa3.flash_attn_func(q, k, v), "expected 4 dimensions without cu_seqlens_q"),
        (lambda: fa3.flash_attn_varlen_func(q, k, v, *edges, ints(1, 2)), r"seqused_q has shape \(2,\)"),
        (lambda: fa3.flash_attn_func(*dense(), attention_chunk=-2), "attention_chunk is -2"),
        (lambda: fa3.flash_attn_func(*dense(), qv=q), "qv has shape"),
        (lambda: fa3.flash_attn_with_kvcache(*dense(), k, v), "without cache_seqlens"),
        (lambda: fa3.flash_attn_qkvpacked_func(dense()[0]), "num_heads_q is None"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()


@pytest.mark.gpu
def test_nothing_waits_for_the_device():
    (q, k, v), (cu_q, cu_k, *longest), _ = packed()
    *pages, table = paged(k, v)
    used, new, lengths = ints(22, 0, 41), ints(0, 3, 3, 9), cu_k.diff()
    where = {"cache_seqlens": lengths, "page_table": table, "cu_seqlens_q": cu_q, "cu_seqlens_k_new": new}
    torch.cuda.set_sync_debug_mode("error")
    try:
        fa3.flash_attn_varlen_func(q, k, v, cu_q, cu_k, *longest, used, causal=True, attention_chunk=24)
        fa3.flash_attn_with_kvcache(q, *pages, k[:9], v[:9], **where, causal=True, attention_chunk=24)
    finally:
        torch.cuda.set_sync_debug_mode("default")
