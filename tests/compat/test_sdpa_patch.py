"""A program that runs without the patch runs with it, and gives the same results."""

import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from compat.cases import DEVICE, dense, leaves, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnkit.compat import _sdpa, sdpa
from attnkit.compat._hand_back import handed_back

PYTORCH = F.scaled_dot_product_attention


@pytest.fixture
def reached(monkeypatch):
    """Lists the calls that attnkit served."""
    seen, attention = [], _sdpa.attention

    def record(*tensors, **options):
        out = attention(*tensors, **options)
        seen.append(out)
        return out

    monkeypatch.setattr(_sdpa, "attention", record)
    handed_back.clear()
    return seen


def reasons():
    return {reason: count for (_, _, reason), count in handed_back.items()}


def attend(x, *mask):
    return F.scaled_dot_product_attention(x, x, x, *mask, is_causal=not mask)


def floats(*shape):
    return torch.randn(*shape, device=DEVICE)


def nested():
    x = torch.nested.nested_tensor([floats(3, 2, 16), floats(5, 2, 16)], layout=torch.jagged)
    return attend(x.transpose(1, 2), None).values()


def under_math():
    (x,) = leaves(floats(1, 2, 9, 16))
    with sdpa_kernel(SDPBackend.MATH):
        (dx,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)


def forward_mode():
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(attend(torch.autograd.forward_ad.make_dual(*floats(2, 9, 8))))


def described_mask():
    from torch.nn.attention.bias import causal_lower_right

    return F.scaled_dot_product_attention(floats(1, 1, 3, 600), *floats(2, 1, 1, 8, 600), causal_lower_right(3, 8))


class Marked(torch.Tensor):
    pass


class Layer(torch.nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


HANDED_BACK = {
    "nested tensors": nested,
    "head sizes over": lambda: attend(floats(1, 1, 5, 1024)),
    "head sizes over ": described_mask,
    "the device meta": lambda: attend(torch.empty(1, 2, 5, 8, device="meta")).shape,
    "sdpa_kernel(MATH)": under_math,
    "forward mode": forward_mode,
    "forward mode ": lambda: torch.func.hessian(lambda x: attend(x).square().sum())(floats(3, 4)),
    "a torch.func transform": lambda: torch.func.grad(lambda x: attend(x).square().sum())(floats(1, 2, 5, 8)),
    "tensor subclasses": lambda: attend(floats(1, 2, 5, 8).as_subclass(Marked)),
    "symbolic tracing": lambda: torch.fx.symbolic_trace(Layer())(floats(1, 1, 5, 1024)),
    "training with dropout": lambda: F.scaled_dot_product_attention(*leaves(*floats(3, 2, 5, 8)), dropout_p=0.3),
    "arguments that attnkit refuses": lambda: attend(floats(1, 2, 5, 0)),
}
if DEVICE == "cuda":
    HANDED_BACK["torch.float64"] = lambda: attend(floats(1, 2, 5, 8).double())
if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
    HANDED_BACK["tracing"] = lambda: torch.jit.trace(attend, floats(1, 2, 5, 8), check_trace=False)(floats(1, 2, 9, 8))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", HANDED_BACK)
def test_what_attnkit_cannot_serve_goes_back(reached, reason):
    want = HANDED_BACK[reason]()
    torch.manual_seed(0)
    with sdpa.patch():
        torch.testing.assert_close(HANDED_BACK[reason](), want)
    assert any(given.startswith(reason.strip()) for given in reasons()), reasons()
    assert not reached or reason == "nested tensors"  # whose parts PyTorch may pass to the function again


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_is_served_where_pytorch_has_none(reached):
    x, tangent = floats(2, 1, 2, 9, 64)
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.func.jvp(attend, (x,), (tangent,))
    with sdpa.patch():
        torch.testing.assert_close(torch.func.jvp(attend, (x,), (tangent,)), want, atol=1e-4, rtol=1e-4)
    assert len(reached) == 1 and not reasons()


def test_bad_input_gets_pytorchs_own_error():
    with sdpa.patch(), pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(floats(1, 2, 5, 8), *floats(2, 1, 2, 5, 8).half())


def test_a_fault_of_an_earlier_call_is_not_swallowed(monkeypatch):
    faults, attention = [ValueError("an earlier append")], _sdpa.attention

    def report_once(*tensors, **options):
        if faults:
            raise faults.pop()
        return attention(*tensors, **options)

    monkeypatch.setattr(_sdpa, "attention", report_once)
    with sdpa.patch(), pytest.raises(ValueError, match="an earlier append"):
        attend(randn(1, 2, 5, 64))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_export_hold_pytorchs_operator():
    x = floats(1, 2, 5, 8)
    with sdpa.patch():
        graphs = [torch.export.export(Layer(), (x,), strict=strict).graph for strict in (False, True)]
        graphs += [torch.jit.script(Layer()).graph] if hasattr(torch.jit, "script") else []
    assert all("scaled_dot_product_attention" in str(graph) and "attnkit" not in str(graph) for graph in graphs)


def test_compiled_code_is_served_or_handed_back_without_compiling_again():
    graphs = []
    torch.compiler.reset()
    handed_back.clear()
    with sdpa.patch():
        compiled = torch.compile(attend, fullgraph=True, dynamic=False, backend=lambda g, _: graphs.append(g) or g)
        for x in [randn(1, 2, 5, 64), randn(1, 1, 5, 1024)] * 2:
            torch.testing.assert_close(compiled(x), PYTORCH(x, x, x, is_causal=True), atol=0.02, rtol=0.02)
    assert ["attnkit" in graph.code for graph in graphs] == [True, False]
    assert sum(reasons().values()) == 1


def test_a_function_mode_sees_the_call_and_a_default_device_changes_nothing(reached):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func is F.scaled_dot_product_attention)
            return func(*args, **kwargs or {})

    seen, x = [], randn(1, 2, 5, 64)
    with sdpa.patch(), torch.device(DEVICE), Watch():
        attend(x)
    assert seen.count(True) == len(reached) == 1


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["bhsd", "bshd", "sbhd"])
@pytest.mark.parametrize("kind", ["causal", "masked", "other values", "efficient"][: 4 if DEVICE == "cuda" else 3])
def test_the_output_has_pytorchs_strides(reached, order, kind):
    q, k, v = (torch.empty_permuted((2, 4, 24, 64), order, device=DEVICE).bfloat16().normal_() for _ in range(3))
    arguments = (q, k, v[..., :32] if kind == "other values" else v, randn(24, 24) > -1 if kind == "masked" else None)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION]) if kind == "efficient" else torch.no_grad():
        want = PYTORCH(*arguments, is_causal=kind != "masked")
        with sdpa.patch():
            got = F.scaled_dot_product_attention(*arguments, is_causal=kind != "masked")
    assert got.stride() == want.stride() and len(reached) == 1
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.02)


def test_where_pytorch_would_use_math_the_output_can_be_edited_and_differentiated_twice(reached):
    def penalised(x, bias):
        out = attend(x, bias).mul_(2)
        gradients = torch.autograd.grad(out.sin().sum(), (x, bias), create_graph=True)
        return out, torch.autograd.grad(out.sum() + sum(dx.square().sum() for dx in gradients), (x, bias))

    given = leaves(torch.randn(3, 5, 8).double(), torch.randn(5, 5).double())
    want = penalised(*given)
    with sdpa.patch():
        torch.testing.assert_close(penalised(*given), want)
        assert len(reached) == 1 and reasons() == {"a second derivative": 1}
        plain = torch.autograd.grad(attend(*given).sin().sum(), given)
    assert reasons() == {"a second derivative": 1}
    torch.testing.assert_close(plain, torch.autograd.grad(attend(*given).sin().sum(), given))


def test_autocast_and_a_described_mask_are_served(reached):
    from torch.nn.attention.bias import causal_lower_right

    qkv = [x.transpose(1, 2).float() for x in dense(key_heads=4)]
    with torch.autocast(DEVICE, torch.bfloat16):
        want = PYTORCH(*qkv, torch.ones(50, 77, dtype=torch.bool, device=DEVICE).tril(27))
        with sdpa.patch():
            torch.testing.assert_close(
                F.scaled_dot_product_attention(*qkv, causal_lower_right(50, 77)), want, atol=0.03, rtol=0.02
            )
            assert F.scaled_dot_product_attention(*qkv, is_causal=True).dtype == torch.bfloat16
    assert len(reached) == 2


def test_patch_nests_and_is_undone_by_an_exception():
    with pytest.raises(KeyError), sdpa.patch():
        with sdpa.patch():
            pass
        assert pickle.loads(pickle.dumps(F.scaled_dot_product_attention)) is not PYTORCH
        raise KeyError
    assert F.scaled_dot_product_attention is PYTORCH


def test_blocks_that_overlap_in_two_threads_end_with_the_last():
    entered, left = threading.Event(), threading.Event()

    def later():
        with sdpa.patch():
            entered.set()
            left.wait(10)

    thread = threading.Thread(target=later)
    with sdpa.patch():
        thread.start()
        entered.wait(10)
    still_patched = F.scaled_dot_product_attention is not PYTORCH
    left.set()
    thread.join()
    assert still_patched and F.scaled_dot_product_attention is PYTORCH


def test_patch_reaches_multihead_attention(reached):
    layer, x = torch.nn.MultiheadAttention(16, 2).double(), torch.randn(6, 3, 16).double()
    options = {"key_padding_mask": torch.arange(6) >= torch.tensor([[6], [2], [4]]), "need_weights": False}
    want = layer(x, x, x, **options)[0]
    with sdpa.patch():
        torch.testing.assert_close(layer(x, x, x, **options)[0], want)
    assert len(reached) == 1
