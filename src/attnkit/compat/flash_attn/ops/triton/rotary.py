"""Rotary position embedding as one kernel. Unlike upstream's, it has a gradient."""

import torch
from torch import Tensor

from attnkit.compat._shared import constant
from attnkit.ops.checks import flag, integer
from attnkit.ops.rotary.operators import rotate

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first `2 * pairs` channels of x, which is (B, S, H, D), or (total, H, D) with `cu_seqlens`.

    cos and sin are (positions, pairs). Token t of sequence b stands at `seqlen_offsets[b] + t`. `interleaved` pairs
    channel 2m with 2m + 1, and otherwise m with m + pairs. `conjugate` turns the other way.
    """
    offsets = seqlen_offsets if isinstance(seqlen_offsets, Tensor) else integer(seqlen_offsets, "seqlen_offsets")
    how = (constant(cos), constant(sin), offsets, cu_seqlens, flag(interleaved, "interleaved"), bool(conjugate))
    if inplace and isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
        return overwrite(x, rotate(x, *how))
    return rotate(x, *how, in_place=bool(inplace))


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` to x. What is returned always has its gradient, and so has x wherever autograd allows that.

    It does not for a leaf, or for one of the views that `split` or `unbind` return. Upstream writes to those unseen,
    and programs go on to use the other views, which autograd would refuse if it knew of the write.
    """
    if (x if x._base is None else x._base).is_leaf:
        x.detach().copy_(result.detach())
        return result
    try:
        return x.copy_(result)
    except RuntimeError:
        x.data.copy_(result.detach())
        return result
