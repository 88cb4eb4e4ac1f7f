"""The two ways in which tensors travel. Both are all-to-alls, which gloo offers for GPU tensors too, unlike sends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Arrival = Callable[[], list[Tensor]]
"""Waits for a transfer, and returns what came. Under NCCL it is the stream that waits, and not the host."""


def shift(group: ProcessGroup, tensors: Sequence[Tensor], hops: int) -> Arrival:
    """Starts sending to the rank `hops` further round the ring, and receiving from the one as far back."""
    rank, size = group.rank(), group.size()
    return _start(group, tensors, (rank + hops) % size, (rank - hops) % size)


def exchange(group: ProcessGroup, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Of each (ranks, ...) tensor, entry r goes to rank r, and is replaced by what rank r sent. Differentiable."""
    return _Exchange.apply(group, *tensors)


class _Exchange(torch.autograd.Function):
    """One node for all the tensors: every rank then makes the same transfers, whichever results its loss reads."""

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(_start(group, tensors)())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *exchange(ctx.group, gradients)


def _start(group: ProcessGroup, tensors: Sequence[Tensor], to: int | None = None, source: int | None = None) -> Arrival:
    """With no `to` and `source`, each rank gets an equal part."""

    def sizes(x: Tensor, peer: int | None) -> list[int] | None:
        return None if peer is None else [x.numel() if rank == peer else 0 for rank in range(group.size())]

    received = [x.new_empty(x.shape) for x in tensors]
    works = [
        dist.all_to_all_single(y.view(-1), x.contiguous().view(-1), sizes(y, source), sizes(x, to), group, True)
        for x, y in zip(tensors, received, strict=True)
    ]

    def arrival() -> list[Tensor]:
        for work in works:
            work.wait()
        return received

    return arrival
