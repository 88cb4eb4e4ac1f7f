"""FlashAttention 2's functions, and the private entry points that ring attention libraries build on.

The training functions return `out`, or `(out, lse, probs)` with `return_attn_probs`; `probs` is empty without dropout.
Libraries read these signatures with `inspect`, so every argument is spelled out and no function is decorated.
"""

import math
from typing import Any

from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._shared import Keywords, dense, packed, scores
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_func as sparse_attn_func
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_varlen_func as sparse_attn_varlen_func
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_with_sla as sparse_attn_with_sla
from attnkit.functional.attention import attention
from attnkit.functional.kvcache import attention_with_kvcache
from attnkit.ops.checks import require_tensors


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Sq, H, D); k and v are (B, Sk, Hk, D)."""
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _train(q, k, v, options | dense(q), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (B, Sq, H, D); kv is (B, Sk, 2, Hk, D)."""
    k, v = _unstack(kv, "kv", "B", "Sk", 2, "Hk", "D")
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _train(q, k, v, options | dense(q), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, S, 3, H, D)."""
    q, k, v = _unstack(qkv, "qkv", "B", "S", 3, "H", "D")
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _train(q, k, v, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is (total, H, D); k and v are (total_k, Hk, D) or, with `block_table`, (pages, page size, Hk, D)."""
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    options |= packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is None:
        return _train(q, k, v, options, return_attn_probs)
    result = _shared.paged_forward(q, k, v, options, block_table)
    return (result.out, result.lse, _shared.probs_or_blank(result)) if return_attn_probs else result.out


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (total, H, D); kv is (total_k, 2, Hk, D)."""
    k, v = _unstack(kv, "kv", "total_k", 2, "Hk", "D")
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _train(q, k, v, options | packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (total, 3, H, D)."""
    q, k, v = _unstack(qkv, "qkv", "total", 3, "H", "D")
    options = scores(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _train(q, k, v, options | packed(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`attention_with_kvcache`, outside autograd. Without `cache_seqlens` every slot is in use."""
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k is given without cache_seqlens, which says where it is written")
        cache_seqlens = _capacity(k_cache, block_table)
    with _shared.as_kernel(q):
        return attention_with_kvcache(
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
            scale=softmax_scale,
            causal=causal,
            window=_shared.sides(window_size),
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            num_splits=num_splits or None,
            return_lse=return_softmax_lse,
        )


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, probs, rng_state), outside autograd."""
    window = (window_size_left, window_size_right)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return _forward(q, k, v, options | dense(q), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for a packed batch. Rows outside every sequence are always zeroed, which is what `zero_tensors` asks."""
    window = (window_size_left, window_size_right)
    where = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes) | where
    if block_table is None:
        return _forward(q, k, v, options | _shared.used_keys(q, where, seqused_k, leftpad_k), return_softmax)
    _shared.refuse_with_pages(return_softmax=return_softmax)
    with _shared.as_kernel(q):
        result = _shared.paged_forward(q, k, v, options, block_table, seqused_k, leftpad_k)
    return result.out, result.lse, _shared.probs_or_blank(result), _shared.state_or_blank(result)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and returns rowsum(out * dout). `out` and the LSE may be merged over more keys than k's."""
    window = (window_size_left, window_size_right)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    found = _shared.backward(dout, q, k, v, out, softmax_lse, rng_state, options | dense(q))
    _shared.fill_gradients(found, dq, dk, dv)
    return found.delta


def _flash_attn_varlen_backward(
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
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for a packed batch."""
    window = (window_size_left, window_size_right)
    options = scores(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    options |= packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    found = _shared.backward(dout, q, k, v, out, softmax_lse, rng_state, options)
    _shared.fill_gradients(found, dq, dk, dv)
    return found.delta


# Upstream has a second name for each, and some libraries import that one as soon as they find the package.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _unstack(stacked: Tensor, name: str, *axes: str | int) -> tuple[Tensor, ...]:
    """Views along the third axis from the end. The kernels read them where they lie."""
    require_tensors(**{name: stacked})
    if stacked.dim() != len(axes) or stacked.shape[-3] != axes[-3]:
        raise ValueError(f"{name} has shape {tuple(stacked.shape)}; expected ({', '.join(map(str, axes))})")
    return stacked.unbind(-3)


def _capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    """A sequence's slots. A wrong rank gives some number, so that the call goes on to name it."""
    require_tensors(k_cache=k_cache)
    pages = math.prod(block_table.shape[1:]) if isinstance(block_table, Tensor) else 1
    return pages * math.prod(k_cache.shape[1:2])


def _train(q: Tensor, k: Tensor, v: Tensor, options: Keywords, return_attn_probs: bool) -> Any:
    if not return_attn_probs:
        return attention(q, k, v, **options)
    result = _shared.forward(q, k, v, options, q.dtype if options["dropout_p"] else None)
    return result.out, result.lse, _shared.probs_or_blank(result)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: Keywords, return_softmax: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with _shared.as_kernel(q):
        result = _shared.forward(q, k, v, options, q.dtype if return_softmax else None)
    return result.out, result.lse, _shared.probs_or_blank(result), _shared.state_or_blank(result)
