"""The steps of building a pattern, in PyTorch. operators.py says what each gives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkit.ops.selection.cpu import block_total
from attnkit.problem import EMPTY, FULL, MIXED, SIDE, bits_shape


def sort_ranges(starts: Tensor, ends: Tensor, keys: int) -> list[Tensor]:
    blocks, queries, is_span = block_total(keys, SIDE), starts.shape[-2], starts < ends
    after = (ends + SIDE - 1) // SIDE
    touched = _queries_in(starts // SIDE, after * is_span, blocks)
    covered = _queries_in((starts + SIDE - 1) // SIDE, after.where(ends == keys, ends // SIDE) * is_span, blocks)
    heights = (queries - torch.arange(0, queries, SIDE, device=starts.device)).clamp(max=SIDE)[:, None]
    return [torch.where(covered == heights, FULL, torch.where(touched == 0, EMPTY, MIXED)).int()]


def _queries_in(first: Tensor, stop: Tensor, blocks: int) -> Tensor:
    """From spans of blocks, (..., Sq, R), to how many of each block's queries have one there, (..., NQ, NK)."""
    first, order = first.long().sort(-1)
    stop = stop.long().gather(-1, order).cummax(-1).values
    first = first.maximum(F.pad(stop[..., :-1], (1, 0)))  # A query's spans no longer overlap.
    rows = block_total(first.shape[-2], SIDE)
    first, stop = (
        F.pad(x, (0, 0, 0, -x.shape[-2] % SIDE)).unflatten(-2, (rows, SIDE)).flatten(-2) for x in (first, stop)
    )
    live, steps = (first < stop).int(), first.new_zeros((*first.shape[:-1], blocks + 1), dtype=torch.int32)
    return steps.scatter_add_(-1, first, live).scatter_add_(-1, stop, -live).cumsum(-1)[..., :-1]


def pack_blocks(kept: Tensor) -> list[Tensor]:
    bits = kept.new_zeros(bits_shape(MIXED + len(kept)), dtype=torch.int32)
    bits[FULL] = -1
    for way, x in enumerate((kept, kept.mT)):
        for bit, column in enumerate(x.unflatten(-1, (SIDE // 32, 32)).unbind(-1)):
            bits[MIXED:, way] |= column.int() << bit
    words, own = bits[MIXED:, 0].flatten(1), MIXED + torch.arange(len(kept), device=kept.device)
    slots = own.masked_fill((words == -1).all(1), FULL).masked_fill((words == 0).all(1), EMPTY)
    bits[MIXED:][slots < MIXED] = 0
    return [slots.int(), bits]


def list_slots(slots: Tensor) -> list[Tensor]:
    def rows(slots: Tensor) -> Tensor:
        blocks = (slots == EMPTY).argsort(stable=True)
        listed = slots.gather(-1, blocks)
        entries = (4 * blocks + torch.where(listed == FULL, 1, 3)) * (listed != EMPTY)
        return torch.cat([F.pad((slots != EMPTY).cumsum(-1), (1, 0)), entries], -1).int().contiguous()

    return [rows(slots), rows(slots.mT)]
