"""An accurate dq, where keys and values share an offset."""

from functools import partial

import pytest
import torch
from support.compare import UNIT, assert_within, differentiate, random_dout, run
from support.offsets import assert_dq_beats_eager, clusters
from support.shapes import Shape

import attnkit
from attnkit import reference
from attnkit.sparse import Pattern


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("extra", ["plain", "deterministic", "sinks and dlse"])
def test_dq_when_keys_and_values_share_an_offset(backend, dim, extra):
    """Uncentred, dq is about 8% off in bf16 and 1% in fp16."""
    if backend.interpreted and dim > 64:
        pytest.skip("only Hopper has other kernels for wide heads")
    q, k, v, dout = backend.randn(4, 1, 150, 2, dim, dtype=torch.bfloat16)
    k, v = (x + 8 * backend.randn(dim).sign().to(x.dtype) for x in (k, v))
    if dim == 192:  # DeepSeek's heads have tiles of their own.
        v, dout = v[..., :128], dout[..., :128]
    options, dlse = {"causal": True}, None
    if extra == "sinks and dlse":
        options["sinks"], dlse = (
            backend.randn(2, dtype=torch.float32) - 30,
            backend.randn(1, 2, 150, dtype=torch.float32),
        )
    want = differentiate(lambda q: reference.attention(q, k, v, **options), {"q": q.double()}, dout, dlse)
    got = run(q, k, v, dout, dlse, deterministic=extra == "deterministic", **options)
    assert_within("dq", got["dq"], want["dq"], 2 * UNIT[q.dtype])


@pytest.mark.parametrize(("keys", "period"), [(96, 3), (128, 2), (256, 4)])
def test_dq_under_a_mask_with_a_period(backend, keys, period):
    """At one phase or another, it hides every one of 32 evenly spaced keys."""
    q, dout = backend.randn(2, 1, 16, 1, 64, dtype=torch.bfloat16)
    k, v = backend.randn(2, 1, keys, 1, 64, dtype=torch.bfloat16) + 8
    for phase in range(period):
        mask = torch.arange(keys, device=q.device) % period == phase
        want = differentiate(partial(reference.attention, k=k, v=v, mask=mask), {"q": q.double()}, dout)
        assert_within("dq", run(q, k, v, dout, mask=mask)["dq"], want["dq"], 12 * UNIT[q.dtype], f"phase {phase}")


@pytest.mark.parametrize("hidden", [0, 3e3])
def test_hidden_keys_that_lack_the_offset(backend, hidden):
    """The head then has no centre."""
    q, k, v = backend.randn(3, 1, 150, 2, 64, dtype=torch.bfloat16)
    k, v, mask = k + 8, v + 8, torch.arange(150, device=q.device) % 3 == 0
    k[:, ~mask] = hidden
    assert_dq_beats_eager(q, k, v, mask=mask, causal=True)


def test_each_sequence_and_head_has_its_own_centre(backend):
    """The second key head has none. What lies outside a sequence's range of keys has no say."""
    q, dout = backend.randn(2, 2, 70, 6, 40, dtype=torch.bfloat16)
    k, v = backend.randn(2, 2, 150, 3, 40, dtype=torch.bfloat16)
    k[:, :, ::2] += 30 * backend.randn(2, 1, 2, 40).sign().to(k.dtype)
    k[0, :20], k[1, 140:] = 0, 0
    key_range = (backend.ints([20, 0]), backend.ints([150, 140]))
    want = differentiate(partial(reference.attention, k=k, v=v, key_range=key_range), {"q": q.double()}, dout)
    assert_within("dq", run(q, k, v, dout, key_range=key_range)["dq"], want["dq"], UNIT[q.dtype])


@pytest.mark.parametrize("plain", [slice(0, 1), slice(0, 3), slice(597, 600), slice(0, 344)], ids=str)
def test_a_centre_does_not_harm_the_rows_that_attend_to_other_keys(backend, plain):
    """All queries shun the keys that have the offset. The sample may miss the others."""
    q, k, v = (backend.randn(1, length, 1, 64, dtype=torch.bfloat16) for length in (40, 600, 600))
    shunned = torch.ones(600, 1, 1, device=q.device).to(k.dtype)
    shunned[plain], shunned[300:302] = 0, 0
    assert_dq_beats_eager(q - 0.5, k + 30 * shunned, v + 8)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize(("of_keys", "of_values"), [(0.3, 8), (1, 8), (1, 2)])
def test_dq_when_the_keys_offset_is_within_their_spread(backend, dim, of_keys, of_values):
    if backend.interpreted and dim > 64:
        pytest.skip("only Hopper has other kernels for wide heads")
    q, k, v = (backend.randn(1, length, 2, dim, dtype=torch.bfloat16) for length in (64, 512, 512))
    k, v = (x + size * backend.randn(dim).sign().to(x.dtype) for x, size in ((k, of_keys), (v, of_values)))
    dout = random_dout(q, v)
    want, eager = (
        differentiate(lambda q: reference.attention(q, k, v, dtype=q.dtype), {"q": x}, dout)["dq"]
        for x in (q.double(), q)
    )
    assert (run(q, k, v, dout)["dq"] - want).norm() < 3 * (eager - want).norm() + UNIT[q.dtype] * want.norm()


@pytest.mark.parametrize("term", ["softcap", "score_mod"])
def test_dq_behind_a_term_that_weighs_each_score(backend, term):
    """With delta from the rounded output, dq is ten times as far off as eager's."""
    q, k, v, dout = backend.randn(4, 1, 150, 2, 64)
    k, v = (x + 20 * backend.randn(64).sign() for x in (k, v))
    options = {"softcap": 200.0} if term == "softcap" else {"score_mod": lambda s, b, h, i, j: s * 1.1}
    want = differentiate(lambda q: reference.attention(q, k, v, causal=True, **options), {"q": q.double()}, dout)
    got = run(q, k, v, dout, causal=True, **options)["dq"]
    assert (got - want["dq"]).norm() < 0.015 * want["dq"].norm()


@pytest.mark.parametrize("keys", [2, 8, 40])
def test_a_huge_key_does_not_reach_the_rows_that_cannot_see_it(backend, keys):
    """It must not pass for an offset that the keys share."""
    q, k, v = backend.qkv(Shape(1, 64, keys, 1, 1), torch.bfloat16)
    q[..., 0], k[..., 0] = 16, 0
    k[:, 1, :, 0] = 1000
    mask = torch.ones(64, keys, dtype=torch.bool, device=backend.device)
    mask[::2, 1] = False
    dq = run(q, k, v, random_dout(q, v), mask=mask)["dq"]
    assert not dq[:, ::2, :, 0].any()


def assert_as_good_as_masked(q, k, v, seen, way, label):
    """Beside the other ways of hiding keys, the reference takes its softmax in fp32."""
    options = hiding(way, seen, q.shape[1])
    same = options if "softcap" in options or "causal" in options else {"mask": seen}
    assert_dq_beats_eager(q, k, v, attend=partial(attnkit.attention, k=k, v=v, **options), label=label, **same)


def hiding(way, seen, queries):
    """The options that leave only the keys `seen`."""
    listed = seen.nonzero()[:, 0]
    one, count = listed.new_ones(1, 1, 1), listed.new_full((1, 1, 1), len(listed))

    def rule(b, h, i, j):
        return seen[j]

    return {
        "padding": lambda: {"mask": seen},
        "causal padding": lambda: {"mask": seen, "causal": True},
        "mask": lambda: {"mask": seen.repeat(queries, 1)},
        "finite mask": lambda: {"mask": torch.where(seen, 0.0, -1e4)},
        "bias": lambda: {"bias": torch.where(seen, 0.0, -torch.inf)},
        "pattern": lambda: {"sparsity": Pattern.from_function(rule, queries, len(seen), device=seen.device)},
        "softcap": lambda: {"mask": seen, "softcap": 2000.0},
        "lists": lambda: {"sparsity": Pattern.from_lists(0 * one, one[..., None], count, listed[None, None, None])},
        "indices": lambda: {"sparsity": Pattern.from_indices(listed.expand(1, 1, queries, -1))},
    }[way]()


def mostly_hidden(backend, dim):
    """(label, k, v, seen): 12 of 1,500 keys have an offset, and the others none or a huge one of their own."""
    at = torch.arange(1500, device=backend.device)
    for label, seen, size in (("a run", (at >= 52) & (at < 64), 0), ("scattered", at % 125 == 7, 3e3)):
        k, v = backend.randn(2, 1, len(at), 1, dim, dtype=torch.bfloat16)
        yield label, *(x + torch.where(seen, 8, size)[:, None, None].to(x.dtype) for x in (k, v)), seen


@pytest.mark.parametrize(
    ("way", "dim"),
    [(way, 64) for way in ("padding", "causal padding", "mask", "finite mask", "bias", "pattern", "softcap")]
    + [("padding", 128), ("padding", 256)],
)
def test_dq_when_nearly_all_keys_are_hidden(backend, way, dim):
    if backend.interpreted and dim > 64:
        pytest.skip("only Hopper has other kernels for wide heads")
    for label, k, v, seen in mostly_hidden(backend, dim):
        q = backend.randn(1, 16, 1, dim, dtype=k.dtype)
        assert_as_good_as_masked(q, k, v, seen, way, label)


@pytest.mark.parametrize("way", ["lists", "indices"])
def test_dq_when_few_keys_are_listed(general_backend, way):
    for label, k, v, seen in mostly_hidden(general_backend, 64):
        q = general_backend.randn(1, 16, 1, 64, dtype=k.dtype)
        assert_as_good_as_masked(q, k, v, seen, way, label)


@pytest.mark.gpu
def test_dq_when_few_latent_keys_are_listed(gpu_backend):
    for label, k, _, seen in mostly_hidden(gpu_backend, 576):
        q = gpu_backend.randn(1, 5, 64, 576, dtype=k.dtype)
        assert_as_good_as_masked(q, k, k[..., :512], seen, "indices", label)


def centred_under_indices(backend, dim, heads):
    q, k = backend.randn(1, 5, heads, dim, dtype=torch.bfloat16), clusters(backend, 1, 200, dim, 30)
    v = k[..., :512] if dim > 512 else backend.randn(*k.shape, dtype=k.dtype)
    pattern = Pattern.from_indices(torch.arange(0, 200, 3, device=q.device).expand(1, 1, 5, -1))
    dout = random_dout(q, v)
    want = differentiate(partial(reference.attention, k=k, v=v, sparsity=pattern), {"q": q.double()}, dout)
    assert_within("dq", run(q, k, v, dout, sparsity=pattern)["dq"], want["dq"], 4 * UNIT[q.dtype])


def test_keys_that_indices_list_are_centred(general_backend):
    centred_under_indices(general_backend, 64, 1)


@pytest.mark.gpu
def test_latent_keys_are_centred(gpu_backend):
    centred_under_indices(gpu_backend, 576, 64)
