"""Attention within documents that are packed end to end in the rows of a batch."""

from typing import Any

import torch
from torch import Tensor

from attnkit import attention


def edges_of(breaks: Tensor) -> Tensor:
    """`cu_seqlens` of the rows laid end to end. `breaks`, (B, S - 1), is True between two documents of a row."""
    starts = torch.nn.functional.pad(breaks, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0]


def documents_of(breaks: Tensor) -> Tensor:
    """Each token's document, (B, S)."""
    return torch.nn.functional.pad(breaks, (1, 0)).cumsum(1)


def documents_within(edges: Tensor, batch: int, length: int) -> Tensor:
    """The same from `cu_seqlens`."""
    return torch.bucketize(torch.arange(batch * length, device=edges.device), edges, right=True).view(batch, length)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, q_edges: Tensor, k_edges: Tensor, options: dict[str, Any]) -> Tensor:
    """q, k, v and the result are (B, S, H, D), and `options` describe whole rows, with no mask, bias or pattern."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    if "key_range" in options:
        row = (k_edges[:-1] // keys).clamp(max=batch - 1)
        skipped, length = k_edges[:-1] - row * keys, k_edges.diff()
        start, end = ((bound[row] - skipped).clamp(min=0).minimum(length) for bound in options["key_range"])
        options = {**options, "key_range": (start, end)}
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = attention(q, k, v, layout="thd", cu_seqlens_q=q_edges, cu_seqlens_k=k_edges, **options)
    return out.unflatten(0, (batch, queries))
