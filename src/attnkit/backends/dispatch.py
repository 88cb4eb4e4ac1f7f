"""The back ends, in order of preference. Each accepts a problem or says why not."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Protocol, cast

import torch

from attnkit.problem import Appendix, Gradients, Outputs, Problem, Saved
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

BACKENDS = ("hopper", "triton", "cpu")

forced: str | None = None
"""Set by `use_backend`. Process-wide, since autograd runs on other threads."""


class Backend(Protocol):
    """A back end is a module with these functions. Those that take a plan add steps to it, and write every element."""

    def unavailable(self, machine: Machine) -> str | None: ...
    def declines(self, problem: Problem) -> str | None: ...
    def describe(self, problem: Problem) -> str: ...
    def append(self, plan: Plan, problem: Problem, appendix: Appendix[View], interleaved: bool) -> View: ...
    def forward(self, plan: Plan, problem: Problem, outputs: Outputs[View]) -> None: ...
    def backward(self, plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None: ...
    def probabilities(self, plan: Plan, problem: Problem, outputs: Outputs[View], probs: View) -> None: ...


def load(name: str) -> Backend:
    """Imports a back end on first use, so that `import attnkit` needs no Triton."""
    return cast(Backend, importlib.import_module(f"attnkit.backends.{name}"))


def unavailable(name: str, machine: Machine) -> str | None:
    if name != "cpu" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return load(name).unavailable(machine)


def refusal(name: str, problem: Problem) -> str | None:
    """Why a back end does not take the problem, or None if it does."""
    if problem.options.backend not in (None, name):
        return f"use_backend asks for {problem.options.backend!r}"
    if problem.options.backend is None and name != "cpu" and not problem.machine.is_gpu:
        return "the tensors are not on a GPU"
    return unavailable(name, problem.machine) or load(name).declines(problem)


def choose(problem: Problem) -> str:
    """The name of the first back end that takes the problem."""
    reasons = []
    for name in BACKENDS if problem.options.backend is None else [problem.options.backend]:
        if (reason := refusal(name, problem)) is None:
            return name
        reasons.append(f"the {name} back end declines this call: {reason}")
    raise ValueError("; ".join(reasons))


def availability() -> dict[str, str | None]:
    """For each back end, why this machine cannot use it, or None."""
    cpu = torch.device("cpu")
    best = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else cpu
    return {name: unavailable(name, machine_of(cpu if name == "cpu" else best)) for name in BACKENDS}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces one back end, "hopper", "triton" or "cpu", in every thread. A call that it declines raises ValueError."""
    global forced
    if name not in BACKENDS:
        raise ValueError(f"use_backend's name is {name!r}; expected one of {', '.join(map(repr, BACKENDS))}")
    before, forced = forced, name
    try:
        yield
    finally:
        forced = before
