"""The selectors' steps in PyTorch. q and k are (..., H, S, D) here; operators.py says what each step gives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkit.problem import RUN


def block_total(length: int, block: int) -> int:
    return (length + block - 1) // block


def blocks_kept(keep: float, keys: int, block: int) -> int:
    blocks = block_total(keys, block)
    return min(max(int(keep * blocks), 1), blocks)


def _block_means(x: Tensor, block: int) -> Tensor:
    whole = x.shape[-2] // block
    parts = [x[..., : whole * block, :].unflatten(-2, (whole, block)).mean(-2, dtype=torch.float32)]
    if x.shape[-2] % block:
        parts.append(x[..., whole * block :, :].mean(-2, keepdim=True, dtype=torch.float32))
    return torch.cat(parts, -2).contiguous()


def pool(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    # The mean cosine over all pairs of rows is the squared length of the mean unit row.
    return _block_means(x, block), _block_means(F.normalize(x.float(), dim=-1), block).square().sum(-1)


def group_of(q: Tensor, k: Tensor) -> int:
    """Under `jit.trace` a size is a tensor on the CPU, by which a GPU's tensor cannot be repeated."""
    return int(q.shape[-3]) // max(int(k.shape[-3]), 1)


def grouped_scores(q: Tensor, k: Tensor) -> Tensor:
    """q k^T in their own dtype, where several heads of q share each head of k."""
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        return q @ k.repeat_interleave(group_of(q, k), -3).mT


def causal_blocks(scores: Tensor, queries: int, keys: int, block_q: int, block_k: int) -> tuple[Tensor, Tensor]:
    """Bool (NQ, NK): the blocks that some query sees, and those among them that are always kept.

    The latter hold the queries' own positions, or the first key: language models give that much of their attention,
    and a block's mean hides it.
    """
    first_query = torch.arange(scores.shape[-2], device=scores.device)[:, None] * block_q + keys - queries
    first_key = torch.arange(scores.shape[-1], device=scores.device) * block_k
    visible = first_key < first_query + block_q
    return visible, visible & ((first_key + block_k > first_query) | (first_key == 0))


def keep_leading(order: Tensor, count: Tensor | int) -> Tensor:
    """A bool map of the first `count` blocks in each row of `order`."""
    leading = torch.arange(order.shape[-1], device=order.device) < count
    return order.new_empty(order.shape, dtype=torch.bool).scatter(-1, order, leading.expand(order.shape))


def best_blocks(q: Tensor, k: Tensor, count: int, causal: bool, block_q: int, block_k: int) -> Tensor:
    scores = grouped_scores(_block_means(q, block_q), _block_means(k, block_k))
    if not causal:
        return keep_leading(scores.argsort(dim=-1, descending=True, stable=True), count)
    visible, fixed = causal_blocks(scores, q.shape[-2], k.shape[-2], block_q, block_k)
    order = scores.masked_fill(fixed | ~visible, -math.inf).argsort(dim=-1, descending=True, stable=True)
    return keep_leading(order, count - fixed.sum(-1, keepdim=True)) & visible | fixed


def block_lists(block_map: Tensor) -> tuple[Tensor, ...]:
    def rows(kept: Tensor) -> Tensor:
        entries = 4 * kept.logical_not().argsort(stable=True) + 1
        return torch.cat([F.pad(kept.cumsum(-1), (1, 0)), entries], -1).int().contiguous()

    return rows(block_map), rows(block_map.mT)


def weigh_lines(q: Tensor, k: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[-2], k.shape[-2]
    scores = grouped_scores(q.float(), k.float()) * q.shape[-1] ** -0.5
    probs = (scores - lse[..., None].float()).exp_().tril_(keys - queries)
    diagonals = probs.new_zeros(*probs.shape[:-2], keys)
    for row in range(max(queries - keys, 0), queries):
        seen = row + keys - queries + 1
        diagonals[..., :seen] += probs[..., row, :seen].flip(-1)
    return probs.sum(-2), diagonals


def list_lines(columns: Tensor, distances: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    end = torch.arange(1, block_total(queries, RUN) + 1, device=columns.device)[:, None] * RUN + keys - queries
    rows, room = (*columns.shape[:-1], len(end)), min(distances.shape[-1], block_total(keys, RUN))
    # A row's runs ascend, and the places after them hold `keys`, so that the row can be searched.
    starts = columns.new_full((*rows, room + 1), keys)
    runs, reach = columns.new_zeros(*rows, 1), columns.new_zeros(*rows, 1)
    for distance in distances.unbind(-1):
        wanted = end - distance[..., None, None]
        start = torch.maximum(wanted - RUN, reach)
        added = (wanted > reach) & (start < keys)
        starts.scatter_(-1, runs, start.where(added, keys))
        runs, reach = runs + added, torch.where(added, start + RUN, reach)

    columns = columns[..., None, :].expand(*rows, -1).contiguous()
    covered = torch.searchsorted(starts, columns, right=True) > torch.searchsorted(starts, columns - RUN, right=True)
    listed = columns.masked_fill(covered | (columns >= end), keys).sort().values
    starts, column_count = starts[..., :room], (listed < keys).sum(-1)
    return (
        runs[..., 0].int(),
        starts.where(starts < keys, 0).int(),
        column_count.int(),
        listed.where(listed < keys, 0).int(),
    )
