"""The weights that `output_attentions=True` asks for."""

from typing import Any

import torch
from torch import Tensor

from attnkit import attention, attention_probs

_KEYS_AT_ONCE = 128


def attend_with_weights(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """From (B, S, H, D) to the output, and the (B, H, Sq, Sk) that multiplied the values, after dropout."""
    if "dropout_p" in options:
        options = {**options, "rng_state": torch.randint(2**63 - 1, (2,), device=q.device)}
    out = attention(q, k, v, **options)
    return out, _Weights.apply(options, q.to(out.dtype), k.to(out.dtype), options.get("bias"), options.get("sinks"))


class _Weights(torch.autograd.Function):
    """`attention_probs` with a gradient, for losses on the weights. They are the output for values that are one-hot."""

    @staticmethod
    def forward(
        ctx: Any, options: dict[str, Any], q: Tensor, k: Tensor, bias: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(q, k, bias, sinks)
        weights = attention_probs(q, k, **options)
        if 0 < options.get("dropout_p", 0) <= 1:  # what is dropped comes negated
            weights = torch.where(weights > 0, weights / (1 - options["dropout_p"]), 0)
        return weights.to(q.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        inputs: list[Any] = [x if x is None else x.detach().requires_grad_(needed) for x, needed in pairs]
        q, k, bias, sinks = inputs
        batch, keys, heads, _ = k.shape
        index = torch.arange(keys, device=k.device)
        for columns, part in zip(index.split(_KEYS_AT_ONCE), gradient.split(_KEYS_AT_ONCE, -1), strict=True):
            one_hot = (index[:, None, None] == columns).to(k.dtype).expand(batch, -1, heads, -1)
            with torch.enable_grad():
                out = attention(q, k, one_hot, **ctx.options | {"bias": bias, "sinks": sinks})
            out.backward(part.transpose(1, 2))
        return None, *(x if x is None else x.grad for x in inputs)
