"""Builds the plans of `softmax_dropout`: validates a signature, picks the back end and lays out the results."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from attnkit.backends import dispatch
from attnkit.ops.attention import validate
from attnkit.ops.softmax.problem import Inputs, Problem
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan, cached
from attnkit.runtime.view import Shape


def _begin(
    p: float, backend: str | None, signature: Sequence[Any], machine: Machine | None
) -> tuple[Plan, Problem, Any]:
    """`machine` stands in for the tensors' own, to compile for a GPU that is not there."""
    plan = Plan(validate.common_device(Inputs._fields, signature), signature)
    machine = machine or machine_of(plan.device)
    name = "cpu" if backend == "cpu" or (backend is None and not machine.is_gpu) else "triton"
    if reason := dispatch.unavailable(name, machine):
        raise ValueError(f"the {name} back end declines this call: {reason}")
    given: Inputs[Any] = Inputs._make(plan.inputs)
    floats = validate.FLOATS if name == "cpu" else validate.FLOATS[:-1]
    validate.expect(given.x, "x", floats)
    shape = given.x.shape
    if not shape or shape[-1] > validate.MAX_LENGTH:
        raise ValueError(f"x has shape {shape}; expected (..., K), with K at most {validate.MAX_LENGTH}")
    terms = {}
    for term, dtypes in (("mask", (torch.bool, *validate.FLOATS)), ("bias", validate.FLOATS)):
        if (view := getattr(given, term)) is not None:
            validate.expect(view, term, dtypes)
            terms[term] = validate.broadcast(view, term, shape)
    passes = importlib.import_module("attnkit.ops.softmax.cpu" if name == "cpu" else "attnkit.ops.softmax.gpu")
    return plan, Problem(machine, given._replace(**terms), p), passes


@cached
def forward(p: float, backend: str | None, signature: Sequence[Any], machine: Machine | None = None) -> Plan:
    """From `Inputs` to the output."""
    plan, problem, passes = _begin(p, backend, signature, machine)
    x = problem.inputs.x
    plan.results = [out := plan.empty(x.shape, x.dtype)]
    if 0 not in x.shape:
        passes.forward(plan, problem, out)
    return plan


@cached
def backward(
    p: float,
    backend: str | None,
    signature: Sequence[Any],
    bias: tuple[Shape, torch.dtype] | None,
    machine: Machine | None = None,
) -> Plan:
    """From `Inputs` to (dx, dbias). `bias` is the shape and dtype of a bias that needs its gradient."""
    plan, problem, passes = _begin(p, backend, signature, machine)
    x = problem.inputs.x
    dx = plan.empty(x.shape, x.dtype)
    dbias = None if bias is None else plan.empty(tuple(bias[0]), bias[1]).widen(len(x.shape))
    plan.results = [dx, dbias]
    # Adding one number to a whole row does not change its softmax.
    if dbias is not None and (dbias.shape[-1] == 1 or 0 in x.shape):
        plan.call(torch.Tensor.zero_, dbias)
        dbias = None
    if 0 not in x.shape:
        passes.backward(plan, problem, dx, dbias)
    return plan
