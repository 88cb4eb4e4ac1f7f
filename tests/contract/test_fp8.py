"""precision="fp8", and e4m3 inputs with `descale`.

e4m3 keeps three bits, so the error rule does not apply. The measure is the error's norm over the exact result's, on
scores of deviation 1: rounding q and k costs about 4% there, v 2.5%, and the probabilities, on Hopper, 2.5% more.
"""

import pytest
import torch
from support.backends import CPU
from support.compare import assert_near, assert_same, assert_within, differentiate, random_dout, run
from support.patterns import map_pattern
from support.shapes import CROWDED, FEW_PACKINGS, FEW_SHAPES, LONG, MEDIUM, TINY, Shape
from support.strides import aligned_pitch
from torch import bfloat16, float16, float32

import attnkit
from attnkit import reference

E4M3 = torch.float8_e4m3fn
OUT, GRADIENT = 0.07, 0.12


def normal(backend, shape, dtype=bfloat16, dim=128):
    q, k, v = backend.qkv(shape, dtype, dim)
    return q / 2.5, k, v


def largest(backend):
    return backend.affordable([TINY, MEDIUM])[-1]


def assert_lse_close(got, want, label=""):
    """A score is off by about 0.04, and by several times that at worst."""
    __tracebackhide__ = True
    assert_near("lse", got, want, 0.3, label)
    assert (got - want)[want.isfinite()].abs().mean() < 0.04, label


def check_forward(q, k, v, limit=OUT, **options):
    __tracebackhide__ = True
    out, lse = attnkit.attention(q, k, v, precision="fp8", return_lse=True, **options)
    want, want_lse = reference.attention(q, k, v, **options)
    label = f"q {list(q.shape)}, k {list(k.shape)}, {list(options)}"
    assert (out.dtype, lse.dtype) == (q.dtype, float32)
    assert_within("out", out, want, limit, label)
    assert_lse_close(lse, want_lse, label)
    return out, want


def check_both_ways(q, k, v, **options):
    __tracebackhide__ = True
    check_forward(q, k, v, **options)
    dout = random_dout(q, v)
    got = run(q, k, v, dout, precision="fp8", **options)
    inputs = {name: x.double() for name, x in zip("qkv", (q, k, v), strict=True)}
    want = differentiate(lambda **x: reference.attention(**x, **options), inputs, dout)
    for name in ("dq", "dk", "dv"):
        assert got[name].dtype == q.dtype
        assert_within(name, got[name], want[name], GRADIENT, f"q {list(q.shape)}, k {list(k.shape)}")


@pytest.mark.parametrize(("dtype", "dim", "causal"), [(bfloat16, 128, False), (float16, 64, True)], ids=str)
def test_standard_normal_inputs(backend, dtype, dim, causal):
    for shape in backend.affordable([*FEW_SHAPES, Shape(1, 640, 129, 3, 1), LONG]):
        check_both_ways(*normal(backend, shape, dtype, dim), causal=causal)


@pytest.mark.parametrize("dim", [40, 256])
def test_other_head_sizes(backend, dim):
    check_forward(*normal(backend, largest(backend), dim=dim))


def test_it_rounds_and_repeats(backend):
    inputs = normal(backend, largest(backend))
    out, want = check_forward(*inputs)
    assert (out - want).norm() > 0.02 * want.norm(), "this is the error of 16 bits: nothing was quantised"
    assert torch.equal(out, check_forward(*inputs)[0])


def test_zero_and_constant_channels_rows_and_heads(backend):
    q, k, v = normal(backend, largest(backend))
    q[:, 3] = q[..., 0] = k[..., 1] = v[..., 2] = 0
    q[..., 4], k[..., 5], v[..., 6] = 1, 3, -7
    k[1], v[1, ..., 64:] = k[1, 0].clone(), 0  # equal keys, of which centring leaves nothing
    out = attnkit.attention(q, k, v, precision="fp8")
    want, _ = reference.attention(q, k, v)
    assert not out[..., 2].any() and not out[1, ..., 64:].any()
    assert_near("the constant channel", out[..., 6], want[..., 6], 0.03 * 7)
    assert_within("the other channels", out[..., 7:], want[..., 7:], OUT)


def test_a_large_offset_common_to_the_keys(backend):
    """Softmax ignores it, and it would take every bit of e4m3. The LSE and the gradients must still count it."""
    q, k, v = normal(backend, largest(backend), float16, 64)
    check_both_ways(q, k + 30 * torch.randn_like(k[:, :1]), v, causal=True)


def test_outliers(backend):
    """Each scale has to hold its largest value without flushing the others to zero."""
    q, k, v = normal(backend, largest(backend))
    v[..., 0] *= 1e6
    v[..., 1] *= 1e-6
    q[..., 7], k[..., 7] = q[..., 7] / 200, k[..., 7] * 200
    q[:, 5] *= 1e-5
    v = v.clamp(-6e4, 6e4) if v.dtype == float16 else v
    out, want = check_forward(q, k, v)
    for channels in (slice(0, 1), slice(2, None), *([slice(1, 2)] if v.dtype == bfloat16 else [])):
        assert_within(f"channels {channels}", out[..., channels], want[..., channels], 1.3 * OUT)

    q, k, v = normal(backend, largest(backend))
    q[:, 0] *= 1e4  # one huge query, which may pick another key than the exact one does
    out, want = attnkit.attention(q, k, v, precision="fp8"), reference.attention(q, k, v)[0]
    assert out.isfinite().all()
    assert_within("the other rows", out[:, 1:], want[:, 1:], OUT)


@pytest.mark.gpu
def test_128k_keys_with_a_positive_mean_in_v(gpu_backend):
    """A sum of like signs shows an accumulator that drops bits, and small probabilities that round to zero."""
    q, k, v = normal(gpu_backend, Shape(1, 256, 2**17, 2, 1))
    for sharpness in (1, 2):
        inputs = (sharpness * q, k, v + 2)
        out, want = attnkit.attention(*inputs, precision="fp8"), reference.attention(*inputs)[0]
        assert_within("out", out, want, 0.015, f"scores of deviation {sharpness}")
        assert (out - want).mean().abs() < 0.02


def test_nan_outside_the_key_range_reaches_no_scale(backend):
    for shape in backend.affordable([TINY, MEDIUM, CROWDED]):
        q, k, v = normal(backend, shape)
        end = backend.randint(shape.keys // 2, shape.keys, shape.batch)
        start = end // 3
        start[0] = end[0]  # no key at all, and so no mean
        j = torch.arange(shape.keys, device=backend.device)
        before, after = (x[..., None, None] for x in (j < start[:, None], j >= end[:, None]))
        k, v = (x.masked_fill(before, 6e4).masked_fill(after, torch.nan) for x in (k, v))
        check_both_ways(q, k, v, key_range=(start, end))


def test_packed_sequences_have_scales_of_their_own(backend):
    for packing in backend.affordable(FEW_PACKINGS):
        (q, k, v), options = backend.packed(packing, bfloat16, 128)
        q = q / 2.5
        for x in (q, k, v):
            x[-packing.spare :] = torch.nan
        check_both_ways(q, k, v, **options)
        # Ruin the longest sequence. The others must not notice.
        clean = attnkit.attention(q, k, v, precision="fp8", **options)
        b = packing.keys.index(max(packing.keys))
        rows, keys = (slice(*options[name][b : b + 2].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
        k[keys] = v[keys] = torch.nan
        out = attnkit.attention(q, k, v, precision="fp8", **options)
        out[rows] = clean[rows]
        assert_same({"out": out}, {"out": clean}, packing, exactly=True)


@pytest.mark.parametrize("block_k", [64, 128])
def test_a_block_map(backend, block_k):
    for shape in backend.affordable([Shape(1, 135, 150, 1, 1), MEDIUM, CROWDED]):
        pattern = map_pattern(backend, (shape.batch, shape.heads), shape.queries, shape.keys, 128, block_k)
        (check_both_ways if block_k == 64 else check_forward)(*normal(backend, shape), sparsity=pattern)


def test_score_terms_see_the_true_scores(backend):
    """A softcap and a sink, unlike the softmax, notice the mean that was taken out of k."""
    shape = largest(backend)
    q, k, v = normal(backend, shape, float16, 64)
    terms = {"softcap": 4.0, "sinks": 3 + backend.randn(shape.heads, dtype=float32)}
    terms |= {"alibi_slopes": backend.slopes(shape.heads), "window": (200, 9)}
    terms |= {"bias": aligned_pitch(backend.randn(1, shape.heads, shape.queries, shape.keys))}
    check_both_ways(q, k + torch.randn_like(k[:, :1]), v, **terms)


def test_e4m3_inputs(backend):
    """The inputs are exact here, so only the output and, on Hopper, the probabilities are rounded."""
    for shape in backend.affordable([*FEW_SHAPES, LONG]):
        inputs = [(32 * x).to(E4M3) for x in normal(backend, shape)]
        per_head = [(0.5 + torch.rand(shape.batch, x.shape[2], device=x.device)) / 32 for x in inputs]
        descales = [per_head]
        if shape == TINY:
            descales += [(1 / 1024, None, torch.tensor(0.25, device=backend.device)), None]
        for descale in descales:
            options = {"causal": True, "scale": 2**-13 if descale is None else None, "return_lse": True}
            out, lse = attnkit.attention(*inputs, descale=descale, **options)
            factors = [1 if s is None else s for s in descale or (1, 1, 1)]
            factors = [s[:, None, :, None] if descale is per_head else s for s in factors]
            real = (x.double() * s for x, s in zip(inputs, factors, strict=True))
            want, want_lse = reference.attention(*real, causal=True, scale=options["scale"])
            assert out.dtype == bfloat16
            assert_within("out", out, want, 0.035 if backend.name == "hopper" else 0.006, shape)
            assert_near("lse", lse, want_lse, 0.03 if backend.name == "hopper" else 2e-3, shape)


Q, K, V = CPU.qkv(TINY)
Q8, K8, V8 = (x.to(E4M3) for x in (Q, K, V))


@pytest.mark.parametrize(
    ("inputs", "options", "name"),
    [
        ((Q, K, V), {"precision": "fp4"}, "precision.*fp4"),
        ((Q, K, V), {"descale": (1.0, 1.0, 1.0)}, "descale"),
        ((Q8, K8, V8), {"descale": (1.0, 1.0)}, "descale"),
        ((Q8, K8, V8), {"descale": (None, torch.ones(2, 2), None)}, "descale"),
        ((Q8, K8, V8), {"descale": (None, None, "one")}, "descale"),
        ((Q8, K8, V), {}, "float8_e4m3fn"),
        (tuple(x.to(torch.float8_e5m2) for x in (Q, K, V)), {}, "e5m2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(inputs, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        attnkit.attention(*inputs, **options)


def test_e4m3_inputs_have_no_backward():
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=r"e4m3|forward"):
        attnkit.attention(Q8.clone().requires_grad_(), K8, V8).sum().backward()
