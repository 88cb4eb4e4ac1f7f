"""Tells a persistent forward how many of its KV splits the lengths on the device call for."""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.fixed_splits import fixed_splits_in_use
from attnkit.backends.common.sequences import Batch, batch_of, open_sequence
from attnkit.backends.common.split_kv import Split, splits_in_use
from attnkit.problem import Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def count_shares(plan: Plan, problem: Problem, split: Split) -> View | None:
    """One int32: the most that any sequence takes. None if that is `split.count` whatever the lengths."""
    if split.count == (1 if split.KEYS.value else split.if_even):
        return None
    count = plan.empty((1,), torch.int32)
    launch(plan, _count_shares, 1, split, batch_of(problem), count, num_warps=4)
    return count


@triton.jit
def _count_shares(split: Split, batch: Batch, result: tl.tensor, PDL: tl.constexpr) -> None:
    wait_for_previous(PDL)
    if split.KEYS:
        counts = tl.full([128], 1, tl.int32)
        for first in range(0, batch.size, 128):
            sequences = open_sequence(batch, tl.minimum(first + tl.arange(0, 128), batch.size - 1))
            counts = tl.maximum(counts, fixed_splits_in_use(split, sequences))
        tl.store(result, tl.max(counts, 0))
    else:
        tl.store(result, splits_in_use(split, batch))
