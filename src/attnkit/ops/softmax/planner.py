"""Plans `softmax_dropout`: validates a call, picks the back end and lays out the results."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from attnkit.backends import dispatch
from attnkit.ops.checks import FLOATS, MAX_LENGTH, broadcast, expect, same_device
from attnkit.ops.softmax.problem import Inputs, Problem
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.view import View


def _begin(plan: Plan, views: dict[str, View], settings: Settings) -> tuple[Problem, Any]:
    same_device(views)
    kernels, given = dispatch.uses_triton(plan.machine, settings.get("backend")), Inputs(**views)
    expect(given.x, "x", FLOATS[:-1] if kernels else FLOATS)
    shape = given.x.shape
    if not shape or shape[-1] > MAX_LENGTH:
        raise ValueError(f"x has shape {shape}; expected (..., K), with K at most {MAX_LENGTH}")
    terms = {}
    for term, dtypes in (("mask", (torch.bool, *FLOATS)), ("bias", FLOATS)):
        if view := views.get(term):
            expect(view, term, dtypes)
            terms[term] = broadcast(view, term, shape)
    module = importlib.import_module("attnkit.ops.softmax.gpu" if kernels else "attnkit.ops.softmax.cpu")
    return Problem(plan.machine, given._replace(**terms), settings["p"]), module


def forward(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[View]:
    problem, module = _begin(plan, views, settings)
    x = problem.inputs.x
    out = plan.empty(x.shape, x.dtype)
    if 0 not in x.shape:
        module.forward(plan, problem, out)
    return [out]


def backward(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[View | None]:
    problem, module = _begin(plan, views, settings)
    x, dtype = problem.inputs.x, settings.get("dbias_dtype")
    dx = plan.empty(x.shape, x.dtype)
    dbias = wanted = dtype and plan.empty(settings["dbias_shape"], dtype).widen(len(x.shape))
    # Adding one number to a whole row does not change its softmax.
    if dbias and (dbias.shape[-1] == 1 or 0 in x.shape):
        plan.call(torch.Tensor.zero_, dbias)
        wanted = None
    if 0 not in x.shape:
        module.backward(plan, problem, dx, wanted)
    return dx, dbias
