import inspect

import numpy as np
import pytest
import torch
from compat.cases import (
    DEVICE,
    assert_right,
    assert_trains,
    dense,
    gradients,
    ints,
    leaves,
    packed,
    randn,
    slopes,
    survivors,
)

import attnkit
from attnkit.compat import flash_attn
from attnkit.compat.flash_attn import bert_padding
from attnkit.compat.flash_attn import flash_attn_interface as interface

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
EDGES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SCORES = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
SAVED = "dout q k v out softmax_lse dq dk dv"
LISTS = "block_count block_offset column_count column_index"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {EDGES} {TAIL} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv {EDGES} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    ),
    "sparse_attn_func": f"q k v {LISTS} {TAIL.replace('window_size', '')}",
    "sparse_attn_varlen_func": f"q k v {LISTS} {EDGES} {TAIL.replace('window_size', '')}",
    "sparse_attn_with_sla": "q k v topk feature_map use_bf16 use_fp8",
    "_flash_attn_forward": f"q k v {SCORES} return_softmax",
    "_flash_attn_varlen_forward": f"q k v {EDGES} {SCORES} return_softmax block_table leftpad_k seqused_k zero_tensors",
    "_flash_attn_backward": f"{SAVED} {SCORES} deterministic rng_state",
    "_flash_attn_varlen_backward": f"{SAVED} {EDGES} {SCORES} deterministic rng_state zero_tensors",
}
TRAINING = [name for name in flash_attn.__all__ if name.startswith("flash_attn") and name.endswith("_func")]
EVERYTHING = {"dropout_p": 0.25, "scale": 0.2, "window": (20, 9), "softcap": 4.0}


@pytest.mark.parametrize("name", SIGNATURES)
def test_introspection_finds_upstreams_arguments_in_order(name):
    function = getattr(interface, name)
    assert inspect.isfunction(function)
    assert inspect.getfullargspec(function).args == SIGNATURES[name].split()


def training_case(name):
    """A function of (q, k, v, *tail), its inputs, and the reference's options for their layout."""
    function = getattr(flash_attn, name)
    (q, k, v), edges, where = packed() if "varlen" in name else (dense(), (), {})
    if "qkvpacked" in name:
        k, v, edges = randn(*q.shape), randn(*q.shape), edges[::2]
        where = where and where | {"cu_seqlens_k": edges[0]}
        return lambda q, k, v, *tail: function(torch.stack([q, k, v], -3), *edges, *tail), (q, k, v), where
    if "kvpacked" in name:
        return lambda q, k, v, *tail: function(q, torch.stack([k, v], -3), *edges, *tail), (q, k, v), where
    return lambda q, k, v, *tail: function(q, k, v, *edges, *tail), (q, k, v), where


@pytest.mark.parametrize("name", TRAINING)
def test_causal_is_anchored_bottom_right(name):
    function, qkv, where = training_case(name)
    assert_trains(lambda *x: function(*x, 0.0, None, True), *qkv, causal=True, **where)


@pytest.mark.parametrize("name", TRAINING)
def test_every_option_by_position(name):
    function, qkv, where = training_case(name)
    qkv = leaves(*qkv)
    out, lse, probs = function(*qkv, 0.25, 0.2, False, (20, 9), 4.0, slopes(), False, True)
    assert probs.dtype == out.dtype and not lse.requires_grad and not probs.requires_grad
    dout = torch.randn_like(out)
    got = {"out": out.detach(), "lse": lse} | gradients(torch.autograd.grad(out, qkv, dout))
    assert_right(got, *qkv, dout, keep=survivors(probs, 0.25), alibi_slopes=slopes(), **EVERYTHING, **where)


def test_probabilities_are_empty_without_dropout_and_an_empty_row_has_lse_minus_infinity():
    qkv = dense(77, 50)
    out, lse, probs = flash_attn.flash_attn_func(*qkv, causal=True, window_size=[-7, -1], return_attn_probs=True)
    assert probs.shape == (0,) and lse[..., :27].isneginf().all()
    assert_right({"out": out, "lse": lse}, *qkv, causal=True)


def test_asking_for_probabilities_does_not_change_the_dropout_mask():
    qkv, outs = dense(), []
    for asked in (False, True):
        torch.manual_seed(3)
        outs.append(flash_attn.flash_attn_func(*qkv, 0.25, causal=True, return_attn_probs=asked))
    assert torch.equal(outs[0], outs[1][0])


@pytest.mark.parametrize(("given", "passed_on"), [(True, True), (False, None)])
def test_stacked_inputs_arrive_as_views_and_deterministic_arrives_too(monkeypatch, given, passed_on):
    monkeypatch.setattr(interface, "attention", lambda *qkv, **options: (qkv, options))
    stacked = randn(2, 9, 3, 4, 64)
    qkv, options = flash_attn.flash_attn_qkvpacked_func(stacked, deterministic=given)
    assert [x.data_ptr() for x in qkv] == [stacked[:, :, i].data_ptr() for i in range(3)]
    assert options["deterministic"] is passed_on


@pytest.mark.parametrize("varlen", [False, True])
def test_private_backward_replays_the_private_forward(varlen):
    qkv, edges, where = packed() if varlen else (dense(), (), {})
    forward, backward = (getattr(interface, f"_flash_attn{'_varlen' * varlen}_{x}") for x in ("forward", "backward"))
    options = (*edges, 0.25, 0.2, False, 20, 9, 4.0, slopes())
    out, lse, probs, state = forward(*leaves(*qkv), *options, True)
    assert not out.requires_grad
    dout, found = torch.randn_like(out), [torch.empty_like(x) for x in qkv]
    delta = backward(dout, *qkv, out, lse, *found, *options, False, state)
    got = {"out": out, "lse": lse} | gradients(found)
    assert_right(got, *qkv, dout, keep=survivors(probs, 0.25), alibi_slopes=slopes(), **EVERYTHING, **where)
    torch.testing.assert_close(delta, (out.float() * dout.float()).sum(-1).mT, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="rng_state"):
        backward(dout, *qkv, out, lse, *found, *options, False)


@pytest.mark.parametrize(
    "window",
    [torch.tensor([20, -3]), np.array([20, -1]), (np.int64(20), np.int32(-2)), [torch.tensor(20), torch.tensor(-1)]],
    ids=repr,
)
def test_numbers_come_in_every_form_that_upstream_takes(window):
    qkv, learned = dense(), torch.nn.Parameter(slopes())
    want = flash_attn.flash_attn_func(*qkv, 0.0, 0.25, True, (20, -1), 0.0, slopes())
    assert torch.equal(flash_attn.flash_attn_func(*qkv, 0, torch.tensor(0.25), np.True_, window, -1.0, learned), want)
    cached = flash_attn.flash_attn_with_kvcache(*qkv, causal=True, window_size=window, softcap=-1.0)
    assert_right({"out": cached}, *qkv, causal=True, window=(20, None))


def test_the_extension_fills_the_buffers_that_it_is_given_and_makes_the_rest():
    (q, k, v), (cu_q, cu_k, *longest), where = packed()
    buffer, dq, options = torch.empty_like(q), torch.empty_like(q), (0.0, 0.2, False, True, 9, -1, 0.0)
    extension = interface.flash_attn_gpu
    out, lse, _, state = extension.varlen_fwd(q, k, v, buffer, cu_q, cu_k, *[None] * 4, *longest, *options, False, None)
    dout, edges = torch.randn_like(q), (cu_q, cu_k, None, *longest)
    found = extension.varlen_bwd(dout, q, k, v, out, lse, dq, None, None, *edges, *options, False, None, state)
    assert out is buffer and found[0] is dq
    assert_right({"out": out} | gradients(found[:3]), q, k, v, dout, scale=0.2, causal=True, window=(9, None), **where)
    with pytest.raises(ValueError, match="generator is given"):
        extension.fwd(*dense(), None, None, 0.1, None, False, -1, -1, 0.0, False, torch.Generator())


def test_rearrange_is_there_without_einops():
    x = randn(2, 3, 4, 5)
    assert torch.equal(bert_padding.rearrange(x, "b s ... -> (b s) ..."), x.flatten(0, 1))


def test_a_ring_of_private_calls_gives_the_whole_gradient():
    q, k, v = dense()
    options, shards = (0.0, 0.125, False, -1, -1, 0.0, None), (slice(0, 40), slice(40, None))
    parts = [interface._flash_attn_forward(q, k[:, part], v[:, part], *options, False) for part in shards]
    out, lse = attnkit.merge([part[0] for part in parts], [part[1] for part in parts])
    dout, dqs, dk, dv = torch.randn_like(q), q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for dq, part in zip(dqs, shards, strict=True):
        buffers = dq, dk[:, part], dv[:, part]
        interface._flash_attn_backward(dout, q, k[:, part], v[:, part], out, lse, *buffers, *options, False)
    assert_right({"out": out, "dq": dqs.sum(0), "dk": dk, "dv": dv}, q, k, v, dout)


@pytest.mark.parametrize("varlen", [False, True])
def test_buffers_that_a_ring_would_take_for_its_own_sums_are_refused(varlen):
    qkv, edges, _ = packed() if varlen else (dense(), (), None)
    forward = interface._flash_attn_varlen_forward if varlen else interface._flash_attn_forward
    backward = interface._flash_attn_varlen_backward if varlen else interface._flash_attn_backward
    options = (*edges, 0.0, None, False, -1, -1, 0.0, None, False)
    out, lse, _, _ = forward(*qkv, *options)
    with pytest.raises(TypeError, match=r"dq has dtype torch\.float32"):
        backward(out, *qkv, out, lse, *(x.float() for x in qkv), *options)


def test_filling_a_buffer_tells_a_graph_that_saved_it():
    q, k, v = dense()
    options = (0.0, None, False, -1, -1, 0.0, None, False)
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *options)
    dq = torch.ones_like(q)
    loss = (leaves(q)[0] * dq).sum()
    interface._flash_attn_backward(out, q, k, v, out, lse, dq, None, None, *options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_bad_buffer_leaves_the_others_unwritten():
    q, k, v = dense()
    options = (0.0, None, False, -1, -1, 0.0, None, False)
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *options)
    dq = torch.zeros_like(q)
    with pytest.raises(ValueError, match=r"dv has shape \(2, 2, 77, 2, 64\)"):
        interface._flash_attn_backward(out, q, k, v, out, lse, dq, None, torch.stack([v, v]), *options)
    assert not dq.any()


def test_used_keys_are_as_if_the_rest_had_been_cut_out():
    (q, k, v), edges, where = packed()
    leftpad, used = ints(3, 0, 10), ints(60, 5, 35)
    out, lse, _, _ = interface._flash_attn_varlen_forward(
        q, k, v, *edges, 0.0, None, True, leftpad_k=leftpad, seqused_k=used
    )
    k, v = (torch.cat([x[3:60], x[75:80], x[90:115]]) for x in (k, v))
    assert_right({"out": out, "lse": lse}, q, k, v, causal=True, **where | {"cu_seqlens_k": ints(0, 57, 62, 87)})


def test_what_cannot_be_honoured_is_named():
    (q, k, v), edges, _ = packed()
    with pytest.raises(ValueError, match="seqused_k has shape"):
        interface._flash_attn_varlen_forward(q, k, v, *edges, 0.0, None, True, seqused_k=ints(5))
    with pytest.raises(ValueError, match="cu_seqlens_q is None"):
        flash_attn.flash_attn_varlen_func(q, k, v, None, None, 70, 75)
    with pytest.raises(ValueError, match="expected 4 dimensions"):
        flash_attn.flash_attn_func(q, k, v)
    with pytest.raises(ValueError, match=r"qkv has shape .*expected \(B, S, 3, H, D\)"):
        flash_attn.flash_attn_qkvpacked_func(randn(2, 9, 2, 4, 64))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_unpad_and_pad(dtype):
    x = randn(3, 4, 2, 5).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0]], device=DEVICE).to(dtype)
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]], device=DEVICE).to(dtype)
    tokens, indices, edges, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), edges.tolist(), longest, used.tolist()) == ([1, 2, 3, 8, 10], [0, 3, 3, 5], 3, [2, 0, 2])
    assert (indices.dtype, edges.dtype, used.dtype, type(longest)) == (torch.int64, torch.int32, torch.int32, int)
    kept = ((mask + unused) != 0)[..., None, None]
    padded, dout = bert_padding.pad_input(tokens, indices, 3, 4), torch.randn_like(x)
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded, x, dout)[0], dout * kept)
    assert bert_padding.unpad_input(x, mask)[2].tolist() == [0, 2, 2, 4]


def test_unpad_concatenated_sequences():
    x, lengths = randn(2, 6, 5), torch.tensor([[2, 3, 0, 0, 0, 0], [6, 0, 0, 0, 0, 0]], device=DEVICE)
    tokens, _, edges, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert torch.equal(tokens, torch.cat([x[0, :5], x[1]])) and (edges.tolist(), longest) == ([0, 2, 5, 11], 6)
    with pytest.raises(ValueError, match="over 6 tokens"):
        bert_padding.unpad_input_for_concatenated_sequences(x, 2 * lengths)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(6, 2\)"):
        bert_padding.unpad_input(x, lengths.T)


def test_residual_gradients_add():
    x = torch.zeros(3, 2, device=DEVICE, requires_grad=True)
    picked, whole = bert_padding.index_first_axis_residual(x, ints(2, 0))
    (picked.sum() + 10 * whole.sum()).backward()
    assert x.grad[:, 0].tolist() == [11, 10, 11]
