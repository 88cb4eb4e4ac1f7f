"""Operators on DTensors, over a 2 x 2 mesh of real processes, against the same call on whole tensors."""

import contextlib

import pytest
import torch
from parallel import jobs
from parallel.cases import qkv
from parallel.ranks import Ranks
from support.compare import assert_same
from torch.distributed.tensor import Replicate, Shard

import attnkit

BOTH, WHOLE = (Shard(0), Shard(2)), (Replicate(), Replicate())


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with contextlib.closing(Ranks(4, tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks


def terms():
    return qkv() | {"bias": torch.randn(8, 56, 56), "sinks": torch.randn(8), "alibi_slopes": torch.rand(2, 8)}


def cache():
    return {**qkv(queries=1), "new": torch.randn(2, 1, 4, 16), "lengths": torch.tensor([3, 9])}


CASES = {
    "batch and heads": (jobs.attention, terms, dict.fromkeys("qkv", BOTH) | {"bias": WHOLE, "sinks": WHOLE}, BOTH),
    "one key head": (jobs.attention, lambda: qkv(key_heads=1), {"q": BOTH, "k": WHOLE, "v": WHOLE}, BOTH),
    "uneven groups": (
        jobs.attention,
        lambda: qkv(heads=6, key_heads=3),
        dict.fromkeys("qkv", BOTH),
        (Shard(0), Replicate()),
    ),
    "tokens are gathered": (jobs.attention, qkv, dict.fromkeys("qkv", (Shard(1), Shard(2))), (Replicate(), Shard(2))),
    "cache": (jobs.decode, cache, dict.fromkeys(("q", "k", "v", "new"), BOTH), BOTH),
    "selector": (jobs.topk_attention, lambda: qkv(queries=200, keys=200), dict.fromkeys("qkv", BOTH), BOTH),
    "softmax": (
        attnkit.softmax_dropout,
        lambda: {"x": torch.randn(2, 3, 4, 9), "bias": torch.randn(4, 9)},
        {"x": BOTH, "bias": WHOLE},
        BOTH,
    ),
}


@pytest.mark.parametrize(("case", "compiled"), [*((case, False) for case in CASES), ("batch and heads", True)])
def test_shards_give_the_whole_calls_results(four, case, compiled):
    function, make, placements, expected = CASES[case]
    inputs = make()
    (got, placed), *_ = four.run(jobs.on_dtensors, function, inputs, placements, compiled)
    leaves = {name: inputs[name].requires_grad_() for name in got if name != "out"}
    want = {"out": function(**inputs)}
    if leaves:
        want |= dict(zip(leaves, torch.autograd.grad(want["out"].sin().sum(), [*leaves.values()]), strict=True))
    assert_same(got, want)
    assert placed == expected


def test_shards_drop_different_probabilities(four):
    inputs = {name: x[:1, :, :1].expand(2, -1, 2, -1).clone() for name, x in qkv().items()}
    (got, _), *_ = four.run(jobs.on_dtensors, jobs.dropout, inputs, dict.fromkeys("qkv", BOTH))
    assert len(got["out"].transpose(1, 2).flatten(0, 1).unique(dim=0)) == 4


def test_a_cache_is_never_moved(four):
    with pytest.raises(Exception, match="written in place"):
        four.run(jobs.on_dtensors, jobs.decode, cache(), dict.fromkeys("qkv", (Shard(1), Shard(2))))
