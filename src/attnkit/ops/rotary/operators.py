"""The rotary operators."""

from torch import Tensor

from attnkit.ops.rotary import cpu


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor | int,
    edges: Tensor | None,
    interleaved: bool,
    conjugate: bool = False,
) -> Tensor:
    return cpu.rotate(x, cos, sin, offsets, edges, interleaved, conjugate)


def rotate_(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: Tensor | int, edges: Tensor | None, interleaved: bool, conjugate: bool
) -> None:
    x.copy_(cpu.rotate(x, cos, sin, offsets, edges, interleaved, conjugate))
