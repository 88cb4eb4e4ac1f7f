"""Reads a pattern: how often its lists name each key, and which scores its bits or ranges keep."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.problem import RUN, SIDE


def times_listed(lists: Sequence[Tensor | None], start: int, stop: int) -> Tensor:
    """An int32 (..., NQ, stop - start), given the fields of `Inputs` from `run_count` to `column_index`."""
    assert lists[0] is not None
    # Each entry adds 1 where it begins and takes 1 off where it ends, and a running sum does the rest.
    steps = lists[0].new_zeros((*lists[0].shape[:-1], stop - start + 1), dtype=torch.int32)
    for count, positions, length in ((lists[0], lists[1], RUN), (lists[2], lists[3], 1)):
        if count is not None and positions is not None:
            live = ((torch.arange(positions.shape[-1], device=count.device) < count) & (positions >= 0)).int()
            first = positions.long().clamp(0, stop)
            steps.scatter_add_(-1, first.clamp(start, stop) - start, live)
            steps.scatter_add_(-1, (first + length).clamp(start, stop) - start, -live)
    return steps.cumsum(-1, dtype=torch.int32)[..., :-1]


def times_indexed(indices: Tensor, keys: int) -> Tensor:
    """An int32 (..., keys), given indices (..., K). Those out of range are left out."""
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    counts = places.new_zeros((*places.shape[:-1], keys + 1), dtype=torch.int32)
    return counts.scatter_add_(-1, places, torch.ones_like(places, dtype=torch.int32))[..., :-1]


def kept_by_bits(slots: Tensor, bits: Tensor, queries: int, columns: slice) -> Tensor:
    """A bool (..., queries, columns) for the first queries of a block, given its row of slots, (..., 1, NK)."""
    first = columns.start // SIDE
    words = bits[:, 0, :queries][slots[..., 0, first : -(-columns.stop // SIDE)]].transpose(-3, -2)
    kept = (words[..., None] >> torch.arange(32, dtype=torch.int32, device=bits.device)).bitwise_and_(1).bool()
    return kept.flatten(-3)[..., columns.start - first * SIDE : columns.stop - first * SIDE]


def kept_by_ranges(starts: Tensor, ends: Tensor, columns: slice) -> Tensor:
    """A bool (..., queries, columns), given those queries' spans, (..., queries, R)."""
    keys = torch.arange(columns.start, columns.stop, dtype=starts.dtype, device=starts.device)
    kept = starts.new_zeros((*starts.shape[:-1], len(keys)), dtype=torch.bool)
    for start, end in zip(starts.split(1, -1), ends.split(1, -1), strict=True):
        kept |= (keys >= start) & (keys < end)
    return kept
