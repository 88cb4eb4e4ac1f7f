import torch
from compat.cases import DEVICE, assert_right, dense, gradients, ints, leaves, packed, slopes, survivors

from attnkit.compat import flag_gems
from attnkit.compat.flag_gems import ops


def test_device():
    assert flag_gems.device == DEVICE


def test_every_option_and_autograd():
    qkv = leaves(*dense())
    keywords = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": slopes()}
    out, lse, state, unused, probs = ops.flash_attention_forward(
        *qkv, None, None, 50, 77, 0.25, False, True, window_size_left=20, window_size_right=9, **keywords
    )
    assert (state.shape, state.dtype, unused.shape) == ((2,), torch.int64, ())
    assert (probs.shape, probs.dtype) == ((2, 4, 50, 77), torch.float32)
    torch.testing.assert_close(probs.abs().sum(-1), torch.ones_like(lse), atol=1e-2, rtol=0)
    dout = torch.randn_like(out)
    got = {"out": out.detach(), "lse": lse} | gradients(torch.autograd.grad(out, qkv, dout))
    assert_right(got, *qkv, dout, dropout_p=0.25, keep=survivors(probs, 0.25), window=(20, 9), **keywords)


def test_disable_splitkv_asks_for_one_part(calls):
    for disabled in (False, True):
        ops.flash_attention_forward(*dense(), None, None, 50, 77, 0.0, True, False, disable_splitkv=disabled)
    assert [options.num_splits for _, options in calls] == [None, 1]


def test_backward_replays_dropout():
    qkv = dense()
    shared = (None, None, 50, 77, 0.25, True)
    out, lse, state, unused, probs = ops.flash_attention_forward(*qkv, *shared, True, scale=0.2)
    dout = torch.randn_like(out)
    found = ops.flash_attention_backward(dout, *qkv, out, lse, *shared, state, unused, scale=0.2)
    options = {"dropout_p": 0.25, "keep": survivors(probs, 0.25), "causal": True, "scale": 0.2}
    assert_right({"out": out} | gradients(found), *qkv, dout, **options)


def test_packed_with_causal_given_as_a_window():
    qkv, edges, where = packed()
    out, lse, state, unused, probs = ops.flash_attention_forward(*qkv, *edges, 0.0, False, False, window_size_right=0)
    assert probs.numel() == 0
    dout = torch.randn_like(out)
    found = ops.flash_attention_backward(dout, *qkv, out, lse, *edges, 0.0, False, state, unused, window_size_right=0)
    assert_right({"out": out, "lse": lse} | gradients(found), *qkv, dout, causal=True, **where)


def test_used_keys_move_the_causal_anchor():
    q, k, v = dense()
    out, lse, *_ = ops.flash_attention_forward(q, k, v, None, None, 50, 77, 0.0, True, False, seqused_k=ints(60, 20))
    for b, used in ((slice(0, 1), 60), (slice(1, 2), 20)):
        assert_right({"out": out[b], "lse": lse[b]}, q[b], k[b, :used], v[b, :used], causal=True)
