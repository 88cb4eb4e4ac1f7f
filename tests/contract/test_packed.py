"""Packed batches: layout "thd"."""

import pytest
import torch
from support.compare import assert_same, check, random_dout, run
from support.shapes import FEW_PACKINGS, MEDIUM_PACKING, PACKINGS, SMALL_PACKING, Packing
from support.strides import every_other, padded, unaligned
from torch import bfloat16, float16

VARIANTS = pytest.mark.parametrize(("dtype", "dim", "causal"), [(float16, 64, False), (bfloat16, 128, True)], ids=str)


@VARIANTS
def test_sequences_of_unlike_lengths(backend, dtype, dim, causal):
    for index, packing in enumerate(backend.affordable(PACKINGS)):
        inputs, options = backend.packed(packing, dtype, dim)
        check(*inputs, causal=causal, lse_gradient=index % 2 == 0, **options)


@VARIANTS
def test_nan_stays_in_its_own_sequence(backend, dtype, dim, causal):
    """A tile at the end of a sequence runs into the next one, or into the spare rows, and 0 * NaN is NaN."""

    def healthy(lengths, spare, parity):
        flags = backend.ints([index % 2 == parity for index in range(len(lengths))] + [False], torch.bool)
        return flags.repeat_interleave(backend.ints([*lengths, spare]))

    for packing in backend.affordable(FEW_PACKINGS):
        (q, k, v), options = backend.packed(packing, dtype, dim)
        dout = random_dout(q, v)
        clean = run(q, k, v, dout, causal=causal, **options)
        for parity in backend.sample([1, 0], 2):
            rows, keys = (healthy(lengths, packing.spare, parity) for lengths in (packing.queries, packing.keys))
            tensors = [(q, rows), (k, keys), (v, keys), (dout, rows)]
            got = run(*(x.where(ok[:, None, None], torch.nan) for x, ok in tensors), causal=causal, **options)
            rows[-packing.spare :] = keys[-packing.spare :] = True  # whatever spare rows hold, their results are 0
            where = {"out": rows, "lse": (slice(None), rows), "dq": rows, "dk": keys, "dv": keys}
            got, want = ({name: x[where[name]] for name, x in results.items()} for results in (got, clean))
            assert_same(got, want, f"the healthy rows of {packing}, parity {parity}")


def test_positions_count_from_each_sequence(backend):
    for packing in backend.affordable(PACKINGS):
        inputs, options = backend.packed(packing, float16, 32)
        keys = backend.ints(packing.keys)
        q_offset = backend.randint(-20, 40, len(keys))
        check(*inputs, window=(100, 7), q_offset=q_offset, key_range=(keys // 5, keys - keys // 4), **options)


def test_key_lengths_default_to_the_queries(backend):
    inputs, options = backend.packed(SMALL_PACKING._replace(keys=SMALL_PACKING.queries))
    del options["cu_seqlens_k"]
    check(*inputs, **options)


def test_int64_and_strided_lengths_and_padded_tensors(backend):
    inputs, options = backend.packed(SMALL_PACKING)
    options["cu_seqlens_q"] = options["cu_seqlens_q"].long()
    options["cu_seqlens_k"] = every_other(options["cu_seqlens_k"])
    check(*map(padded, inputs), **options)


def test_length_hints_change_nothing(backend):
    packing = backend.affordable([SMALL_PACKING, MEDIUM_PACKING])[-1]
    (q, k, v), options = backend.packed(packing)
    dout = random_dout(q, v)
    want = run(q, k, v, dout, **options)
    for hints in backend.sample(
        [{"max_seqlen_q": 1000, "max_seqlen_k": 2}, {"max_seqlen_q": 1}, packing.max_seqlens], 3
    ):
        assert_same(run(q, k, v, dout, **options, **hints), want, hints)


@pytest.mark.parametrize(
    "packing",
    [Packing((0, 0), (0, 0), 2, 1), Packing((0, 0), (0, 0), 2, 1, 5), Packing((4, 2), (0, 0), 2, 1)],
    ids=["no rows", "only spare rows", "no keys"],
)
def test_nothing_to_attend_to(backend, packing):
    (q, k, v), options = backend.packed(packing)
    got = run(q, k, v, random_dout(q, v), **options)
    want = {"out": q, "dq": q, "dk": k, "dv": v}
    lse = torch.full((2, len(q)), -torch.inf, device=q.device)
    assert_same(got, {name: torch.zeros_like(x) for name, x in want.items()} | {"lse": lse}, exactly=True)


def test_every_option_at_once(backend):
    for packing in backend.affordable(FEW_PACKINGS):
        inputs, options = backend.packed(packing)
        count, queries, keys = len(packing.queries), max(packing.queries), max(packing.keys)
        check(
            *inputs,
            **options,
            **packing.max_seqlens,
            causal=True,
            window=(keys // 2, None),
            mask=unaligned(backend.coins(count, 1, queries, keys)),
            bias=unaligned(backend.randn(1, packing.heads, queries, keys)),
            alibi_slopes=backend.slopes(count, packing.heads),
            softcap=6.0,
            sinks=backend.randn(packing.heads, dtype=torch.float32),
            dropout_p=0.25,
            lse_gradient=True,
        )
