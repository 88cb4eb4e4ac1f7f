"""Guard bands round every buffer that a plan allocates, and poison in those that it leaves uninitialised."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from attnkit.runtime.plan import CACHED_PLANS, Plan, cached

BAND = 2**16  # bytes
POISON = 0xFF  # NaN in every floating type, and -1 in the integers
_CACHE = type(cached(print))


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


def _forget_plans():
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("attnkit") else ():
            if isinstance(value, _CACHE) and value.cache_info().maxsize == CACHED_PLANS:
                value.cache_clear()


@contextmanager
def guarded_plans():
    guards, provide = Guards(), Plan.provide

    def provide_guarded(plan, make, *description):
        return provide(plan, lambda: guards.around(make()), *description)

    def empty_guarded(plan, shape, dtype):
        return provide(plan, lambda: guards.like(torch.empty(shape, dtype=dtype, device=plan.device)), shape, dtype)

    _forget_plans()
    try:
        with mock.patch.multiple(Plan, provide=provide_guarded, empty=empty_guarded):
            yield guards
    finally:
        _forget_plans()
