"""PyTorch sees every call: under its modes, tracers and transforms, and with tensors that are not plain.

Each operator is held to its own direct result, which the other tests hold to the reference.
"""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support.compare import assert_same
from support.shapes import Shape
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import sparse
from attnkit.nn.linear_branch import add_linear_branch

# Each maker gives a function, and its inputs at a length n.


def attention(backend, n=20):
    def call(q, k, v, bias, sinks):
        return attnkit.attention(q, k, v, bias=bias, sinks=sinks, causal=True)

    return call, [*backend.qkv(Shape(1, n, n, 2, 1)), backend.randn(2, n, n), backend.randn(2, dtype=torch.float32)]


def softmax(backend, n=20):
    return lambda x, bias: attnkit.softmax_dropout(x, bias=bias), [backend.randn(2, n, 24), backend.randn(n, 24)]


def linear(backend, n=20):
    def call(q, k, v, weight):
        return add_linear_branch(q, q, k, v, weight, weight[0], "softmax", None)

    return call, [*backend.randn(3, 1, 1, n, 16), backend.randn(16, 16, dtype=torch.float32)]


def kvcache(backend, n=20):
    def call(q, cache, new):
        return attnkit.attention_with_kvcache(
            q, cache.clone(), cache.clone(), k=new, v=new, cache_seqlens=5, causal=True
        )

    return call, [backend.randn(1, n // 10, 2, 64), backend.randn(1, n, 1, 64), backend.randn(1, n // 10, 1, 64)]


def probabilities(backend, n=20):
    return attnkit.attention_probs, backend.qkv(Shape(1, n, n, 2, 1))[:2]


def topk(backend, n=20):
    return lambda q, k: sparse.topk_blocks(q, k, 0.5, block_q=64).block_map.float(), backend.qkv(
        Shape(1, 7 * n, 7 * n, 1, 1)
    )[:2]


def similarity(backend, n=20):
    def call(q, k):
        return sparse.similarity_blocks(q, k, mass=0.5, min_similarity=-1.0, block_q=64).block_map.float()

    return call, backend.qkv(Shape(1, 7 * n, 7 * n, 1, 1))[:2]


def lines(backend, n=20):
    def call(q, k):
        return sparse.vertical_slash(q, k, columns=25, diagonals=2).lists[3].float()

    return call, backend.qkv(Shape(1, n, n, 1, 1))[:2]


LEARNED = (attention, softmax, linear)
ALL = (*LEARNED, kvcache, probabilities, topk, similarity, lines)


def each(makers):
    return pytest.mark.parametrize("make", makers, ids=lambda make: make.__name__)


def same(got, want):
    got, want = (dict(enumerate([x] if isinstance(x, torch.Tensor) else x)) for x in (got, want))
    assert_same(got, want)


def gradients(call, inputs, dout=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = call(*leaves)
    return torch.autograd.grad(out, leaves, weights_like(out) if dout is None else dout)


def weights_like(x):
    return torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype)


def negated_lazily(x):
    return torch._neg_view(-x)


@each(ALL)
def test_a_wrapper_or_a_lazy_flag_in_any_place(backend, make):
    call, inputs = make(backend)
    want = call(*inputs)
    for at, x in enumerate(inputs):
        wrap = negated_lazily if at % 2 else AsyncCollectiveTensor
        same(call(*inputs[:at], wrap(x), *inputs[at + 1 :]) + 0, want)


@each(LEARNED)
def test_an_output_gradient_that_is_not_plain(backend, make):
    call, inputs = make(backend)
    dout, want = weights_like(call(*inputs)), gradients(call, inputs)
    same(gradients(call, inputs, negated_lazily(dout)), want)
    same([x.b for x in gradients(call, inputs, TwoTensor(2 * dout, dout))], want)
    zeros = torch._efficientzerotensor(dout.shape, dtype=dout.dtype, device=dout.device)
    assert not any(x.any() for x in gradients(call, inputs, zeros))


def test_a_tensor_whose_storage_was_freed(backend):
    q, k, v = backend.qkv(Shape(1, 20, 20, 2, 1))
    attnkit.attention(q, k, v)
    v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="v has no memory"):
        attnkit.attention(q, k, v)


@each(ALL)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_record_the_call_and_not_its_lengths(backend, make):
    (call, inputs), (_, longer) = make(backend), make(backend, 30)
    want = call(*longer)
    same(make_fx(lambda x: call(*x), tracing_mode="symbolic")(inputs)(longer), want)
    same(make_fx(lambda x: call(*x))(make(backend, 30)[1])(longer), want)
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none.
        same(torch.jit.trace(lambda *x: call(*x), tuple(inputs), check_trace=False)(*longer), want)


@each(ALL)
def test_meta_tensors(backend, make):
    call, inputs = make(backend)
    got, want = call(*(x.to("meta") for x in inputs)), call(*inputs)
    assert (got.shape, got.dtype, got.device.type) == (want.shape, want.dtype, "meta")


@each(ALL)
def test_vmap_and_functionalize(backend, make):
    (call, first), (_, second) = make(backend), make(backend)
    want = [call(*first), call(*second)]
    same(torch.vmap(call)(*map(torch.stack, zip(first, second, strict=True))), torch.stack(want))
    same(torch.func.functionalize(call)(*first), want[0])


@each(LEARNED)
def test_func_grad_and_batched_output_gradients(backend, make):
    call, inputs = make(backend)
    want, every = gradients(call, inputs), tuple(range(len(inputs)))

    def loss(*x):
        out = call(*x)
        return (out.float() * weights_like(out)).sum()

    same(torch.func.grad(loss, every)(*inputs), want)
    same(torch.func.functionalize(torch.func.grad(loss, every))(*inputs), want)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = call(*leaves)
    douts = torch.stack([torch.ones_like(out), weights_like(out)])
    same([x[1] for x in torch.autograd.grad(out, leaves, douts, is_grads_batched=True)], want)
    same([x[1] for x in torch.vmap(torch.func.vjp(call, *inputs)[1])(douts)], want)


@each((kvcache, probabilities))
def test_a_tangent_is_never_dropped(backend, make):
    call, inputs = make(backend)
    for at, x in enumerate(inputs):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            call(*inputs[:at], forward_ad.make_dual(x, x), *inputs[at + 1 :])


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("saved", ["attnkit.attention.default", "aten.bmm.default"])
def test_selective_checkpointing(backend, saved):
    call, inputs = attention(backend)

    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if str(op) == saved else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(*x):
        return checkpoint(
            call, *x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
        )

    with Names() as names:
        got = gradients(layer, inputs)
    same(got, gradients(call, inputs))
    assert names.seen.count("attnkit.attention.default") == (1 if "attnkit" in saved else 2)


def test_a_checkpoint_that_is_watched_only_in_its_backward(backend):
    def call(q, k, v, bias, mask):
        return attnkit.attention(q, k, v, mask=mask.detach(), bias=bias) + 0 * mask.sum()

    inputs = [*backend.qkv(Shape(1, 20, 20, 2, 1)), *backend.randn(2, 20, 20)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = checkpoint(call, *leaves, use_reentrant=False)
    with Names():
        same(torch.autograd.grad(out, leaves, weights_like(out)), gradients(call, inputs))


def test_the_flop_counter(backend):
    q, k, v = (x.requires_grad_() for x in backend.qkv(Shape(2, 20, 30, 4, 2), value_dim=32))
    with FlopCounterMode(display=False) as counter:
        out = attnkit.attention(q, k, v)
        assert counter.get_total_flops() == 2 * (2 * 4 * 20 * 30) * (64 + 32)
        out.sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 4 * 20 * 30) * (4 * 64 + 3 * 32)
    with FlopCounterMode(display=False) as counter:
        attnkit.attention(k[0], k[0], k[0], layout="thd", cu_seqlens_q=backend.ints([0, 10, 25]))
    assert counter.get_total_flops() == 4 * 2 * (10 * 10 + 15 * 15) * 64


def test_autograd_hears_of_an_append(backend):
    q, k, v = backend.qkv(Shape(1, 1, 20, 1, 1))
    for watch in (torch.enable_grad, Names):
        out = attnkit.attention(q.clone().requires_grad_(), k, v)
        attnkit.attention_with_kvcache(q, k, v, cache_seqlens=3)
        out.sum().backward(retain_graph=True)
        with watch():
            attnkit.attention_with_kvcache(q, k, v, k=q, v=q, cache_seqlens=3)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_pattern_does_not_follow_its_map(backend):
    given, inputs = torch.eye(2, dtype=torch.bool, device=backend.device), backend.qkv(Shape(1, 70, 70, 1, 1))
    pattern = sparse.Pattern.from_block_map(given, 64, 64)

    def call(q, k, v):
        return attnkit.attention(q, k, v, bias=q[0, :, 0, :1] * k[0, :, 0, 0], sparsity=pattern)

    want = gradients(call, inputs)
    given[:], pattern.block_map[:] = True, True
    assert pattern.density() == 0.5
    same(gradients(call, inputs), want)


def test_use_backend_blocks_may_end_in_any_order():
    q = torch.randn(1, 4, 1, 8)
    first, second = attnkit.use_backend("triton"), attnkit.use_backend("hopper")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    with pytest.raises(ValueError, match="hopper"):
        attnkit.attention(q, q, q)
    second.__exit__(None, None, None)
    assert attnkit.explain(q, q, q).startswith("backend: cpu")
