"""Calls whose index values are out of range."""

import pytest
import torch

import attnkit
from support.compare import assert_same
from support.guards import guarded_plans


def faulty(backend, call, cause):
    """What the call gave, or None where it raised at once."""
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=cause):
            call()
        return None
    with guarded_plans() as guards:
        got = call()
        guards.check()
    x = backend.randn(1, 32)
    if backend.on_gpu:
        torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"earlier attnkit call.*{cause}"):
        attnkit.softmax_dropout(x)
    assert attnkit.softmax_dropout(x).isfinite().all()
    return got


def assert_only_spoiled(got, want, rows):
    if got is not None:
        assert got[rows].isnan().all()
        got[rows] = want[rows]
        assert_same({"out": got}, {"out": want})
