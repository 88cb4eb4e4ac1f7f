"""Forward mode and second derivatives."""

import functools
import pathlib
import random
import re

import pytest
import torch
from support.backends import CPU
from support.compare import UNIT, assert_same, assert_within
from support.derivatives import check_derivatives, curved
from support.patterns import fine_pattern, list_pattern, map_pattern
from support.score_mods import random_function
from support.shapes import Packing, Shape
from torch.autograd import forward_ad
from torch.func import grad, jvp

import attnkit
from attnkit.backends import dispatch
from attnkit.compat import flash_attn, sdpa
from attnkit.ops.attention import operators
from attnkit.sparse import Pattern

SHAPE = Shape(2, 70, 83, 4, 2)
TINY = Shape(1, 4, 5, 2, 1)


def drawn(backend, *shape):
    return backend.randn(*shape, dtype=torch.float32)


def state(backend):
    return {"dropout_p": 0.25, "rng_state": backend.ints([7, 9], torch.int64)}


OPTIONS = {
    "causal": lambda backend, s: {"causal": True},
    "terms": lambda backend, s: {
        "window": (40, 9),
        "softcap": 4.0,
        "alibi_slopes": backend.slopes(s.heads),
        "sinks": drawn(backend, s.heads),
        "bias": drawn(backend, s.heads, s.queries, s.keys),
        "mask": backend.coins(s.batch, 1, s.queries, s.keys),
        **state(backend),
    },
    "function": lambda backend, s: (
        {"score_mod": curved, "softcap": 9.0, "causal": True, "deterministic": True}
        | {"bias": drawn(backend, s.batch, 1, 1, s.keys)}
    ),
    "blocks": lambda backend, s: {"sparsity": map_pattern(backend, (s.batch, s.heads), s.queries, s.keys, 64, 64)},
    "ranges": lambda backend, s: {"sparsity": fine_pattern(backend, "ranges", (s.batch, 1), s.queries, s.keys)[0]},
    "lists": lambda backend, s: {"sparsity": list_pattern(backend, (s.batch, s.heads), s.queries, s.keys)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    shape = Shape(1, 30, 43, 1, 1) if backend.interpreted else Shape(2, 270, 283, 4, 2) if backend.on_gpu else SHAPE
    if name == "lists" and backend.name == "hopper":
        pytest.skip("hopper declines lists")
    every_mix = name == "terms" and not backend.interpreted
    check_derivatives(*backend.qkv(shape), every_mix, **OPTIONS[name](backend, shape))


def test_indices(general_backend):
    indices = torch.randint(-1, 40, (1, 1, 2, 20), device=general_backend.device)
    options = {"sparsity": Pattern.from_indices(indices), "bias": drawn(general_backend, 40)}
    check_derivatives(*general_backend.qkv(Shape(1, 2, 40, 3, 1)), **options)


def test_a_packed_batch(backend):
    inputs, options = backend.packed(Packing((9, 0, 4), (9, 3, 0), 1, 1, spare=3), dim=40, value_dim=24)
    check_derivatives(*inputs, **options, causal=True, sinks=drawn(backend, 1))


def test_keys_and_values_with_an_offset(backend):
    q, k, v = backend.qkv(Shape(1, 64, 90, 1, 1), torch.bfloat16)
    check_derivatives(q / 2.5, k + 20, v + 20)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float32, 64)])
def test_long_rows(gpu_backend, dtype, dim):
    gpu_backend.require(dtype)
    check_derivatives(*gpu_backend.qkv(Shape(2, 700, 900, 4, 2), dtype, dim), causal=True)


@pytest.mark.parametrize("seed", range(8))
def test_random_mixes(seed):
    rng = random.Random(seed)
    shape = Shape(
        rng.randint(1, 2), rng.randint(2, 80), rng.choice([9, 70, 600]), *rng.choice([(1, 1), (4, 2), (3, 1)])
    )
    terms = OPTIONS["terms"](CPU, shape) | OPTIONS[rng.choice(["blocks", "ranges", "lists", "causal"])](CPU, shape)
    options = {name: x for name, x in terms.items() if rng.random() < 0.5 and name not in state(CPU)}
    if "bias" in options:
        options["bias"] = options["bias"][tuple(slice(rng.choice([1, None])) for _ in range(2))]
    q, k, v = CPU.qkv(shape, torch.float32, rng.randint(2, 20), rng.randint(1, 20))
    check_derivatives(q, k.mT.contiguous().mT, v, seed < 2, **options, **state(CPU) if seed % 2 else {})


@pytest.mark.parametrize("seed", range(8))
def test_random_score_functions(seed):
    ids, table, rows, gains = torch.randint(3, (9,)), *map(torch.randn, ((2, 24), (1, 9), (2,)))
    function = functools.partial(random_function(random.Random(seed), ids)[1], table=table, rows=rows, gains=gains)
    check_derivatives(*CPU.qkv(Shape(1, 9, 9, 2, 1), torch.float32, 4), score_mod=function)


def small(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_terms(q, k, v, bias, sinks):
    terms = {"bias": bias, "sinks": sinks, "softcap": 2.0, "score_mod": curved, **state(CPU)}
    return attnkit.attention(q, k, v, causal=True, return_lse=True, **terms)


def merged(q, k, v):
    parts = [attnkit.attention(q, k[:, at], v[:, at], return_lse=True) for at in (slice(2), slice(2, 5))]
    return attnkit.merge(*zip(*parts, strict=True))


def softmax(p):
    def call(x, bias):
        torch.manual_seed(1)
        return attnkit.softmax_dropout(x, p, bias=bias, mask=torch.tensor([True, False, True, True]))

    return call


QKV = [(1, 4, 2, 3), (1, 5, 1, 3), (1, 5, 1, 2)]
SQUARE = [(1, 3, 2, 4)] * 3
CALLS = {
    "terms": (with_terms, [*QKV, (4, 5), (2,)]),
    "merge": (merged, QKV),
    "softmax": (softmax(0.0), [(2, 3, 4), (3, 4)]),
    "softmax with dropout": (softmax(0.3), [(2, 3, 4), (3, 4)]),
    "triangle": (attnkit.triangle_attention, [(2, 1, 3, 2)] * 3 + [(1, 1, 3, 3)]),
    "flash-attn": (lambda *x: flash_attn.flash_attn_func(*x, causal=True), SQUARE),
    "sdpa": (sdpa.scaled_dot_product_attention, [*SQUARE, (2, 2)]),
    "rotary": (lambda x: flash_attn.layers.rotary.apply_rotary_emb(x, *torch.ones(2, 3, 2).double() / 2), SQUARE[:1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_finite_differences(name):
    function, shapes = CALLS[name]
    inputs = [small(*shape) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_the_hessian_matrix():
    (q, k, v), options = CPU.qkv(TINY, torch.float64, 3), {"causal": True}
    got = torch.func.hessian(lambda k: attnkit.attention(q, k, v, **options).sin().sum())(k)
    want = torch.func.hessian(lambda k: attnkit.reference.attention(q, k, v, **options)[0].sin().sum())(k)
    torch.testing.assert_close(got, want)


def test_a_missing_tangent_is_zero_and_the_primal_has_a_gradient(backend):
    q, k, v = backend.qkv(TINY)
    with forward_ad.dual_level():
        out, got = forward_ad.unpack_dual(attnkit.attention(q.requires_grad_(), k, forward_ad.make_dual(v, -v)))
    assert_same({"tangent": got.detach()}, {"tangent": -out.detach()})
    dq, want = (torch.autograd.grad(x.sum(), q)[0] for x in (out, attnkit.attention(q, k, v)))
    assert_same({"dq": dq}, {"dq": want})


@pytest.mark.parametrize("form", ["func", "dual", "func with a gradient", "dual with a gradient"])
def test_the_output_and_its_tangent_take_one_pass(backend, form):
    (q, k, v), tangent = backend.qkv(TINY), backend.qkv(TINY)[0]
    k.requires_grad_("gradient" in form)

    def both(function, form):
        if form.startswith("func"):
            return jvp(lambda x: function(x, k, v, causal=True), (q,), (tangent,))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(q, tangent), k, v, causal=True))

    served = dispatch.served.total()
    got, want = both(attnkit.attention, form), both(lambda *x, **y: attnkit.reference.attention(*x, **y)[0], "func")
    assert dispatch.served.total() == served + 1
    for name, x, y in zip(("out", "tangent"), got, want, strict=True):
        assert_within(name, x, y, 4 * UNIT[q.dtype])
    if k.requires_grad:
        dk, exact = (torch.autograd.grad((x * t).sum(), k)[0] for x, t in (got, want))
        assert_within("dk", dk, exact, 12 * UNIT[q.dtype])


def test_the_backward_of_the_backward_runs_no_first_backward(monkeypatch):
    q = small(1, 3, 1, 2)
    (dq,) = torch.autograd.grad(attnkit.attention(q, q, q), q, torch.ones_like(q).cumsum(1), create_graph=True)
    monkeypatch.setattr(operators.backward, "run", None)
    assert torch.autograd.grad(dq.square().sum(), q)[0].any()


def test_rows_with_no_keys():
    q, k, sinks = small(1, 3, 2, 4), small(1, 0, 2, 4), small(2)
    assert torch.autograd.gradcheck(
        lambda q, sinks: attnkit.attention(q, k, k, sinks=sinks, return_lse=True), (q, sinks), check_forward_ad=True
    )


@pytest.mark.gpu
def test_a_deterministic_second_derivative_repeats(gpu_backend):
    shape = Shape(2, 700, 713, 4, 2)
    options, inputs = OPTIONS["function"](gpu_backend, shape), gpu_backend.qkv(shape)

    def penalty(q, k, v, bias):
        def loss(*x):
            return attnkit.attention(*x[:3], **options | {"bias": x[3]}).float().sin().sum()

        return sum(x.float().square().sum() for x in grad(loss, (0, 1, 2, 3))(q, k, v, bias))

    first, second = (dict(enumerate(grad(penalty, (0, 1, 2, 3))(*inputs, options["bias"]))) for _ in range(2))
    assert_same(first, second, exactly=True)


def test_what_is_not_offered_raises():
    q, table = small(1, 3, 1, 2), small(3)

    def loss(x, **options):
        return attnkit.attention(x, q, q, **options).sin().sum()

    def by_table(table, x=q):
        return loss(x, score_mod=lambda s, b, h, i, j: s * table[j])

    out, lse = attnkit.attention(q, q, q, return_lse=True)
    for cause, call in {
        "third derivative": lambda: grad(lambda x: grad(lambda x: grad(loss)(x).sin().sum())(x).sum())(q),
        "no forward-mode": lambda: jvp(lambda x: jvp(loss, (x,), (q,))[1], (q,), (q,)),
        "forward-mode derivative by mask": lambda: jvp(lambda x: loss(q, mask=x), (table.detach(),), (table,)),
        "forward-mode derivative by what score_mod": lambda: jvp(by_table, (table,), (table,)),
        "second derivative by what score_mod": lambda: grad(lambda t: grad(by_table, 1)(t, q).sum())(table),
        "attention_backward has no": lambda: jvp(
            lambda x: attnkit.attention_backward(out, x, q, q, out, lse).dq, (q,), (q,)
        ),
    }.items():
        with pytest.raises(NotImplementedError, match=cause):
            call()


def test_the_example_in_the_docs_runs():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "derivatives.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert names["k"].grad.any() and names["tangent"].shape == names["out"].shape


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_compiled_graph_keeps_the_tangent(compiler):
    """The residual path would hide the loss of one."""
    q, k, v = CPU.qkv(TINY, torch.float32, 4)

    def layer(x):
        return x + attnkit.attention(x, k, v)

    def by_dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.sin()))).tangent

    for tangent in (by_dual, lambda x: jvp(layer, (x,), (x.sin(),))[1]):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(tangent, backend=compiler, fullgraph=True)(q), by_dual(q))
