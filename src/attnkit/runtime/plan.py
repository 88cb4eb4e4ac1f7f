"""A class of calls, worked out once: the buffers to allocate and the steps to run, in order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.runtime import faults, internals
from attnkit.runtime.counters import SINK_BYTES, counters_of, sink_of
from attnkit.runtime.machine import Machine
from attnkit.runtime.view import Shape, View, row_major

Step = Callable[[list[Any], Any], None]
"""Takes the slots of a running plan, which hold its tensors, and the step's own data."""


class Plan:
    """Built from `View`s, run on tensors. It holds none of a call's tensors or sizes, so threads share it."""

    def __init__(self, device: torch.device, machine: Machine, inputs: int) -> None:
        self.device, self.machine = device, machine
        self.steps: list[Step] = []
        self.data: list[Any] = []
        """For each step. `Size`s in it have become ints by the time that the step gets it."""
        self.results: Sequence[View | None] = ()
        self._slots = inputs

    def add(self, step: Step, data: Any = None) -> None:
        self.steps.append(step)
        self.data.append(data)

    def empty(self, shape: Shape, dtype: torch.dtype) -> View:
        allocate: Any = internals.empty_cuda
        if self.device.type != "cuda":
            allocate = functools.partial(_empty, self.device)
        self.add(lambda slots, data: slots.append(allocate(*data)), (shape, row_major(shape), dtype))
        return self._new_slot(shape, dtype)

    def zeros(self, shape: Shape, dtype: torch.dtype) -> View:
        view = self.empty(shape, dtype)
        self.add(lambda slots, slot: slots[slot].zero_(), view.slot)
        return view

    def discarded(self, shape: Shape, dtype: torch.dtype) -> View:
        """For what kernels write and nobody reads. If it is small, that saves an allocation."""
        if not (
            self.device.type == self.machine.kind == "cuda" and 0 < math.prod(shape) * dtype.itemsize <= SINK_BYTES
        ):
            return self.empty(shape, dtype)
        self.add(list.append, sink_of(self.device))
        return self._new_slot(shape, dtype)

    def contiguous(self, view: View) -> View:
        if all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, row_major(view.shape), strict=True)):
            return view
        self.call(Tensor.copy_, copy := self.empty(view.shape, view.dtype), view)
        return copy

    def unused(self, shape: Shape, dtype: torch.dtype) -> View:
        """For an argument that the kernel will not touch: it saves an allocation, and has the type of `empty`."""
        return View(-1, dtype, shape, row_major(shape))

    @functools.cached_property
    def fault_note(self) -> View:
        """Where this plan's kernels note a fault."""
        self.add(list.append, faults.mailbox(self.device).tensor)
        return self._new_slot((1,), torch.int64)

    def counter(self, in_use: bool) -> View:
        """An int32 zero on an NVIDIA GPU, for one kernel that leaves it as it found it."""
        if not in_use:
            return self.unused((1,), torch.int32)
        self.add(lambda slots, device: slots.append(counters_of(device).get()), self.device)
        return self._new_slot((1,), torch.int32)

    def _new_slot(self, shape: Shape, dtype: torch.dtype) -> View:
        self._slots += 1
        return View(self._slots - 1, dtype, shape, row_major(shape))

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls `function` with a tensor in place of each view, inside named tuples too. It must capture no `Size`."""
        self.add(lambda slots, data: function(*[_real(x, slots) for x in data]), arguments)

    def fill(self, buffers: Sequence[View | None], function: Callable[..., Sequence[Tensor]], *arguments: Any) -> None:
        """As `call`, where `function` makes a new tensor for each of these views, which cover whole buffers.

        A buffer takes over the memory of one that is laid out alike.
        """

        def step(slots: list[Any], data: Any) -> None:
            for view, x in zip(data[0], function(*[_real(x, slots) for x in data[1]]), strict=True):
                buffer, own = slots[view.slot], view.on(slots)
                is_alike = x.squeeze().stride() == own.squeeze().stride()
                if is_alike and x.untyped_storage().nbytes() == buffer.nbytes:
                    buffer.set_(x.untyped_storage(), 0, buffer.shape, buffer.stride())
                else:
                    own.copy_(x)

        self.add(step, (tuple(buffers), arguments))

    def run(self, slots: list[Any], data: Sequence[Any]) -> list[Any]:
        """Runs the steps on the inputs in `slots`, and returns the whole tensors that `results` look at."""
        for step, own in zip(self.steps, data):  # noqa: B905
            step(slots, own)
        return [view and slots[view.slot] for view in self.results]


def _empty(device: torch.device, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _real(value: Any, slots: list[Any]) -> Any:
    if isinstance(value, View):
        return value.on(slots)
    if hasattr(value, "_make"):
        return value._make(_real(x, slots) for x in value)
    return value
