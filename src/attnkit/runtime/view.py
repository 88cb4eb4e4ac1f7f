"""Tensors without their memory: what a plan knows of its inputs, outputs and scratch buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

ALIGNMENT = 16
"""Bytes. Vector loads and TMA both want addresses and strides that are multiples of this."""

Shape = tuple[int, ...]
"""Under a plan that serves many sizes, some of these are `Size`s."""


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on the tensor that will stand in a plan's `slot` when the plan runs."""

    slot: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    misalignment: int = 0
    device: torch.device | None = None
    """Given for a call's own tensors."""

    @property
    def aligned(self) -> bool:
        return (self.misalignment + self.offset * self.dtype.itemsize) % ALIGNMENT == 0

    @property
    def aligned_rows(self) -> bool:
        """Whether every row is contiguous and starts on an aligned address."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides[:-1], strict=True) if size > 1]
        rows_aligned = all(step * self.dtype.itemsize % ALIGNMENT == 0 for step in steps)
        return self.aligned and rows_aligned and self.strides[-1] == 1

    def swap(self, a: int, b: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def widen(self, rank: int, trailing: int = 0) -> "View":
        """Adds `trailing` axes of size 1 at the back, and then more at the front up to `rank`."""
        leading = rank - trailing - len(self.shape)
        return replace(
            self,
            shape=(1,) * leading + self.shape + (1,) * trailing,
            strides=(0,) * leading + self.strides + (0,) * trailing,
        )

    def narrow(self, axis: int, start: int, length: int) -> "View":
        shape = list(self.shape)
        shape[axis] = length
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def select(self, index: int) -> "View":
        """`self[index]`."""
        return replace(self.narrow(0, index, 1), shape=self.shape[1:], strides=self.strides[1:])

    def unflatten(self, sizes: Shape) -> "View":
        """Splits the first axis into `sizes`."""
        strides = tuple(step * self.strides[0] for step in row_major(sizes))
        return replace(self, shape=sizes + self.shape[1:], strides=strides + self.strides[1:])

    def step(self, axis: int) -> int:
        """The stride to index an axis with, which is 0 where the axis broadcasts."""
        return self.strides[axis] if self.shape[axis] > 1 else 0

    def batch_axes(self, batch_shape: Shape) -> list[tuple[int, int]]:
        """The leading axes, broadcast and merged if strides allow: (size, stride), innermost first."""
        axes: list[tuple[int, int]] = []
        for axis in reversed(range(len(batch_shape))):
            size, stride = batch_shape[axis], self.step(axis)
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * size, axes[-1][1])
            elif size > 1:
                axes.append((size, stride))
        return axes or [(1, 0)]

    def on(self, tensors: Sequence[Any]) -> torch.Tensor:
        """The real tensor, given a running plan's slots."""
        base = tensors[self.slot]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)
