"""Softmax with a mask, a bias and dropout, fused. docs/softmax.md has the details."""

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.functional.arguments import flag, probability, require_tensors
from attnkit.functional.attention import draw_rng_state
from attnkit.ops.softmax import operators as ops


def softmax_dropout(
    x: Tensor, p: float = 0.0, *, mask: Tensor | None = None, bias: Tensor | None = None, training: bool = True
) -> Tensor:
    """dropout(softmax(x + mask + bias)) along the last axis, in fp32 arithmetic. A row of -inf gives zeros.

    Args:
        x: (..., K), in any strides. The result is contiguous, with x's shape and dtype.
        p: The chance that a probability is dropped. The mask is drawn from PyTorch's generator, and never stored.
        mask: Broadcasts to x. True keeps; a float is added.
        bias: Broadcasts to x, independently of the mask, and is added. Its gradient has its own shape.
        training: False turns dropout off.
    """
    require_tensors(x=x)
    if bias is not None:
        require_tensors(bias=bias)
    if mask is not None:
        require_tensors(mask=mask)
        if mask.requires_grad and torch.is_grad_enabled():
            raise ValueError("mask requires a gradient, and gets none; detach it, or pass the term as bias")
    p = probability(p, "p")
    if not flag(training, "training"):
        p = 0.0
    return ops.softmax_dropout(x, mask, bias, draw_rng_state(x.device) if p > 0 else None, p, dispatch.forced)
