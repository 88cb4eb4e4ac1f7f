"""The autograd layer: gradcheck in fp64 on the CPU, autocast, and what a graph may do with the results."""

import pytest
import torch
from support.backends import CPU
from support.compare import assert_same, check, random_dout, run
from support.shapes import MEDIUM, TINY, Packing, Shape
from torch import float64

import attnkit

SHAPE = Shape(2, 3, 4, 2, 1)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": -0.7},
    "window": {"window": (1, 1), "q_offset": torch.tensor([-3, 2])},
    "key_range": {"key_range": (torch.tensor([1, 2]), torch.tensor([4, 2]))},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.1])},
    "mask": {"mask": torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], dtype=torch.bool)},
    "dropout": {"dropout_p": 0.25, "rng_state": torch.tensor([1, 0])},
}


def gradcheck(inputs, **options):
    def function(*leaves):
        out, lse = attnkit.attention(**dict(zip(inputs, leaves, strict=True)), **options, return_lse=True)
        return out, lse.masked_fill(lse.isneginf(), 0)  # finite differences of -inf are NaN

    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs.values()])


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_gradcheck(options):
    gradcheck(dict(zip("qkv", CPU.qkv(SHAPE, float64, 3, 2), strict=True)), **options)


def test_gradcheck_of_bias_and_sinks_in_a_packed_batch():
    packing = Packing((2, 0, 3), (4, 1, 2), 2, 1, spare=1)
    (q, k, v), options = CPU.packed(packing, float64, 3, 2)
    terms = {"bias": CPU.randn(2, 3, 4, dtype=float64), "sinks": CPU.randn(2, dtype=float64)}
    gradcheck({"q": q, "k": k, "v": v} | terms, causal=True, softcap=2.0, **options, **packing.max_seqlens)


def test_fp64_is_computed_in_fp64():
    bias, sinks = CPU.randn(MEDIUM.queries, MEDIUM.keys, dtype=float64), CPU.randn(MEDIUM.heads, dtype=float64)
    check(*CPU.qkv(MEDIUM, float64, 24), lse_gradient=True)
    check(*CPU.qkv(MEDIUM, float64, 24), causal=True, bias=bias, sinks=sinks, softcap=7.0, dropout_p=0.25)


def test_a_loss_on_the_lse_alone(backend):
    q, k, v = (x.requires_grad_() for x in backend.qkv(TINY))
    lse = attnkit.attention(q, k, v, return_lse=True)[1]
    lse.sum().backward()  # hands over a gradient whose strides are all 0
    want = run(q, k, v, torch.zeros_like(q), torch.ones_like(lse))
    assert_same({"dq": q.grad, "dk": k.grad}, {"dq": want["dq"], "dk": want["dk"]})


def test_two_backwards_through_one_graph(backend):
    inputs = [x.requires_grad_() for x in backend.qkv(TINY)]
    out = attnkit.attention(*inputs)
    dout = torch.randn_like(out)
    first, second = (dict(enumerate(torch.autograd.grad(out, inputs, dout, retain_graph=True))) for _ in range(2))
    assert_same(second, first)


def test_an_input_changed_before_the_backward_is_noticed(backend):
    q, k, v = backend.qkv(TINY)
    out = attnkit.attention(q.requires_grad_(), k, v)
    k.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_autocast(backend):
    q, k, v = backend.qkv(TINY)
    dout = random_dout(q, v)
    want = run(q, k, v, dout)
    with torch.autocast(backend.device, torch.float16):
        got = run(q.float(), k.float(), v, dout)
    assert {name: x.dtype for name, x in got.items() if x.dtype == torch.float16}.keys() == {"out", "dv"}
    assert_same(got, want)


def test_inference_mode(backend):
    inputs = backend.qkv(TINY._replace(queries=23))
    with torch.inference_mode():
        out = attnkit.attention(*inputs)
    # Nothing made under inference mode may be kept for a later call that records a graph.
    assert torch.equal(out, check(*inputs)["out"])
