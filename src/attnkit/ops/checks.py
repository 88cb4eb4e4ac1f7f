"""The checks that every operator shares. Each error names the argument, what came and what is expected."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.runtime.view import Shape, View

MAX_LENGTH = 2**29
"""Keeps sums of two positions, and positions padded to whole tiles, inside 32 bits."""

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def tensor(x: Any, name: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    return x


def require_tensors(**given: Any) -> None:
    for name, x in given.items():
        tensor(x, name)


def refuse_gradients(call: str, tensors: Iterable[Tensor | None]) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise ValueError(f"an input requires a gradient, and {call} gives none; detach it, or use torch.no_grad()")


def real(value: Any, name: str) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not -math.inf < float(value) < math.inf:  # Comparisons are all that torch.compile can trace on a float.
        raise ValueError(f"{name} is {value}; expected a finite number")
    return float(value)


def probability(value: Any, name: str) -> float:
    if not 0 <= (value := real(value, name)) <= 1:
        raise ValueError(f"{name} is {value}; expected a probability, from 0 to 1")
    return value


def integer(value: Any, name: str) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def same_device(views: dict[str, View], names: dict[str, str] | None = None) -> None:
    """`names` are the caller's, where they differ."""
    first, device = next((name, view.device) for name, view in views.items())
    for name, view in views.items():
        if view.device != device:
            name = (names or {}).get(name, name)
            raise ValueError(f"{name} is on device {view.device}; expected {first}'s device, {device}")


def expect(view: View, name: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> None:
    """Checks that the dtype is one of `dtypes`, and the shape one of `shapes` if any is given."""
    if view.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {view.dtype}; expected {' or '.join(map(str, dtypes))}")
    if shapes and not any(len(shape) == len(view.shape) and shape == view.shape for shape in shapes):
        raise ValueError(f"{name} has shape {view.shape}; expected {' or '.join(dict.fromkeys(map(str, shapes)))}")


def broadcast(view: View, name: str, shape: Shape) -> View:
    """`view` with the rank of `shape`, if it broadcasts to it."""
    if len(view.shape) <= len(shape):
        wide = view.widen(len(shape))
        if all(size in (1, full) for size, full in zip(wide.shape, shape, strict=True)):
            return wide
    raise ValueError(f"{name} has shape {view.shape}, which does not broadcast to the scores' shape {shape}")
