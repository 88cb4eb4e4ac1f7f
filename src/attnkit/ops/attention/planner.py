"""Plans attention's operators: validates a call, picks the back end and lays out the results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from attnkit.backends import dispatch
from attnkit.backends.dispatch import Backend
from attnkit.ops.attention import index_values, validate
from attnkit.problem import SCORE_MOD, SECOND_ORDER, Gradients, Inputs, Outputs, Problem, Tangents, rest_width
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.view import View

Views = dict[str, View]
FORWARD_ONLY = {"batch_invariant": False}


def forward(plan: Plan, views: Views, settings: Settings) -> Sequence[View | None]:
    problem, backend = _begin(plan, validate.problem_of(plan.machine, views, settings), counted=True)
    out, lse, lse_rest, row_max, *for_delta = _add_forward(plan, problem, backend)
    return [out, lse, lse_rest, *for_delta, *[row_max] * problem.options.row_maxima]


def kvcache(plan: Plan, views: Views, settings: Settings) -> Sequence[View]:
    length = settings.get("cache_length")
    if length is not None:
        views = views | {"key_end": replace(plan.empty((), torch.int64), device=plan.device)}
        plan.call(torch.Tensor.fill_, views["key_end"], length)
    problem = validate.problem_of(plan.machine, views, settings | validate.cache_extents(views, settings))
    new = validate.new_kv_of(problem, views)
    if new.rotary_cos:
        ahead = 0 if problem.packed else max(problem.options.appended or 0, problem.queries * problem.windowed)
        problem = replace(problem, faults=problem.faults._replace(rotary_room=new.rotary_cos.shape[0] - ahead))
    if length is not None:
        index_values.check_length(problem, length, length)
    problem, backend = _begin(plan, problem, counted=True)
    if problem.options.appended and 0 not in (problem.batch, problem.keys, *problem.inputs.k.shape):
        q = backend.append(plan, problem, new, settings["interleaved"])
        problem = replace(problem, inputs=problem.inputs._replace(q=q))
    outputs = _add_forward(plan, problem, backend)
    return outputs.out, outputs.lse


def probabilities(plan: Plan, views: Views, settings: Settings) -> Sequence[View]:
    """Signed by dropout."""
    problem, backend = _begin(plan, validate.problem_of(plan.machine, views, settings))
    probs = plan.empty(problem.score_shape, problem.lse_dtype)
    if problem.empty or 0 in probs.shape:
        plan.call(torch.Tensor.zero_, probs)
    else:
        backend.probabilities(plan, problem, _add_forward(plan, problem, backend), probs)
    return [probs]


def backward(plan: Plan, views: Views, settings: Settings) -> Gradients[View]:
    """dq, dk and dv have `out_dtype`."""
    problem = validate.problem_of(plan.machine, views, settings | FORWARD_ONLY)
    saved = validate.saved_of(problem, views)
    problem, backend = _begin(plan, problem)
    problem = replace(problem, options=problem.options._replace(v_in_k=False))  # It only helps to pick the back end.
    dq, dk, dv = (problem.by_head(plan.empty(views[name].shape, problem.out_dtype)) for name in "qkv")
    bias = views.get("bias") if settings["want_dbias"] else None
    gradients = Gradients(
        dq=dq,
        dk=dk,
        dv=dv,
        dbias=bias and plan.empty(bias.shape, bias.dtype).widen(len(dq.shape)),
        delta=_like_lse(plan, problem),
    )
    if problem.empty:
        for view in filter(None, gradients):
            plan.call(torch.Tensor.zero_, view)
    else:
        backend.backward(plan, problem, saved, gradients)
    return gradients


def excess_share(plan: Plan, views: Views, settings: Settings) -> Sequence[View]:
    """On the kernels, in 16 bits. The share is NaN in the rows that need no mending, whichever keys are given."""
    problem = validate.problem_of(plan.machine, views, settings | FORWARD_ONLY | {"checks_delta": True})
    saved = validate.saved_of(problem, views)
    problem, backend = _begin(plan, problem)
    share, delta = _like_lse(plan, problem), _like_lse(plan, problem)
    plan.call(torch.Tensor.fill_, share, torch.nan)
    if not problem.empty:
        _lender(problem, backend).excess_share(plan, problem, saved, share, delta)
    return share, delta


def captured_backward(plan: Plan, views: Views, settings: Settings) -> Sequence[View | None]:
    problem = validate.problem_of(plan.machine, views, settings | FORWARD_ONLY)
    saved = validate.saved_of(problem, views)
    problem, backend = _begin(plan, problem)
    gradients = [
        plan.empty(views[name].shape, views[name].dtype) if at in settings["wanted"] else None
        for at, name in enumerate(SCORE_MOD.tensors)
    ]
    if problem.empty:
        for view in filter(None, gradients):
            plan.call(torch.Tensor.zero_, view)
    else:
        _lender(problem, backend).captured_gradients(plan, problem, saved, gradients)
    return gradients


def dual(plan: Plan, views: Views, settings: Settings) -> Sequence[View | None]:
    """The forward's results, and the tangents of the output and the LSE."""
    problem = validate.problem_of(plan.machine, views, settings | FORWARD_ONLY)
    along, (problem, backend) = validate.tangents_of(problem, views), _begin(plan, problem, counted=True)
    outputs = _outputs(plan, problem)
    tangents = Outputs(_like_out(plan, problem), _like_lse(plan, problem), None)
    if problem.empty:
        plan.call(_forward_without_scores, problem.inputs, outputs)
        plan.call(_tangent_without_scores, outputs.lse, along, tangents)
    else:
        backend.dual(plan, problem, along, outputs, tangents)
    return *outputs[:3], outputs.out_rest, outputs.out_gain, *tangents[:2]


def hessian(plan: Plan, views: Views, settings: Settings) -> Tangents[View]:
    """The tangents of the gradients, where dout and dlse have none."""
    problem = validate.problem_of(plan.machine, views, settings | FORWARD_ONLY)
    if unknown := problem.features - SECOND_ORDER:
        raise NotImplementedError(f"attnkit has no second derivative with {', '.join(sorted(unknown))}")
    saved, along = validate.saved_of(problem, views), validate.tangents_of(problem, views)
    problem, backend = _begin(plan, problem)
    q, k, v = (problem.by_head(plan.empty(views[name].shape, problem.dtype)) for name in "qkv")
    bias = views.get("bias") if settings["want_dbias"] else None
    bias = bias and plan.empty(bias.shape, bias.dtype).widen(len(q.shape))
    product = Tangents(q, k, v, bias, problem.inputs.sinks and _like_lse(plan, problem))
    if problem.empty:
        for view in filter(None, product):
            plan.call(torch.Tensor.zero_, view)
    else:
        _lender(problem, backend).hessian(plan, problem, saved, along, product)
    return product


def _lender(problem: Problem, backend: Backend) -> Any:
    """For the kernels that the Hopper back end borrows from the portable one."""
    return dispatch.load("triton") if problem.machine.is_gpu else backend


def _begin(plan: Plan, problem: Problem, counted: bool = False) -> tuple[Problem, Backend]:
    name = dispatch.choose(problem)
    if counted:
        plan.add(_count, name)
    if problem.options.check or name == "cpu":
        plan.call(index_values.check, problem, problem.inputs)
    return dispatch.load(name).check_values(plan, problem), dispatch.load(name)


def _count(slots: list[Any], name: str) -> None:
    dispatch.served[name] += 1


def _like_lse(plan: Plan, problem: Problem) -> View:
    return problem.like_lse(plan.empty(problem.lse_shape, problem.lse_dtype))


def _like_out(plan: Plan, problem: Problem) -> View:
    return problem.by_head(plan.empty(problem.shape_like(problem.inputs.q, problem.v_dim), problem.out_dtype))


def _outputs(plan: Plan, problem: Problem) -> Outputs[View]:
    optional = (
        _like_lse(plan, problem) if wanted else None for wanted in (problem.additive, problem.options.row_maxima)
    )
    allocate = plan.discarded if problem.options.only_first and not problem.empty else plan.empty
    out, lse = _like_out(plan, problem), problem.like_lse(allocate(problem.lse_shape, problem.lse_dtype))
    outputs = Outputs(out, lse, *optional)
    if not problem.options.keeps_rest:
        return outputs
    shape = problem.shape_like(problem.inputs.q, rest_width(problem.v_dim))
    rest = problem.by_head(plan.empty(shape, torch.int8)) if out.dtype.itemsize == 2 else None
    return outputs._replace(out_rest=rest, out_gain=_like_lse(plan, problem))


def _add_forward(plan: Plan, problem: Problem, backend: Backend) -> Outputs[View]:
    outputs = _outputs(plan, problem)
    if problem.empty:
        plan.call(_forward_without_scores, problem.inputs, outputs)
    else:
        backend.forward(plan, problem, outputs)
    return outputs


def _forward_without_scores(inputs: Inputs[torch.Tensor], outputs: Outputs[torch.Tensor]) -> None:
    outputs.out.zero_()
    outputs.lse.fill_(-torch.inf)
    for rest in (outputs.lse_rest, outputs.out_rest, outputs.out_gain):
        if rest is not None:
            rest.zero_()
    if inputs.sinks is not None:
        outputs.lse.copy_(inputs.sinks)
        if inputs.cu_seqlens_q is not None:
            rows = torch.arange(outputs.lse.shape[-2], device=outputs.lse.device)[:, None]
            outputs.lse.masked_fill_(rows >= inputs.cu_seqlens_q[-1], -torch.inf)
    if outputs.row_max is not None:
        outputs.row_max.copy_(outputs.lse)


def _tangent_without_scores(lse: torch.Tensor, along: Tangents[torch.Tensor], outputs: Outputs[torch.Tensor]) -> None:
    outputs.out.zero_()
    outputs.lse.zero_()
    if along.sinks is not None:
        outputs.lse.copy_(along.sinks).masked_fill_(lse == -torch.inf, 0)
