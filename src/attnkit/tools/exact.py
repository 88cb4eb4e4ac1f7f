"""The fp64 reference, a block of rows at a time, so that long sequences fit in memory."""

import functools
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attnkit import reference

# Scores in one block. The reference keeps about ten fp64 tensors of this size alive for its backward.
BLOCK_SCORES = {"cpu": 2**21, "cuda": 2**25}


@functools.cache
def start_autograd(device: torch.device) -> None:
    """Call before a backward that may begin with a matrix product.

    Autograd has a thread for each GPU, which gets its CUDA context from the first kernel that it launches.
    cuBLAS expects to find one, so let the first be an elementwise kernel.
    """
    with torch.enable_grad():
        x = torch.ones(1, device=device, requires_grad=True)
        torch.autograd.grad(x.sin(), x, torch.ones_like(x))


def exact_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    **options: Any,
) -> dict[str, Tensor]:
    """`out` in fp64 and, given `dout`, also `dq`, `dk`, `dv` and, with a bias, `dbias`.

    q is (B, Sq, H, D); `bias` and `mask` have four axes. The other options must not vary over the batch.
    """
    if dout is not None:
        start_autograd(q.device)
    given = {"q": q, "k": k, "v": v, "bias": bias}
    wide = {name: x.detach().double().requires_grad_(dout is not None) for name, x in given.items() if x is not None}
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    fit = max(1, BLOCK_SCORES[q.device.type] // (heads * keys))
    row_step = min(queries, fit)
    batch_step = fit // row_step

    out = q.new_empty(batch, queries, heads, v.shape[-1], dtype=torch.float64)
    for first_entry, first_row in product(range(0, batch, batch_step), range(0, queries, row_step)):
        entries, rows = slice(first_entry, first_entry + batch_step), slice(first_row, first_row + row_step)
        block, _ = reference.attention(
            wide["q"][entries, rows],
            wide["k"][entries],
            wide["v"][entries],
            q_offset=keys - queries + first_row,
            bias=_block_of(wide.get("bias"), entries, rows),
            mask=_block_of(mask, entries, rows),
            **options,
        )
        out[entries, rows] = block.detach()
        if dout is not None:
            block.backward(dout[entries, rows].double())
    return {"out": out} | {f"d{name}": x.grad for name, x in wide.items() if x.grad is not None}


def _block_of(term: Tensor | None, entries: slice, rows: slice) -> Tensor | None:
    if term is None:
        return None
    whole = slice(None)
    return term[entries if term.shape[0] > 1 else whole, :, rows if term.shape[2] > 1 else whole]
