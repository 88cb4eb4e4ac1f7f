import pytest
import torch
import torch.nn.functional as F
from compat.cases import DEVICE, ints, leaves, randn

from attnkit.compat import cuequivariance_torch as cue


def inputs():
    return *randn(3, 2, 3, 2, 12, 32), torch.randn(2, 1, 2, 12, 12, device=DEVICE)


def exact(q, k, v, bias, mask):
    scores = (q.double() @ k.double().mT * 0.3 + bias).masked_fill(~mask, -1e9)
    return scores.softmax(-1) @ v.double(), scores.logsumexp(-1), scores.amax(-1)


def assert_close(got, want):
    torch.testing.assert_close([x.double() for x in got], [x.double() for x in want], atol=0.04, rtol=0.02)


def test_attention_with_a_mask_and_the_auxiliary_results(monkeypatch):
    monkeypatch.setattr(cue, "SCORES_AT_ONCE", 1200)  # two rows, and then one
    given, mask = leaves(*inputs()), randn(2, 3, 1, 1, 12) > 0
    mask[0, 1] = False
    got, want = cue.triangle_attention(*given, mask.float(), 0.3, True), exact(*given, mask)
    assert_close(got, want)
    assert got[1].dtype == got[2].dtype == torch.float32
    assert_close(*(torch.autograd.grad(x[0].sin().sum(), given) for x in (got, want)))


def test_four_axes_give_five():
    given, mask = inputs(), randn(2, 3, 1, 1, 12) > 0
    got = cue.triangle_attention(*(x[1] for x in given), mask=mask[1], scale=0.3)
    assert_close([got], [exact(*given, mask)[0][1:]])


def test_lengths_are_clamped_and_none_gives_zeros():
    given, lengths = inputs(), ints(5, 0, 12, 99, 1, 7).view(2, 3, 1, 1, 1)
    mask = torch.arange(12, device=DEVICE) < lengths
    want = exact(*given, mask)
    for x in want:
        x[0, 1] = 0
    assert_close(cue.triangle_attention(*given, scale=0.3, return_aux=True, kv_lengths=lengths), want)
    assert torch.equal(cue.mask_to_kv_lengths(mask), lengths.clamp(max=12))
    with pytest.raises(ValueError, match="padding on the right"):
        cue.mask_to_kv_lengths(mask.flip(-1))
    with pytest.raises(ValueError, match="mask is given with kv_lengths"):
        cue.triangle_attention(*given, mask, kv_lengths=lengths)


@pytest.mark.parametrize(("direction", "rule"), [("outgoing", "ikc,jkc->ijc"), ("incoming", "kic,kjc->ijc")])
def test_the_multiplicative_update(direction, rule):
    shapes = {"norm_in": (6,), "p_in": (8, 6), "g_in": (8, 6), "norm_out": (4,), "p_out": (6, 4), "g_out": (6, 6)}
    layers = {name: (torch.randn(shape).double(), torch.randn(shape[0]).double()) for name, shape in shapes.items()}
    x, mask = torch.randn(5, 5, 6).double(), torch.rand(5, 5) > 0.3
    z = F.layer_norm(x, (6,), *layers["norm_in"], 0.1)
    edges = F.linear(z, *layers["p_in"]) * F.linear(z, *layers["g_in"]).sigmoid() * mask[..., None]
    update = F.layer_norm(torch.einsum(rule, edges[..., :4], edges[..., 4:]), (4,), *layers["norm_out"], 0.1)
    want = F.linear(update, *layers["p_out"]) * F.linear(z, *layers["g_out"]).sigmoid()
    weights = {f"{name}_{part}": layers[name][at] for name in layers for at, part in enumerate(("weight", "bias"))}
    torch.testing.assert_close(cue.triangle_multiplicative_update(x, direction, mask, **weights, eps=0.1), want)
    with pytest.raises(TypeError, match="p_in_weight"):
        cue.triangle_multiplicative_update(x, direction)
