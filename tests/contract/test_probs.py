"""attention_probs: the probabilities, negative where dropped."""

import torch
from support.backends import CPU
from support.compare import assert_near, describe, survivors
from support.shapes import MEDIUM, MEDIUM_PACKING, SMALL_PACKING, TINY

import attnkit
from attnkit import reference


def exact_probs(q, k, **options):
    """Attention over one-hot values is the probabilities. q and k are (B, S, H, D)."""
    batch, keys, key_heads, _ = k.shape
    v = torch.eye(keys, device=k.device)[None, :, None].expand(batch, keys, key_heads, keys)
    return reference.attention(q, k, v, **options)[0].transpose(1, 2)


def assert_probs(got, want, label):
    assert got.dtype == torch.float32
    assert_near("probs", got, want, 2e-3 * want.abs() + 1e-6, label)


def test_plain_in_both_layouts(backend):
    for shape in backend.affordable([TINY, MEDIUM]):
        q, k, _ = backend.qkv(shape)
        want = exact_probs(q, k)
        assert_probs(attnkit.attention_probs(q, k), want, shape)
        assert_probs(attnkit.attention_probs(q.transpose(1, 2), k.transpose(1, 2), layout="bhsd"), want, shape)


def test_every_option_and_the_sign_of_what_is_dropped(backend):
    for shape in backend.affordable([TINY, MEDIUM]):
        q, k, _ = backend.qkv(shape)
        k[:, :3] = torch.nan
        options = {
            "window": (shape.keys // 2, 2),
            "q_offset": backend.ints([-4, 9]),
            "key_range": (backend.ints([3, 5]), None),
            "mask": backend.coins(shape.queries, shape.keys),
            "bias": backend.randn(shape.heads, 1, shape.keys),
            "alibi_slopes": backend.slopes(shape.heads),
            "softcap": 2.0,
            "sinks": backend.randn(shape.heads, dtype=torch.float32),
        }
        rng_state = backend.ints([2, 12], torch.int64)
        keep = survivors(shape.batch, shape.heads, shape.queries, shape.keys, 0.3, rng_state)
        got = attnkit.attention_probs(q, k, dropout_p=0.3, rng_state=rng_state, **options)
        assert_probs(got, exact_probs(q, k, **options) * (2 * keep - 1), describe(q=q, k=k, **options))


def test_packed_sequences_are_padded_with_zeros(backend):
    for packing in backend.affordable([SMALL_PACKING, MEDIUM_PACKING]):
        (q, k, _), options = backend.packed(packing)
        got = attnkit.attention_probs(q, k, **options, **packing.max_seqlens)
        want = q.new_zeros(len(packing.queries), packing.heads, max(packing.queries), max(packing.keys)).double()
        sequences = zip(
            q.split([*packing.queries, packing.spare]), k.split([*packing.keys, packing.spare]), strict=True
        )
        for entry, (queries, keys) in zip(want, sequences, strict=False):
            entry[:, : len(queries), : len(keys)] = exact_probs(queries[None], keys[None])[0]
        assert_probs(got, want, packing)


def test_fp64_stays_fp64():
    q, k, _ = CPU.qkv(TINY, torch.float64)
    got = attnkit.attention_probs(q, k, causal=True)
    assert got.dtype == torch.float64
    assert_near("probs", got, exact_probs(q, k, causal=True), 1e-13)
