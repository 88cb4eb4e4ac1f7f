"""Runs an operator on the shards of DTensors.

Each dimension of the mesh either cuts the call along one of its independent axes, or is replicated. This stands above
autograd, so a gradient is that of the local call, and a plain tensor beside a DTensor counts as replicated.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.runtime.plan_cache import Settings, Tensors

SUMMED = "summed"


class Axis(NamedTuple):
    """An axis of a call, such as the batch, along which its parts do not depend on each other."""

    inputs: dict[str, int]
    """Where each tensor has it. Those that are left out, or are of size 1 there, broadcast."""
    results: tuple[int | str | None, ...]
    """Likewise, `SUMMED` for a sum over it, or None for a result that the call lacks."""


def has_dtensor(tensors: Tensors) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(x, module.DTensor) for x in tensors.values())


def state_of_part(rng_state: Tensor, part: int) -> Tensor:
    """Dropout counts heads, rows and columns from 0 in each call, so parts with one state would repeat one mask."""
    # An odd factor keeps parts distinct, and a large one keeps them off the states of neighbouring seeds.
    return rng_state ^ (part * 0x9E3779B97F4A7C15 % 2**63)


def on_shards(
    call: Callable[[Tensors, Settings], Sequence[Any]],
    axes: list[Axis],
    written: Sequence[str],
    tensors: dict[str, Any],
    settings: Settings,
) -> list[Any]:
    """A tensor that is written leads, as it cannot be moved. Otherwise the first DTensor does."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    leader = next(name for name in (*written, *tensors) if isinstance(tensors[name], DTensor))
    mesh = tensors[leader].device_mesh
    cuts = _cuts(tensors, leader, axes)
    local, part = {}, 0
    for name, x in tensors.items():
        dims = [_dim(cut, name, x) for cut in cuts]
        wanted = [Replicate() if dim is None else Shard(dim) for dim in dims]
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate() for _ in cuts], run_check=False)
        if list(x.placements) != wanted:
            if name in written:
                raise ValueError(f"{name} is written in place, and has placements {x.placements}; expected {wanted}")
            x = x.redistribute(mesh, wanted)
        # Each shard of the call has a share in the gradient of what they all read.
        summed = [Partial() if cut and dim is None else own for cut, dim, own in zip(cuts, dims, wanted, strict=True)]
        local[name] = x.to_local(grad_placements=summed)
    if "rng_state" in local:
        for at, cut in enumerate(cuts):
            part = part * mesh.size(at) + mesh.get_local_rank(at) if cut else part
        local["rng_state"] = state_of_part(local["rng_state"], part)

    def placement(dim: int | str | None, rank: int) -> Any:
        return Replicate() if dim is None else Partial() if isinstance(dim, str) else Shard(dim % rank)

    return [
        x
        if x is None
        else DTensor.from_local(x, mesh, [placement(cut and cut.results[at], x.ndim) for cut in cuts], run_check=False)
        for at, x in enumerate(call(local, settings))
    ]


def _dim(cut: Axis | None, name: str, x: Tensor) -> int | None:
    if cut is None or name not in cut.inputs or not -x.ndim <= cut.inputs[name] < x.ndim:
        return None
    return None if x.shape[cut.inputs[name]] == 1 else cut.inputs[name] % x.ndim


def _cuts(tensors: dict[str, Any], leader: str, axes: list[Axis]) -> list[Axis | None]:
    """For each dimension of the mesh. Uneven shards would pair query heads with the wrong key heads."""
    x, cuts, ways = tensors[leader], [], [1] * len(axes)
    for at, placement in enumerate(x.placements):
        cut = None
        for number, axis in enumerate(axes):
            dim, parts = _dim(axis, leader, x), ways[number] * x.device_mesh.size(at)
            sizes = [y.shape[axis.inputs[name]] for name, y in tensors.items() if _dim(axis, name, y) is not None]
            is_shard = dim is not None and type(placement).__name__ == "Shard" and placement.dim == dim
            if is_shard and all(size % parts == 0 for size in sizes):
                cut, ways[number] = axis, parts
        cuts.append(cut)
    return cuts
