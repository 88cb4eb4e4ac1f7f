"""The steps of building a pattern, as plans of launches. operators.py says what each gives."""

import math

import torch

from attnkit.backends.side_kernels.mask_tiles import pack_mask
from attnkit.backends.side_kernels.tile_lists import list_blocks
from attnkit.mods.emit import mod_of
from attnkit.ops.patterns import kernels
from attnkit.problem import MIXED, SIDE, bits_shape
from attnkit.runtime.launch import launch
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.sizes import cdiv
from attnkit.runtime.view import View


def sort_ranges(plan: Plan, views: dict[str, View], settings: Settings) -> list[View]:
    starts, ends, keys = plan.contiguous(views["starts"]), plan.contiguous(views["ends"]), settings["keys"]
    *leading, queries, spans = starts.shape
    kinds = plan.empty((*leading, cdiv(queries, SIDE), cdiv(keys, SIDE)), torch.int32)
    launch(plan, kernels.sort_ranges, math.prod(kinds.shape[:-1]), starts, ends, kinds, queries, keys, spans)
    return [kinds]


def pack_blocks(plan: Plan, views: dict[str, View], settings: Settings) -> list[View]:
    kept = plan.contiguous(views["kept"])
    slots, bits = plan.empty(kept.shape[:1], torch.int32), plan.zeros(bits_shape(MIXED + kept.shape[0]), torch.int32)
    pack_mask(plan, kept, slots, bits)
    return [slots, bits]


def evaluate_rule(plan: Plan, views: dict[str, View], settings: Settings) -> list[View | None]:
    blocks, words, *captured = views.values()
    slots = plan.empty(blocks.shape, torch.int32)
    bits = plan.zeros(bits_shape(MIXED + blocks.shape[0]), torch.int32) if settings["packs"] else None
    extent = (settings[name] for name in ("heads", "queries", "keys"))
    arguments = (mod_of(settings["text"], captured, words), plan.contiguous(blocks), slots, bits, *extent)
    launch(plan, kernels.evaluate_rule, blocks.shape[0], *arguments, num_warps=8)
    return [slots, bits]


def pack_ranges(plan: Plan, views: dict[str, View], settings: Settings) -> list[View]:
    starts, ends, blocks = map(plan.contiguous, views.values())
    slots, bits = plan.empty(blocks.shape, torch.int32), plan.zeros(bits_shape(MIXED + blocks.shape[0]), torch.int32)
    extent = (starts.shape[-2], settings["keys"], starts.shape[-1])
    launch(plan, kernels.pack_ranges, blocks.shape[0], starts, ends, blocks, slots, bits, *extent, num_warps=8)
    return [slots, bits]


def list_slots(plan: Plan, views: dict[str, View], settings: Settings) -> list[View]:
    return [list_blocks(plan, side) for side in (views["slots"], views["slots"].swap(-1, -2))]
