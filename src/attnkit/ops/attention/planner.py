"""Builds the plans of attention: validates a signature, picks the back end and lays out the results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnkit.backends import dispatch
from attnkit.ops.attention import validate
from attnkit.problem import Appendix, Gradients, Inputs, Options, Outputs, Problem, Saved
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan, cached
from attnkit.runtime.view import View

INPUTS = len(Inputs._fields)


class Planned(NamedTuple):
    plan: Plan
    problem: Problem
    backend: str


def _begin(options: Options, names: Sequence[str], signature: Sequence[Any], machine: Machine | None) -> Planned:
    """`machine` stands in for the tensors' own, to compile for a GPU that is not there."""
    plan = Plan(validate.common_device(names, signature), signature)
    given: Inputs[View] = Inputs._make(plan.inputs[:INPUTS])
    problem = validate.problem_of(machine or machine_of(plan.device), options, given)
    backend = dispatch.choose(problem)
    if options.check or backend == "cpu":
        plan.call(validate.check_index_values, problem, problem.inputs)
    return Planned(plan, problem, backend)


def _add_forward(plan: Plan, problem: Problem, backend: str) -> Outputs[View]:
    outputs = Outputs(
        problem.by_head(plan.empty(problem.shape_like(problem.inputs.q, problem.v_dim), problem.out_dtype)),
        problem.by_row(plan.empty(problem.lse_shape, problem.lse_dtype)),
        problem.by_row(plan.empty(problem.lse_shape, problem.lse_dtype)) if problem.additive else None,
    )
    if problem.empty:
        plan.call(_forward_without_scores, problem.inputs, outputs)
    else:
        dispatch.load(backend).forward(plan, problem, outputs)
    return outputs


@cached
def forward(options: Options, signature: Sequence[Any], machine: Machine | None = None) -> Planned:
    """From `Inputs` to `Outputs`."""
    planned = _begin(options, Inputs._fields, signature, machine)
    planned.plan.results = _add_forward(*planned)
    return planned


@cached
def kvcache(options: Options, signature: Sequence[Any], interleaved: bool, machine: Machine | None = None) -> Planned:
    """From `Inputs` and `Appendix` to `Outputs`."""
    plan, problem, backend = planned = _begin(options, Inputs._fields + Appendix._fields, signature, machine)
    appendix = validate.appendix_of(problem, Appendix._make(plan.inputs[INPUTS:]))
    if appendix.rotary_cos is not None and (options.check or backend == "cpu"):
        plan.call(validate.check_positions, problem, problem.inputs, appendix)
    if options.appended and 0 not in (problem.batch, problem.keys, *problem.inputs.k.shape):
        q = dispatch.load(backend).append(plan, problem, appendix, interleaved)
        problem = replace(problem, inputs=problem.inputs._replace(q=q))
    plan.results = _add_forward(plan, problem, backend)
    return planned


@cached
def probabilities(options: Options, signature: Sequence[Any], machine: Machine | None = None) -> Planned:
    """From `Inputs` to the signed probabilities."""
    plan, problem, backend = planned = _begin(options, Inputs._fields, signature, machine)
    probs = plan.empty(problem.score_shape, problem.lse_dtype)
    plan.results = [probs]
    if problem.empty or 0 in probs.shape:
        plan.call(torch.Tensor.zero_, probs)
    else:
        dispatch.load(backend).probabilities(plan, problem, _add_forward(*planned), probs)
    return planned


@cached
def backward(options: Options, signature: Sequence[Any], want_dbias: bool, machine: Machine | None = None) -> Planned:
    """From `Inputs` and `Saved` to `Gradients`, of which the first three have `options.out_dtype`."""
    plan, problem, backend = planned = _begin(options, Inputs._fields + Saved._fields, signature, machine)
    saved = _check_saved(problem, Saved._make(plan.inputs[INPUTS:]))
    q, k, v, bias = Inputs[View]._make(plan.inputs[:INPUTS])[:4]
    dq, dk, dv = (problem.by_head(plan.empty(x.shape, problem.out_dtype)) for x in (q, k, v))
    dbias = plan.empty(bias.shape, bias.dtype).widen(len(dq.shape)) if bias and want_dbias else None
    delta = problem.by_row(plan.empty(problem.lse_shape, problem.lse_dtype))
    plan.results = gradients = Gradients(dq, dk, dv, dbias, delta)
    if problem.empty:
        for view in filter(None, gradients):
            plan.call(torch.Tensor.zero_, view)
    else:
        dispatch.load(backend).backward(plan, problem, saved, gradients)
    return planned


def _check_saved(problem: Problem, given: Saved[View]) -> Saved[View]:
    floats = validate.FLOATS[:-1] if problem.machine.is_gpu else validate.FLOATS
    views = {}
    for name, view in given._asdict().items():
        if view is not None and name in ("dout", "out"):
            validate.expect(view, name, floats, problem.shape_like(problem.inputs.q, problem.v_dim))
            views[name] = problem.by_head(view)
        elif view is not None:
            validate.expect(view, name, floats if name == "dlse" else (problem.lse_dtype,), problem.lse_shape)
            views[name] = problem.by_row(view)
    return given._replace(**views)


def _forward_without_scores(inputs: Inputs[torch.Tensor], outputs: Outputs[torch.Tensor]) -> None:
    outputs.out.zero_()
    outputs.lse.fill_(-torch.inf)
    if outputs.lse_rest is not None:
        outputs.lse_rest.zero_()
    if inputs.sinks is not None:
        outputs.lse.copy_(inputs.sinks)
        if inputs.cu_seqlens_q is not None:
            rows = torch.arange(outputs.lse.shape[-2], device=outputs.lse.device)[:, None]
            outputs.lse.masked_fill_(rows >= inputs.cu_seqlens_q[-1], -torch.inf)
