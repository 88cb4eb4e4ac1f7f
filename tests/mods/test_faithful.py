"""Where symbols could part from real tensors, a trace is right or is refused, in eager code and under torch.compile."""

import collections
import contextlib

import pytest
import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F

import attnkit
from attnkit import reference
from attnkit.compat import _hand_back
from attnkit.compat.flex_attention import patch
from attnkit.mods import Traced, derive, evaluate, trace_score_mod
from attnkit.mods.symbols import Unsupported

CPU = torch.device("cpu")
INPUTS = (torch.tensor([0.7, -2.3, 1.0]), *torch.tensor([[0, 1, 0], [1, 0, 1], [3, 2, 0], [1, 2, 3]]))
TABLE, BYTES, YES = torch.arange(8.0).view(2, 4), torch.tensor([3, 200, 7, 90], dtype=torch.uint8), torch.tensor(True)
modes = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversed(torch.autograd.Function):
    """Its forward does nothing that a trace could note."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


REVERSE = Reversed.apply


class Zero(torch.autograd.Function):
    """No symbol comes out of it."""

    forward = staticmethod(lambda ctx, x: torch.zeros(()))
    backward = staticmethod(lambda ctx, gradient: gradient)


@torch.library.custom_op("attnkit_tests::tanh", mutates_args=())
def other_tanh(x: torch.Tensor) -> torch.Tensor:
    return 3 * x.tanh()


@torch.overrides.wrap_torch_function(lambda x: (x,))
def exp(x):
    return 1 + x


def under(mode):
    def function(s, b, h, i, j):
        with mode():
            half, copy, same = s * 0.5, s.clone(), s.float()
        return s - half + 2 * copy + 4 * same

    return function


def accumulated(s, b, h, i, j):
    total = s.clone()
    total += i
    total *= s
    return total - s


def aliased(s, b, h, i, j):
    other = s.detach()
    other += 1
    return s


def overwritten(s, b, h, i, j):
    table = torch.ones(4)
    first = table[i]
    table += 1
    return s * first + table[j]


def doubled(x):
    return 2 * x if isinstance(x, torch.Tensor) else x


RIGHT = {
    "no_grad": under(torch.no_grad),
    "set_grad_enabled": under(lambda: torch.set_grad_enabled(False)),
    "inference_mode": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "straight through": lambda s, b, h, i, j: s + (s.round() - s).detach(),
    "in place": accumulated,
    "keywords": lambda s, b, h, i, j: s.add(i, alpha=2).sub(s, alpha=3) + (j - i).div(2, rounding_mode="trunc"),
    "aten": lambda s, b, h, i, j: torch.ops.aten.tanh(s) + torch.ops.aten.add.Tensor(s, i, alpha=2),
    "casts": lambda s, b, h, i, j: s + (i + 257).bfloat16().float() + (j + 2049).half() + (i + 2**32).int(),
    "constants": lambda s, b, h, i, j: s + i.new_full((), 2.5) + torch.tensor(257.0, dtype=torch.bfloat16),
    "a tensor's where": lambda s, b, h, i, j: s + YES.where(i > j, j > 5),
    "bytes": lambda s, b, h, i, j: s + (BYTES[i].long() - BYTES[j]) + (BYTES[i] + j) + BYTES[j] // 2 * 0.5,
    "views": lambda s, b, h, i, j: (
        torch.as_tensor(s).squeeze() * torch.as_tensor(2) + torch.as_tensor(s, dtype=i.dtype)
    ),
    "a captured value's type": lambda s, b, h, i, j: s + TABLE[h, i] * (2 if isinstance(YES, torch.Tensor) else 3),
}
LOST = r"autograd\.Function( Rounded)?, whose backward would be lost.*\n  at .*test_faithful\.py, line \d+: .*"
REFUSED = [
    (lambda s, b, h, i, j: Rounded.apply(s), LOST + "Rounded.apply"),
    (lambda s, b, h, i, j: Reversed.apply(s), LOST + "Reversed.apply"),
    (lambda s, b, h, i, j: s + Reversed.apply(TABLE[h])[i], LOST + "Reversed.apply"),
    (lambda s, b, h, i, j: REVERSE(s), LOST + "REVERSE"),
    (lambda s, b, h, i, j: Zero.apply(s), LOST + "torch.zeros"),
    (lambda s, b, h, i, j: torch.ops.attnkit_tests.tanh(s), "torch.ops.attnkit_tests.tanh"),
    (lambda s, b, h, i, j: other_tanh(s), "torch.ops.attnkit_tests.tanh"),
    (lambda s, b, h, i, j: 2 * s if torch.is_tensor(s) else s, "is a tensor"),
    (lambda s, b, h, i, j: doubled(s), "is a tensor"),
    (lambda s, b, h, i, j: s.to(int), "a cast to"),
    (lambda s, b, h, i, j: s.type("torch.LongTensor"), "a cast to"),
    (lambda s, b, h, i, j: s + i.to(torch.int8), "a cast to torch.int8"),
    (lambda s, b, h, i, j: s + (BYTES[i] - BYTES[j]), "sub of integers of 8 or 16 bits"),
    (lambda s, b, h, i, j: s + (BYTES[i] // 2) * 3, "mul of integers of 8 or 16 bits"),
    (lambda s, b, h, i, j: s + torch.randn(s.shape), "random operation randn"),
    (lambda s, b, h, i, j: F.dropout(s), "dropout"),
    (lambda s, b, h, i, j: F.relu(s, inplace=True) + s, "changed in place"),
    (lambda s, b, h, i, j: s.add_(1), "add_"),
    (lambda s, b, h, i, j: s.view(2), "several elements"),
    (aliased, "changed in place"),
    (overwritten, "writes to a tensor"),
]


def traced_or_none(function, compiled):
    def run():
        try:
            return tuple(trace_score_mod(function, CPU))
        except Unsupported:
            return None

    torch.compiler.reset()
    found = (torch.compile(run, fullgraph=True, backend="eager") if compiled else run)()
    return found and Traced(*found)


@modes
@pytest.mark.parametrize("name", RIGHT)
def test_the_value_and_the_gain_are_pytorchs(name, compiled):
    if compiled and name == "views" and torch.__version__ < "2.13":
        pytest.skip("this torch.compile breaks the graph at as_tensor")
    s = INPUTS[0].clone().requires_grad_()
    want = RIGHT[name](s, *INPUTS[1:])
    (gain,) = torch.autograd.grad(want.sum(), s)
    with torch.no_grad():  # As around an explicit backward.
        traced = traced_or_none(RIGHT[name], compiled)
    derived = derive.derive(traced.text)
    values = evaluate.values_of(derived.nodes, [derived.result, derived.gain], traced, INPUTS)
    torch.testing.assert_close(values[derived.result], want)
    torch.testing.assert_close(values[derived.gain].expand(3), gain)


@pytest.mark.parametrize(("function", "named"), REFUSED)
def test_what_would_differ_is_refused(function, named):
    with pytest.raises(NotImplementedError, match=named) as caught:
        trace_score_mod(function, CPU)
    assert function is aliased or "test_faithful.py, line" in str(caught.value)
    assert traced_or_none(function, compiled=True) is None


def test_another_librarys_function_is_not_taken_for_pytorchs():
    with pytest.raises(NotImplementedError, match=r"test_faithful\.exp"):
        trace_score_mod(lambda s, b, h, i, j: exp(s), CPU)


@pytest.mark.parametrize("transform", [lambda f: torch.compile(f, backend="eager"), torch.func.grad])
def test_a_function_is_refused_past_a_graph_break_and_under_a_transform(transform):
    def loss(q):
        return attnkit.attention(q, q, q, score_mod=lambda s, b, h, i, j: Rounded.apply(s)).sum()

    with pytest.raises(NotImplementedError, match=LOST + "Rounded.apply"):
        transform(loss)(torch.randn(1, 4, 1, 16))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_patch_hands_back_a_function_with_its_own_backward(monkeypatch):
    monkeypatch.setattr(_hand_back, "handed_back", collections.Counter())
    q = torch.randn(1, 1, 8, 16)
    with patch(), torch.no_grad():
        got = flex.flex_attention(q, q, q, lambda s, b, h, i, j: Rounded.apply(s))
    torch.testing.assert_close(got, (q @ q.mT / 4).round().softmax(-1) @ q)
    assert _hand_back.handed_back.total() == 1


class Constant(torch.autograd.Function):
    """Its forward runs no operator, and gives no symbol."""

    forward = staticmethod(lambda ctx, x: YES)
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: Constant.apply(s),
        lambda s, b, h, i, j: s + Constant.apply(s),
        lambda s, b, h, i, j: Constant.apply(s) * Rounded.apply(TABLE)[h, i],
    ],
)
def test_a_function_that_leaves_no_trace_is_refused(function):
    with pytest.raises(NotImplementedError, match=r"autograd\.Function, whose backward would be lost"):
        trace_score_mod(function, CPU)
    assert traced_or_none(function, compiled=True) is None


def test_a_function_of_captured_tensors_alone_keeps_its_backward():
    q, table = torch.randn(1, 4, 2, 16, dtype=torch.float64), TABLE.double().requires_grad_()

    def function(s, b, h, i, j):
        for _ in range(2):
            s = torch.tanh(s) * (2 if isinstance(s, int) else 3)
            s = s + Rounded.apply(table)[h, j] * table.sin()[h, i]
        return s

    outs = attnkit.attention(q, q, q, score_mod=function), reference.attention(q, q, q, score_mod=function)[0]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), table) for out in outs))


def test_stopped_gradients_of_captured_tensors():
    q, table = torch.randn(1, 4, 2, 16, dtype=torch.float64), TABLE.double().requires_grad_()

    def function(s, b, h, i, j):
        with torch.no_grad():
            fixed = table[h, j] + table.sin()[h, j]
        return s + fixed * table[h, i] + (table[h, j] - table[h, j].detach()) * s

    outs = attnkit.attention(q, q, q, score_mod=function), reference.attention(q, q, q, score_mod=function)[0]
    torch.testing.assert_close(*(torch.autograd.grad(x, table, q)[0] for x in outs))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_work_on_captured_tensors_has_the_callers_grad_mode(mode):
    logs = torch.zeros(2, requires_grad=True)
    with mode():
        (slopes,) = trace_score_mod(lambda s, b, h, i, j: s * logs.exp()[h], CPU).tensors
        assert slopes.requires_grad == torch.is_grad_enabled() == (mode is contextlib.nullcontext)
