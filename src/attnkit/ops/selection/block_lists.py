"""A block map's rows and columns as lists, which is how the GPU kernels walk it. See `TileList`."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.attention.autograd import is_traced
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan import Plan, cached
from attnkit.runtime.view import signature


def lists_of(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """(by query, by key)."""
    return _operator(block_map) if is_traced(block_map) else _lists_of(block_map)


def _lists_of(block_map: Tensor) -> tuple[Tensor, Tensor]:
    if not block_map.is_cuda or block_map.numel() == 0:
        return _rows(block_map), _rows(block_map.mT)
    by_query, by_key = _plan(signature([block_map]))(block_map)
    return by_query, by_key


def _rows(kept: Tensor) -> Tensor:
    entries = 4 * kept.logical_not().argsort(stable=True) + 1
    return torch.cat([torch.nn.functional.pad(kept.cumsum(-1), (1, 0)), entries], -1).int().contiguous()


@cached
def _plan(signature: Sequence[Any]) -> Plan:
    plan = Plan(signature[0][3], signature)
    (kept,), machine = plan.inputs, machine_of(plan.device)
    assert kept is not None
    list_blocks = importlib.import_module("attnkit.backends.side_kernels.tile_lists").list_blocks
    plan.results = [list_blocks(plan, machine, side) for side in (kept, kept.swap(-1, -2))]
    return plan


_operator = torch.library.custom_op("attnkit::block_lists", _lists_of, mutates_args=())


@_operator.register_fake
def _fake(block_map: Tensor) -> tuple[Tensor, ...]:
    sides = (block_map, block_map.mT)
    return tuple(x.new_empty((*x.shape[:-1], 2 * x.shape[-1] + 1), dtype=torch.int32) for x in sides)
