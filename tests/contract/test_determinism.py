"""The forward is always repeatable bit for bit, and the backward on request."""

import pytest
import torch
from support.compare import assert_same, check, describe, random_dout, run
from support.patterns import map_pattern
from support.shapes import CROWDED_PACKING, FEW_PACKINGS, FEW_SHAPES, LONG, Shape, aligned
from torch import bfloat16, float16, float32

import attnkit

SHAPES = [*FEW_SHAPES, LONG]


def check_repeatable(backend, q, k, v, **options):
    dout = random_dout(q, v)
    first = check(q, k, v, dout=dout, deterministic=True, **options)
    for _ in range(4 if backend.on_gpu else 1):
        again = run(q, k, v, dout, deterministic=True, **options)
        assert_same(again, first, describe(q=q, k=k, **options), exactly=True)


@pytest.mark.parametrize(("dtype", "dim", "causal"), [(float16, 64, False), (bfloat16, 128, True)], ids=str)
def test_dense(backend, dtype, dim, causal):
    for shape in backend.affordable(SHAPES):
        check_repeatable(backend, *backend.qkv(shape, dtype, dim), causal=causal)


def test_packed_with_a_window(backend):
    """Key tiles that a query tile never meets must not be waited for."""
    for packing in backend.affordable(FEW_PACKINGS):
        inputs, options = backend.packed(packing)
        keys = backend.ints(packing.keys)
        check_repeatable(backend, *inputs, window=(140, 3), key_range=(keys // 3, keys), **options)


def test_gradients_of_a_shared_bias_and_sinks(backend):
    for shape in backend.affordable(aligned(SHAPES)):
        mask = backend.coins(shape.batch, 1, 1, shape.keys)
        mask[::2, ..., shape.keys // 4 : shape.keys * 3 // 4] = False
        bias = backend.randn(1, 1, shape.queries, shape.keys, dtype=float32)
        sinks = backend.randn(shape.heads, dtype=float32)
        check_repeatable(backend, *backend.qkv(shape, dim=32), mask=mask, bias=bias, sinks=sinks)


def test_the_default_follows_pytorch(backend):
    q, k, v = backend.qkv(backend.affordable(SHAPES)[-1])
    dout = random_dout(q, v)
    want = run(q, k, v, dout, deterministic=True)
    torch.use_deterministic_algorithms(True)  # which also fills torch.empty with NaN
    try:
        got = run(q, k, v, dout)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(got, want, exactly=True)


def test_the_forward_needs_no_flag(backend):
    inputs = backend.qkv(backend.affordable(SHAPES)[-1])
    first, second = (attnkit.attention(*inputs, causal=True, return_lse=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def repeated_call(backend, case):
    """A function that gives the results whose bits are promised. Each has inputs of its own."""
    shape = Shape(2, 2100, 2100, 8, 2)
    small = case in ("packed", "sparse", "default")
    inputs, options = (
        backend.qkv(shape, *((float16, 64) if small else (bfloat16, 256 if case == "wide" else 128))),
        {"deterministic": True},
    )
    if case == "packed":
        inputs, packing = backend.packed(CROWDED_PACKING)
        keys = backend.ints(CROWDED_PACKING.keys)
        options |= packing | {"window": (140, 3), "key_range": (keys // 3, keys)}
    elif case == "sparse":
        options["sparsity"] = map_pattern(backend, (shape.batch, shape.heads), shape.queries, shape.keys)
    elif case in ("causal", "wide"):
        options["causal"] = True
    else:
        precision = "fp8" if case == "fp8" else None
        return lambda: attnkit.attention(*inputs, precision=precision, return_lse=True)
    dout = random_dout(inputs[0], inputs[2])
    return lambda: list(run(*inputs, dout, **options).values())


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["causal", "wide", "packed", "sparse", "default", "fp8"])
def test_a_thousand_repeats_on_two_streams_at_once(gpu_backend, case):
    """Kernels that share the SMs run in ever new orders, which brings out a missing barrier or shared scratch."""
    streams = [torch.cuda.Stream() for _ in range(2)]
    calls = [repeated_call(gpu_backend, case) for _ in streams]
    firsts = [call() for call in calls]
    wrong = torch.zeros(2, len(firsts[0]), dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    for repeat in range(1000):
        for stream, call, first, count in zip(streams, calls, firsts, wrong, strict=True):
            with torch.cuda.stream(stream):
                if repeat % 20 == 0:  # lets the host get ahead, so that both streams have work at once
                    torch.cuda._sleep(30_000_000)
                count += torch.stack([(x != y).any() for x, y in zip(call(), first, strict=True)])
    torch.cuda.synchronize()
    assert not wrong.any(), f"repeats that differed, by stream and result (out, lse, dq, dk, dv): {wrong.tolist()}"
