"""The linear branch of Sparse-Linear Attention, with its projection and the final sum.

The keys are summarised in D x D matrices, and the projection is applied to those and not to the tokens. So the forward
reads q, k, v and the sparse branch once each, and writes only the result.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.linear import cpu, operators
from attnkit.ops.selection.cpu import block_total
from attnkit.sparse.pattern import Pattern

EPS = 1e-5
"""The released module adds this to the normaliser over all keys, and nothing to that over unselected blocks."""

CHUNK = 1024
"""The tokens of one program, where all share a summary. Its partial sums are then an eighth of what it reads."""

LARGEST_FUSED = 128
"""A larger D x D matrix does not fit in a program's registers, so PyTorch takes those head sizes."""


def add_linear_branch(
    base: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    bias: Tensor,
    feature_map: str,
    skipped: Pattern | None,
) -> Tensor:
    """base + linear_attention(q, k, v) weight^T + bias, (B, H, Sq, D), over the keys outside `skipped`'s blocks."""
    batch, heads, queries, dim = q.shape
    key_heads = k.shape[1]
    group, wide = heads // max(key_heads, 1), torch.promote_types(q.dtype, torch.float32)
    fused = (
        (q.is_cuda if dispatch.forced() is None else dispatch.forced() != "cpu")
        and dim <= LARGEST_FUSED
        and q.dtype != wide
    )
    passes: Any = operators if fused else cpu
    if skipped is None:
        chunk_q, chunk_k, eps = *((CHUNK, CHUNK) if fused else (max(queries, 1), max(k.shape[2], 1))), EPS
        products, totals = (x.sum(2, keepdim=True) for x in passes.summarise(k, v, feature_map, chunk_k, wide))
        products = products @ weight.to(wide).T
        if group > 1:
            products, totals = (x.repeat_interleave(int(group), 1) for x in (products, totals))
        products, totals = (x.expand(batch, heads, block_total(queries, chunk_q), -1, -1) for x in (products, totals))
    else:
        assert "block_map" in skipped._tensors
        chunk_q, eps = skipped.block_q, 0.0
        # A summary for each block outweighs k itself, so bf16 inputs keep them in bf16. fp16 lacks the range.
        dtype = q.dtype if fused and q.dtype == torch.bfloat16 else wide
        rest = (~skipped._tensors["block_map"]).unflatten(1, (key_heads, group)).flatten(2, 3)
        products, totals = (
            (rest.to(x.dtype) @ x.flatten(3)).view(batch, heads, block_total(queries, chunk_q), *x.shape[3:])
            for x in passes.summarise(k, v, feature_map, skipped.block_k, dtype)
        )
        products = products @ weight.to(dtype).T
    return passes.consult(q, products, totals, base, bias.to(wide), feature_map, chunk_q, eps)
