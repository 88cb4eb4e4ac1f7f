"""Where tensors lie in memory, how large they get, and indices that point outside them."""

from functools import partial

import pytest
import torch
from support.compare import assert_same, check, random_dout, run
from support.faults import faulty
from support.shapes import MEDIUM, SMALL_PACKING, TINY, Packing, Shape
from support.strides import ALIGNED, UNALIGNED, padded

import attnkit


@pytest.mark.parametrize("store", ALIGNED + UNALIGNED)
def test_strides_and_the_nan_around_a_tensor(backend, store):
    for shape in backend.affordable([TINY, MEDIUM]):
        q, k, v = backend.qkv(shape)
        check(store(q), store(k), store(v), dout=store(random_dout(q, v)))


def test_nan_just_past_a_short_head(backend):
    """A head of 40 is computed as one of 64."""
    for shape in backend.affordable([TINY, MEDIUM]):
        q, k, v = backend.qkv(shape, dim=40)
        check(padded(q), padded(k), padded(v), dout=padded(random_dout(q, v)), causal=True)


def test_slices_of_one_projection(backend):
    length = 30 if backend.interpreted else 300
    check(*(2 * backend.randn(2, length, 3, 2, 64)).unbind(2), causal=True)


@pytest.mark.parametrize("axis", range(4))
def test_stride_zero(backend, axis):
    def repeated(x):
        return x.narrow(axis, 0, 1).expand_as(x)

    q, k, v = backend.qkv(backend.affordable([TINY._replace(key_heads=2), MEDIUM])[-1])
    cases = [(repeated(q), k, repeated(v)), (q, repeated(k), v)]
    for inputs in backend.sample(cases, 2):
        check(*inputs, dout=repeated(random_dout(q, v)))


def test_key_range_beyond_the_keys(backend):
    q, k, v = map(padded, backend.qkv(TINY))
    check(q, k, v, key_range=(backend.ints([-(2**31), 30]), backend.ints([2**31 - 1, 4])))
    check(q, k, v, key_range=(backend.ints([-(2**40), 2**32], torch.int64), backend.ints([2**32, 2**40], torch.int64)))


def test_offsets_far_from_every_key(backend):
    inputs = backend.qkv(TINY, torch.bfloat16, 128)
    for q_offset in (backend.ints([2**31 - 1, -(2**31)]), backend.ints([2**32, 3 - 2**32], torch.int64)):
        check(*inputs, window=(9, 0), q_offset=q_offset)


def test_sequence_lengths_beyond_the_rows(backend):
    inputs, options = backend.packed(Packing((9, 30), (20, 13), 2, 1))
    q, k, v = map(padded, inputs)
    dout = random_dout(q, v)
    want = check(q, k, v, dout=dout, **options)
    for edges in ([[0, 9, 10**6], [0, 20, 999]], [[2**30, -(2**30), 17], [17, -(2**30), 2**30]]):
        bad = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), backend.ints(edges), strict=True))
        got = faulty(backend, partial(attnkit.attention, q, k, v, layout="thd", **bad), "cu_seqlens")
        assert got is None or got.isnan().all()
    assert_same(run(q, k, v, dout, **options), want)


def test_indices_are_validated_on_request(backend, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CHECK", "1")
    inputs, options = backend.packed(SMALL_PACKING)
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        attnkit.attention(*inputs, **options | {"cu_seqlens_k": options["cu_seqlens_k"].flip(0)})


@pytest.mark.gpu
def test_more_batch_entries_heads_or_sequences_than_a_grid_axis(gpu_backend):
    for shape in (Shape(66_000, 3, 5, 1, 1), Shape(1, 3, 5, 66_000, 66_000), Shape(1, 3, 5, 66_000, 33_000)):
        check(*gpu_backend.qkv(shape, dim=16))

    q, k, v = gpu_backend.qkv(Shape(66_000, 3, 5, 1, 1))
    dout = random_dout(q, v)
    dense = run(q, k, v, dout)
    steps = torch.arange(66_001, dtype=torch.int32, device="cuda")
    got = run(*(x.flatten(0, 1) for x in (q, k, v, dout)), layout="thd", cu_seqlens_q=3 * steps, cu_seqlens_k=5 * steps)
    assert_same(got, {name: x.reshape(got[name].shape) for name, x in dense.items()}, "66,000 packed sequences")


def _check_strides_past_32_bits(backend):
    memory = torch.empty(2**32 + 2**27, dtype=torch.float16, device="cuda")
    row, step = 2**21, 1375 * 2**20  # each stride fits in 32 bits, and the last offset does not
    for shape, strides in [
        ((1, 2100, 1, 64), (64, row, 64, 1)),
        ((4, 70, 1, 64), (step, 1024, 64, 1)),
        ((1, 70, 4, 64), (64, 1024, step, 1)),
    ]:
        q, k, v, dout = (memory.as_strided(shape, strides, 64 * index).normal_() for index in range(4))
        check(q.mul_(2.5), k, v, dout=dout)
    bias = memory.as_strided((2100, 150), (row, 1)).normal_()
    check(*backend.qkv(Shape(2, 2100, 150, 1, 1)), bias=bias)


def _check_an_output_past_2_to_the_31(backend):
    q, k, v = backend.qkv(Shape(1, 4096, 40, 8, 1))
    want = attnkit.attention(q, k, v)
    out = attnkit.attention(*(x.repeat(1030, 1, 1, 1) for x in (q, k, v)))
    for entry in (0, 511, 512, 1023, 1024, 1029):
        assert_same({"out": out[entry]}, {"out": want[0]}, f"batch entry {entry} of 1030")


@pytest.mark.gpu
def test_offsets_past_32_bits(gpu_backend):
    """Each half needs 9 GiB. They are one test so that parallel workers do not run both at once."""
    _check_strides_past_32_bits(gpu_backend)
    torch.cuda.empty_cache()
    _check_an_output_past_2_to_the_31(gpu_backend)


@pytest.mark.gpu
def test_no_buffer_holds_the_scores(gpu_backend):
    def peak_bytes(shape, **options):
        q, k, v = gpu_backend.qkv(shape)
        dout = random_dout(q, v)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(q, k, v, dout, **options)
        return torch.cuda.max_memory_allocated() - before

    long = Shape(1, 2**15, 2**15, 1, 1)
    assert peak_bytes(long, dropout_p=0.1) < 2**30 / 8  # less than a bit for each score
    assert peak_bytes(long, mask=gpu_backend.coins(2**15)) < 2**30 / 8
    assert peak_bytes(Shape(32, 4096, 4096, 1, 1), bias=gpu_backend.randn(1, 1, 4096, 4096)) < 32 * 4096**2
