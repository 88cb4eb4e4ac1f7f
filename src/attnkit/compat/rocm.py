"""The calling convention of flash-attn's ROCm Triton back end and its PyTorch reference.

`layout` is "bshd", "bhsd" or "thd". The LSE and delta are (B, H, Sq), or (total, H) if packed. `use_exp2` picks the
base that upstream works in internally; its LSE, like this one, is a natural logarithm either way.
"""

import torch
from torch import Tensor

from attnkit.compat import _shared
from attnkit.ops.checks import integer, require_tensors

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    sm_scale: float | None,
    alibi_slopes: Tensor | None,
    causal: bool,
    layout: str,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    philox_seed: int | Tensor | None,
    philox_offset: int | Tensor | None,
    use_exp2: bool,
) -> tuple[Tensor, Tensor | None]:
    """Fills `out`, and returns (lse, sd_mask). An empty row has LSE 0. `sd_mask` is None without dropout."""
    require_tensors(q=q, out=out)
    options = _shared.scores(dropout_p, sm_scale, causal, alibi_slopes=alibi_slopes)
    options |= _where(q, layout, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    mask_dtype = None
    if dropout_p:
        options["rng_state"] = _rng_state(q, philox_seed, philox_offset)
        mask_dtype = torch.float32 if layout == "thd" else torch.float16
    with _shared.as_kernel(q):
        result = _shared.forward(q, k, v, options, mask_dtype)
    _shared.fill(out=(out, result.out))
    _shared.mark_empty_rows(result.lse, 0.0)
    return _swap_if_packed(result.lse, layout).contiguous(), result.probs


def attention_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    sm_scale: float | None,
    alibi_slopes: Tensor | None,
    causal: bool,
    layout: str,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    philox_seed: int | Tensor | None,
    philox_offset: int | Tensor | None,
    use_exp2: bool,
) -> Tensor:
    """Fills dq, dk and dv, and returns delta, which is rowsum(o * do)."""
    require_tensors(q=q, softmax_lse=softmax_lse, dq=dq, dk=dk, dv=dv)
    if layout == "thd" and softmax_lse.shape != q.shape[:2]:
        raise ValueError(f"softmax_lse has shape {tuple(softmax_lse.shape)}; expected (total, H), {tuple(q.shape[:2])}")
    options = _shared.scores(dropout_p, sm_scale, causal, alibi_slopes=alibi_slopes)
    options |= _where(q, layout, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    rng_state = _rng_state(q, philox_seed, philox_offset) if dropout_p else None
    found = _shared.backward(do, q, k, v, o, _swap_if_packed(softmax_lse, layout), rng_state, options)
    _shared.fill(dq=(dq, found.dq), dk=(dk, found.dk), dv=(dv, found.dv))
    return _swap_if_packed(found.delta, layout).contiguous()


def _where(
    q: Tensor, layout: str, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int | None, max_k: int | None
) -> _shared.Keywords:
    """The edges go along in every layout, so that `attention` refuses those that it would not use."""
    where = _shared.packed(cu_q, cu_k, max_q, max_k)
    return where | (_shared.dense(q, layout) if layout in ("bshd", "bhsd") else {"layout": layout})


def _swap_if_packed(rows: Tensor, layout: str) -> Tensor:
    return rows.mT if layout == "thd" else rows


def _rng_state(q: Tensor, seed: int | Tensor | None, offset: int | Tensor | None) -> Tensor:
    """Filled on the device, because a copy from the host would wait for it and could not be captured in a graph."""
    if seed is None:
        raise ValueError("philox_seed is None; dropout needs one, and the same in the forward and the backward")
    state = q.new_empty(2, dtype=torch.int64)
    for slot, name, word in zip(state, ("philox_seed", "philox_offset"), (seed, offset), strict=True):
        if isinstance(word, Tensor):
            if word.numel() != 1 or word.is_floating_point():
                raise TypeError(f"{name} is a {word.dtype} tensor of shape {tuple(word.shape)}; expected one integer")
            slot.copy_(word.reshape(()))
        else:
            bits = 0 if word is None else integer(word, name)
            slot.fill_((bits + 2**63) % 2**64 - 2**63)  # seeds are unsigned, and int64 holds the same 64 bits
    return state
