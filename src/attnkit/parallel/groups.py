"""Finds a call's process group, and makes its ranks fail together, so that none is left waiting for another."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = ProcessGroup | DeviceMesh | None


def process_group(group: Group) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("there is no process group; start with torchrun and call init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; expected one of them, such as mesh['cp']")
        return group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group is {group!r}; expected a ProcessGroup that holds this rank, a DeviceMesh or None")
    return group


@contextlib.contextmanager
def together(group: ProcessGroup, arguments: dict[str, Any]) -> Iterator[None]:
    """Surrounds a call's checks. Every rank raises if the ranks' arguments differ, or if one rank's checks fail."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    described = {name: _describe(x) for name, x in arguments.items()}
    reports: list[Any] = [None] * group.size()
    dist.all_gather_object(reports, (described, failure and f"{type(failure).__name__}: {failure}"), group)

    # A difference comes first, since it is the likely cause of a failure on only some ranks.
    for name in dict.fromkeys(name for theirs, _ in reports for name in theirs):
        first, *others = (theirs.get(name, "None") for theirs, _ in reports)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"{name} is {first} on rank 0 but {other} on rank {rank}; expected the same on all")
    if failure is not None:
        raise failure
    for rank, (_, message) in enumerate(reports):
        if message is not None:
            raise ValueError(f"rank {rank} refused this call with {message}")


def on_any_rank(group: ProcessGroup, flag: Tensor) -> bool:
    """Whether `flag` may be set. The host waits for it, but in a CUDA graph, which has to serve either answer."""
    if flag.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    dist.all_reduce(count := flag.int(), group=group)
    return bool(count)


def _describe(x: Any) -> str:
    """What the ranks have to agree on. A rank that alone skipped the backward would hang the rest."""
    if isinstance(x, Tensor):
        tracked = " requiring a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
        return f"a {x.device.type} {x.dtype} tensor of shape {'?' if x.is_nested else tuple(x.shape)}{tracked}"
    if isinstance(x, tuple | list):
        return f"({', '.join(map(_describe, x))})"
    return str(x) if x is None or isinstance(x, numbers.Number | str | torch.dtype) else f"a {type(x).__name__}"
