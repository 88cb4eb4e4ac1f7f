"""FlagGems' forms of PyTorch's low-level flash operators. Tensors are (B, S, H, D), or (total, H, D) if packed."""

import torch
from torch import Tensor

from attnkit.compat import _shared

__all__ = ["flash_attention_backward", "flash_attention_forward"]


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cumulative_sequence_length_q: Tensor | None,
    cumulative_sequence_length_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    disable_splitkv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(out, lse, rng_state, unused, probs)."""
    where = _shared.dense_or_packed(query, cumulative_sequence_length_q, cumulative_sequence_length_k, max_q, max_k)
    options = _shared.scores(dropout_p, scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= where | _shared.used_keys(query, where, seqused_k)
    probs_dtype = torch.float32 if return_debug_mask else None
    result = _shared.forward(query, key, value, options, probs_dtype, 1 if disable_splitkv else None)
    unused = query.new_empty((), dtype=torch.int64)
    return result.out, result.lse, _shared.state_or_blank(result), unused, _shared.probs_or_blank(result)


def flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor | None,
    unused: Tensor | None,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(dq, dk, dv). It has no softcap, slopes or `seqused_k`: for those, let autograd differentiate the forward."""
    options = _shared.scores(dropout_p, scale, is_causal, (window_size_left, window_size_right))
    options |= _shared.dense_or_packed(query, cum_seq_q, cum_seq_k, max_q, max_k)
    return _shared.backward(grad_out, query, key, value, out, logsumexp, rng_state, options)[:3]
