"""Runs the linear branch's two Triton passes, and gives them gradients. cpu.py has the same two in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.attention.autograd import is_traced
from attnkit.ops.selection.cpu import block_total
from attnkit.ops.selection.operators import run_plan

PLANS = "attnkit.ops.linear.gpu"


def _summarise(k: Tensor, v: Tensor, feature_map: str, chunk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For each chunk of keys, f(k)^T v (B, H, N, D, D) in `dtype`, and sum(f(k)) (B, H, N, 1, D) in fp32."""
    return tuple(run_plan(PLANS, "summarise", (k, v), feature_map, chunk, dtype))


def _summarise_backward(
    k: Tensor, v: Tensor, dproducts: Tensor, dtotals: Tensor, feature_map: str, chunk: int
) -> list[Tensor]:
    return run_plan(PLANS, "summarise_backward", (k, v, dproducts, dtotals), feature_map, chunk)


def _consult(
    q: Tensor, products: Tensor, totals: Tensor, base: Tensor, bias: Tensor, feature_map: str, chunk: int, eps: float
) -> Tensor:
    """base + bias + f(q) products / (eps + f(q) totals), with a summary for each chunk of queries."""
    return run_plan(PLANS, "consult", (q, products, totals, base, bias.contiguous()), feature_map, chunk, eps)[0]


def _consult_backward(
    q: Tensor, products: Tensor, totals: Tensor, dout: Tensor, feature_map: str, chunk: int, eps: float
) -> list[Tensor]:
    return run_plan(PLANS, "consult_backward", (q, products, totals, dout), feature_map, chunk, eps)


def _save_summarise(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:4]


def _save_consult(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[5:]


def _summarise_gradients(run: Any, ctx: Any, dproducts: Tensor, dtotals: Tensor) -> tuple[Tensor | None, ...]:
    return *run(*ctx.saved_tensors, dproducts, dtotals, *ctx.settings), None, None, None


def _consult_gradients(run: Any, ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    dq, dproducts, dtotals, dbias = run(*ctx.saved_tensors, dout, *ctx.settings)
    return dq, dproducts, dtotals, dout, dbias.sum((0, 1, 2, 3)), None, None, None


def _fake_summarise(k: Tensor, v: Tensor, feature_map: str, chunk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    batch, heads, length, dim = k.shape
    chunks = (batch, heads, block_total(length, chunk))
    return k.new_empty(*chunks, dim, dim, dtype=dtype), k.new_empty(*chunks, 1, dim, dtype=torch.float32)


def _like(*tensors: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def _differentiable(
    forward: Any, backward: Any, save: Any, gradients: Any, fakes: tuple[Any, Any]
) -> Callable[..., Any]:
    """torch.compile needs operators. Eager calls go around them, as they cost tens of microseconds each."""
    traced, traced_backward = (
        torch.library.custom_op(f"attnkit::linear{function.__name__}", function, mutates_args=())
        for function in (forward, backward)
    )
    traced.register_fake(fakes[0])
    traced_backward.register_fake(fakes[1])
    traced.register_autograd(lambda ctx, *grads: gradients(traced_backward, ctx, *grads), setup_context=save)

    class LinearAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            save(ctx, arguments, None)
            return forward(*arguments)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *grads: Tensor) -> Any:
            return gradients(backward, ctx, *grads)

    return lambda *arguments: traced(*arguments) if is_traced(arguments[0]) else LinearAttention.apply(*arguments)


summarise = _differentiable(
    _summarise,
    _summarise_backward,
    _save_summarise,
    _summarise_gradients,
    (_fake_summarise, lambda k, v, *_: _like(k, v)),
)
consult = _differentiable(
    _consult,
    _consult_backward,
    _save_consult,
    _consult_gradients,
    (lambda q, *_: q.new_empty(q.shape), lambda q, products, totals, *_: _like(q, products, totals, totals)),
)
