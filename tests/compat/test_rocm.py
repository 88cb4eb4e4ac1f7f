import pytest
import torch
from compat.cases import DEVICE, assert_right, dense, gradients, packed, slopes, survivors

from attnkit.compat import rocm

UNPACKED = (None, None, None, None)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
def test_forward_and_backward(layout):
    qkv, edges, where = packed() if layout == "thd" else (dense(77, 50), UNPACKED, {"layout": layout})
    if layout == "bhsd":
        qkv = [x.transpose(1, 2).contiguous() for x in qkv]
    alibi = slopes() * torch.rand(3 if layout == "thd" else 2, 1, device=DEVICE)
    options = (0.2, alibi, True, layout, *edges, 0.0, None, None, True)
    out, dout, found = torch.empty_like(qkv[0]), torch.randn_like(qkv[0]), [torch.empty_like(x) for x in qkv]
    lse, signed = rocm.attention_forward(*qkv, out, *options)
    delta = rocm.attention_backward(dout, *qkv, out, lse, *found, *options)

    assert signed is None
    want_delta = (out.float() * dout.float()).sum(-1)
    torch.testing.assert_close(delta, want_delta.mT if layout == "bshd" else want_delta, atol=1e-3, rtol=1e-3)
    lse = lse.T if layout == "thd" else lse
    empty = lse[:, 30:60] if layout == "thd" else lse[..., :27]
    assert not empty.any()
    empty.fill_(-torch.inf)
    got = {"out": out, "lse": lse} | gradients(found)
    assert_right(got, *qkv, dout, scale=0.2, alibi_slopes=alibi, causal=True, **where)


def test_the_philox_state_alone_decides_the_mask():
    qkv = dense()
    out, dout, found = torch.empty_like(qkv[0]), torch.randn_like(qkv[0]), [torch.empty_like(x) for x in qkv]
    options = (0.2, None, True, "bshd", *UNPACKED, 0.25)

    def forward(seed, offset):
        return rocm.attention_forward(*qkv, out, *options, seed, offset, False)

    others = [forward(2**64 - 5, 8)[1], forward(11, 7)[1]]
    same = forward(torch.tensor(-5), torch.tensor([7], device=DEVICE))[1]
    lse, signed = forward(2**64 - 5, 7)
    assert torch.equal(signed, same) and not any(torch.equal(signed, other) for other in others)
    rocm.attention_backward(dout, *qkv, out, lse, *found, *options, 2**64 - 5, 7, False)
    reference = {"scale": 0.2, "causal": True, "dropout_p": 0.25, "keep": survivors(signed, 0.25)}
    assert_right({"out": out} | gradients(found), *qkv, dout, **reference)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"layout": "sbhd"}, "layout is 'sbhd'"),
        ({"dropout_p": 0.1}, "philox_seed is None"),
        ({"cu_seqlens_q": torch.tensor([0, 50])}, "cu_seqlens_q is given"),
        ({"out": torch.empty(3, 2, 50, 4, 64)}, "out has shape"),
    ],
)
def test_bad_input_is_named(change, named):
    q, k, v = dense()
    absent = "sm_scale alibi_slopes cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k philox_seed philox_offset"
    given = {"out": torch.empty_like(q), "causal": True, "layout": "bshd", "dropout_p": 0.0, "use_exp2": False}
    with pytest.raises(ValueError, match=named):
        rocm.attention_forward(q, k, v, **dict.fromkeys(absent.split()) | given | change)
