"""A window's band, many blocks of queries in one call of the fused kernel.

One low block is too little work for many cores. Away from the sequence's ends, every block's tile has the same size and
hides the same scores, so the blocks can stand where the kernel expects heads. `hidden` is one block's, and leaves every
row a key.
"""

import torch
from torch import Tensor

from attnkit.backends.cpu.fused import by_key_head
from attnkit.runtime import internals


def forward(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """(out, lse), shaped (..., H, rows, D) and (..., H, rows, 1)."""
    group = q.shape[-3] // k.shape[-3]
    out, lse = internals.cpu_attention(
        _queries(q, hidden, group), _keys(k, hidden), _keys(v, hidden), attn_mask=_mask(q, hidden, group), scale=scale
    )
    return _rows(out, q, group), _rows(lse[..., None], q, group)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, hidden: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, and these queries' share of dk and dv."""
    group = q.shape[-3] // k.shape[-3]
    dout, queries, out, lse = (_queries(x, hidden, group) for x in (dout, q, out, lse))
    operands = (dout, queries, _keys(k, hidden), _keys(v, hidden), out, lse[..., 0])
    dq, dk, dv = internals.cpu_attention_backward(*operands, 0.0, False, attn_mask=_mask(q, hidden, group), scale=scale)
    return _rows(dq, q, group), _overlapped(dk, k, len(hidden)), _overlapped(dv, v, len(hidden))


def _mask(q: Tensor, hidden: Tensor, group: int) -> Tensor:
    return q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat(group, 1)


def _queries(x: Tensor, hidden: Tensor, group: int) -> Tensor:
    """(key heads, blocks, a block's rows of each head in the group, D)."""
    x = x.reshape(-1, group, x.shape[-2] // len(hidden), len(hidden), x.shape[-1])
    return x.transpose(1, 2).contiguous().flatten(2, 3)


def _rows(x: Tensor, q: Tensor, group: int) -> Tensor:
    """Undoes `_queries`."""
    return x.unflatten(2, (group, -1)).transpose(1, 2).reshape(*q.shape[:-1], -1)


def _keys(x: Tensor, hidden: Tensor) -> Tensor:
    """(key heads, blocks, a block's keys, D). Neighbours overlap in memory."""
    height, width = hidden.shape
    return by_key_head(x).unfold(1, width, height).mT


def _overlapped(shares: Tensor, like: Tensor, height: int) -> Tensor:
    """Sums the blocks' gradients of the keys that they share, `height` of each block's keys at a time."""
    total = shares.new_zeros(len(shares), *like.shape[-2:])
    by_block = total.unfold(1, shares.shape[2], height).mT
    for sums, share in zip(by_block.split(height, 2), shares.split(height, 2), strict=True):
        sums += share
    return total.view(like.shape)
