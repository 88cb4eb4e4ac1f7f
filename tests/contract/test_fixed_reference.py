"""The bf16 forwards fix their softmax's reference early, and redo the tiles where that overflows."""

import importlib

import pytest
import torch
from support.backends import BACKENDS
from support.compare import assert_forward_accurate, check
from support.shapes import Shape

import attnkit
from attnkit.runtime import plan_cache


def led(backend, shape, dim, lead, where, every=1):
    """One key's score is `lead` above the others, for one query in `every`."""
    q, k, v = backend.qkv(shape, torch.bfloat16, dim)
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::every, :, 0], k[:, where, :, 0] = 16, lead * dim**0.5 / 16
    return q, k, v


@pytest.mark.skipif(not BACKENDS[-1].interpreted, reason="a GPU runs it in bf16, below")
@pytest.mark.parametrize(("lead", "where"), [(20, 0), (20, 70), (500, 70), (500, -1)])
def test_the_portable_kernel_in_the_interpreter(monkeypatch, lead, where):
    """In fp32, which has the same range. The keys are in the first clear tile, in a later one, and at the edge."""
    monkeypatch.setattr(importlib.import_module("attnkit.backends.triton.forward"), "can_fix_reference", lambda _: True)
    q, k, v = (x.float() for x in led(BACKENDS[-1], Shape(1, 70, 170, 1, 1), 16, lead, where, every=2))
    plan_cache.clear()
    with attnkit.use_backend("triton"):
        got = attnkit.attention(q, k, v, causal=True, return_lse=True)
    plan_cache.clear()
    assert_forward_accurate(*got, q, k, v, causal=True, label=f"{lead=}, {where=}")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_key_far_above_the_rest(gpu_backend, dim):
    """With many tiles for each program, of which none, some consumers' or all fail."""
    for lead, where, every in [(30, 0, 1), (70, 0, 1), (88, 300, 1), (500, 0, 1), (500, 100, 333), (-500, -1, 1)]:
        q, k, v = led(gpu_backend, Shape(12, 1152, 1200, 8, 4), dim, lead, where, every)
        out, lse = attnkit.attention(q, k, 200 * v, causal=True, return_lse=True)
        assert_forward_accurate(out, lse, q, k, 200 * v, causal=True, label=f"{lead=}, {where=}, {every=}")
        if lead >= 70 and where == 0:
            assert torch.equal(out, (200 * v[:, :1]).repeat_interleave(2, 2).expand_as(out))


@pytest.mark.gpu
def test_values_that_overflow_only_the_weighted_sum(gpu_backend):
    q, k, v = led(gpu_backend, Shape(12, 1152, 1200, 8, 4), 128, 40, 0)
    want = attnkit.attention(q, k, v, causal=True).float()
    torch.testing.assert_close(
        attnkit.attention(q, k, v * 2.0**100, causal=True).float() * 2.0**-100, want, atol=0.04, rtol=0
    )


@pytest.mark.gpu
def test_redone_tiles_repeat_and_leave_the_others_alone(gpu_backend):
    q, k, v = led(gpu_backend, Shape(12, 1152, 1200, 8, 4), 128, 0, 0, 333)
    calm = attnkit.attention(q, k, v, causal=True)
    k[3:, 0, :, 0] = 400
    first = attnkit.attention(q, k, v, causal=True)
    assert torch.equal(first[:3], calm[:3]) and first.isfinite().all()
    assert all(torch.equal(attnkit.attention(q, k, v, causal=True), first) for _ in range(20))


@pytest.mark.gpu
def test_a_first_tile_that_is_hidden_or_under_a_finite_mask(gpu_backend):
    q, k, v = gpu_backend.qkv(Shape(12, 1152, 1200, 8, 4), torch.bfloat16, 128)
    kept = torch.arange(1200, device="cuda") < gpu_backend.randint(0, 1200, 12)[:, None, None, None]
    for mask in (kept, torch.where(kept, 0, -1e9), torch.where(kept, 0, -60.0)):
        check(q, k, v, mask=mask)
