"""Runs attention's plans and gives them a gradient, once for all back ends."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit.ops.attention import planner
from attnkit.problem import Appendix, Inputs, Options, Saved, is_additive
from attnkit.runtime.view import signature


def ambient(q: Tensor) -> tuple[bool, bool]:
    """`Options.tf32` and `Options.check`, as the process has them set now."""
    tf32 = q.dtype == torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return tf32, os.environ.get("ATTNKIT_CHECK") == "1"


def is_traced(x: Tensor) -> bool:
    """Whether PyTorch has to see the call as an operator. Others go round its dispatcher, which costs 30 µs."""
    transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return transformed or type(x) not in (Tensor, torch.nn.Parameter)


def attention(inputs: Inputs[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    """(out, lse), tracked by autograd if an input asks for that."""
    if is_traced(inputs.q):
        return (torch.ops.attnkit.attention if torch.compiler.is_compiling() else Traced.apply)(*inputs, *options)[:2]
    planned = planner.forward(options, signature(inputs))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs[:5]):
        return _Attention.apply(planned, *inputs)
    out, lse, _ = planned.plan(*inputs)
    return out, lse


def kvcache(inputs: Inputs[Tensor], appendix: Appendix[Tensor], options: Options, interleaved: bool) -> list[Tensor]:
    """[out, lse], after the new keys and values have been written to the cache."""
    tensors = (*inputs, *appendix)
    if is_traced(inputs.q):
        return list(torch.ops.attnkit.attention_with_kvcache(*tensors, *options, interleaved))
    return planner.kvcache(options, signature(tensors), interleaved).plan(*tensors)[:2]


def probabilities(inputs: Inputs[Tensor], options: Options) -> Tensor:
    with torch.no_grad():
        if is_traced(inputs.q):
            return torch.ops.attnkit.attention_probs(*inputs, *options)
        return planner.probabilities(options, signature(inputs)).plan(*inputs)[0]


def backward(
    inputs: Inputs[Tensor], saved: Saved[Tensor], options: Options, want_dbias: bool, want_dsinks: bool
) -> tuple[Tensor, ...]:
    """(dq, dk, dv, dbias, dsinks, delta). Differentiating them raises."""
    tensors = (*inputs, *saved)
    if torch.is_grad_enabled():
        return _Backward.apply(options, want_dbias, want_dsinks, *tensors)
    if is_traced(saved.dout) or is_traced(inputs.q):
        dq, dk, dv, dbias, delta = torch.ops.attnkit.attention_backward(*tensors, *options, want_dbias)
        dbias = dbias if want_dbias and inputs.bias is not None else None
    else:
        dq, dk, dv, dbias, delta = planner.backward(options, signature(tensors), want_dbias).plan(*tensors)
    dsinks: Any = _sink_gradient(inputs.sinks, saved, delta) if inputs.sinks is not None and want_dsinks else None
    return dq, dk, dv, dbias, dsinks, delta


def input_gradients(
    inputs: Sequence[Any], saved: Saved[Any], options: Options, needed: Sequence[bool]
) -> Inputs[Tensor]:
    """What autograd wants. `saved.dout` may be None."""
    if saved.dout is None:
        saved = saved._replace(dout=torch.zeros_like(saved.out))
    if options.fp8:  # Its LSE and output do not fit the exact scores, and a common offset in k would magnify that.
        options = options._replace(fp8=False, out_dtype=None)
        saved = Saved(saved.dout, saved.dlse, *_forward(Inputs._make(inputs), options))
    wanted, options = Inputs._make(needed[: planner.INPUTS]), options._replace(out_dtype=None, check=False)
    return Inputs(*backward(Inputs._make(inputs), saved, options, bool(wanted.bias), bool(wanted.sinks))[:5])


@torch.no_grad()
def _forward(inputs: Inputs[Tensor], options: Options) -> Sequence[Tensor]:
    if is_traced(inputs.q):
        out, lse, lse_rest = torch.ops.attnkit.attention(*inputs, *options)
        return out, lse, lse_rest if is_additive(inputs, options) else None  # type: ignore[return-value]
    return planner.forward(options, signature(inputs)).plan(*inputs)


def _sink_gradient(sinks: Tensor, saved: Saved[Tensor], delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient is p * (dlse - delta)."""
    log_p = sinks[:, None] - saved.lse
    if saved.lse_rest is not None:
        log_p = log_p - saved.lse_rest
    by_row = log_p.exp_() * (delta if saved.dlse is None else delta - saved.dlse)
    by_row.masked_fill_(saved.lse.isneginf(), 0)
    return by_row.sum([*range(by_row.ndim - 2), -1]).neg_().to(sinks.dtype)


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
        options = ctx.planned.problem.options._replace(backend=ctx.planned.backend)
        return None, *input_gradients(inputs, Saved(dout, dlse, out, lse, lse_rest), options, ctx.needs_input_grad[1:])


class Traced(torch.autograd.Function):
    """The same round the operator. `torch.func` needs this form, whose `apply` is too slow for eager calls."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return torch.ops.attnkit.attention(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors, ctx.options = Inputs._make(inputs[: planner.INPUTS]), Options._make(inputs[planner.INPUTS :])
        out, lse, lse_rest = output
        ctx.save_for_backward(*tensors, out, lse, lse_rest if is_additive(tensors, ctx.options) else None)
        ctx.mark_non_differentiable(lse_rest)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        *inputs, out, lse, lse_rest = ctx.saved_tensors
        gradients = input_gradients(inputs, Saved(dout, dlse, out, lse, lse_rest), ctx.options, ctx.needs_input_grad)
        return *gradients, *[None] * len(ctx.options)


class _Backward(torch.autograd.Function):
    """Stands in the graph so that a second derivative raises, where it would otherwise count as zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        options, want_dbias, want_dsinks, *tensors = arguments
        inputs, saved = Inputs._make(tensors[: planner.INPUTS]), Saved._make(tensors[planner.INPUTS :])
        with torch.no_grad():
            return backward(inputs, saved, options, want_dbias, want_dsinks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attnkit does not offer a double backward: attention's gradients have no gradient")
