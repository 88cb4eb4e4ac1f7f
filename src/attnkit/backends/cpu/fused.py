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


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> tuple[Tensor, Tensor]:
    """(out, lse), shaped (..., H, rows, D) and (..., H, rows, 1). If `causal`, row i sees the keys up to column i."""
    group = q.shape[-3] // k.shape[-3]
    is_ready = group == 1 and all(
        x.ndim == 4 and x.stride(-1) == 1 < x.shape[-1] <= min(x.stride()[:-1]) for x in (q, k, v)
    )
    operands = (q, k, v) if is_ready else (_queries(q, group), _keys(k, group), _keys(v, group))
    out, lse = internals.cpu_attention(*operands, is_causal=causal, scale=scale)
    return out.reshape(q.shape), lse.reshape(*q.shape[:-1], 1)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' share of dq, and these queries' share of dk and dv."""
    group = q.shape[-3] // k.shape[-3]
    dout, queries, out, lse = (_queries(x, group) for x in (dout, q, out, lse))
    dq, dk, dv = internals.cpu_attention_backward(
        dout, queries, _keys(k, group), _keys(v, group), out, lse[..., 0], 0.0, False, scale=scale
    )
    if group > 1:
        dk, dv = dk.sum(1), dv.sum(1)
    return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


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
