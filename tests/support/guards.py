"""Guard bands round every buffer that a plan allocates, and poison in those that it leaves uninitialised."""

from contextlib import contextmanager
from unittest import mock

import torch

from attnkit.runtime import plan_cache
from attnkit.runtime.plan import Plan

BAND = 2**16  # bytes
POISON = 0xFF  # NaN in every floating type, and -1 in the integers


class Guards:
    def __init__(self):
        self._buffers = []

    def like(self, x):
        """A contiguous tensor of poison, with more on either side."""
        memory = torch.full((2 * BAND + x.nbytes,), POISON, dtype=torch.uint8, device=x.device)
        self._buffers.append((memory, f"{x.dtype}{list(x.shape)}"))
        return x.new_empty(0).set_(memory.untyped_storage(), BAND // x.itemsize, x.shape)

    def around(self, x):
        return self.like(x).copy_(x)

    def check(self, label=""):
        """Nothing was written next to a buffer made since the last check."""
        __tracebackhide__ = True
        buffers, self._buffers = self._buffers, []
        assert buffers, "no buffer was guarded"
        bands = torch.stack([band for memory, _ in buffers for band in (memory[:BAND], memory[-BAND:])])
        hit = (bands != POISON).any(-1).nonzero().flatten().tolist()
        places = [f"{'after' if n % 2 else 'before'} buffer {n // 2}, {buffers[n // 2][1]}" for n in hit]
        assert not places, f"something wrote {'; '.join(places)}, in {label}"


@contextmanager
def guarded_plans():
    guards, empty = Guards(), Plan.empty

    def empty_guarded(plan, shape, dtype):
        view = empty(plan, shape, dtype)
        plan.add(lambda slots, _: slots.append(guards.like(slots.pop())))
        return view

    plan_cache.clear()
    try:
        with mock.patch.object(Plan, "empty", empty_guarded):
            yield guards
    finally:
        plan_cache.clear()
