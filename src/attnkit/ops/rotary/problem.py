"""A rotary call, as its two back ends take it."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Rotation(NamedTuple, Generic[T]):
    """Of views while a plan is made, and of tensors when it runs."""

    x: T  # (B, S, H, D), where a packed batch has a B of 1
    out: T  # which may be x
    cos: T  # (positions, pairs)
    sin: T
    offsets: T | None  # (sequences,)
    cu_seqlens: T | None
    offset: int
    interleaved: bool
    conjugate: bool
