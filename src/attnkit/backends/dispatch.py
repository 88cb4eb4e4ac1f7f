"""The back ends, in order of preference. Each accepts a problem or says why not."""

import collections
import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Protocol, cast

import torch

from attnkit.problem import Gradients, NewKV, Outputs, Problem, Saved, Tangents
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View

BACKENDS = ("hopper", "triton", "cpu")

served: collections.Counter[str] = collections.Counter()
"""The forward calls that each back end has run in this process. A CUDA graph's replays are not counted."""

_forced: list[list[str]] = []
"""The open `use_backend` blocks. Process-wide, since autograd runs on other threads."""


class Backend(Protocol):
    """A back end is a module with these functions. Those that take a plan add steps to it, and write every element."""

    FEATURES: frozenset[str]
    """Those of a `Problem` that it knows."""

    def unavailable(self, machine: Machine) -> str | None: ...
    def declines(self, problem: Problem) -> str | None: ...
    def describe(self, problem: Problem) -> str: ...
    def check_values(self, plan: Plan, problem: Problem) -> Problem: ...
    def append(self, plan: Plan, problem: Problem, new: NewKV[View], interleaved: bool) -> View: ...
    def forward(self, plan: Plan, problem: Problem, outputs: Outputs[View]) -> None: ...
    def dual(
        self, plan: Plan, problem: Problem, along: Tangents[View], outputs: Outputs[View], tangents: Outputs[View]
    ) -> None: ...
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
    if reason := unavailable(name, problem.machine):
        return reason
    unknown = sorted(problem.features - load(name).FEATURES)
    return f"it does not take {', '.join(unknown)}" if unknown else load(name).declines(problem)


def uses_triton(machine: Machine, backend: str | None) -> bool:
    """For the operators that have only portable kernels and a CPU form. Raises if the one that is due cannot run."""
    name = backend or ("triton" if machine.is_gpu else "cpu")
    if reason := unavailable(name, machine):
        raise ValueError(f"the {name} back end declines this call: {reason}")
    return name != "cpu"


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
    if name not in BACKENDS:
        raise ValueError(f"use_backend's name is {name!r}; expected one of {', '.join(map(repr, BACKENDS))}")
    _forced.append(block := [name])
    try:
        yield
    finally:  # Two threads' blocks need not end in order, so each takes out its own entry.
        block.clear()
        _forced.remove(block)


def forced() -> str | None:
    """The name in the newest `use_backend` block that is still open."""
    for block in _forced[::-1]:
        for name in block:
            return name
    return None
