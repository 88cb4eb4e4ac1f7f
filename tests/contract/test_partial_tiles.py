"""Patterns that keep parts of blocks: from functions, from ranges, and from the pass over a mask."""

import pytest
import torch
from support.compare import assert_near, assert_same, check, random_dout, run
from support.patterns import fine_pattern, random_mask
from support.shapes import Packing

import attnkit
from attnkit.runtime import plan_cache
from attnkit.sparse import Pattern

sources = pytest.mark.parametrize("source", ["function", "ranges"])


@sources
def test_a_pattern_is_its_mask(general_backend, source):
    backend = general_backend
    for shape, lead in backend.sample([((1, 270, 300, 2, 1), (1, 2)), ((2, 700, 1100, 4, 2), (2, 1))], 2):
        pattern, mask = fine_pattern(backend, source, lead, *shape[1:3])
        q, k, v = backend.qkv(shape)
        want = attnkit.reference.attention(q, k, v, mask=mask)
        assert all(map(torch.equal, attnkit.reference.attention(q, k, v, sparsity=pattern), want))
        check(q, k, v, sparsity=pattern)


@sources
def test_with_every_other_option(general_backend, source):
    backend = general_backend
    (q, k, v), options = backend.packed(Packing([140, 0, 30], [150, 9, 70], 2, 1, spare=3))
    pattern, mask = fine_pattern(backend, source, (3, 1), 140, 150)
    options |= {"max_seqlen_q": 140, "max_seqlen_k": 150, "window": (100, 40), "softcap": 20.0}
    options |= {"bias": backend.randn(2, 140, 150), "key_range": (backend.ints([5, 0, 1]), None)}
    check(q, k, v, sparsity=pattern, sinks=backend.randn(2), dropout_p=0.2, **options)
    got, want = (attnkit.attention_probs(q, k, **options, **x) for x in ({"sparsity": pattern}, {"mask": mask}))
    assert_near("probs", got, want, 1e-4)


@pytest.mark.parametrize("kind", ["bool", "unaligned", "float"])
def test_the_pass_over_a_mask(backend, kind, monkeypatch):
    if backend.name == "cpu":
        pytest.skip("the CPU looks at each tile of a mask as it comes to it")
    from attnkit.backends.side_kernels import mask_tiles

    monkeypatch.setattr(mask_tiles, "FEWEST_SCORES", 0)
    monkeypatch.setattr(mask_tiles, "FEWEST_SHARERS", 0)
    monkeypatch.setattr(plan_cache, "_classes", {})
    keys = 391 if kind == "unaligned" else 400
    mask = random_mask(backend, (), 200, keys)
    mask[:128, :128], mask[:, 128:256], mask[128:, :128] = True, False, backend.coins(72, 128)
    if kind == "float":
        mask = backend.randn(200, keys).masked_fill(~mask, -torch.inf)
    q, k, v = backend.qkv((1, 200, keys, 1, 1))
    dout = random_dout(q, v)
    want = check(q, k, v, dout=dout, mask=mask)
    v[:, 128:256] = torch.nan  # Only a kernel that skips these blocks is spared.
    got = run(q, k, v, dout, mask=mask)
    assert_same(got, want)


def test_other_lengths_are_refused(general_backend):
    q, k, v = general_backend.qkv((1, 20, 30, 1, 1))
    pattern = Pattern.from_function(lambda b, h, i, j: j <= i, 20, 31, device=q.device)
    with pytest.raises(ValueError, match="built for 20 queries and 31 keys; expected this call's 20 and 30"):
        attnkit.attention(q, k, v, sparsity=pattern)
