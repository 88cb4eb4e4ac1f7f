"""PyTorch's fused CPU kernel, for tiles with no hidden score and no score term. Its masks mishandle empty rows."""

import torch
from torch import Tensor

from attnkit.problem import BLOCKS, PAGES, PARTIAL_TILES, PLAIN, RANGES, Problem
from attnkit.runtime import internals

DESCALES = frozenset({"q_descale", "k_descale", "v_descale"})
FEATURES = (
    PLAIN | RANGES | BLOCKS | PARTIAL_TILES | PAGES | DESCALES | {"sinks", "bool_mask", "packed_cache", "sparse_cache"}
)


def takes(problem: Problem) -> bool:
    return problem.features <= FEATURES and problem.dim == problem.v_dim


def can_hide(problem: Problem) -> bool:
    """Whether its causal mode is right. That scales its -inf."""
    return problem.scale >= 2**-100


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> tuple[Tensor, Tensor]:
    """(out, lse), shaped (..., H, rows, D) and (..., H, rows, 1). If `causal`, row i sees the keys up to column i."""
    out, lse = internals.cpu_attention(*_operands(k, v, q), is_causal=causal, scale=scale)
    return out.reshape(q.shape), lse.reshape(*q.shape[:-1], 1)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' share of dq, and these queries' share of dk and dv."""
    dout, queries, out, keys, values = _operands(k, v, dout, q, out)
    dq, dk, dv = internals.cpu_attention_backward(
        dout, queries, keys, values, out, lse.contiguous().view(out.shape[:-1]), 0.0, causal, scale=scale
    )
    if q.shape[-3] > k.shape[-3]:
        dk, dv = dk.sum(1), dv.sum(1)
    return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


def _operands(k: Tensor, v: Tensor, *like_q: Tensor) -> tuple[Tensor, ...]:
    """`like_q`, k and v, copied only if they must be."""
    group, given = like_q[0].shape[-3] // k.shape[-3], (*like_q, k, v)
    if group == 1 and all(x.ndim == 4 and x.stride(-1) == 1 < x.shape[-1] <= min(x.stride()[:-1]) for x in given):
        return given
    return *(_queries(x, group) for x in like_q), _keys(k, group), _keys(v, group)


def _queries(x: Tensor, group: int) -> Tensor:
    """The kernel's batch is our key heads, and its heads are one group. It misreads some strides, so none is left."""
    return x.contiguous().view(-1, group, *x.shape[-2:])


def _keys(x: Tensor, group: int) -> Tensor:
    return by_key_head(x)[:, None].expand(-1, group, -1, -1)


def by_key_head(x: Tensor) -> Tensor:
    """k or v as (key heads, keys, D). Not copied where it is tidy, since every block of queries reads it again."""
    x = x.reshape(-1, *x.shape[-2:])
    if x.stride(-1) != 1 or x.stride(-2) < x.shape[-1]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x
