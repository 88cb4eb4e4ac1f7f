"""Stands in for `Pattern.from_function` inside a graph, where the partial blocks cannot be counted.

One operator sorts the blocks, and the attention kernels evaluate the rule in the partial ones. So no block holds bits,
and the graph is the same for every length.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.integrations.transformers.rules import Rule
from attnkit.mods import Traced, trace_mask_mod
from attnkit.mods.evaluate import evaluate
from attnkit.ops.patterns.operators import evaluate_rule, has_kernels, list_slots
from attnkit.ops.selection.cpu import block_total
from attnkit.problem import EMPTY, FULL, MASK_MOD, MIXED, SIDE, Sparsity
from attnkit.sparse.rules import LOWERED


def lowered(rule: Rule, device: torch.device) -> Traced | None:
    """None unless it is pointwise code that indexes captured tensors."""
    try:
        return trace_mask_mod(rule, device)
    except Exception:  # if the rule itself is at fault, it fails again on real indices
        return None


def sparsity_in_graph(rule: Rule, shape: tuple[int, int, int], device: torch.device) -> Sparsity | None:
    """`rule` counts from the first query and the first key. None if the kernels cannot evaluate it."""
    batch, queries, keys = shape
    traced = lowered(rule, device)
    if traced is None or len(traced.tensors) > len(MASK_MOD.tensors):
        return None
    if any(x.dtype not in LOWERED for x in traced.tensors):
        return None
    tensors = [x.detach().clone() for x in traced.tensors]  # the kernels read them later, when a cache has advanced
    blank = torch.empty(0, dtype=torch.int32, device=device)
    slots = _sort_blocks(blank, traced.text, tensors, list(traced.floats), list(traced.ints), batch, queries, keys)
    by_query, by_key = list_slots(slots)
    blocks = {"block_map": slots != EMPTY, "by_query": by_query, "by_key": by_key, "tile_slots": slots}
    return Sparsity(SIDE, SIDE, blocks, (queries, keys), traced._replace(tensors=tuple(tensors)))


@torch.library.custom_op("attnkit_transformers::sort_blocks", mutates_args=())
def _sort_blocks(
    like: Tensor,
    text: str,
    tensors: Sequence[Tensor],
    floats: Sequence[float],
    ints: Sequence[int],
    batch: int,
    queries: int,
    keys: int,
) -> Tensor:
    """FULL, EMPTY or MIXED for each block, (B, 1, NQ, NK)."""
    traced, device = Traced(text, tuple(tensors), tuple(floats), tuple(ints)), like.device
    slots = _blank_slots(like, text, tensors, floats, ints, batch, queries, keys)
    if slots.numel() and has_kernels(device):
        blocks = torch.arange(slots.numel(), device=device)
        return slots.copy_(evaluate_rule(traced, blocks, 1, queries, keys, packs=False)[0].view_as(slots))
    b = torch.arange(batch, device=device)[:, None, None, None]
    j = torch.arange(slots.shape[3] * SIDE, device=device).clamp(max=keys - 1).view(-1, SIDE)
    for row, i in zip(slots[:, 0].unbind(1), torch.arange(queries, device=device).split(SIDE), strict=False):
        kept = evaluate(traced, b, b.new_zeros(()), i[:, None, None], j).expand(batch, len(i), *j.shape)
        row.copy_(torch.where(kept.all((1, 3)), FULL, torch.where(kept.any((1, 3)), MIXED, EMPTY)))
    return slots


@_sort_blocks.register_fake
def _blank_slots(
    like: Tensor,
    text: str,
    tensors: Sequence[Tensor],
    floats: Sequence[float],
    ints: Sequence[int],
    batch: int,
    queries: int,
    keys: int,
) -> Tensor:
    return like.new_empty(batch, 1, block_total(queries, SIDE), block_total(keys, SIDE))
