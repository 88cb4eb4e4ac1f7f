"""Softmax with a mask, a bias and dropout, fused. docs/softmax.md has the details."""

from torch import Tensor

from attnkit.backends import dispatch
from attnkit.functional.arguments import constant
from attnkit.ops.checks import flag, probability, tensor
from attnkit.ops.rng import draw_rng_state
from attnkit.ops.softmax import operators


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
    tensors, p = {"x": tensor(x, "x")}, probability(p, "p")
    if mask is not None:
        tensors["mask"] = constant(mask, "mask")
    if bias is not None:
        tensors["bias"] = tensor(bias, "bias")
    if flag(training, "training") and p > 0:
        tensors["rng_state"] = draw_rng_state(x.device)
    return operators.forward(tensors, {"p": p if training else 0.0, "backend": dispatch.forced()})[0]
