"""The sparse functions that vLLM's and Hygon's forks add to flash-attn. Here they have gradients.

`enable_dynamic_skip` permits a kernel to skip products that `pv_threshold` deems small. These compute them all.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._shared import Keywords, dense, packed, scores
from attnkit.functional.attention import attention
from attnkit.ops.checks import flag, integer, require_tensors
from attnkit.ops.selection.cpu import block_total
from attnkit.sparse import Pattern, topk_blocks
from attnkit.sparse.selectors import fraction
from attnkit.sparse.sla import checked_feature_map, in_compute_dtype, share_kept

SHORT = 2048
"""Up to this many queries, Hygon's fork selects for blocks of 64 of them, and above it for blocks of 128."""


def sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    pv_threshold: float = 50.0,
    enable_dynamic_skip: bool = False,
    is_sla: bool = False,
) -> Any:
    """q is (B, Sq, H, D), and the lists are `Pattern.from_lists`'s. With `is_sla` the columns are never looked at."""
    options = scores(dropout_p, softmax_scale, causal, None, softcap, alibi_slopes, deterministic) | dense(q)
    counts, index = (None, None) if is_sla else (column_count, column_index)
    block_q = _block_q(block_count, q.shape[1])
    options["sparsity"] = Pattern.from_lists(block_count, block_offset, counts, index, block_q)
    return _attend(q, k, v, options, return_attn_probs, return_softmax_lse, out)


def sparse_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    pv_threshold: float = 50.0,
    enable_dynamic_skip: bool = False,
) -> Any:
    """q is (total, H, D). The lists have rows for `max_seqlen_q` queries, and count keys within their sequence."""
    options = scores(dropout_p, softmax_scale, causal, None, softcap, alibi_slopes, deterministic)
    options |= packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    longest = max_seqlen_q.item() if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    block_q = _block_q(block_count, integer(longest, "max_seqlen_q"))
    options["sparsity"] = Pattern.from_lists(block_count, block_offset, column_count, column_index, block_q)
    return _attend(q, k, v, options, return_attn_probs, return_softmax_lse, out)


def sparse_attn_with_sla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    topk: float = 0.2,
    feature_map: str = "softmax",
    use_bf16: bool = True,
    use_fp8: bool = False,
    *,
    return_sparsity: bool = False,
) -> Any:
    """Top-k block-sparse attention over (B, L, H, D). `return_sparsity` adds the fraction of blocks kept.

    As upstream, this is SLA before any training: the linear branch is projected to 0, whatever its `feature_map`.
    """
    require_tensors(q=q, k=k, v=v)
    checked_feature_map(feature_map)
    options: Keywords = dense(q) | {"precision": "fp8" if flag(use_fp8, "use_fp8") else None, "out_dtype": q.dtype}
    q, k, v = in_compute_dtype(q, k, v, flag(use_bf16, "use_bf16") or use_fp8)
    pattern = topk_blocks(q, k, fraction(topk, "topk"), block_q=64 if q.shape[1] <= SHORT else 128)
    with torch.autocast(q.device.type, enabled=False):
        out = attention(q, k, v, sparsity=pattern, **options)
    return (out, share_kept(topk, k.shape[1], pattern.block_k)) if return_sparsity else out


def _block_q(block_count: Tensor, queries: int) -> int:
    require_tensors(block_count=block_count)
    for size in (64, 128):
        if block_count.dim() == 3 and block_count.shape[2] == block_total(queries, size):
            return size
    raise ValueError(
        f"block_count has shape {tuple(block_count.shape)}; for {queries} queries, expected (B, H, R) with R "
        f"{block_total(queries, 64)} for blocks of 64, or {block_total(queries, 128)} for blocks of 128"
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Keywords, probs: bool, lse: bool, out: Tensor | None) -> Any:
    if probs:
        raise ValueError(
            "return_attn_probs is True, but upstream's results have no place for them; see attention_probs"
        )
    result = _shared.forward(q, k, v, options)
    if out is not None:
        _shared.check_buffer("out", out, result.out)
    out = result.out if out is None else out.copy_(result.out)
    return (out, result.lse) if lse else out
