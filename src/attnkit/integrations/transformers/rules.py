"""Finds out what one of transformers' mask functions means, by calling it on symbols in the place of indices.

So it does not matter how the function was put together, only what it computes. An operation that the symbols lack
ends the attempt, and nothing is ever guessed from samples.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Rule = Callable[..., Tensor]
"""Says whether (batch, head, query, key) is visible."""


class Band(NamedTuple):
    """Keeps the pairs with low <= place of the query - place of the key <= high."""

    low: float
    high: float
    table: Tensor | None = None
    """(B, S): each token's place. By default that is its index."""
    chunk: int | None = None
    """If given, places are counted in chunks of this many, from `origin`."""
    origin: Tensor | None = None
    """(B,): the place at which each row's chunks start. In transformers, that is the end of the left padding."""


def bands_of(rule: Rule) -> tuple[Band, ...] | None:
    """The bands that a pair must all lie in to be visible. None if the rule says anything else."""
    try:
        result = rule(_BATCH, _Symbol(), _QUERY, _KEY)
    except Exception:  # if the rule itself is at fault, it fails again on real indices
        return None
    return result.bands if isinstance(result, _Condition) else None


class _Symbol:
    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    def __eq__(self, other: object) -> Any:
        raise TypeError("a symbol has no value")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.abs:
            return abs(args[0])
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if index[0] is _BATCH and table.dim() == len(index) and not table.is_floating_point():
                if len(index) == 1:
                    return _Sum(0, 0, origin=table)
                if len(index) == 2 and (index[1] is _QUERY or index[1] is _KEY):
                    return replace(index[1], table=table)
        return NotImplemented


@dataclass(eq=False)
class _Condition(_Symbol):
    bands: tuple[Band, ...] = ()
    device = None

    def to(self, device: None) -> "_Condition":
        if device is not None:
            raise TypeError("a condition has no other form")
        return self

    def __and__(self, other: "_Condition") -> "_Condition":
        return _Condition(self.bands + other.bands)


@dataclass(eq=False)
class _Sum(_Symbol):
    """query * (the query's place) + key * (the key's place) + constant, less the row's `origin`."""

    query: int
    key: int
    constant: int = 0
    table: Tensor | None = None
    origin: Tensor | None = None

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> _Condition:
        return _Condition()

    def __add__(self, other: int) -> "_Sum":
        return self - -other

    def __sub__(self, other: "_Sum | int") -> "_Sum":
        if isinstance(other, int):
            return _Sum(self.query, self.key, self.constant - other, self.table, self.origin)
        if self.origin is None and other.origin is not None and not (other.query or other.key or other.constant):
            return replace(self, origin=other.origin)
        if self.table is not other.table or self.origin is not other.origin:
            raise TypeError("the places differ in kind")
        return _Sum(self.query - other.query, self.key - other.key, self.constant - other.constant, self.table)

    def __ge__(self, other: "_Sum | int") -> _Condition:
        return (self - other).within(0, math.inf)

    def __gt__(self, other: "_Sum | int") -> _Condition:
        return (self - other).within(1, math.inf)

    def __le__(self, other: "_Sum | int") -> _Condition:
        return (self - other).within(-math.inf, 0)

    def __lt__(self, other: "_Sum | int") -> _Condition:
        return (self - other).within(-math.inf, -1)

    def __eq__(self, other: Any) -> Any:
        return (self - other).within(0, 0)

    def __abs__(self) -> "_Distance":
        return _Distance(self)

    def __floordiv__(self, size: int) -> "_Chunk":
        return _Chunk(self, size)

    def within(self, low: float, high: float) -> _Condition:
        low, high = low - self.constant, high - self.constant
        if self.origin is None:
            if (self.query, self.key) == (1, -1):
                return _Condition((Band(low, high, self.table),))
            if (self.query, self.key) == (-1, 1):
                return _Condition((Band(-high, -low, self.table),))
            if (self.query, self.key, low, high) == (1, 0, 0, math.inf):  # no place is negative
                return _Condition(() if self.table is None else (Band(-math.inf, math.inf, self.table),))
        raise TypeError("this is no band")


@dataclass(eq=False)
class _Distance(_Symbol):
    of: _Sum

    def __le__(self, most: float) -> _Condition:
        return self.of.within(-most, most)

    def __lt__(self, limit: float) -> _Condition:
        return self <= math.ceil(limit) - 1


@dataclass(eq=False)
class _Chunk(_Symbol):
    of: _Sum
    size: int

    def __eq__(self, other: Any) -> Any:
        if self.size != other.size or self.of.origin is None or self.of.constant or other.of.constant:
            raise TypeError("these are not transformers' chunks")
        if type(self.size) is not int or self.size < 1 or (self.of.query, self.of.key) not in ((1, 0), (0, 1)):
            raise TypeError("these are no chunks of tokens")
        (band,) = (self.of == other.of).bands
        return _Condition((band._replace(chunk=self.size, origin=self.of.origin),))


_BATCH, _QUERY, _KEY = _Symbol(), _Sum(1, 0), _Sum(0, 1)
