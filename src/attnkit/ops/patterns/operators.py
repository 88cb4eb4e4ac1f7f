"""The steps of building a pattern, each run by Triton or by PyTorch. `Inputs.tile_slots` says what a slot is."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.mods import Traced
from attnkit.mods.words import words_of
from attnkit.ops.define import Operator, Results
from attnkit.ops.patterns import cpu
from attnkit.ops.selection.cpu import block_total
from attnkit.ops.sharding import Axis
from attnkit.problem import MIXED, SIDE, bits_shape
from attnkit.runtime import plan_cache
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan_cache import Settings, Tensors


def has_kernels(device: torch.device) -> bool:
    """The Hopper back end borrows the portable ones."""
    return dispatch.uses_triton(machine_of(device), "triton" if dispatch.forced() == "triton" else None)


def _launch(name: str, tensors: Tensors, settings: Settings) -> Results:
    return plan_cache.run(getattr(importlib.import_module("attnkit.ops.patterns.gpu"), name), tensors, settings)


def _step(schema: str, fake: Callable[..., Results], by_plane: int = 0) -> Any:
    """`by_plane` counts the results, if all but the last two axes of the tensors are independent."""
    name = schema.split("(")[0]

    def run(tensors: Tensors, settings: Settings) -> Results:
        first = next(iter(tensors.values()))
        if first.numel() and all(settings.values()) and has_kernels(first.device):
            return _launch(name, tensors, settings)
        return getattr(cpu, name)(**tensors, **settings)

    def axes(tensors: Tensors, settings: Settings) -> list[Axis]:
        leading = range(next(iter(tensors.values())).ndim - 2 if by_plane else 0)
        return [Axis(dict.fromkeys(tensors, axis), (axis,) * by_plane) for axis in leading]

    reason = f"{name} selects keys, and has no gradient"
    return Operator(schema, run, lambda tensors, settings: fake(**tensors, **settings), reason, axes).by_position


def _fake_sort_ranges(starts: Tensor, ends: Tensor, keys: int) -> Results:
    return [starts.new_empty(*starts.shape[:-2], block_total(starts.shape[-2], SIDE), block_total(keys, SIDE))]


sort_ranges = _step("sort_ranges(Tensor starts, Tensor ends, SymInt keys) -> Tensor", _fake_sort_ranges, 1)
"""From int32 (..., Sq, R) between 0 and `keys`, to FULL, EMPTY or MIXED for each block, (..., NQ, NK).

A block is FULL if each of its queries has one span that covers it.
"""


def _fake_pack_blocks(kept: Tensor) -> Results:
    shapes = (kept.shape[:1], bits_shape(MIXED + kept.shape[0]))
    return [kept.new_empty(shape, dtype=torch.int32) for shape in shapes]


pack_blocks = _step("pack_blocks(Tensor kept) -> (Tensor, Tensor)", _fake_pack_blocks)
"""From bools (n, SIDE, SIDE), to their slots (n,) and the bits. Block i, if it is partial, has slot MIXED + i."""


def evaluate_rule(rule: Traced, blocks: Tensor, heads: int, queries: int, keys: int, packs: bool) -> Results:
    """What `pack_blocks` gives for some of a rule's blocks, numbered through (B, H, NQ, NK). It is a kernel alone, for
    plain tensors. Unless it `packs`, there are no bits, and every partial block is MIXED."""
    tensors = {"blocks": blocks, "words": words_of(rule.floats, rule.ints)}
    tensors |= {f"captured {at}": x.detach() for at, x in enumerate(rule.tensors)}
    settings = {"text": rule.text, "heads": heads, "queries": queries, "keys": keys, "packs": packs}
    return _launch("evaluate_rule", tensors, settings)


def pack_ranges(starts: Tensor, ends: Tensor, keys: int, blocks: Tensor) -> Results:
    """The same for blocks of the ranges that `sort_ranges` took."""
    return _launch("pack_ranges", {"starts": starts, "ends": ends, "blocks": blocks}, {"keys": keys})


def _fake_list_slots(slots: Tensor) -> Results:
    return [x.new_empty((*x.shape[:-1], 2 * x.shape[-1] + 1)) for x in (slots, slots.mT)]


list_slots = _step("list_slots(Tensor slots) -> (Tensor, Tensor)", _fake_list_slots, 2)
"""`by_query` and `by_key`, with each partial block flagged. See `TileList`."""
