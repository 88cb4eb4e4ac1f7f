import pytest
import torch
import torch.nn.functional as F
from compat.cases import DEVICE, assert_trains, dense, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnkit.compat.sdpa import scaled_dot_product_attention as ours


def assert_as_pytorch(*tensors, **options):
    """Shapes are settled on the host, so these compare in fp64 on the CPU, where nothing hides in the rounding."""
    tensors = [x if x.dtype == torch.bool else x.double().requires_grad_() for x in tensors]
    with sdpa_kernel(SDPBackend.MATH):
        want = F.scaled_dot_product_attention(*tensors, **options)
    got, dout, floats = ours(*tensors, **options), torch.randn_like(want), [x for x in tensors if x.requires_grad]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, floats, dout), torch.autograd.grad(want, floats, dout))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k", "v", "gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((3,), (), (1,), False),
        ((), (3,), (3,), False),
        ((), (), (2, 3), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1), (2, 4), (1, 4), False),
        ((1, 4), (3, 4), (4,), False),
        ((2, 1, 4), (3, 1), (1, 3, 4), False),
        ((0, 4), (1, 4), (1, 4), False),
        ((2, 4), (2, 2), (2, 2), True),
        ((6,), (2,), (2,), True),
        ((2, 12), (1, 2), (2, 3), True),
        ((2, 4), (2, 1), (2, 2), True),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(q, k, v, gqa, causal):
    qkv = torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 3)
    assert_as_pytorch(*qkv, is_causal=causal, enable_gqa=gqa, scale=0.7)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(
    ("lead", "mask"),
    [
        ((), (5, 7)),
        ((3,), (7,)),
        ((3,), (3, 1, 7)),
        ((2, 3), (5, 7)),
        ((2, 3), (3, 5, 1)),
        ((2, 2, 3), (2, 1, 1, 1, 7)),
    ],
    ids=str,
)
def test_masks_broadcast(lead, mask, boolean):
    mask = torch.randn(mask)
    qkv = torch.randn(*lead, 5, 8), torch.randn(*lead, 7, 8), torch.randn(*lead, 7, 8)
    assert_as_pytorch(*qkv, mask > 0 if boolean else mask)


def heads_first(queries=50, keys=77):
    return [x.transpose(1, 2) for x in dense(queries, keys)]


@pytest.mark.parametrize("lengths", [(50, 77), (77, 50)])
def test_causal_is_anchored_top_left(lengths):
    options = {"layout": "bhsd", "causal": True, "q_offset": 0}
    assert_trains(lambda *x: ours(*x, is_causal=True, enable_gqa=True), *heads_first(*lengths), **options)


def test_a_bool_mask_with_an_empty_row_combines_with_causal():
    mask = randn(2, 1, 50, 77) > 0
    mask[:, :, 3] = False
    options = {"layout": "bhsd", "causal": True, "q_offset": 0, "mask": mask}
    assert_trains(lambda *x: ours(*x, mask, 0.0, True, enable_gqa=True), *heads_first(), **options)


def test_a_float_mask_gets_its_gradient():
    assert_trains(lambda *x: ours(*x, enable_gqa=True), *heads_first(), layout="bhsd", bias=randn(4, 50, 77))


def test_a_constant_float_mask_with_a_row_of_minus_infinity():
    q, k, v, mask = (torch.randn(shape).double() for shape in ((2, 5, 8), (2, 7, 8), (2, 7, 8), (5, 7)))
    mask[2] = -torch.inf
    got = ours(q, k, v, mask, scale=torch.tensor(0.5))
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, k, v, mask, scale=0.5))
    assert not got[:, 2].any()


def test_causal_bias_objects():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    qkv, options = heads_first(), {"layout": "bhsd", "causal": True}
    assert_trains(lambda *x: ours(*x, causal_lower_right(50, 77), enable_gqa=True), *qkv, **options)
    assert_trains(lambda *x: ours(*x, causal_upper_left(50, 77), enable_gqa=True), *qkv, q_offset=0, **options)
    with pytest.raises(ValueError, match=r"attn_mask is a CausalBias for lengths \(50, 70\)"):
        ours(*qkv, causal_lower_right(50, 70), enable_gqa=True)


def test_dropout_scales_the_survivors():
    q, identity = torch.zeros(2, 4, 64, 64, device=DEVICE).bfloat16(), torch.eye(64, device=DEVICE).bfloat16()
    last_rows = ours(q, q, identity.expand_as(q).contiguous(), None, 0.5, True)[:, :, -1]
    assert last_rows.float().unique().tolist() == [0, 2 / 64]
    assert 0.4 < (last_rows == 0).float().mean() < 0.6


def test_the_output_is_laid_out_like_the_query():
    q, k, v = heads_first()
    assert ours(q, k, v, enable_gqa=True).transpose(1, 2).is_contiguous()
    assert ours(q.contiguous(), k, v, enable_gqa=True).is_contiguous()


@pytest.mark.parametrize(
    ("q", "k", "options", "named"),
    [
        ((2, 4, 5, 8), (2, 2, 7, 8), {}, "enable_gqa=True"),
        ((2, 4, 5, 8), (2, 3, 7, 8), {"enable_gqa": True}, "divide"),
        ((2, 4, 5, 8), (3, 4, 7, 8), {}, "batch dimensions that broadcast"),
        ((8,), (7, 8), {}, "query has shape"),
        ((1, 4, 5, 8), (1, 4, 7, 8), {"attn_mask": torch.zeros(2, 1, 5, 7)}, r"mask has shape \(2, 1, 5, 7\)"),
    ],
)
def test_bad_input_is_named(q, k, options, named):
    with pytest.raises(ValueError, match=named):
        ours(torch.randn(q), torch.randn(k), torch.randn(k), **options)
