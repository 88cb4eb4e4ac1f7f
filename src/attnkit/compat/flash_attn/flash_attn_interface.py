"""FlashAttention 2's functions, and the private entry points that ring attention libraries build on.

The training functions return `out`, or `(out, lse, probs)` with `return_attn_probs`; `probs` is empty without dropout.
Libraries read these signatures with `inspect`, so every argument is spelled out and no function is decorated.
"""

from typing import Any

from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._shared import Keywords, dense, packed, scores
from attnkit.compat.flash_attn import extension as flash_attn_gpu
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_func as sparse_attn_func
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_varlen_func as sparse_attn_varlen_func
from attnkit.compat.flash_attn.sparse_interface import sparse_attn_with_sla as sparse_attn_with_sla
from attnkit.functional.attention import attention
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
    window = _shared.sides(window_size) or (-1, -1)
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a pair")
    tensors = (q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad)
    options = (softmax_scale, causal, window[0], window[1], softcap, rotary_interleaved, num_splits)
    arguments = (*tensors, block_table, alibi_slopes, None, *options)
    out, lse = flash_attn_gpu.fwd_kvcache(*arguments)
    return (out, lse) if return_softmax_lse else out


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
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    return flash_attn_gpu.fwd(q, k, v, None, alibi_slopes, *options, return_softmax, None)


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
    where = (cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap)
    return flash_attn_gpu.varlen_fwd(q, k, v, None, *where, *options, return_softmax, None)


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
    options = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, deterministic)
    return flash_attn_gpu.bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, *options, None, rng_state)[3]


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
    tensors = (dout, q, k, v, out, softmax_lse, dq, dk, dv)
    where = (cu_seqlens_q, cu_seqlens_k, alibi_slopes, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap)
    arguments = (*tensors, *where, *options, deterministic, None, rng_state)
    return flash_attn_gpu.varlen_bwd(*arguments)[3]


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


def _train(q: Tensor, k: Tensor, v: Tensor, options: Keywords, return_attn_probs: bool) -> Any:
    if not return_attn_probs:
        return attention(q, k, v, **options)
    result = _shared.forward(q, k, v, options, q.dtype if options["dropout_p"] else None)
    return result.out, result.lse, _shared.probs_or_blank(result)
