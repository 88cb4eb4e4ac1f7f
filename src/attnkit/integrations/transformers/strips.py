"""Builds the pattern of a mask function that is not pointwise, from transformers' own evaluation of it.

Such a function may slice a large tensor by row before it picks a key. `Pattern.from_function` would make that slice
for each of many blocks at once.
"""

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from attnkit.integrations.transformers.rules import Rule
from attnkit.ops.patterns.operators import pack_blocks
from attnkit.problem import MIXED, SIDE
from attnkit.sparse import Pattern

SCORES_AT_ONCE = 2**24


def pattern_by_strips(rule: Rule, shape: tuple[int, int, int], device: torch.device) -> Pattern:
    """`rule` counts from the first query and the first key. A strip is at least one block of queries high."""
    batch, queries, keys = shape
    height = max(SCORES_AT_ONCE // (batch * keys * SIDE), 1) * SIDE
    slots: list[Tensor] = []
    bits: list[Tensor] = []
    done = 0
    for top in range(0, queries, height):
        rows = min(height, queries - top)
        kept = sdpa_mask(
            batch, rows, keys, top, mask_function=rule, allow_is_causal_skip=False, use_vmap=True, device=device
        )
        blocks = kept[:, 0][:, _in_blocks(rows, device)[:, None, :, None], _in_blocks(keys, device)[:, None]]
        own_slots, own_bits = pack_blocks(blocks.flatten(0, 2))
        is_mixed = own_slots >= MIXED
        if not bits:
            bits.append(own_bits[:MIXED].clone())
        bits.append(own_bits[MIXED:][is_mixed])
        slots.append(own_slots.where(~is_mixed, is_mixed.cumsum(0) + (MIXED + done - 1)).view(blocks.shape[:3]))
        done += len(bits[-1])
    all_slots = torch.cat(slots, 1)[:, None].int()
    return Pattern._of_slots(all_slots, {"tile_slots": all_slots, "tile_bits": torch.cat(bits)}, queries, keys)


def _in_blocks(length: int, device: torch.device) -> Tensor:
    """The indices, (blocks, SIDE). The last stands in for those past the end."""
    return torch.arange(length + -length % SIDE, device=device).clamp(max=length - 1).view(-1, SIDE)
