"""merge: attention over the union of several sets of keys."""

import pytest
import torch
from support.backends import CPU
from support.compare import UNIT, assert_accurate, assert_near, differentiate, oracle_for, random_dout
from support.shapes import MEDIUM, TINY, Shape
from torch import float64

import attnkit
from attnkit import reference


def test_parts_of_the_keys_give_the_whole_and_its_gradients(backend):
    """Under the causal mask, early rows see nothing of the later parts."""
    for shape in backend.affordable([TINY, MEDIUM]):

        def in_parts(q, k, v, shape=shape):
            step, parts = shape.keys // 3 + 1, []
            for at in range(0, shape.keys, step):
                part = (k[:, at : at + step], v[:, at : at + step])
                parts.append(attnkit.attention(q, *part, causal=True, q_offset=-2 - at, return_lse=True))
            return attnkit.merge(*zip(*parts, strict=True))

        q, k, v = backend.qkv(shape)
        inputs, dout = {"q": q, "k": k, "v": v}, random_dout(q, v)
        dlse = backend.randn(shape.batch, shape.heads, shape.queries, dtype=torch.float32)
        got = differentiate(in_parts, inputs, dout, dlse)
        oracle = oracle_for(q, k, {"causal": True, "q_offset": -2})
        assert_accurate(got, oracle, inputs, dout, dlse, label=shape, slack=UNIT[q.dtype])  # each part is rounded too


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
@pytest.mark.parametrize("stacked", [False, True])
def test_layouts(layout, stacked):
    def arrange(out, lse):
        if layout == "thd":
            return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        return (out if layout == "bshd" else out.transpose(1, 2)).unflatten(0, (2, 3)), lse.unflatten(0, (2, 3))

    q, k, v = CPU.qkv(Shape(6, 4, 9, 4, 2), float64, 8)  # as many heads as queries, so a missed transpose still fits
    parts = [arrange(*reference.attention(q, *part)) for part in zip(k.split(4, 1), v.split(4, 1), strict=True)]
    outs, lses = (torch.stack(x) if stacked else x for x in zip(*parts, strict=True))
    got, want = attnkit.merge(outs, lses, layout=layout), arrange(*reference.attention(q, k, v))
    assert_near("out", got[0], want[0], 1e-13)
    assert_near("lse", got[1], want[1], 1e-13)


def test_gradcheck():
    outs, lses = CPU.randn(3, 2, 3, 2, 2, dtype=float64), CPU.randn(3, 2, 2, 3, dtype=float64)
    assert torch.autograd.gradcheck(attnkit.merge, (outs.requires_grad_(), lses.requires_grad_()))


@pytest.mark.parametrize("marker", [-torch.inf, torch.inf])
def test_empty_parts_leak_nothing(marker):
    """Row 0 is empty in one part, and row 1 in both."""
    outs = torch.tensor([[3.0, torch.nan], [torch.nan, torch.inf]]).view(2, 2, 1, 1).requires_grad_()
    lses = torch.tensor([[-1e6, marker], [marker, marker]]).view(2, 1, 2).requires_grad_()
    out, lse = attnkit.merge(outs, lses, layout="thd")
    assert out.flatten().tolist() == [3, 0]
    assert lse.flatten().tolist() == [-1e6, -torch.inf]
    torch.autograd.backward((out, lse), (torch.ones_like(out), torch.ones_like(lse)))
    assert outs.grad.flatten().tolist() == [1, 0, 0, 0]
    assert lses.grad.flatten().tolist() == [1, 0, 0, 0]


def test_arithmetic_is_fp32_whatever_the_dtypes():
    outs, lses = CPU.randn(40, 1, 5, 2, 8, dtype=torch.bfloat16), 1e4 + CPU.randn(40, 1, 2, 5, dtype=torch.float32)
    want = attnkit.merge(outs.double(), lses.double())[0]
    out, lse = attnkit.merge(outs, lses, out_dtype=torch.float32)
    assert (out.dtype, lse.dtype) == (torch.float32, torch.float32)
    assert_near("out", out, want, 1e-6)
    assert torch.equal(attnkit.merge(outs, lses)[0], out.bfloat16())
    assert attnkit.merge([outs[0], outs[1].float()], lses[:2])[0].dtype == torch.float32


OUT, LSE = torch.zeros(1, 5, 2, 8), torch.zeros(1, 2, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "options", "message"),
    [
        ([], [], {}, "at least one"),
        ([OUT, OUT], [LSE], {}, "2 and 1"),
        ([OUT, OUT[:, :4]], [LSE, LSE], {}, r"outs\[1\] has shape \(1, 4, 2, 8\), expected \(1, 5, 2, 8\)"),
        ([OUT], [LSE.mT], {}, r"lses\[0\] has shape \(1, 5, 2\), expected \(1, 2, 5\)"),
        ([OUT], [LSE], {"layout": "thd"}, "3 axes"),
        ([OUT], [LSE], {"layout": "sbhd"}, "layout"),
        ([OUT], [LSE], {"out_dtype": torch.int32}, "out_dtype"),
        ([OUT], [None], {}, r"lses\[0\] must be a tensor"),
        ([OUT.long()], [LSE], {}, r"outs\[0\].*int64"),
        ([OUT], [LSE.to("meta")], {}, r"lses\[0\] is on meta"),
        (None, [LSE], {}, "outs must be"),
    ],
)
def test_bad_input(outs, lses, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attnkit.merge(outs, lses, **options)
