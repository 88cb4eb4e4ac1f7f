"""A call, worked out once for each signature: the buffers to allocate and the steps to run, in order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from attnkit.runtime.view import Shape, Spec, View, row_major

Step = Callable[[list[Any]], None]
"""Takes the slots of a running plan."""

Builder = TypeVar("Builder", bound=Callable[..., Any])

CACHED_PLANS = 1024


def cached(build: Builder) -> Builder:
    """Remembers what a plan builder returned, in a bounded, thread-safe cache."""
    return functools.lru_cache(CACHED_PLANS)(build)  # type: ignore[return-value]


class Plan:
    """Built from `View`s, run on tensors. It holds no tensor and never changes while it runs, so threads share it."""

    def __init__(self, device: torch.device, signature: Sequence[Any]) -> None:
        self.device, self._card = device, device.index if device.type == "cuda" else None
        self.inputs = [None if spec is None else View.of(slot, Spec(*spec)) for slot, spec in enumerate(signature)]
        self.steps: list[Step] = []
        self.results: Sequence[View | None] = ()
        self._slots = len(signature)

    def provide(self, make: Callable[[], torch.Tensor], shape: Shape, dtype: torch.dtype) -> View:
        """A contiguous tensor that `make` supplies on each run."""
        self.steps.append(lambda slots: slots.append(make()))
        self._slots += 1
        return View(self._slots - 1, dtype, shape, row_major(shape))

    def empty(self, shape: Shape, dtype: torch.dtype) -> View:
        if self.device.type == "cuda":  # As torch.compile's own code allocates, in a third of the time.
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            make = functools.partial(allocate, shape, row_major(shape), dtype)
        else:
            make = functools.partial(torch.empty, shape, dtype=dtype, device=self.device)
        return self.provide(make, shape, dtype)

    def zeros(self, shape: Shape, dtype: torch.dtype) -> View:
        view = self.empty(shape, dtype)
        self.steps.append(lambda slots: slots[view.slot].zero_())
        return view

    def unused(self, shape: Shape, dtype: torch.dtype) -> View:
        """For an argument that the kernel will not touch: it saves an allocation, and has the type of `empty`."""
        return View(-1, dtype, shape, row_major(shape))

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls `function` with a tensor in place of each view, inside named tuples too."""
        self.steps.append(lambda slots: function(*[_real(x, slots) for x in arguments]))

    def __call__(self, *tensors: torch.Tensor | None) -> list[Any]:
        """Runs the steps, and returns the whole tensors that `results` look at."""
        if self._card is not None and self._card != torch._C._cuda_getDevice():
            with torch.cuda.device(self.device):
                return self(*tensors)
        slots: list[Any] = list(tensors)
        for step in self.steps:
            step(slots)
        return [None if view is None else slots[view.slot] for view in self.results]


def _real(value: Any, slots: list[Any]) -> Any:
    if isinstance(value, View):
        return value.on(slots)
    if hasattr(value, "_make"):
        return value._make(_real(x, slots) for x in value)
    return value
