"""How often a pattern's lists name each key."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.problem import RUN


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
