"""The comparison that the other tests rest on must notice small faults."""

import pytest
import torch
from support.backends import CPU
from support.compare import assert_accurate, oracle_for, random_dout, run
from support.shapes import Shape


def one_nan(x):
    return x.flatten().index_fill(0, torch.tensor(77), torch.nan).view(x.shape)


def last_row_zero(x):
    return x.index_fill(1, torch.tensor(x.shape[1] - 1), 0)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.06), (torch.float16, 1.01), (torch.float32, 1.001)])
def test_each_result_is_held_tightly(dtype, factor):
    q, k, v = CPU.qkv(Shape(1, 100, 130, 2, 1), dtype)
    inputs, dout = {"q": q, "k": k, "v": v, "bias": CPU.randn(100, 130, dtype=dtype)}, random_dout(q, v)
    good, oracle = run(**inputs, dout=dout), oracle_for(q, k, {})
    assert_accurate(good, oracle, inputs, dout, label="")
    for name, x in good.items():
        for bad in (x * factor, one_nan(x), last_row_zero(x)):
            with pytest.raises(AssertionError, match=f"^{name}"):
                assert_accurate(good | {name: bad}, oracle, inputs, dout, label="")
