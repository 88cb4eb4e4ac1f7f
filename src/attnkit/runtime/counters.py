"""Zeros for kernels that count in global memory and put the zero back as they end, so that no launch has to clear one.

Kernels that may run at the same time need different counters. So each stream has one, and so has each launch in a CUDA
graph, which can be replayed on any stream. They come from the driver: while `torch.compile` warms a graph up, what
PyTorch allocates is in a pool that nothing may outlive.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from attnkit.runtime import cuda_driver, internals

COUNT, BYTES = 2**15, 16
"""When they run out, each further launch clears a counter of its own."""
SINK_BYTES = 2**20


class Address(NamedTuple):
    """Stands in a plan's slot as a tensor would."""

    value: int
    size: int = BYTES

    def data_ptr(self) -> int:
        return self.value


class Counters:
    def __init__(self, device: torch.device) -> None:
        self.device, self.card = device, device.index
        self.first, self.taken = cuda_driver.allocate_zeros(self.card, COUNT * BYTES), itertools.count()
        self.by_stream: dict[int, Address] = {}

    def get(self) -> Any:
        """For a launch on the current stream."""
        stream = None if internals.is_capturing() else internals.current_stream(self.card)
        if stream in self.by_stream:
            return self.by_stream[stream]
        if (at := next(self.taken)) >= COUNT:
            return torch.zeros(1, dtype=torch.int32, device=self.device)
        counter = Address(self.first + at * BYTES)
        return counter if stream is None else self.by_stream.setdefault(stream, counter)


@functools.cache
def counters_of(device: torch.device) -> Counters:
    return Counters(device)


@functools.cache
def sink_of(device: torch.device) -> Address:
    """Memory that nothing reads, so that kernels on any stream may write to it."""
    with torch.cuda.device(device):
        return Address(cuda_driver.allocate_zeros(device.index, SINK_BYTES), SINK_BYTES)
