"""Attention written out in eager PyTorch: the oracle that the back ends are tested against.

It shares no code with them, holds the whole Sq x Sk score matrix, reads index tensors on the host, and validates
next to nothing. Read it as the exact meaning of each option.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

__all__ = ["attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    key_range: tuple[Tensor | None, Tensor | None] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    sinks: Tensor | None = None,
    sparsity: Any = None,
    dropout_p: float = 0.0,
    keep: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)`, both differentiable. The options are those of `attnkit.attention`, and two more.

    `keep` is the dropout mask, a bool (B, H, Sq, Sk) that is True for survivors. It is required when `dropout_p > 0`.

    `dtype` is the dtype of q, k, v, both matrix products and `out`. A score term of a wider dtype promotes the scores,
    as it would in a model written by hand, so an fp32 mask of -1e9 stays finite beside fp16 inputs.
    """
    if layout not in ("bshd", "bhsd", "thd"):
        raise ValueError(f"layout must be 'bshd', 'bhsd' or 'thd', got {layout!r}")
    if dropout_p > 0 and keep is None:
        raise ValueError("dropout_p > 0 needs keep, the mask of the survivors: the reference draws no random numbers")
    q, k, v = (x.to(dtype) if layout == "bhsd" else x.to(dtype).transpose(-3, -2) for x in (q, k, v))
    start, end = key_range or (None, None)
    if isinstance(q_offset, int):
        q_offset = torch.tensor(q_offset, device=q.device)
    visits = None
    if sparsity is not None:
        visits = _visits(sparsity, q.shape[-3], max_seqlen_q if layout == "thd" else q.shape[-2], k.shape[-2])
    shared = (scale, causal, window or (None, None), softcap, score_mod, sinks, dropout_p)

    if layout != "thd":
        out, lse = _attend(q, k, v, q_offset, start, end, alibi_slopes, mask, bias, visits, keep, *shared)
        return (out if layout == "bhsd" else out.transpose(-3, -2)), lse

    if cu_seqlens_q is None:
        raise ValueError("layout 'thd' needs cu_seqlens_q")
    q_bounds = cu_seqlens_q.tolist()
    k_bounds = q_bounds if cu_seqlens_k is None else cu_seqlens_k.tolist()
    heads, total = q.shape[:2]
    out = q.new_zeros(heads, total, v.shape[-1])
    lse = q.new_full((heads, total), -math.inf, dtype=torch.promote_types(dtype, torch.float32))
    for b, ((q0, q1), (k0, k1)) in enumerate(zip(pairwise(q_bounds), pairwise(k_bounds), strict=True)):
        out[:, q0:q1], lse[:, q0:q1] = _attend(
            q[:, q0:q1],
            k[:, k0:k1],
            v[:, k0:k1],
            _entry(q_offset, b, rank=1),
            _entry(start, b, rank=1),
            _entry(end, b, rank=1),
            _entry(alibi_slopes, b, rank=2),
            _corner(mask, b, q1 - q0, k1 - k0),
            _corner(bias, b, q1 - q0, k1 - k0),
            _corner(visits, b, q1 - q0, k1 - k0),
            _corner(keep, b, q1 - q0, k1 - k0),
            *shared,
            sequence=b,
        )
    return out.transpose(0, 1), lse


def _visits(pattern: Any, heads: int, queries: int | None, keys: int) -> Tensor:
    """How often each query visits each key, (..., H, Sq, Sk): a count for lists, and otherwise bool."""
    if (indices := pattern.indices) is not None:
        visits = (indices[..., None] == torch.arange(keys, device=indices.device)).sum(dim=-2, dtype=torch.int32)
        return visits if visits.dim() == 2 else visits.repeat_interleave(heads // visits.shape[-3], dim=-3)
    if pattern.ranges is not None:
        starts, ends = (x[..., None] for x in pattern.ranges)
        j = torch.arange(pattern.lengths[1], device=starts.device)
        return ((starts <= j) & (j < ends)).any(dim=-2)
    if pattern.bits is not None:
        slots, bits = pattern.bits
        i, j = (torch.arange(length, device=slots.device) for length in pattern.lengths)
        i = i[:, None]
        return (bits[slots[..., i // 128, j // 128], 0, i % 128, j % 128 // 32] >> j % 32) & 1 == 1
    if pattern.block_map is not None:
        by_block = pattern.block_map.repeat_interleave(pattern.block_k, dim=-1)[..., :keys]
    else:
        block_count, block_offset, column_count, column_index = pattern.lists
        by_block = _listed(block_count, block_offset, 64, keys)
        if column_index is not None:
            by_block = by_block + _listed(column_count, column_index, 1, keys)
    return by_block.repeat_interleave(pattern.block_q, dim=-2)[..., :queries, :]


def _listed(count: Tensor, starts: Tensor, width: int, keys: int) -> Tensor:
    """For each key, how many of the first `count` runs of `width` keys hold it."""
    live = torch.arange(starts.shape[-1], device=starts.device) < count[..., None]
    runs, starts = torch.broadcast_tensors(live.int(), starts.long())
    changes = runs.new_zeros((*runs.shape[:-1], keys + 1)).scatter_add(-1, starts.clamp(0, keys), runs)
    changes = changes.scatter_add(-1, (starts + width).clamp(0, keys), -runs)
    return changes[..., :keys].cumsum(dim=-1, dtype=torch.int32)


def _entry(x: Tensor | None, b: int, rank: int) -> Tensor | None:
    """Sequence b's share of an option that has a batch axis only when it has `rank` axes."""
    if x is None or x.dim() < rank:
        return x
    return x[b if len(x) > 1 else 0]


def _corner(x: Tensor | None, b: int, queries: int, keys: int) -> Tensor | None:
    """Sequence b's share of a tensor that broadcasts to (B, H, max_seqlen_q, max_seqlen_k)."""
    x = _entry(x, b, rank=4)
    return None if x is None else torch.atleast_2d(x)[..., :queries, :keys]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offset: Tensor | None,
    start: Tensor | None,
    end: Tensor | None,
    alibi_slopes: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    visits: Tensor | None,
    keep: Tensor | None,
    scale: float | None,
    causal: bool,
    window: tuple[int | None, int | None],
    softcap: float | None,
    score_mod: Callable[..., Tensor] | None,
    sinks: Tensor | None,
    dropout_p: float,
    sequence: int = 0,
) -> tuple[Tensor, Tensor]:
    """q is (..., H, Sq, D), k is (..., Hk, Sk, D) and v is (..., Hk, Sk, Dv)."""
    *batch, heads, queries, head_size = q.shape
    key_heads, keys = k.shape[-3:-1]

    def per_batch(x: Tensor) -> Tensor:
        return x.long().reshape(()) if x.numel() == 1 else x.long().reshape(*batch, 1, 1, 1)

    j = torch.arange(keys, device=q.device)[None, :]
    i = torch.arange(queries, device=q.device)[:, None]
    ahead = j - (i + (keys - queries if q_offset is None else per_batch(q_offset)))

    exists = torch.ones_like(j, dtype=torch.bool)
    if start is not None:
        exists = exists & (j >= per_batch(start))
    if end is not None:
        exists = exists & (j < per_batch(end))
    # A zero probability would not do: 0 * NaN is NaN.
    k, v = (x.where(exists.mT, 0).repeat_interleave(heads // max(key_heads, 1), dim=-3) for x in (k, v))

    visible = exists
    left, right = window
    if causal:
        visible = visible & (ahead <= 0)
    if left is not None and left != -1:
        visible = visible & (ahead >= -left)
    if right is not None and right != -1:
        visible = visible & (ahead <= right)

    scores = q @ k.mT * (head_size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None and scores.numel():
        b = sequence + torch.arange(math.prod(batch), device=q.device).reshape(*batch, 1, 1, 1)
        scores = _each(score_mod, scores, b, torch.arange(heads, device=q.device)[:, None, None], i, j)
    if alibi_slopes is not None:
        slopes = alibi_slopes.to(torch.promote_types(alibi_slopes.dtype, q.dtype))
        slopes = slopes.reshape(-1, 1, 1) if slopes.numel() == heads else slopes.reshape(*batch, heads, 1, 1)
        scores = scores - slopes * ahead.abs()
    if bias is not None:
        scores = scores + bias
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    if visits is not None:
        visible = visible & (visits > 0)
        if visits.dtype != torch.bool:  # a key that is listed twice has twice the weight
            scores = scores + visits.clamp(min=1).to(torch.promote_types(scores.dtype, torch.float32)).log()
    scores = scores.where(visible, -math.inf)
    if sinks is not None:
        sink_logits = sinks.to(torch.promote_types(sinks.dtype, scores.dtype))
        scores = torch.cat([scores, sink_logits[:, None, None].expand(*batch, heads, queries, 1)], dim=-1)

    # Softmax gives NaN on a row of -inf, and so does its gradient: such rows go through it as zeros.
    blind = scores.isneginf().all(dim=-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    probs = scores.softmax(dim=-1).masked_fill(blind, 0)[..., :keys]
    if keep is not None:
        probs = probs * keep.reshape(probs.shape) * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return probs.to(v.dtype) @ v, _log_sum_exp(scores).masked_fill(blind[..., 0], -math.inf)


def _each(score_mod: Callable[..., Tensor], scores: Tensor, *indices: Tensor) -> Tensor:
    """The function sees single elements, and scores of at least 32 bits."""
    dtype = torch.promote_types(scores.dtype, torch.float32)
    flat = (x.flatten() for x in torch.broadcast_tensors(scores.to(dtype), *indices))
    with _ScalarIndices():
        return torch.vmap(score_mod)(*flat).to(dtype).reshape(scores.shape)


class _ScalarIndices(torch.overrides.TorchFunctionMode):
    """Gives each an axis, since under vmap older versions of PyTorch cannot index with a tensor that has none."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__getitem__:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            tensors = [x for x in index if type(x) is not int]
            if tensors and all(isinstance(x, Tensor) and x.ndim == 0 and x.dtype.is_signed for x in tensors):
                return arguments[0][tuple(x if type(x) is int else x[None] for x in index)][0]
        return function(*arguments, **(keywords or {}))


def _log_sum_exp(scores: Tensor) -> Tensor:
    """`torch.logsumexp`, but with a gradient that survives a row of -1e9, whose rounded result has lost the log-sum."""
    if scores.shape[-1] == 0:
        return scores.sum(dim=-1)
    row_max = scores.detach().amax(dim=-1)
    return row_max + (scores - row_max[..., None]).logsumexp(dim=-1)
