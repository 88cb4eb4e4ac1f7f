"""Collectives along the first axis. The `_raw` ones may be asynchronous, and the others have gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = [
    "all_gather",
    "all_gather_raw",
    "all_reduce",
    "all_reduce_raw",
    "allreduce_sequence_parallel_grad",
    "get_dim_for_local_rank",
    "reduce_scatter",
    "reduce_scatter_raw",
    "sync_shared_params",
]

Group = Any
Raw = Callable[[Tensor, Group], tuple[Tensor, Any]]


def all_gather_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """Every rank's rows, in the order of the ranks; and the work to wait for."""
    whole = input_.new_empty(dist.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """This rank's rows of the sum."""
    ranks = dist.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"input_ has {len(input_)} rows; expected a multiple of the {ranks} ranks")
    share = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return share, dist.reduce_scatter_tensor(share, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Group, async_op: bool = False) -> tuple[Tensor, Any]:
    """The sum, in place if the input is contiguous."""
    total = input_.contiguous()
    return total, dist.all_reduce(total, group=process_group, async_op=async_op)


def all_gather(input_: Tensor, process_group: Group) -> Tensor:
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Group) -> Tensor:
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Group) -> Tensor:
    """As in tensor parallelism, the ranks are taken to hold one loss, so the gradient passes through unchanged."""
    return _Collective.apply(input_, process_group, all_reduce_raw, lambda dout, _: (dout, None))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, there: Raw, back: Raw) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(dout, ctx.group)[0], None, None, None


def sync_shared_params(model: torch.nn.Module, process_group: Group) -> None:
    """Gives every rank the first rank's values of the parameters that are marked `_shared_params`."""
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter.detach(), group=process_group, group_src=0)


def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: Group) -> None:
    """Sums the gradients of the parameters that are marked `_sequence_parallel`, in one collective."""
    if gradients := [parameter.grad for parameter in _marked(model, "_sequence_parallel")]:
        with torch.no_grad():
            total, _ = all_reduce_raw(torch.cat([x.flatten() for x in gradients]), process_group)
            for x, summed in zip(gradients, total.split([x.numel() for x in gradients]), strict=True):
                x.copy_(summed.view(x.shape))


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """A rank's part of `dim`, dealt out in units of `multiple_of` from the first rank on."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of


def _marked(model: torch.nn.Module, mark: str) -> list[Any]:
    """In the order of their names, which is the same on every rank."""
    return [x for _, x in sorted(model.named_parameters(), key=lambda pair: pair[0]) if getattr(x, mark, False)]
