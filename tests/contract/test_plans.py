"""A plan serves a whole class of calls, at any sizes. It must never be mistaken for another call's."""

import operator
import random

import pytest
import torch
from support.backends import CPU
from support.compare import check
from support.shapes import Shape

import attnkit
from attnkit import reference
from attnkit.runtime import plan_cache, sizes

SHAPE = Shape(2, 9, 9, 2, 2)


def assert_right(q, k, v, **options):
    want = reference.attention(q, k, v, dtype=torch.float64, **options)[0]
    torch.testing.assert_close(attnkit.attention(q, k, v, **options), want.float())


def test_new_lengths_batch_sizes_and_offsets_are_not_planned_again(backend, monkeypatch):
    def step(batch, queries, keys):
        check(*backend.qkv(Shape(batch, queries, keys, 2, 1)), causal=True, q_offset=keys // 3)

    step(3, 130, 140)
    monkeypatch.setattr(plan_cache, "traced_plan", None)
    step(4, 137, 151)


def test_a_traced_function_agrees_with_plain_integers_or_declines():
    operations = [operator.add, operator.sub, operator.mul, sizes.least, sizes.most, sizes.gcd, min, max]
    operations += [lambda a, b: a // b if b else a, lambda a, b: a % b if b else 3, lambda a, b: a if a == b else b + 1]
    operations += [lambda a, b: a * 16 % 8 + int(b), lambda a, b: a * 6 // 3 if a > 4.5 else -b]

    def compute(seed, shape, strides, number):
        rng, values = random.Random(seed), [*shape, *strides, number, 0, 1, 4]
        for _ in range(5):
            values.append(rng.choice(operations)(rng.choice(values), rng.choice(values)))
        return tuple(values)

    def arguments():
        shape = tuple(draw.randint(0, 4) for _ in range(draw.choice([2, 2, 2, 1])))
        return shape, (draw.choice([shape[-1], shape[-1], 7]), 1)[: len(shape)], draw.randint(-2, 3)

    draw, served = random.Random(0), 0
    for seed in range(300):
        trace, (shape, strides, number) = sizes.Trace(), arguments()
        resolve = trace.compile(compute(seed, *trace.tensor(shape, strides), trace.integer(number)))
        assert resolve(shape, strides, number) == compute(seed, shape, strides, number)
        for other in (arguments() for _ in range(60)):
            assert resolve(*other) in (None, compute(seed, *other)), (seed, other)
            served += resolve(*other) is not None
    assert served > 500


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
