"""The one cache: from a call's class to its plans.

A class is what a call has apart from its integers: which tensors, their dtypes, devices and alignments, and the other
settings. Shapes, strides and integer settings are run-time `Size`s. A class has a plan for each way that the planner
has branched on those, such as a head size or a tile class.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.runtime import faults, internals
from attnkit.runtime.machine import Machine, machine_of
from attnkit.runtime.plan import Plan
from attnkit.runtime.sizes import Trace
from attnkit.runtime.view import ALIGNMENT, View

Tensors = dict[str, Tensor]
Settings = dict[str, Any]
Planner = Callable[[Plan, dict[str, View], Settings], Sequence[View | None]]
"""Checks a call, adds its steps to the plan, and returns the results."""

MOST_CLASSES, MOST_PLANS = 1024, 64
"""In all, and in each class. The oldest go first."""


class _Class:
    """Threads share it without a lock: each field is replaced whole, and a lost update only plans a call again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.card = device, device.index if device.type == "cuda" else None
        self.mailbox = faults.mailbox(device)
        self.plans: tuple[tuple[Plan, Callable[..., Any]], ...] = ()
        """Each with the function that resolves its data, the most recent first."""
        self.last: tuple[Any, Any, Any] = (None, None, None)
        """The last call's sizes, plan and data. A model's layers repeat them."""

    def resolve(self, sizes: list[Any]) -> tuple[Plan, Any] | None:
        plans = self.plans
        for at, (plan, resolve) in enumerate(plans):
            if (data := resolve(*sizes)) is not None:
                if at:
                    self.plans = (plans[at], *plans[:at], *plans[at + 1 :])
                return plan, data
        return None


_classes: dict[tuple[Any, ...], _Class] = {}


def run(planner: Planner, tensors: Tensors, settings: Settings) -> list[Any]:
    """The call's results. The tensors are plain ones, and the first says on which device it runs."""
    key: list[Any] = [planner, *tensors, *settings]
    sizes: list[Any] = []
    slots = [*tensors.values()]
    for x in slots:
        address = x.data_ptr()
        key += x.dtype, x.device, address % ALIGNMENT if address else None
        sizes += x.shape, x.stride()
    for value in settings.values():
        if type(value) is int:
            sizes.append(value)
            value = int
        key.append(value)

    known = _classes.get(tuple(key)) or _new_class(tuple(key), slots[0].device)
    if known.mailbox.words[0]:
        known.mailbox.raise_once()
    last_sizes, plan, data = known.last
    if sizes != last_sizes:
        plan, data = known.resolve(sizes) or _new_plan(known, planner, tensors, settings, sizes)
        known.last = sizes, plan, data
    if known.card is None or known.card == internals.current_device():
        return plan.run(slots, data)
    with torch.cuda.device(known.card):
        return plan.run(slots, data)


def plan_for(planner: Planner, tensors: Tensors, settings: Settings, machine: Machine | None = None) -> Plan:
    """A plan for just these sizes, which is not kept. `machine` may be a GPU that is not there, to compile for it."""
    return _planned(planner, views_of(tensors), settings, machine)


def views_of(tensors: Tensors) -> dict[str, View]:
    """With plain ints. It asks for no address, since PyTorch's allocations are aligned."""
    return {
        name: View(
            at, x.dtype, tuple(x.shape), x.stride(), 0, int(x.storage_offset()) * x.itemsize % ALIGNMENT, x.device
        )
        for at, (name, x) in enumerate(tensors.items())
    }


def clear() -> None:
    _classes.clear()


def _new_class(key: tuple[Any, ...], device: torch.device) -> _Class:
    for old in list(_classes)[:-MOST_CLASSES]:
        _classes.pop(old, None)
    return _classes.setdefault(key, _Class(device))


def _new_plan(known: _Class, planner: Planner, tensors: Tensors, settings: Settings, sizes: list[Any]) -> Any:
    for name, x in tensors.items():
        if x.numel() and not x.data_ptr():
            raise ValueError(f"{name} has no memory: its storage has been freed, or resized to 0")
    plan, resolve = traced_plan(planner, tensors, settings)
    known.plans = ((plan, resolve), *known.plans[: MOST_PLANS - 1])
    return plan, resolve(*sizes)


def traced_plan(
    planner: Planner, tensors: Tensors, settings: Settings, machine: Machine | None = None
) -> tuple[Plan, Callable[..., Any]]:
    """A plan for these sizes and their like, and the function from a call's sizes to its data."""
    trace = Trace()
    views = {
        name: View(slot, x.dtype, *trace.tensor(x.shape, x.stride()), 0, x.data_ptr() % ALIGNMENT, x.device)
        for slot, (name, x) in enumerate(tensors.items())
    }
    settings = {name: trace.integer(value) if type(value) is int else value for name, value in settings.items()}
    plan = _planned(planner, views, settings, machine)
    return plan, trace.compile(tuple(plan.data))


def _planned(planner: Planner, views: dict[str, View], settings: Settings, machine: Machine | None) -> Plan:
    device = next(iter(views.values())).device
    assert device is not None
    plan = Plan(device, machine or machine_of(device), len(views))
    plan.results = planner(plan, views, settings)
    return plan
