"""Each operation that can be lowered: its value and its derivatives against PyTorch's, evaluated and emitted."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from attnkit.backends.common.positions import across, down
from attnkit.mods import derive, emit, evaluate, trace_mask_mod, trace_score_mod, words
from attnkit.runtime import plan_cache
from attnkit.runtime.launch import launch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GENERATOR = torch.Generator().manual_seed(0)
TABLE, SLOPES = (torch.randn(shape, generator=GENERATOR).to(DEVICE) for shape in ((3, 40), (3,)))
IDS = torch.randint(-(2**40), 2**40, (16,), generator=GENERATOR).to(DEVICE)
FLAGS, SMALL, GAIN = IDS > 0, (IDS % 200).to(torch.uint8), torch.tensor(0.7, device=DEVICE)
EMBEDDING = torch.nn.Embedding(16, 3, device=DEVICE).requires_grad_(False)

# Several to a function, since each is a kernel on a GPU.
FUNCTIONS = {
    "exponentials": lambda s, b, h, i, j: (
        s.exp() + torch.exp2(s) + (s / 9).expm1() + (s * s + 0.1).log() + (s.abs() + 1).log2() + (s * s / 9).log1p()
    ),
    "curves": lambda s, b, h, i, j: (
        torch.tanh(s) + 2 * s.sigmoid() + 3 * s.erf() + s.sin() * s.cos() + (s / 9).tan() + s.sinh() - s.cosh() / 2
    ),
    "activations": lambda s, b, h, i, j: (
        (F.relu(s) + F.leaky_relu(s, 0.2) + F.silu(s) + F.gelu(s) + F.gelu(s, approximate="tanh"))
        + (F.softplus(30 * s) / 9 + F.logsigmoid(s))
    ),
    "powers": lambda s, b, h, i, j: (
        (s**2 + s**3 + (s * s + 1) ** -0.5 + (s.abs() + 1) ** 1.7 + 2.0**s + (s * s + 2) ** -2 + (s / 3) ** 5)
        + ((s * s + 1).sqrt() + (i + 1).log10() + 2 ** (-8 * (h + 1) / 3) + 2**j % 7 + (i - j) ** 2 / 99)
    ),
    "kinks": lambda s, b, h, i, j: torch.maximum(s, 0 * s) + 3 * s.abs() + torch.min(s, SLOPES[h]) + s.sign(),
    "rounding": lambda s, b, h, i, j: (
        (
            s * ((i - j) / 4).round()
            + s.floor()
            + s.ceil()
            + (3 * s).long()
            + s.frac()
            + s.div(0.3, rounding_mode="floor")
            + s % 0.75
        )
        + (torch.fmod(s, 0.5) + (torch.log((i + 1) / 2) / math.log(8) * 2.5).long())
    ),
    "division": lambda s, b, h, i, j: (
        (s + (i - j) // 3 + 2 * ((i - j) % 5) + (i - j) // -4 + (i - j) % -3 + (i - 7) // (j + 1) + j // 1 + j % 8)
        + (torch.div(i - j, 3, rounding_mode="trunc") + torch.fmod(i - j, 4) + 1 / (s * s + 1) + s / SLOPES[h])
    ),
    "wide integers": lambda s, b, h, i, j: (
        (s + (i * 1_000_000_007 + j * 998_244_353) % 11 + (IDS[i] - IDS[j]) // 2**38 + (i << 33 >> 32) + (~j >> 1))
        + (((i - j) ^ 5) & (j | 2))
    ),
    "logic": lambda s, b, h, i, j: (
        torch.where((i >= j) & ~FLAGS[j] | (i - j == 3) ^ (j - 2 > i), s, -s).masked_fill(i + j < 3, -math.inf)
        + (i != j) * 2
        + s.where(torch.logical_or(SMALL[i] > 99, j), torch.zeros_like(s))
        + (i - j).abs() * torch.tensor(0.25)
    ),
    "loads": lambda s, b, h, i, j: (
        (
            GAIN * s * TABLE[h, i - j]
            + TABLE[h, (j - i).clamp(-4, 9)]
            - SLOPES[-h] * TABLE[b, -1]
            + EMBEDDING.weight[j, h]
        )
        + TABLE.T[i, 2] * SMALL[j] / 99
    ),
    "arcs and stops": lambda s, b, h, i, j: (
        (3 * s).atan() + torch.arctan(i - j) + F.hardtanh(s) + F.hardtanh(s, 0.0, 0.5) + s * s.detach()
    ),
    "narrow casts": lambda s, b, h, i, j: (
        (s + (i * 37 + j + 250).bfloat16().float() % 16 + (i * 3 - j * 999).half().float() % 16)
        + (IDS[i].int() % 7 + ((i - j).int() > 2) + h.int() + (h + 257).bfloat16().float() % 4)
    ),
    "no score": lambda s, b, h, i, j: SLOPES[h] + b,
}


@triton.jit
def _tile(mod, scores, results, b, h, first, HAS_SCORE: tl.constexpr):
    query, key = down(first, tl.arange(0, 16)), across(first, tl.arange(0, 16))
    at = (query.at - first) * 16 + key.at - first
    if HAS_SCORE:
        value, gain, _ = mod.FUNCTION(mod, tl.load(scores + at), b, h, query, key)
        tl.store(results + 256 + at, gain)
    else:
        value = mod.FUNCTION(mod, 0.0, b, h, query, key).to(tl.float32)
    tl.store(results + at, value)


def _plan(plan, views, settings):
    scores, host, *captured = views.values()
    mod = emit.mod_of(settings["text"], captured, host, emit.Dialect(is_nvidia=plan.machine.kind == "cuda"))
    results = plan.empty((2, 16, 16), torch.float32)
    launch(plan, _tile, 1, mod, scores, results, 1, 2, settings["first"], tl.constexpr(settings["has_score"]))
    return [results]


def emitted(traced, scores, first=0, has_score=True):
    tensors = {"scores": scores, "words": words.words_of(traced.floats, traced.ints), **dict(enumerate(traced.tensors))}
    return plan_cache.run(_plan, tensors, {"text": traced.text, "first": first, "has_score": has_score})[0]


def indices(first=0):
    at = torch.arange(first, first + 16, device=DEVICE)
    return torch.broadcast_tensors(at.new_tensor(1), at.new_tensor(2), at[:, None], at)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gains(name):
    check_values_and_gains(FUNCTIONS[name], FUNCTIONS[name])


def test_a_clamp_has_a_slope_of_one_at_its_bounds():
    """PyTorch's own slope there depends on its release."""

    def spelt_out(s, b, h, i, j):
        return torch.where(s < 0, 0, torch.where(s > 1, 1, s)) + torch.where(s > GAIN, GAIN, s)

    check_values_and_gains(lambda s, b, h, i, j: s.clamp(0, 1) + s.clamp(max=GAIN), spelt_out)


def check_values_and_gains(function, oracle):
    s = torch.randn(16, 16, device=DEVICE)
    s[0, :2] = s.new_tensor([0.0, 1.0])  # Kinks.
    wide = s.double().requires_grad_()
    want = oracle(wide, *indices()) + 0 * wide
    want = torch.stack([want, *torch.autograd.grad(want.sum(), wide)])
    traced = trace_score_mod(function, DEVICE)
    derived = derive.derive(traced.text)
    values = evaluate.values_of(derived.nodes, [derived.result, derived.gain], traced, (s, *indices()))
    evaluated = torch.stack([values[at].expand(16, 16) for at in (derived.result, derived.gain)])
    for got in (evaluated, emitted(traced, s)):
        torch.testing.assert_close(got.double(), want, atol=2e-5, rtol=2e-5)


def test_the_derivative_by_each_load():
    table, s = (
        torch.rand(3, 40, device=DEVICE, dtype=torch.float64).requires_grad_(),
        torch.randn(16, 16, device=DEVICE),
    )

    def function(s, b, h, i, j):
        return s / table[h, i - j] + table[b, j] ** table[0, i] * s.clamp(min=table[h, 3]) + (table[1, j] > 0.5)

    (want,) = torch.autograd.grad(function(s.double(), *indices()).sum(), table)
    traced, got = trace_score_mod(function, DEVICE), torch.zeros_like(want)
    derived = derive.derive(traced.text)
    values = evaluate.values_of(derived.nodes, range(len(derived.nodes)), traced, (s.double(), *indices()))
    for load, slope in derived.slopes:
        at = evaluate.flat_index(table, [values[x] for x in derived.nodes[load].operands])
        got.put_(*(x.contiguous() for x in torch.broadcast_tensors(at, values[slope].detach())), accumulate=True)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("first", "width"), [(0, 3), (48, 7), (2**26 - 16, 3), (2**26 - 16, 2**26 - 1)])
def test_a_mask_rule_at_far_positions(first, width):
    def rule(b, h, i, j):
        return ((i // width == j // width) | ((i * j) % 5 == h)) ^ ((3 - i - j) % width < 2)

    traced, want = trace_mask_mod(rule, DEVICE), rule(*indices(first))
    assert torch.equal(evaluate.evaluate(traced, *indices(first)), want)
    assert torch.equal(emitted(traced, torch.ones(1, device=DEVICE), first, False)[0], want.float())


def test_an_index_out_of_range_stays_inside_the_tensor():
    whole = torch.full((3, 99), math.nan, device=DEVICE)
    table = whole[1, 40:44].copy_(torch.arange(4.0))
    traced = trace_score_mod(lambda s, b, h, i, j: table[i - j] + 10 * table[IDS[i]], DEVICE)
    s, distance = torch.zeros(16, 16, device=DEVICE), indices()[2] - indices()[3]
    want = 30.0 + torch.where((distance >= -4) & (distance < 4), distance % 4, 3)
    assert torch.equal(evaluate.evaluate(traced, s, *indices()), want)
    assert torch.equal(emitted(traced, s)[0], want)
