"""Runs attention's plans and gives them a gradient, once for all back ends."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit import planner
from attnkit.problem import Gradients, Inputs, Options, Saved
from attnkit.view import signature


def attention(inputs: Inputs[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    """(out, lse), tracked by autograd if an input asks for that."""
    planned = planner.forward(options, signature(inputs))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs[:5]):
        return _Attention.apply(planned, *inputs)
    out, lse, _ = planned.plan(*inputs)
    return out, lse


def probabilities(inputs: Inputs[Tensor], options: Options) -> Tensor:
    with torch.no_grad():
        return planner.probabilities(options, signature(inputs)).plan(*inputs)[0]


def backward(
    inputs: Inputs[Tensor], saved: Saved[Tensor], options: Options, want_dbias: bool, want_dsinks: bool
) -> tuple[Tensor, ...]:
    """(dq, dk, dv, dbias, dsinks, delta). Differentiating them raises."""
    tensors = (*inputs, *saved)
    if torch.is_grad_enabled():
        return _Backward.apply(options, want_dbias, want_dsinks, *tensors)
    plan = planner.backward(options, signature(tensors), want_dbias).plan
    dq, dk, dv, dbias, delta = Gradients._make(plan(*tensors))
    dsinks: Any = _sink_gradient(inputs.sinks, saved, delta) if inputs.sinks is not None and want_dsinks else None
    return dq, dk, dv, dbias, dsinks, delta


def _sink_gradient(sinks: Tensor, saved: Saved[Tensor], delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient is p * (dlse - delta)."""
    log_p = sinks[:, None] - saved.lse
    if saved.lse_rest is not None:
        log_p -= saved.lse_rest
    slope = -delta if saved.dlse is None else saved.dlse - delta
    by_row = torch.where(saved.lse.isinf(), 0, log_p.exp() * slope)
    return by_row.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, planned: planner.Planned, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse, lse_rest = planned.plan(*inputs)
        ctx.save_for_backward(*inputs, out, lse, lse_rest)
        ctx.set_materialize_grads(False)
        ctx.planned = planned
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse, lse_rest = ctx.saved_tensors
        saved = Saved(torch.zeros_like(out) if dout is None else dout, dlse, out, lse, lse_rest)
        options = ctx.planned.problem.options._replace(backend=ctx.planned.backend, out_dtype=None, check=False)
        wanted = Inputs._make(ctx.needs_input_grad[1:])
        gradients = backward(Inputs._make(inputs), saved, options, bool(wanted.bias), bool(wanted.sinks))
        return None, *Inputs(*gradients[:5])


class _Backward(torch.autograd.Function):
    """Stands in the graph so that a second derivative raises, where it would otherwise count as zero."""

    @staticmethod
    def forward(ctx: Any, options: Options, want_dbias: bool, want_dsinks: bool, *tensors: Any) -> tuple[Tensor, ...]:
        inputs, saved = Inputs._make(tensors[: planner.INPUTS]), Saved._make(tensors[planner.INPUTS :])
        return backward(inputs, saved, options, want_dbias, want_dsinks)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attnkit does not offer a double backward: attention's gradients have no gradient")
