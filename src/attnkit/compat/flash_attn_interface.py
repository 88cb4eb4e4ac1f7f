"""Stands in for FlashAttention-3. Libraries read these signatures with `inspect`, so every argument is spelled out.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and `max_seqlen_*` only steer upstream's scheduling, and change no result.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat import _ragged, _ragged_cache, _shared
from attnkit.compat._ragged import Sequences
from attnkit.compat._ragged_cache import New
from attnkit.compat._shared import scores
from attnkit.functional.merge import merge
from attnkit.ops.checks import integer, require_tensors

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Sq, H, D). `return_attn_probs` gives `(out, lse)`.

    `qv` (B, Sq, H, Dv) adds `qv . v` to each score. `attention_chunk` cuts the positions into chunks of that length,
    and a query sees only its own. The factors of e4m3 inputs are (B, Hk).
    """
    options = scores(0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    descale = (q_descale, k_descale, v_descale)
    out, lse = _ragged.attend(
        q, k, v, Sequences(), options, qv=qv, descale=descale, chunk=attention_chunk, num_splits=num_splits
    )
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, S, 3, H, D), or (B, S, H + 2 * Hk, D) with `num_heads_q`."""
    q, k, v = _shared.split_qkv(qkv, num_heads_q)
    options = (q_descale, k_descale, v_descale, window_size, attention_chunk, softcap, 1, None, deterministic)
    return flash_attn_func(q, k, v, softmax_scale, causal, None, *options, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is (total, H, D). `seqused_q` and `seqused_k` (B,) say how many of each sequence's first rows count."""
    options = scores(0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    where, descale = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k), (q_descale, k_descale, v_descale)
    out, lse = _ragged.attend(
        q, k, v, where, options, qv=qv, descale=descale, chunk=attention_chunk, num_splits=num_splits
    )
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Outside autograd. With the LSE come two empty tensors, in the place of upstream's partial results."""
    new = New(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved)
    where = Sequences(cu_seqlens_q, None, None, cache_seqlens, cache_leftpad, page_table)
    options, descale = scores(0.0, softmax_scale, causal, window_size, softcap), (q_descale, k_descale, v_descale)
    with _shared.as_kernel(q):
        out, lse = _ragged_cache.attend(
            q, k_cache, v_cache, new, where, cache_batch_idx, options, qv, descale, attention_chunk, num_splits
        )
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (parts, B, S, H, D) by (parts, B, S, H). The merged LSE is (B, S, H) too."""
    require_tensors(out_partial=out_partial, lse_partial=lse_partial)
    merged, lse = merge(out_partial, lse_partial.mT, out_dtype=out_dtype)
    return _shared.into(out, merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Zeros that callers may copy and pass back. attnkit's kernels plan their work on the device, in each call."""
    require_tensors(cache_seqlens=cache_seqlens)
    return cache_seqlens.new_zeros(integer(batch_size, "batch_size") + 1, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, and two empty tensors), outside autograd. Megatron and diffusers call this."""
    new = New(k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary, rotary_interleaved)
    where = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, page_table)
    options = scores(0.0, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    descale = (q_descale, k_descale, v_descale)
    with _shared.as_kernel(q):
        if all(x is None for x in (k_new, v_new, rotary_cos, rotary_sin, kv_batch_idx)):
            out, lse = _ragged.attend(
                q, k, v, where, options, qv=qv, descale=descale, chunk=attention_chunk, num_splits=num_splits
            )
        else:
            out, lse = _ragged_cache.attend(
                q, k, v, new, where, kv_batch_idx, options, qv, descale, attention_chunk, num_splits
            )
    return _shared.into(out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # upstream's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv, and returns rowsum(out * dout). `out` and the LSE may be merged over more keys than k's."""
    options = scores(0.0, softmax_scale, is_causal, (window_size_left, window_size_right), softcap, None, deterministic)
    where = Sequences(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    return _shared.fill_gradients(_ragged.backward(dout, q, k, v, out, softmax_lse, where, options), dq, dk, dv)[3]
