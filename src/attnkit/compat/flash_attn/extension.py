"""Stands in for `flash_attn_2_cuda`, which Transformer Engine and Unsloth import once they find flash-attn.

These run outside autograd. Rows outside every sequence are always zeroed, which is what `zero_tensors` asks.
"""

import torch
from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._hand_back import refuse
from attnkit.compat._shared import Keywords, dense, packed, scores
from attnkit.functional.kvcache import attention_with_kvcache

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> Four:
    """(out, lse, probs, rng_state)."""
    options = scores(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(q, k, v, out, options | dense(q), return_softmax, generator)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> Four:
    where = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = scores(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    if block_table is None:
        options |= where | _shared.used_keys(q, where, seqused_k, leftpad_k)
        return _forward(q, k, v, out, options, return_softmax, generator)
    _shared.refuse_with_pages(return_softmax=return_softmax)
    with _shared.as_kernel(q):
        return _results(_shared.paged_forward(q, k, v, options | where, block_table, seqused_k, leftpad_k), out)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> Four:
    """(dq, dk, dv, delta)."""
    window = (window_size_left, window_size_right)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    found = _shared.backward(dout, q, k, v, out, softmax_lse, rng_state, options | dense(q))
    return _shared.fill_gradients(found, dq, dk, dv)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> Four:
    window = (window_size_left, window_size_right)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    options |= packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _shared.fill_gradients(_shared.backward(dout, q, k, v, out, softmax_lse, rng_state, options), dq, dk, dv)


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | int | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Without `cache_seqlens` every slot is in use."""
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k is given without cache_seqlens, which says where it is written")
        cache_seqlens = _shared.capacity(k_cache, block_table)
    with _shared.as_kernel(q):
        result, lse = attention_with_kvcache(
            q,
            k_cache,
            v_cache,
            cache_seqlens=cache_seqlens,
            k=k,
            v=v,
            block_table=block_table,
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved,
            scale=_shared.number(softmax_scale),
            causal=_shared.number(causal),
            window=_shared.sides((window_size_left, window_size_right)),
            alibi_slopes=alibi_slopes,
            softcap=_shared.cap(softcap),
            num_splits=num_splits or None,
            return_lse=True,
        )
    return _shared.into(out, result), lse


def _forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: Keywords, probs: bool, generator: object
) -> Four:
    if options["dropout_p"]:
        refuse("dropout draws from the device's default generator", generator=generator)
    with _shared.as_kernel(q):
        return _results(_shared.forward(q, k, v, options, q.dtype if probs else None), out)


def _results(result: _shared.Forward, out: Tensor | None) -> Four:
    return _shared.into(out, result.out), result.lse, _shared.probs_or_blank(result), _shared.state_or_blank(result)
