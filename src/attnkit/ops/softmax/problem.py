"""One frozen description of a pass of `softmax_dropout`, forward or backward."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from attnkit.runtime.machine import Machine
from attnkit.runtime.view import Shape, View

T = TypeVar("T")


class Inputs(NamedTuple, Generic[T]):
    """What a pass reads. In a `Problem`, the mask and the bias have x's rank."""

    x: T  # (..., K)
    mask: T | None = None
    bias: T | None = None
    rng_state: T | None = None  # (2,), and given just where there is dropout
    dout: T | None = None  # given just in a backward


@dataclass(frozen=True)
class Problem:
    machine: Machine
    inputs: Inputs[View]
    p: float

    @property
    def rows(self) -> Shape:
        return self.inputs.x.shape[:-1]

    @property
    def length(self) -> int:
        return self.inputs.x.shape[-1]

    @property
    def from_output(self) -> bool:
        """Whether `inputs.x` holds the forward's output, not its input.

        That is all a backward needs, and the next layer usually keeps it anyway. But dropout has zeroed some of it, and
        then the backward starts again from x.
        """
        return self.inputs.dout is not None and self.inputs.rng_state is None
