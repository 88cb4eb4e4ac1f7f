"""Calls that would leave SMs idle. The portable forward splits their keys, and packs a group's heads into one tile."""

import pytest
import torch
from support.backends import BACKENDS
from support.caches import check_cache
from support.compare import assert_forward_accurate, assert_same, check, random_dout, run
from support.patterns import map_pattern
from support.shapes import Packing, Shape
from support.strides import aligned_pitch
from torch import bfloat16, float16, float32

import attnkit

SMALL = Shape(1, 2, 600, 3, 1)
SHAPES = [SMALL, Shape(2, 1, 1030, 7, 1), Shape(3, 3, 2500, 10, 2), Shape(1, 1, 40_000, 6, 2)]
TALLER = [Shape(1, 17, 1030, 3, 1), Shape(2, 5, 900, 28, 4), Shape(1, 1, 3000, 71, 1), Shape(1, 128, 2048, 1, 1)]


def affordable(backend, shapes):
    """A group's heads share their tiles here, so the interpreter can take more than it usually does."""
    return shapes if backend.on_gpu else shapes[: 1 if backend.interpreted else 3]


@pytest.mark.parametrize(("dtype", "dim", "causal"), [(float16, 64, False), (bfloat16, 128, True)], ids=str)
def test_few_queries_and_odd_groups(backend, dtype, dim, causal):
    for index, shape in enumerate(affordable(backend, SHAPES + TALLER)):
        check(*backend.qkv(shape, dtype, dim), causal=causal, lse_gradient=index % 2 == 0)


def test_each_packed_head_has_its_own_score_terms_and_dropout(general_backend):
    """The sink must count once, however many splits there are."""
    backend = general_backend
    for shape in affordable(backend, SHAPES[:3]):
        batch, queries, keys, heads, _ = shape
        check(
            *backend.qkv(shape),
            causal=True,
            mask=aligned_pitch(backend.coins(batch, heads, queries, keys)),
            bias=aligned_pitch(backend.randn(1, heads, queries, keys)),
            alibi_slopes=backend.slopes(batch, heads) / 16,
            softcap=6.0,
            sinks=6 + backend.randn(heads, dtype=float32),
            dropout_p=0.25,
        )


@pytest.mark.gpu
def test_the_same_where_hopper_packs_the_heads(gpu_backend):
    """It does so for few queries under `batch_invariant`."""
    for shape in (*SHAPES[:3], *TALLER[:3]):
        batch, queries, keys, heads, _ = shape
        terms = {"bias": aligned_pitch(gpu_backend.randn(1, heads, queries, keys)), "dropout_p": 0.25}
        terms |= {
            "mask": aligned_pitch(gpu_backend.coins(batch, 1, 1, keys)),
            "alibi_slopes": gpu_backend.slopes(heads),
        }
        q, k, v = gpu_backend.qkv(shape)
        terms["rng_state"] = torch.randint(2**40, (2,), device=q.device)
        got = attnkit.attention(q, k, v, causal=True, batch_invariant=True, return_lse=True, **terms)
        assert_forward_accurate(*got, q, k, v, causal=True, label=str(shape), **terms)


def test_splits_that_see_no_key(general_backend):
    backend = general_backend
    for shape in affordable(backend, SHAPES):
        q, k, v = backend.qkv(shape)
        end = backend.randint(shape.keys // 2, shape.keys, shape.batch)
        end[1:2] = 0
        outside = (torch.arange(shape.keys, device=q.device) >= end[:, None])[..., None, None]
        k, v = (x.masked_fill(outside, torch.nan) for x in (k, v))
        check(q, k, v, window=(70, 0), key_range=(None, end), q_offset=end - shape.queries)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 70])
def test_spare_splits_serve_lengths_that_differ_and_idle_if_they_are_alike(batch):
    """Seventy even sequences fill the GPU unsplit, and leave the second kernel nothing to merge."""
    gpu, capacity = BACKENDS[-1], 300_000 // batch
    for shortest in (capacity - 99, 0):
        lengths = gpu.randint(shortest, capacity, batch)
        check_cache(gpu, Shape(batch, 1, capacity, 6, 3), lengths, dim=32, sinks=gpu.randn(6, dtype=float32))


def test_a_row_that_a_finite_mask_covers(general_backend):
    """Each split's LSE rounds to -1e9, and the merge must still weigh it by its number of keys."""
    shape = affordable(general_backend, SHAPES[:3])[-1]
    mask = torch.zeros(shape.queries, shape.keys, device=general_backend.device)
    mask[0] = -1e9
    check(*general_backend.qkv(shape), mask=aligned_pitch(mask), exact_dtype=float32)


def test_heads_of_one_group_with_unlike_patterns(general_backend):
    shape = affordable(general_backend, SHAPES[:3])[-1]
    pattern = map_pattern(general_backend, (shape.batch, shape.heads), shape.queries, shape.keys)
    check(*general_backend.qkv(shape), sparsity=pattern)


def test_a_packed_batch_of_steps(general_backend):
    packings = [Packing((1, 0, 2), (300, 5, 70), 3, 1, 2), Packing((1, 1, 0, 4, 1), (3000, 0, 9, 700, 64), 10, 2, 3)]
    for packing in affordable(general_backend, packings):
        inputs, options = general_backend.packed(packing)
        check(*inputs, causal=True, **options, **packing.max_seqlens)


@pytest.mark.gpu
def test_a_split_forward_repeats_and_survives_a_wrong_hint(gpu_backend):
    q, k, v = gpu_backend.qkv(SHAPES[-1])
    first, *others = (attnkit.attention(q, k, v, return_lse=True) for _ in range(20))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))

    (q, k, v), options = gpu_backend.packed(Packing((1, 300), (3000, 2000), 10, 2))
    dout = random_dout(q, v)
    hinted = run(q, k, v, dout, causal=True, max_seqlen_q=1, max_seqlen_k=3000, **options)
    assert_same(hinted, run(q, k, v, dout, causal=True, **options))


@pytest.mark.gpu
def test_only_calls_that_would_leave_sms_idle_are_split():
    gpu = BACKENDS[-1]
    few = attnkit.explain(*gpu.qkv(SHAPES[-1])).splitlines()
    many = attnkit.explain(*gpu.qkv(Shape(8, 2048, 2048, 16, 16))).splitlines()
    assert few[0] == "backend: triton" and "split" in few[1]
    assert many[0] == f"backend: {gpu.name}" and "split" not in many[1]
