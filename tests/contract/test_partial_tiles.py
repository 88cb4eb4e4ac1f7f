"""Patterns that keep parts of blocks: from functions, from ranges, and from the pass over a mask."""

import pytest
import torch
from support.compare import assert_near, assert_within, check, differentiate, random_dout, run
from support.patterns import fine_pattern, random_mask
from support.shapes import Packing

import attnkit
from attnkit.runtime import plan_cache
from attnkit.sparse import Pattern

sources = pytest.mark.parametrize("source", ["function", "ranges"])


@sources
def test_a_pattern_is_its_mask(backend, source):
    for shape, lead in backend.sample(
        [((1, 140, 270, 1, 1), (1, 1)), ((2, 700, 1100, 4, 2), (2, 1)), ((2, 400, 300, 4, 2), (1, 4))], 3
    ):
        pattern, mask = fine_pattern(backend, source, lead, *shape[1:3])
        q, k, v = backend.qkv(shape)
        want = attnkit.reference.attention(q, k, v, mask=mask)
        assert all(map(torch.equal, attnkit.reference.attention(q, k, v, sparsity=pattern), want))
        check(q, k, v, sparsity=pattern)


@sources
def test_with_every_other_option(backend, source):
    if backend.interpreted and source == "ranges":
        pytest.skip("bits take the same path through the kernels, in half the time")
    heads = 1 if backend.interpreted else 2
    (q, k, v), options = backend.packed(Packing([30, 0, 130], [70, 9, 150], heads, 1, spare=3))
    pattern, mask = fine_pattern(backend, source, (3, 1), 140, 150)
    options |= {"max_seqlen_q": 140, "max_seqlen_k": 150, "window": (100, 40), "softcap": 20.0}
    options |= {"bias": backend.randn(heads, 140, 150), "key_range": (backend.ints([5, 0, 1]), None)}
    check(q, k, v, sparsity=pattern, sinks=backend.randn(heads), dropout_p=0.2, **options)
    probs = attnkit.attention_probs(q, k, sparsity=pattern, **options)[2, :, :130]
    want = attnkit.reference.attention(q, k, v, mask=mask, **options)[0][30:160]
    assert_near("probs @ v", (probs @ v[79:229, 0].float()).transpose(0, 1), want, 1e-2)


@pytest.mark.parametrize("kind", ["bool", "unaligned", "float"])
def test_the_pass_over_a_mask(backend, kind, monkeypatch):
    if backend.name == "cpu":
        pytest.skip("the CPU looks at each tile of a mask as it comes to it")
    from attnkit.backends.side_kernels import mask_tiles

    monkeypatch.setattr(mask_tiles, "FEWEST_SCORES", 0)
    monkeypatch.setattr(mask_tiles, "FEWEST_SHARERS", 0)
    monkeypatch.setattr(plan_cache, "_classes", {})
    keys = 263 if kind == "unaligned" else 272
    mask = random_mask(backend, (), 140, keys)
    mask[:128, :128], mask[:, 128:256], mask[128:, :128] = True, False, backend.coins(12, 128)
    if kind == "float":
        mask = backend.randn(140, keys).masked_fill(~mask, -torch.inf)
    q, k, v = backend.qkv((1, 140, keys, 1, 1))
    dout = random_dout(q, v)
    exact = {"q": q.double(), "k": k.double(), "v": v.double()}
    want = differentiate(lambda **x: attnkit.reference.attention(**x, mask=mask), exact, dout)
    v[:, 128:256] = torch.nan  # Only a kernel that skips these blocks is spared.
    for name, x in run(q, k, v, dout, mask=mask).items():
        assert_within(name, x, want[name], 2e-3)


def test_other_lengths_are_refused(backend):
    q, k, v = backend.qkv((1, 20, 30, 1, 1))
    pattern = Pattern.from_function(lambda b, h, i, j: j <= i, 20, 31, device=q.device)
    with pytest.raises(ValueError, match="built for 20 queries and 31 keys; expected this call's 20 and 30"):
        attnkit.attention(q, k, v, sparsity=pattern)
