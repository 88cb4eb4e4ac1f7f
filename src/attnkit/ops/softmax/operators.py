"""Runs the plans of `softmax_dropout` and gives them a gradient."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit.ops.attention.autograd import is_traced
from attnkit.ops.attention.operators import each_in_turn, stacked
from attnkit.ops.softmax import planner
from attnkit.runtime.view import signature


def softmax_dropout(
    x: Tensor, mask: Tensor | None, bias: Tensor | None, rng_state: Tensor | None, p: float, backend: str | None
) -> Tensor:
    arguments = (x, mask, bias, rng_state, p, backend)
    if is_traced(x):
        return _traced_forward(*arguments)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _SoftmaxDropout.apply(*arguments)
    return _forward(*arguments)


def _forward(
    x: Tensor, mask: Tensor | None, bias: Tensor | None, rng_state: Tensor | None, p: float, backend: str | None
) -> Tensor:
    inputs = (x, mask, bias, rng_state, None)
    return planner.forward(p, backend, signature(inputs))(*inputs)[0]


def _backward(
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    rng_state: Tensor | None,
    dout: Tensor,
    p: float,
    backend: str | None,
    dbias_shape: Sequence[int],
    dbias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """[dx], and then dbias if it is given a dtype."""
    inputs = (x, mask, bias, rng_state, dout)
    wanted = None if dbias_dtype is None else (tuple(dbias_shape), dbias_dtype)
    dx, dbias = planner.backward(p, backend, signature(inputs), wanted)(*inputs)
    return [dx] if dbias is None else [dx, dbias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mask, bias, rng_state, p, backend = inputs
    # See `Problem.from_output`.
    ctx.save_for_backward(*((output, None, None, None) if rng_state is None else (x, mask, bias, rng_state)))
    ctx.settings = (p, backend, *((bias.shape, bias.dtype) if bias is not None and bias.requires_grad else ((), None)))


def _gradients(run: Any, ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    dx, *dbias = run(*ctx.saved_tensors, dout, *ctx.settings)
    return dx, None, dbias[0] if dbias else None, None, None, None


class _SoftmaxDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out = _forward(*arguments)
        _save(ctx, arguments, out)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(_Backward.apply if torch.is_grad_enabled() else _backward, ctx, dout)


class _Backward(torch.autograd.Function):
    """Stands in the graph so that a second derivative raises, where it would otherwise count as zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attnkit does not offer a double backward: softmax_dropout's gradients have none")


# torch.compile needs operators. Eager calls go around them, as they cost tens of microseconds each.
_traced_forward = torch.library.custom_op("attnkit::softmax_dropout", _forward, mutates_args=())
_traced_backward = torch.library.custom_op("attnkit::softmax_dropout_backward", _backward, mutates_args=())
_traced_forward.register_autograd(lambda ctx, dout: _gradients(_traced_backward, ctx, dout), setup_context=_save)


@_traced_forward.register_vmap
def _mapped(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    if arguments[3] is not None:  # Dropout's state is for one entry.
        return torch.stack(each_in_turn(_traced_forward, info.batch_size, axes, arguments)), 0
    return _traced_forward(*stacked(info.batch_size, axes[:3], arguments[:3], whole=1), *arguments[3:]), 0


@_traced_forward.register_fake
def _fake_forward(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_traced_backward.register_fake
def _fake_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    shape, dtype = arguments[-2:]
    return [x.new_empty(x.shape)] + ([] if dtype is None else [x.new_empty(shape, dtype=dtype)])
