"""Bad input raises ValueError or TypeError, with a message that names the argument."""

import pytest
import torch
from torch import ones, tensor, zeros

import attnkit

Q, K = zeros(2, 5, 4, 8), zeros(2, 7, 2, 8)
DENSE = {"q": Q, "k": K, "v": K}
PACKED = {"q": Q[0], "k": K[0], "v": K[0], "layout": "thd"}
PACKED |= {"cu_seqlens_q": tensor([0, 2, 5]), "cu_seqlens_k": tensor([0, 3, 7])}
BACKWARD = DENSE | {"dout": Q, "out": Q, "lse": zeros(2, 4, 5)}


def cases(*rows):
    """Each row is the changes to a good call, then the patterns that the message must hold."""
    rows = [(row[0], row[1:]) for row in rows]
    return pytest.mark.parametrize(("changes", "patterns"), rows, ids=["+".join(changes) for changes, _ in rows])


def assert_refused(function, arguments, changes, patterns):
    function(**arguments)  # so that it is the change that is refused, and a cached plan cannot let it through
    with pytest.raises((ValueError, TypeError)) as caught:
        function(**arguments | changes)
    for pattern in patterns:
        caught.match(pattern)


@cases(
    ({"q": [1.0]}, r"\bq\b", "list"),
    ({"v": None}, r"\bv\b"),
    ({"q": Q[0, 0]}, r"\bq\b"),
    ({"k": K[0], "v": K[0]}, r"\bk\b"),
    ({"k": K[:1], "v": K[:1]}, r"\bk\b"),
    ({"k": zeros(2, 7, 2, 16)}, r"\bk\b", "16"),
    ({"v": K[:, :6]}, r"\bv\b", "6"),
    ({"v": K[:, :, :1]}, r"\bv\b"),
    ({"k": zeros(2, 7, 3, 8), "v": zeros(2, 7, 3, 8)}, "head", "3", "4"),
    ({"k": K.half()}, r"\bk\b", "float16"),
    ({"q": Q.long(), "k": K.long(), "v": K.long()}, "int64"),
    ({"v": K.to("meta")}, r"\bv\b", "meta"),
    ({"q": zeros(2, 5, 4, 577), "k": zeros(2, 7, 2, 577)}, "576", "577"),
    ({"v": zeros(2, 7, 2, 513)}, "512", "513"),
    ({"q": Q[..., :0], "k": K[..., :0]}, "head"),
    ({"layout": "sbhd"}, "layout", "sbhd", "bshd"),
    ({"scale": "big"}, "scale"),
    ({"scale": float("nan")}, "scale"),
    ({"scale": tensor(0.5, requires_grad=True)}, "scale"),
    ({"window": 3}, "window"),
    ({"window": (1, 2, 3)}, "window"),
    ({"window": (-2, 0)}, "window", "-2"),
    ({"window": (1.5, 0)}, "window"),
    ({"q_offset": 1.5}, "q_offset"),
    ({"q_offset": zeros(2)}, "q_offset", "float32"),
    ({"q_offset": tensor([1, 2, 3])}, "q_offset", "3"),
    ({"key_range": (tensor([0, 0]),)}, "key_range"),
    ({"key_range": (None, ones(2))}, "key_range", "float32"),
    ({"key_range": (tensor([0, 0, 0]), None)}, "key_range", "3"),
    ({"cu_seqlens_q": tensor([0, 5])}, "cu_seqlens_q", "thd"),
    ({"cu_seqlens_k": tensor([0, 7])}, "cu_seqlens_k", "thd"),
    ({"mask": ones(5, 6, dtype=torch.bool)}, "mask", "5, 6", "2, 4, 5, 7"),
    ({"mask": ones(3, 2, 4, 5, 7, dtype=torch.bool)}, "mask", "3, 2, 4, 5, 7"),
    ({"mask": ones(5, 7, dtype=torch.int64)}, "mask", "int64"),
    ({"mask": zeros(5, 7, requires_grad=True)}, "mask", "bias"),
    ({"mask": zeros(5, 7, device="meta")}, "mask", "meta"),
    ({"bias": zeros(2, 2, 5, 7)}, "bias", "2, 2, 5, 7", "2, 4, 5, 7"),
    ({"bias": ones(5, 7, dtype=torch.bool)}, "bias", "bool"),
    ({"alibi_slopes": ones(2)}, "alibi_slopes"),
    ({"alibi_slopes": ones(3, 4)}, "alibi_slopes"),
    ({"alibi_slopes": ones(4, requires_grad=True)}, "alibi_slopes"),
    ({"softcap": -1.0}, "softcap", "-1"),
    ({"softcap": float("nan")}, "softcap"),
    ({"sinks": ones(2)}, "sinks"),
    ({"sinks": tensor([1, 2, 3, 4])}, "sinks", "int64"),
    ({"dropout_p": -0.1}, "dropout_p", "-0.1"),
    ({"dropout_p": 1.5}, "dropout_p", "1.5"),
    ({"dropout_p": float("nan")}, "dropout_p"),
    ({"dropout_p": 0.1, "rng_state": tensor([1, 2, 3])}, "rng_state"),
    ({"dropout_p": 0.1, "rng_state": zeros(2)}, "rng_state", "int64"),
    ({"out_dtype": torch.int32}, "out_dtype"),
    ({"is_causal": True}, "is_causal"),
)
def test_dense(changes, patterns):
    assert_refused(attnkit.attention, DENSE, changes, patterns)


@cases(
    ({"cu_seqlens_q": None}, "cu_seqlens_q"),
    ({"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q"),
    ({"cu_seqlens_q": tensor([0.0, 2, 5])}, "cu_seqlens_q", "float32"),
    ({"cu_seqlens_q": tensor([[0, 2, 5]])}, "cu_seqlens_q"),
    ({"cu_seqlens_k": tensor([0, 7])}, "cu_seqlens_k"),
    ({"cu_seqlens_q": tensor([0, 4, 3])}, "cu_seqlens_q"),
    ({"cu_seqlens_q": tensor([-1, 2, 5])}, "cu_seqlens_q"),
    ({"cu_seqlens_k": tensor([0, 3, 8])}, "cu_seqlens_k"),
    (DENSE, "thd"),
    ({"max_seqlen_q": -1}, "max_seqlen_q"),
    ({"bias": zeros(3, 4)}, "max_seqlen"),
    ({"mask": ones(3, 4, dtype=torch.bool), "max_seqlen_q": 3}, "max_seqlen_k"),
    ({"bias": zeros(2, 4), "max_seqlen_q": 2, "max_seqlen_k": 4}, "max_seqlen_q"),
)
def test_packed(changes, patterns):
    assert_refused(attnkit.attention, PACKED, changes, patterns)


@cases(
    ({"dout": Q[:, :4]}, "dout"),
    ({"out": Q[..., :4]}, r"\bout\b"),
    ({"lse": zeros(2, 5, 4)}, "lse", "2, 5, 4", "2, 4, 5"),
    ({"lse": None}, "lse"),
    ({"lse": zeros(2, 4, 5, device="meta")}, "lse", "meta"),
    ({"dlse": zeros(2, 4)}, "dlse"),
    ({"dropout_p": 0.1}, "rng_state"),
)
def test_attention_backward(changes, patterns):
    assert_refused(attnkit.attention_backward, BACKWARD, changes, patterns)


def test_attention_probs():
    assert_refused(attnkit.attention_probs, {"q": Q, "k": K}, {"dropout_p": 0.1}, ["rng_state"])
    packed = {name: x for name, x in PACKED.items() if name != "v"} | {"max_seqlen_q": 3, "max_seqlen_k": 4}
    assert_refused(attnkit.attention_probs, packed, {"max_seqlen_k": None}, ["max_seqlen_k"])
