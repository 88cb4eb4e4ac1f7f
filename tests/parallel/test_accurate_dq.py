"""dq under offsets, where a row's keys lie on several ranks."""

import contextlib

import pytest
import torch
from parallel import jobs
from parallel.cases import qkv
from parallel.ranks import Ranks
from support.backends import Backend
from support.compare import assert_within, differentiate, random_dout
from support.offsets import assert_beats_eager, disguised, even, partly_even, stray_row, two_kinds

from attnkit import reference

pytest.importorskip("triton")
KERNELS = Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")


def check_dq(ranks, backend, q, k, v, label="", zigzag=False, **options):
    dout, inputs = random_dout(q, v), {"q": q, "k": k, "v": v}
    got = ranks.run(jobs.on_backend, backend, jobs.attend, "ring_attention", inputs, dout, zigzag=zigzag, **options)
    assert_beats_eager(got[0]["dq"], q, k, v, dout, label=label, **options)


def test_keys_and_values_that_share_an_offset(ranks, method):
    """With delta from the rounded output, dq is about 35% off."""
    inputs = qkv(torch.bfloat16)
    inputs |= {name: inputs[name] + 8 for name in "kv"}
    dout = random_dout(inputs["q"], inputs["v"])
    want = differentiate(reference.attention, {name: x.double() for name, x in inputs.items()}, dout)
    assert_within("dq", ranks.run(jobs.attend, method, inputs, dout)[0]["dq"], want["dq"], 0.02)


@pytest.mark.parametrize("case", ["plain", "half the queries", "every second query", "sinks", "packed"])
def test_nearly_equal_weights(ranks, case):
    q, k, v = (partly_even if case == "every second query" else even)(KERNELS, 128, 512)
    options = {}
    if case == "half the queries":
        q[:, :64] = KERNELS.randn(64, 1, 64, dtype=q.dtype)
    elif case == "sinks":
        options = {"sinks": KERNELS.randn(1, dtype=torch.float32) - 4, "zigzag": True, "window": (600, 600)}
        options["mask"] = torch.arange(128, device=q.device)[:, None] % 16 != 0
    elif case == "packed":
        q, k, v, options = q[0], k[0], v[0], {"layout": "thd", "cu_seqlens_q": KERNELS.ints([0, 70, 128])}
        options["cu_seqlens_k"] = KERNELS.ints([0, 256, 512])
    check_dq(ranks, "triton", q, k, v, **options)


def test_equal_weights_that_no_query_shows(ranks):
    check_dq(ranks, "triton", *disguised(KERNELS, 8, slice(1, None, 2), 128, 1024))


@pytest.mark.parametrize("additive", [False, True])
def test_a_stray_row_with_equal_weights(ranks, additive):
    q, k, v, dout = stray_row(KERNELS, queries=256)
    inputs, options = {"q": q, "k": k, "v": v}, {"mask": torch.zeros_like(k[0, :, 0, 0])} if additive else {}
    got = ranks.run(jobs.on_backend, "triton", jobs.attend, "ring_attention", inputs, dout, **options)
    assert_beats_eager(got[0]["dq"], q, k, v, dout, **options)


@pytest.mark.parametrize("keys", [256, 512])
def test_the_extra_pass_under_every_term(ranks, keys):
    """Chunks of so few queries all take it, once a shard has 128 keys."""
    q, k, v = two_kinds(KERNELS, 32, keys, heads=2)
    terms = {"bias": KERNELS.randn(2, 32, keys), "mask": KERNELS.coins(keys), "alibi_slopes": KERNELS.slopes(2) / 64}
    ranges = {"causal": True, "key_range": (KERNELS.ints([70]), KERNELS.ints([keys - 6]))}
    check_dq(ranks, "triton", q, k, v, softcap=30.0, **terms, **ranges)


def test_the_keys_go_round_once_more_only_for_coarse_tiles(ranks):
    q, k, v = even(KERNELS, 128, 128)
    usual, coarse = (ranks.run(jobs.on_backend, "triton", jobs.hops, x, k, v) for x in (torch.randn_like(q), q))
    sunk = ranks.run(jobs.on_backend, "triton", jobs.hops, q, k, v, sinks=q.new_full((1,), 12))
    assert set(usual) == set(sunk) == {3 * (ranks.size - 1)} and set(coarse) == {4 * (ranks.size - 1)}


def test_padded_rows_take_no_extra_trip(ranks):
    """Their outputs are twins, but have no gradient."""
    q, k, v = KERNELS.randn(3, 1, 128, 1, 64, dtype=torch.bfloat16)
    dout, padding = torch.ones_like(q), torch.arange(128, device=q.device) % 32 >= 8
    q[..., :16] = 0
    q[:, padding], k[:, padding], dout[:, padding] = 0, 0, 0
    assert set(ranks.run(jobs.on_backend, "triton", jobs.hops, q, k, v, dout, mask=~padding)) == {3 * (ranks.size - 1)}


@pytest.mark.gpu
def test_long_rows(tmp_path):
    """Tensor cores cut off what they add, so the output's error grows with a shard's keys."""
    with contextlib.closing(Ranks(2, tmp_path)) as ranks:
        for dtype in (torch.bfloat16, torch.float16):
            for keys in (2**12, 2**15, 2**19):
                for spread in (0.3, 1.0, 2.0):
                    inputs = (x.to(dtype) for x in two_kinds(KERNELS, 128, keys, spread=spread))
                    check_dq(ranks, None, *inputs, label=f"{dtype}, {keys} keys, spread {spread}")
