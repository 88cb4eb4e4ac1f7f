import contextlib
import inspect
import types

import pytest
import torch
import torch.nn.attention as registry
import torch.nn.functional as F
from compat.cases import (
    DEVICE,
    assert_right,
    assert_trains,
    dense,
    gradients,
    ints,
    leaves,
    packed,
    paged,
    randn,
    slopes,
    survivors,
)
from torch.nn.attention.varlen import varlen_attn

from attnkit import reference
from attnkit.compat import _shared
from attnkit.compat.aten import _flash_backward, patch, register

aten = torch.ops.aten
can_restore = pytest.mark.skipif(not hasattr(registry, "restore_flash_attention_impl"), reason="torch 2.10 cannot")
newer_schema = pytest.mark.skipif(
    not hasattr(aten, "_flash_attention_forward_no_dropout_inplace"), reason="this torch lacks the operator"
)


@pytest.fixture
def watched(monkeypatch):
    """Lists the calls that reach attnkit: on a GPU, PyTorch's kernels give the right numbers too."""
    seen = []
    for name in ("attention", "attention_backward"):

        def record(*args, name=name, function=getattr(_shared, name), **options):  # noqa: B008
            seen.append(name)
            return function(*args, **options)

        monkeypatch.setattr(_shared, name, record)
    return seen


@pytest.fixture(autouse=True)
def reached(request, watched):
    """The same, with attnkit active, but for the tests of activation itself."""
    with contextlib.nullcontext() if "watched" in inspect.signature(request.function).parameters else patch():
        yield watched


BOTH = ["attention", "attention_backward"]


def is_active(watched):
    watched.clear()
    with contextlib.suppress(NotImplementedError):  # PyTorch has no CPU kernel
        aten._flash_attention_forward(*dense(), None, None, 50, 77, 0.0, True, False)
    return watched == ["attention"]


@can_restore
def test_only_activation_changes_anything_and_restoring_undoes_it(watched):
    register()
    assert not is_active(watched)
    registry.activate_flash_attention_impl("attnkit")
    assert is_active(watched)
    registry.restore_flash_attention_impl()
    assert not is_active(watched)


def test_patches_that_overlap_end_with_the_last(watched):
    first, second = patch(), patch()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert is_active(watched)
    second.__exit__(None, None, None)
    assert not is_active(watched)


@can_restore
def test_a_patch_brings_back_what_was_active(watched):
    registry.register_flash_attention_impl("other", register_fn=lambda: types.SimpleNamespace(remove=lambda: None))
    registry.activate_flash_attention_impl("other")
    with patch():
        assert is_active(watched)
    assert registry.current_flash_attention_impl() == "other" and not is_active(watched)
    registry.restore_flash_attention_impl()


@pytest.mark.parametrize("rocm", [False, True])
def test_autograd_replays_dropout(reached, monkeypatch, rocm):
    if rocm and DEVICE == "cuda":
        pytest.skip("a GPU would take the pretence for real")
    if rocm:
        monkeypatch.setattr(torch.version, "hip", "7.0")
    qkv = leaves(*dense())
    out, lse, state, unused, probs = aten._flash_attention_forward(
        *qkv, None, None, 50, 77, 0.25, True, True, scale=0.2
    )
    assert (state.shape, state.dtype) == (((), torch.int64) if torch.version.hip else ((2,), torch.uint64))
    assert (unused.shape, unused.dtype, probs.dtype) == ((), state.dtype, out.dtype)
    dout = torch.randn_like(out)
    got = {"out": out.detach(), "lse": lse} | gradients(torch.autograd.grad(out, qkv, dout))
    assert_right(got, *qkv, dout, scale=0.2, causal=True, dropout_p=0.25, keep=survivors(probs, 0.25))
    assert reached == BOTH


def test_an_empty_row_has_lse_plus_infinity_and_no_gradient(reached):
    qkv = leaves(*dense(77, 50))
    out, lse, _, _, probs = aten._flash_attention_forward(
        *qkv, None, None, 77, 50, 0.0, True, False, window_size_left=9
    )
    assert lse[..., :27].isposinf().all() and lse[..., 27:].isfinite().all() and probs.shape == (0,)
    dout = torch.randn_like(out)
    got = {"out": out.detach()} | gradients(torch.autograd.grad(out, qkv, dout))
    assert_right(got, *qkv, dout, causal=True, window=(9, None))
    assert reached == BOTH


def test_slopes_serve_inference_and_refuse_a_wrong_gradient():
    qkv, rest = leaves(*dense()), (None, None, 50, 77, 0.0, True, False)
    with torch.no_grad():
        out, lse, *_ = aten._flash_attention_forward(*qkv, *rest, alibi_slopes=slopes())
    assert_right({"out": out, "lse": lse}, *qkv, causal=True, alibi_slopes=slopes())
    for name, x in (("alibi_slopes", slopes()), ("seqused_k", ints(5, 5))):
        with pytest.raises(ValueError, match=f"{name} is given and an input requires a gradient"):
            aten._flash_attention_forward(*qkv, *rest, **{name: x})


def test_used_keys():
    (q, k, v), edges, where = packed()
    out, lse, *_ = aten._flash_attention_forward(q, k, v, *edges, 0.0, True, False, seqused_k=ints(60, 5, 35))
    k, v = (torch.cat([x[:60], x[75:115]]) for x in (k, v))
    assert lse[:, 30:65].isposinf().all()
    assert_right({"out": out}, q, k, v, causal=True, **where | {"cu_seqlens_k": ints(0, 60, 65, 100)})


def test_autocast_does_not_reach_inside_the_operator():
    with torch.autocast(DEVICE, torch.float16):
        out = aten._flash_attention_forward(*dense(), None, None, 50, 77, 0.0, True, False)[0]
    assert out.dtype == torch.bfloat16


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["bhsd", "bshd", "sbhd"])
def test_the_sdpa_operator_has_the_strides_that_its_meta_kernel_promises(reached, order):
    def stored(x):
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)

    qkv = [stored(x.transpose(1, 2)) for x in dense()]
    out, lse, *rest = aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)
    assert rest[:4] == [None, None, 50, 77]
    dout = torch.randn_like(out)
    found = aten._scaled_dot_product_flash_attention_backward(dout, *qkv, out, lse, *rest[:4], 0.0, True, *rest[4:6])
    assert [x.stride() for x in (out, *found)] == [x.stride() for x in (qkv[0], *qkv)]
    assert_right({"out": out, "lse": lse} | gradients(found), *qkv, dout, layout="bhsd", causal=True)
    assert reached == BOTH


def test_the_sdpa_operator_trains_with_its_defaults(reached):
    qkv = [x.transpose(1, 2) for x in dense()]
    assert_trains(lambda *x: aten._scaled_dot_product_flash_attention(*x)[0], *qkv, layout="bhsd")
    assert reached == BOTH


def test_an_output_that_no_gradient_reaches():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, _: None)

    qkv = leaves(*(x.transpose(1, 2) for x in dense()))
    Stop.apply(aten._scaled_dot_product_flash_attention(*qkv)[0]).sum().backward()
    assert [x.grad for x in qkv] == [None] * 3


@pytest.mark.gpu
def test_sdpas_flash_back_end(reached):
    qkv = [x.transpose(1, 2) for x in dense(77, 77)]
    with registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        assert_trains(
            lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
            *qkv,
            layout="bhsd",
            causal=True,
        )
    assert reached == BOTH


def test_varlen_attn(reached):
    (q, _, _), edges, where = packed()
    k, v = randn(120, 4, 64), randn(120, 4, 64)
    causal = {"is_causal": True} if torch.__version__ < "2.11" else {"window_size": (-1, 0)}
    assert_trains(lambda *x: varlen_attn(*x, *edges, **causal), q, k, v, causal=True, **where)
    assert reached == BOTH


def test_the_backward_takes_the_gradient_of_the_lse():
    """torch 2.16 passes it, under this name."""
    qkv = dense()
    out, lse, state, unused, _ = aten._flash_attention_forward(*qkv, None, None, 50, 77, 0.0, True, False)
    dout, dlse, given = torch.randn_like(out), 4 * torch.randn_like(lse), leaves(*(x.double() for x in qkv))
    saved = (out, lse, None, None, 50, 77, 0.0, True, state, unused)
    found = _flash_backward(dout, *qkv, *saved, grad_logsumexp=dlse)
    wanted = torch.autograd.grad(reference.attention(*given, causal=True), given, (dout, dlse))
    assert all((got - want).norm() < 0.02 * want.norm() for got, want in zip(found, wanted, strict=True))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch's varlen_attn has no choice of back end")
def test_varlen_attn_prefers_attnkit_and_has_a_gradient_through_the_lse(monkeypatch, reached):
    from torch.nn.attention import varlen

    monkeypatch.setattr(varlen, "_cudnn_rejection_reasons", lambda *_: [])
    qkv, edges, where = packed()
    found = []
    for function in (
        lambda *x: varlen_attn(*x, *edges, enable_gqa=True, return_aux=varlen.AuxRequest(lse=True)),
        lambda *x: reference.attention(*(t.float() for t in x), **where),
    ):
        given = leaves(*qkv)
        found.append(torch.autograd.grad(function(*given)[1].sum(), given[:2]))
    assert reached == BOTH
    assert all((got - want).norm() < 0.02 * want.norm() for got, want in zip(*found, strict=True))


@newer_schema
def test_the_operator_that_fills_a_buffer():
    qkv, edges, where = packed()
    out = torch.empty_like(qkv[0])
    lse = aten._flash_attention_forward_no_dropout_inplace(out, *qkv, *edges, 0.0, True, False, scale=0.2, num_splits=1)
    assert_right({"out": out, "lse": lse.where(lse.isfinite(), -lse)}, *qkv, causal=True, scale=0.2, **where)
    with pytest.raises(ValueError, match="dropout_p"):
        aten._flash_attention_forward_no_dropout_inplace(out, *qkv, *edges, 0.1, True, False)


@newer_schema
@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_num_splits_reaches_the_back_end(num_splits, calls):
    qkv, edges, where = packed()
    out = aten._flash_attention_forward(*qkv, *edges, 0.0, True, False, num_splits=num_splits)[0]
    assert [options.num_splits for _, options in calls] == [num_splits]
    assert_right({"out": out}, *qkv, causal=True, **where)


@newer_schema
def test_pages():
    (q, k, v), (cu_q, cu_k, *longest), where = packed()
    *pages, table = paged(k, v)
    keywords = {"block_table": table, "seqused_k": cu_k.diff()}
    out, lse, *_ = aten._flash_attention_forward(q, *pages, cu_q, None, *longest, 0.0, True, False, **keywords)
    assert lse.isposinf().any() and not lse.isneginf().any()
    assert_right({"out": out, "lse": lse.where(lse.isfinite(), -lse)}, q, k, v, causal=True, **where)
    assert torch.equal(
        varlen_attn(q, *pages, cu_q, None, *longest, window_size=(-1, 0), enable_gqa=True, **keywords), out
    )


@newer_schema
def test_what_cannot_be_honoured_is_named():
    (q, k, v), (cu_q, cu_k, *longest), _ = packed()
    *pages, table = paged(k, v)
    with pytest.raises(ValueError, match="num_splits is -2"):
        aten._flash_attention_forward(q, k, v, cu_q, cu_k, *longest, 0.0, True, False, num_splits=-2)
    with pytest.raises(ValueError, match="block_table is given without the keys' lengths"):
        aten._flash_attention_forward(q, *pages, cu_q, None, *longest, 0.0, True, False, block_table=table)
    with pytest.raises(ValueError, match="return_debug_mask is True"):
        aten._flash_attention_forward(q, *pages, cu_q, cu_k, *longest, 0.0, True, True, block_table=table)
