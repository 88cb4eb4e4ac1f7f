"""Stands in for the triangle operations of cuEquivariance. The multiplicative update is plain PyTorch."""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attnkit
from attnkit.ops.checks import require_tensors

__all__ = ["TriMulPrecision", "mask_to_kv_lengths", "triangle_attention", "triangle_multiplicative_update"]

CUEQ_TRIATTN_FALLBACK_THRESHOLD = 0
"""The length up to which upstream uses no kernel. OpenFold reads it."""

SCORES_AT_ONCE = 2**24


class TriMulPrecision(enum.IntEnum):
    NONE = -1
    DEFAULT = 0
    TF32 = 1
    TF32x3 = 2
    IEEE = 3


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """`attnkit.triangle_attention`, but the result always has five axes: missing ones are added in front.

    `kv_lengths` (B, N, 1, 1, 1) keeps the first keys of each row, and a row with none gives zeros. `return_aux` adds
    each query's LSE and largest score, which have no gradient.
    """
    q, k, v, bias = (_five_axes(x, name) for name, x in (("q", q), ("k", k), ("v", v), ("bias", bias)))
    mask = None if mask is None else _five_axes(mask, "mask").bool()
    if kv_lengths is None:
        out = attnkit.triangle_attention(q, k, v, bias, mask, scale=scale)
        return (out, *_row_statistics(q, k, bias, mask, scale)) if return_aux else out
    if mask is not None:
        raise ValueError("mask is given with kv_lengths; expected only one of them")
    require_tensors(kv_lengths=kv_lengths)
    if kv_lengths.shape != (*q.shape[:2], 1, 1, 1):
        raise ValueError(f"kv_lengths has shape {tuple(kv_lengths.shape)}; expected {(*q.shape[:2], 1, 1, 1)}")
    ends = kv_lengths.clamp(0, k.shape[3])
    out = attnkit.attention(q, k, v, layout="bhsd", bias=bias, scale=scale, key_range=(None, ends.flatten()))
    if not return_aux:
        return out
    statistics = _row_statistics(q, k, bias, torch.arange(k.shape[3], device=k.device) < ends, scale)
    return out, *(x.masked_fill(ends[..., 0] == 0, 0) for x in statistics)


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """The int32 `kv_lengths` of a mask (B, N, 1, 1, K) whose rows keep only their first keys. It reads the device."""
    kept = _five_axes(mask, "mask").bool()
    if kept.shape[2:4] != (1, 1):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; expected (B, N, 1, 1, K)")
    if (kept[..., 1:] > kept[..., :-1]).any():
        raise ValueError("mask keeps a key after a hidden one; expected padding on the right only")
    return kept.sum(-1, keepdim=True, dtype=torch.int32)


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: TriMulPrecision | str | None = None,
) -> Tensor:
    """AlphaFold's update of pairs (..., N, N, C) under a mask (..., N, N). It is not fused.

    `precision="bfloat16"` computes in that dtype. Otherwise PyTorch's matmul precision applies.
    """
    if direction not in ("outgoing", "incoming"):
        raise ValueError(f"direction is {direction!r}; expected 'outgoing' or 'incoming'")
    require_tensors(
        x=x, p_in_weight=p_in_weight, g_in_weight=g_in_weight, p_out_weight=p_out_weight, g_out_weight=g_out_weight
    )
    if x.dim() < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., N, N, C)")
    pairs = _norm(x.bfloat16() if precision == "bfloat16" else x, norm_in_weight, norm_in_bias, eps)
    edges = _linear(pairs, p_in_weight, p_in_bias) * _linear(pairs, g_in_weight, g_in_bias).sigmoid()
    if mask is not None:
        edges = edges * mask[..., None].to(edges.dtype)
    a, b = edges.movedim(-1, -3).chunk(2, -3)
    update = (a @ b.mT if direction == "outgoing" else a.mT @ b).movedim(-3, -1)
    update = _linear(_norm(update, norm_out_weight, norm_out_bias, eps), p_out_weight, p_out_bias)
    return (update * _linear(pairs, g_out_weight, g_out_bias).sigmoid()).reshape(x.shape)


def _five_axes(x: Tensor, name: str) -> Tensor:
    require_tensors(**{name: x})
    if x.dim() > 5:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected at most 5 dimensions")
    return x[(None,) * (5 - x.dim())]


def _row_statistics(q: Tensor, k: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None) -> list[Tensor]:
    """The LSE and the largest score. The kernels keep no maximum, so this forms the scores, a few rows at once."""
    batch, rows, heads, queries, size = q.shape
    results = [q.new_zeros(q.shape[:-1], dtype=torch.float32) for _ in range(2)]
    step = max(SCORES_AT_ONCE // max(batch * heads * queries * k.shape[3], 1), 1)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        for start in range(0, rows if k.shape[3] else 0, step):
            at = slice(start, start + step)
            scores = q[:, at].float() @ k[:, at].float().mT * (size**-0.5 if scale is None else scale)
            scores += bias.expand(-1, rows, -1, -1, -1)[:, at]
            if mask is not None:
                scores.masked_fill_(~mask.expand(-1, rows, -1, -1, -1)[:, at], -1e9)
            results[0][:, at], results[1][:, at] = scores.logsumexp(-1), scores.amax(-1)
    return results


def _norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.layer_norm(x.to(wide), x.shape[-1:], _cast(weight, wide), _cast(bias, wide), eps).to(x.dtype)


def _linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), _cast(bias, x.dtype))


def _cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else x.to(dtype)
