"""Attention within documents that are packed end to end in the rows of a batch."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnkit import attention


def edges_of(breaks: Tensor) -> Tensor:
    """`cu_seqlens` of the rows laid end to end. `breaks`, (B, S - 1), is True between two documents of a row."""
    starts = torch.nn.functional.pad(breaks, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0]


def edges_from_positions(positions: Tensor, present: Tensor | None, batch: int) -> Tensor | None:
    """A document starts where a row goes back to its lowest position. None if no row does."""
    if present is None:
        breaks = positions[:, 1:] == positions.amin(1, keepdim=True)
    else:  # the positions of padding mean nothing
        lowest = torch.where(present, positions, positions.amax()).amin(1, keepdim=True)
        breaks = (positions[:, 1:] == lowest) & present[:, 1:] & present.cumsum(1)[:, :-1].bool()
    if is_tracing(breaks):
        torch._assert_async(
            ~breaks.any(), "position_ids hold packed documents; in a graph, attnkit needs cu_seq_lens_q to part them"
        )
        return None
    return edges_of(breaks.expand(batch, -1)) if breaks.any() else None


def attend_packed(q: Tensor, k: Tensor, v: Tensor, q_edges: Tensor, k_edges: Tensor, options: dict[str, Any]) -> Tensor:
    """q, k, v and the result are (B, S, H, D), and `options` describe whole rows."""
    if "q_offset" in options:
        raise ValueError("cu_seq_lens_q is given with a static cache; expected packed documents with no cache")
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if "mask" in options or "bias" in options:  # these are indexed by row, so the documents become a mask as well
        same = _documents(q_edges, batch, queries)[:, None, :, None] == _documents(k_edges, batch, keys)[:, None, None]
        mask = options.get("mask", same)
        mask = mask & same if mask.dtype == torch.bool else torch.where(same, mask, -torch.inf)
        return attention(q, k, v, **{**options, "mask": mask})
    if "key_range" in options:
        row = (k_edges[:-1] // keys).clamp(max=batch - 1)
        skipped, length = k_edges[:-1] - row * keys, k_edges.diff()
        start, end = ((bound[row] - skipped).clamp(min=0).minimum(length) for bound in options["key_range"])
        options = {**options, "key_range": (start, end)}
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = attention(q, k, v, layout="thd", cu_seqlens_q=q_edges, cu_seqlens_k=k_edges, **options)
    return out.unflatten(0, (batch, queries))


def _documents(edges: Tensor, batch: int, length: int) -> Tensor:
    """Each token's document, (B, S)."""
    return torch.bucketize(torch.arange(batch * length, device=edges.device), edges, right=True).view(batch, length)
