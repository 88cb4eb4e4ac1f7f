"""Past the limit on logits a row is right or NaN, and up to it a row is right."""

import pytest
import torch

import attnkit


def tied(logit, dtype, keys=8, **options):
    """Row 0 has this logit at each key, and row 1 has 0. Returns what is 1 if right, by row, and dv over its value."""
    q, k, v = (torch.zeros(1, length, 1, 16, dtype=dtype) for length in (2, keys, keys))
    q[0, 0, 0, 0], k[..., 0], v[0, :3] = logit, 1, keys / 3
    out = attnkit.attention(q, k, v.requires_grad_(), scale=1.0, **options)
    (dv,) = torch.autograd.grad(out.sum(), v)
    probs = attnkit.attention_probs(q, k, scale=1.0, **options)
    return torch.stack([out[0, :, 0, 0], probs.sum(-1).flatten()]), dv.flatten() * keys / 2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "options", [{}, {"mask": torch.ones(2, 8, dtype=torch.bool)}, {"alibi_slopes": torch.zeros(1)}]
)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e6), (torch.float64, 5e14)])
def test_tied_scores(dtype, limit, options, sign):
    for factor in (1, 4, 400):
        rows, dv = tied(sign * factor * limit, dtype, **options)
        for x, may_be_nan in ((rows[:, 0], factor > 1), (rows[:, 1], False), (dv, factor > 1)):
            assert (((x - 1).abs() < 0.04) | (x.isnan() & may_be_nan)).all(), (factor, rows, dv)


def test_a_bias_keeps_tied_scores_right():
    for x in tied(4e8, torch.float32, bias=torch.zeros(2, 8)):
        torch.testing.assert_close(x, torch.ones_like(x))


def test_a_sink_may_have_any_size_unless_keys_tie_with_it():
    rows, _ = tied(4e8, torch.float32, sinks=torch.tensor([4e8]))
    assert rows[:, 0].isnan().all() and not rows[:, 1].any()
