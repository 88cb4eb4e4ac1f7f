"""Stands in for `unicore.modules.softmax_dropout`."""

import torch
from torch import Tensor

import attnkit

__all__ = ["softmax_dropout"]


def softmax_dropout(
    input: Tensor,
    dropout_prob: float,
    is_training: bool = True,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inplace: bool = True,
) -> Tensor:
    """dropout(softmax(input + mask + bias)) along the last axis.

    `inplace` allows the input to be overwritten. That is never done here, since autograd would not know of it.
    """
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        raise TypeError("mask has dtype torch.bool; expected a float mask to add. attnkit.softmax_dropout takes both")
    return attnkit.softmax_dropout(input, dropout_prob, mask=mask, bias=bias, training=is_training)
