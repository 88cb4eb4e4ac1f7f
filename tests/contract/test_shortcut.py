"""A repeated call skips the checks of its arguments. It must never be mistaken for another call."""

import pytest
import torch
from support.backends import CPU
from support.shapes import Shape

import attnkit
from attnkit import reference

SHAPE = Shape(2, 9, 9, 2, 2)


def assert_right(q, k, v, **options):
    want = reference.attention(q, k, v, dtype=torch.float64, **options)[0]
    torch.testing.assert_close(attnkit.attention(q, k, v, **options), want.float())


def test_a_repeated_call_is_not_parsed_again(monkeypatch):
    assert_right(*CPU.qkv(SHAPE, torch.float32), causal=True)
    monkeypatch.setitem(attnkit.attention.__globals__, "parse", None)
    assert_right(*CPU.qkv(SHAPE, torch.float32), causal=True)


def test_a_tensor_given_twice_does_not_stay_in_both_places():
    q, k, v = CPU.qkv(Shape(1, 11, 11, 3, 3), torch.float32)
    assert_right(q, q, q)
    assert_right(q, k, v)


def test_calls_that_look_alike_keep_their_own_meaning():
    inputs, bound, term = CPU.qkv(SHAPE, torch.float32), CPU.ints([3, 6]), torch.randn(2)
    calls = [
        *({"window": window} for window in ((2, None), (None, 2), (2, 2), (3, 2))),
        *({"key_range": pair} for pair in ((bound, None), (None, bound), (bound - 2, bound))),
        *({name: 2} for name in ("scale", "softcap", "q_offset")),
        {"sinks": term, "alibi_slopes": term.abs()},
        {"alibi_slopes": term.abs(), "sinks": term},
    ]
    for options in calls * 2:
        assert_right(*inputs, **options)


@pytest.mark.parametrize(("good", "bad"), [({"q_offset": 1}, {"q_offset": 1.0}), ({"scale": 1}, {"scale": True})])
def test_an_equal_value_of_a_wrong_type_is_still_refused(good, bad):
    inputs = CPU.qkv(SHAPE, torch.float32)
    assert_right(*inputs, **good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        attnkit.attention(*inputs, **bad)


def test_a_known_call_still_follows_autograd_autocast_and_use_backend():
    q, k, v = CPU.qkv(SHAPE, torch.float32)
    assert_right(q, k, v)
    assert attnkit.attention(q, k, v.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert attnkit.attention(q, k, v).dtype == torch.bfloat16
    with attnkit.use_backend("hopper"), pytest.raises(ValueError, match="declines"):
        attnkit.attention(q, k, v)
