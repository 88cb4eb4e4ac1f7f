"""flash-attn's functions over a KV cache and over pages."""

import pytest
import torch
from compat.cases import DEVICE, assert_right, dense, ints, packed, paged, randn, slopes

import attnkit
from attnkit.compat.flash_attn import flash_attn_interface as interface
from attnkit.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache


def test_every_argument_reaches_its_place():
    q, k_cache, v_cache = dense(queries=3)
    k, v, angles = randn(2, 3, 2, 64), randn(2, 3, 2, 64), randn(77, 16)
    cos, sin, lengths, rows, leftpad = angles.cos(), angles.sin(), ints(40, 70), ints(1, 0), ints(33, 2)
    ours = k_cache.clone(), v_cache.clone()
    got = flash_attn_with_kvcache(
        q, *ours, k, v, cos, sin, lengths, rows, leftpad, None, 0.2, True, (20, -5), 4.0, False, slopes(), 2, True
    )
    cache = {"cache_seqlens": lengths, "cache_batch_idx": rows, "cache_leftpad": leftpad, "k": k, "v": v}
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False}
    scores = {"scale": 0.2, "causal": True, "window": (20, None), "softcap": 4.0, "alibi_slopes": slopes()}
    want = attnkit.attention_with_kvcache(
        q, k_cache, v_cache, **cache, **rotary, **scores, num_splits=2, return_lse=True
    )
    assert all(map(torch.equal, (*got, *ours), (*want, k_cache, v_cache)))
    assert torch.equal(ours[1][1, 40:43], v[0])


def test_without_lengths_the_whole_cache_counts_and_nothing_is_tracked():
    q, k, v = dense(queries=3, keys=80)
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v, causal=True)
    assert not out.requires_grad
    assert_right({"out": out}, q, k, v, causal=True)
    table = torch.arange(10, device=DEVICE).view(2, 5).int()
    out = flash_attn_with_kvcache(q, k.view(10, 16, 2, 64), v.view(10, 16, 2, 64), block_table=table, causal=True)
    assert_right({"out": out}, q, k, v, causal=True)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=9, causal=True)
    assert_right({"out": out}, q, k[:, :9], v[:, :9], causal=True)


def test_varlen_reads_pages():
    (q, k, v), edges, where = packed()
    *pages, table = paged(k, v)
    out, lse, probs = flash_attn_varlen_func(q, *pages, *edges, causal=True, return_attn_probs=True, block_table=table)
    assert probs.numel() == 0
    assert_right({"out": out, "lse": lse}, q, k, v, causal=True, **where)
    assert torch.equal(flash_attn_varlen_func(q, *pages, *edges, causal=True, block_table=table), out)

    used = {"leftpad_k": ints(3, 0, 10), "seqused_k": ints(60, 5, 35)}
    out, lse, _, _ = interface._flash_attn_varlen_forward(q, *pages, *edges, 0.0, None, True, block_table=table, **used)
    k, v = (torch.cat([x[3:60], x[75:80], x[90:115]]) for x in (k, v))
    assert_right({"out": out, "lse": lse}, q, k, v, causal=True, **where | {"cu_seqlens_k": ints(0, 57, 62, 87)})


def test_what_cannot_be_honoured_is_named():
    (q, k, v), edges, _ = packed()
    *pages, table = paged(k, v)
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_varlen_func(q, *pages, *edges, 0.1, block_table=table)
    with pytest.raises(ValueError, match="return_softmax is True"):
        interface._flash_attn_varlen_forward(q, *pages, *edges, 0.0, None, True, return_softmax=True, block_table=table)
    out = flash_attn_varlen_func(q.requires_grad_(), *pages, *edges, causal=True, block_table=table)
    assert torch.equal(out, flash_attn_varlen_func(q.detach(), *pages, *edges, causal=True, block_table=table))
    with pytest.raises(NotImplementedError, match="block_table or page_table has no backward"):
        out.sum().backward()
    q, k, v = dense(queries=1)
    with pytest.raises(ValueError, match="k is given without cache_seqlens"):
        flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1])
