import pytest
import torch
from compat.cases import rotated
from support.backends import BACKENDS

import attnkit
from attnkit.compat.flash_attn.layers import rotary
from attnkit.compat.flash_attn.ops.triton.rotary import apply_rotary
from attnkit.ops.rotary import operators


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "hopper"], ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param


def tables(backend, positions=40, pairs=32):
    angles = 6 * torch.rand(positions, pairs, device=backend.device)
    return angles, (angles.cos(), angles.sin())


def assert_rounded(got, want):
    """The arithmetic is fp32, so the error is one rounding."""
    torch.testing.assert_close(got.double(), want, rtol=torch.finfo(got.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs", "dtype"), [(64, 32, torch.bfloat16), (59, 5, torch.float32)])
def test_values_and_both_derivatives(backend, size, pairs, dtype, interleaved):
    (angles, both), offsets = tables(backend, 40, pairs), backend.ints([0, 17])
    x = backend.randn(2, 3, 23, size, dtype=dtype).transpose(1, 2).requires_grad_()
    angles = angles[offsets[:, None] + torch.arange(23, device=backend.device)]
    out, dout = rotary.apply_rotary_emb(x, *both, interleaved, seqlen_offsets=offsets), torch.randn_like(x)
    assert_rounded(out, rotated(x, angles, interleaved))
    (dx,) = torch.autograd.grad(out, x, dout.requires_grad_(), create_graph=True)
    assert_rounded(dx, rotated(dout, -angles, interleaved))
    assert torch.equal(torch.autograd.grad(dx, dout, x.detach())[0], out)
    assert torch.equal(apply_rotary(dout, *both, offsets, interleaved=interleaved, conjugate=True), dx)


@pytest.mark.parametrize("each_its_own", [False, True])
def test_a_packed_batch_in_place(backend, each_its_own):
    (angles, both), lengths = tables(backend), [0, 9, 0, 0, 30, 1, 4]
    offsets = [3, 0, 99, 1, 10, 39, 5] if each_its_own else [2] * 7
    qkv, edges = backend.randn(50, 3, 2, 64), backend.ints([0, *lengths]).cumsum(0)
    places = [start + t for start, length in zip(offsets, lengths, strict=True) for t in range(length)]
    want, version = qkv.double(), qkv._version
    want[:44, 1] = rotated(qkv[:44, 1], angles[places])
    apply_rotary(qkv[:, 1], *both, backend.ints(offsets) if each_its_own else 2, edges, 30, inplace=True)
    assert_rounded(qkv, want)
    assert qkv._version > version


@pytest.mark.parametrize("source", ["result", "leaf", "one of several views"])
def test_in_place_under_autograd(backend, source):
    (angles, both), leaf = tables(backend), backend.randn(2, 9, 4, 64).requires_grad_()
    want, dout = rotated(leaf.detach(), angles[:9]), torch.randn_like(leaf)
    x, sibling = (
        (leaf.repeat(2, 1, 1, 1).chunk(2)) if "views" in source else (leaf if source == "leaf" else leaf * 1, leaf)
    )
    out = rotary.apply_rotary_emb(x, *both, inplace=True)
    assert_rounded(out, want), assert_rounded(x, want)
    loss = ((x if source == "result" else out) * dout).sum() + 0 * sibling.sum()
    assert_rounded(torch.autograd.grad(loss, leaf)[0], rotated(dout, -angles[:9]))


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("form", ["qkv", "strided qkv", "by head", "q and kv"])
def test_the_module_with_xpos(backend, form, tracked):
    module = rotary.RotaryEmbedding(64, 100.0, scale_base=50, device=backend.device)
    leaf = backend.randn(2, 9, 3, 2, 64, dtype=torch.float32).requires_grad_(tracked)
    at, shares = torch.arange(4, 13, device=backend.device)[:, None], torch.arange(32, device=backend.device) / 32
    decay = (((shares + 0.4) / 1.4) ** ((at - 6) / 50)).repeat(1, 2)[:, None]
    q, k = (rotated(leaf[:, :, n], at / 100**shares) * decay**power for n, power in ((0, 1), (1, -1)))
    want, qkv = torch.stack([q, k, leaf[:, :, 2]], 2).float(), leaf * 1
    if form == "strided qkv":
        qkv = qkv.transpose(2, 3).contiguous().transpose(2, 3)
    if form == "q and kv":
        module(qkv[:, :, 0], qkv[:, :, 1:], 4)
    else:
        module(qkv.flatten(2, 3) if form == "by head" else qkv, seqlen_offset=4, num_heads_q=2)
    torch.testing.assert_close(qkv, want, atol=1e-4, rtol=1e-4)
    if tracked:
        dout = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(x, leaf, dout) for x in (qkv, want)), atol=1e-4, rtol=1e-4)


def test_the_tables_of_a_module_cast_to_half_precision_keep_their_angles():
    module, qkv = rotary.RotaryEmbedding(16).bfloat16(), torch.randn(1, 2, 3, 1, 16)
    angles = torch.tensor([[3000.0], [3001.0]]) / 10000 ** (torch.arange(8) / 8)
    want = rotated(qkv[:, :, 0], angles).float()
    torch.testing.assert_close(module(qkv, seqlen_offset=3000)[:, :, 0], want, atol=2e-3, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_unfused_form(interleaved):
    x, angles = torch.randn(2, 5, 3, 12).double(), torch.rand(2, 5, 4).double()
    got = rotary.apply_rotary_emb_torch(x, angles.cos(), angles.sin(), interleaved)
    torch.testing.assert_close(got, rotated(x, angles, interleaved))


@pytest.mark.parametrize(
    ("edges", "offsets", "named", "spoilt"),
    [
        ([0, 4, 10], [38, 0], "positions", [2, 3]),
        ([0, 4, 10], [0, -1], "positions", [4]),
        ([0, 4, 10, 0], [0, 0, 0], "out of order", list(range(10))),
    ],
)
def test_values_out_of_range_are_reported(backend, edges, offsets, named, spoilt):
    x, both, outs = backend.randn(10, 2, 64), tables(backend)[1], []
    with pytest.raises(ValueError, match=named):
        outs.append(apply_rotary(x, *both, backend.ints(offsets), backend.ints(edges, torch.int64)).cpu())
        apply_rotary(x[None], *both)
    if backend.name != "cpu":
        assert outs[0].isnan().flatten(1).all(1).nonzero()[:, 0].tolist() == spoilt
    assert apply_rotary(x[None], *both).isfinite().all()


def test_bad_input_is_named(backend):
    x, (cos, sin) = backend.randn(2, 9, 2, 64), tables(backend)[1]
    for arguments, options, named in [
        ((x, cos, sin, 32), {}, "cos has 40 positions; expected 9 from an offset of 32"),
        ((x[..., :32], cos, sin), {}, r"expected \(positions, 1 to 16\)"),
        ((x, cos, sin[:9]), {}, "sin has shape"),
        ((x[0], cos, sin), {}, r"expected \(B, S, H, D\)"),
        ((x, cos, sin, backend.ints([1])), {}, "seqlen_offsets has shape"),
        ((x[:1].expand_as(x), cos, sin), {"inplace": True}, "share memory"),
    ]:
        with pytest.raises(ValueError, match=named):
            apply_rotary(*arguments, **options)


def test_pytorch_sees_the_operators():
    x, cos, sin = torch.randn(2, 5, 2, 8), *torch.randn(2, 9, 3)
    rest = (cos, sin, None, None, 2, True, False, None)
    torch.library.opcheck(operators.overwritten.op, (x, *rest))
    torch.library.opcheck(operators.copied.op, (x.requires_grad_(), *rest))
    mapped = torch.vmap(lambda x: apply_rotary(x[None], cos, sin)[0])(x)
    torch.testing.assert_close(mapped, apply_rotary(x, cos, sin))
