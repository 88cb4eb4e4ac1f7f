"""PyTorch's `scaled_dot_product_attention`, in terms of `attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import number
from attnkit.functional.attention import attention
from attnkit.ops.checks import require_tensors
from attnkit.runtime import internals


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on (..., L, E), (..., S, E) and (..., S, Ev), whose leading dimensions broadcast.

    `is_causal` is anchored at the top left. In `attn_mask` True keeps, and a float is added and may have a gradient.
    A row that sees no key gives zeros.
    """
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    heads_inside: bool | None = None,
) -> Tensor:
    """`heads_inside` lays a four-dimensional output out as (B, S, H, D). By default that follows the query."""
    require_tensors(query=query, key=key, value=value)
    options: dict[str, Any] = {
        "dropout_p": number(dropout_p),
        "scale": number(scale),
        "causal": is_causal,
        "q_offset": 0 if is_causal else None,
    }
    if attn_mask is not None:
        options |= _mask_options(attn_mask, query, key, is_causal)
    q, k, v = query, key, value
    q_lead, k_lead = q.shape[:-2], k.shape[:-2]
    if not (q_lead and q_lead == k_lead == v.shape[:-2]):
        q, k, v = _broadcast(q, k, v, enable_gqa)
    if q.dim() == 4 and (0 < q.stride(1) < q.stride(2) if heads_inside is None else heads_inside):
        # Heads split off a projection. As in PyTorch the output is laid out likewise, so that joining them is free.
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    out = attention(q, k, v, layout="bhsd", **options)
    return out[0] if not q_lead and key.dim() == value.dim() == 2 else out


def is_causal_bias(attn_mask: Tensor) -> bool:
    """That subclass only describes a mask, and the elements that it holds mean nothing."""
    if type(attn_mask) is Tensor or type(attn_mask) is torch.nn.Parameter:
        return False
    from torch.nn.attention.bias import CausalBias  # slow to import: it loads the compiler

    return isinstance(attn_mask, CausalBias)


def _mask_options(attn_mask: Any, query: Tensor, key: Tensor, is_causal: bool) -> dict[str, Any]:
    if not is_causal_bias(attn_mask):
        require_tensors(attn_mask=attn_mask)
        may_have_tangent = attn_mask.is_floating_point() and internals.is_transformed()
        return {"bias" if attn_mask.requires_grad or may_have_tangent else "mask": attn_mask}
    if is_causal:
        raise ValueError("attn_mask is a CausalBias and is_causal is True; expected only one of them")
    described, lengths = (attn_mask.seq_len_q, attn_mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    top_left = attn_mask.variant.name == "UPPER_LEFT" or described[0] == described[1]
    if not top_left and described != lengths:
        raise ValueError(f"attn_mask is a CausalBias for lengths {described}; expected {lengths}")
    return {"causal": True, "q_offset": 0 if top_left else None}


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views (*batch, heads, length, size) with one batch shape, in which k and v have one head count."""
    given = {"query": q, "key": k, "value": v}
    for name, x in given.items():
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected at least 2 dimensions")
    q, k, v = (x[None] if x.dim() == 2 else x for x in (q, k, v))
    q_heads, k_heads, v_heads = (x.shape[-3] for x in (q, k, v))

    def mismatch(expected: str) -> ValueError:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in given.items())
        return ValueError(f"the shapes are {shapes}; expected {expected}")

    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        try:
            batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        except RuntimeError:
            raise mismatch("batch dimensions that broadcast") from None
    if enable_gqa:
        if any(heads != q_heads and (heads == 0 or q_heads % heads) for heads in (k_heads, v_heads)):
            raise mismatch("head counts of key and value that divide query's")
    elif any(a != 1 and b != 1 and a != b for a, b in ((q_heads, k_heads), (q_heads, v_heads), (k_heads, v_heads))):
        raise mismatch("head counts that broadcast, or enable_gqa=True")
    kv_heads = math.lcm(k_heads, v_heads)
    return (
        _spread(q, batch, kv_heads if q_heads == 1 else q_heads),
        _spread(k, batch, kv_heads),
        _spread(v, batch, kv_heads),
    )


def _spread(x: Tensor, batch: torch.Size, heads: int) -> Tensor:
    if x.shape[-3] not in (1, heads):  # key and value are grouped differently: the one case that needs a copy
        x = x.repeat_interleave(int(heads // x.shape[-3]), -3)
    shape = (*batch, heads, *x.shape[-2:])
    return x if x.shape == shape else x.expand(shape)
