import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import softmax_dropout
from attnkit.compat import unicore
from attnkit.ops.rng import draw_rng_state
from attnkit.ops.softmax import cpu

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def eager(x, mask=None, bias=None, keep=1):
    scores = x if mask is None or mask.dtype == torch.bool else x + mask
    scores = scores if bias is None else scores + bias
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) * keep


def survivors(x, p):
    """The mask that the next call will draw, by the CPU's generator."""
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        state = draw_rng_state(x.device).cpu()
    bits = cpu.random_bits(state, 0, x.shape[:-1].numel(), x.shape[-1])
    return (bits >= round(p * 2**16)).reshape(x.shape).to(x.device)


def assert_close(name, got, want, dtype):
    assert got.shape == want.shape, name
    # fp16 resolves nothing below 6e-8, which a long row's probabilities come near.
    floor = 6e-8 * want.numel() ** 0.5 if dtype == torch.float16 else 0
    error = (got.double() - want.double()).norm()
    assert error <= TOLERANCE[dtype] * want.double().norm() + floor, f"{name} of shape {list(got.shape)}"


def check(x, p=0.0, mask=None, bias=None, dout=None, exact_dtype=torch.float64, call=softmax_dropout):
    """The output and every gradient, against eager PyTorch in a wider dtype."""
    dout = torch.randn(x.shape, device=x.device).to(x.dtype) if dout is None else dout
    mine = {name: t.detach().requires_grad_() for name, t in (("x", x), ("bias", bias)) if t is not None}
    wide = {name: t.detach().to(exact_dtype).requires_grad_() for name, t in mine.items()}
    want = eager(**wide, mask=mask, keep=survivors(x, p).to(exact_dtype) / (1 - p) if p else 1)
    got = call(**mine, p=p, mask=mask)
    assert got.dtype == x.dtype and got.is_contiguous()
    assert_close("out", got, want, x.dtype)
    gradients = torch.autograd.grad(got, [*mine.values()], dout)
    exact = torch.autograd.grad(want, [*wide.values()], dout.to(exact_dtype))
    for name, gradient, expected in zip(mine, gradients, exact, strict=True):
        assert gradient.dtype == mine[name].dtype
        assert_close(f"d{name}", gradient, expected, x.dtype)
    return got, *gradients


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_dtypes(backend, dtype):
    x, mask, bias = (backend.randn(*shape, 40, dtype=dtype) for shape in ((2, 2, 19), (2, 1, 1), (2, 19)))
    check(3 * x, 0.2, mask, bias)


@pytest.mark.parametrize("length", [1, 7, 1536, 8192, 20011])
def test_row_lengths(backend, length):
    check(3 * backend.randn(2, length), 0.2, bias=backend.randn(length))


def test_a_row_of_a_million(backend):
    x = 3 * backend.randn(1, 20_000 if backend.interpreted else 10**6, dtype=torch.float32)
    x[:, :9000] = -torch.inf  # whole pieces of the row
    check(x)


def test_every_broadcast_of_the_bias(backend):
    x = 3 * backend.randn(2, 2, 19, 40)
    for shape in itertools.product(*[(1, size) for size in x.shape[:-1]]):
        check(x, bias=backend.randn(*shape, 40))


def test_every_broadcast_of_the_mask(backend):
    x, bias = 3 * backend.randn(2, 2, 13, 40), backend.randn(2, 13, 40)
    for shape in itertools.product(*[(1, size) for size in x.shape[:-1]]):
        check(x, mask=backend.coins(*shape, 40), bias=bias)


def test_ranks_from_one_to_seven(backend):
    check(backend.randn(40), bias=backend.randn(40))
    check(
        backend.randn(2, 2, 2, 2, 2, 3, 40), 0.2, backend.randn(2, 1, 2, 1, 2, 1, 40), backend.randn(2, 1, 2, 1, 3, 40)
    )


def test_a_widely_shared_bias_has_a_repeatable_gradient(backend):
    x, dout = (backend.randn(19, 16, 40) for _ in range(2))
    for bias in (backend.randn(16, 40), backend.randn(40)):
        first, second = (check(x, bias=bias, dout=dout) for _ in range(2))
        assert all(map(torch.equal, first, second))


def test_the_bias_gradient_is_summed_before_rounding(backend):
    x, dout, bias = backend.randn(20, 16, 40), backend.randn(20, 16, 40), backend.randn(16, 40, dtype=torch.float32)
    wide = bias.double().requires_grad_()
    (want,) = torch.autograd.grad(eager(x.double(), bias=wide, keep=survivors(x, 0.5) * 2), wide, dout.double())
    (got,) = torch.autograd.grad(softmax_dropout(x, 0.5, bias=bias.requires_grad_()), bias, dout)
    assert_close("dbias", got, want, torch.float32)


def test_a_bias_that_is_constant_along_the_row_has_no_gradient(backend):
    x, bias = backend.randn(19, 40), backend.randn(19, 1).requires_grad_()
    out = softmax_dropout(x, bias=bias)
    assert_close("out", out, x.double().softmax(-1), x.dtype)
    assert torch.equal(torch.autograd.grad(out, bias, torch.randn_like(out))[0], torch.zeros_like(bias))


def test_any_strides(backend):
    x, bias = backend.randn(40, 19, 3).permute(2, 1, 0), backend.randn(19, 81)[:, 1::2]
    check(x, 0.2, bias=bias, dout=backend.randn(19, 3, 41).transpose(0, 1)[..., 1:])


def test_a_row_that_sees_nothing_is_zero(backend):
    x, mask = backend.randn(1, 3, 19, 40), backend.coins(19, 40)
    mask[1], x[:, :, 2] = False, -torch.inf
    x.masked_fill_(~mask, torch.nan)
    for result in check(x, mask=mask, bias=backend.randn(3, 19, 40)):
        assert not result[..., 1:3, :].any()


@pytest.mark.parametrize("value", [-3e4, -1e9, torch.finfo(torch.float32).min])
def test_finite_masks_are_numbers(backend, value):
    x, mask, bias = (backend.randn(*shape, 40, dtype=torch.float32) for shape in ((2, 2, 19), (2, 1, 1), (2, 19)))
    mask = (mask > 0) * value
    mask[0] = value
    check(x, 0.2, mask, bias, exact_dtype=torch.float32)


def test_nan_stays_in_its_row(backend):
    x = backend.randn(19, 40)
    x[3, 7] = torch.nan
    assert torch.equal(softmax_dropout(x).isnan(), x.isnan().any(-1, keepdim=True).expand_as(x))


@pytest.mark.parametrize("shape", [(0, 40), (3, 0)])
def test_empty(backend, shape):
    _, _, dbias = check(backend.randn(*shape), bias=backend.randn(shape[-1]))
    assert not dbias.any()


def test_dropout_follows_the_generator(backend):
    x = torch.zeros(128, 40, dtype=torch.float16, device=backend.device)
    first, second = (softmax_dropout(x, 0.25) != 0 for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(softmax_dropout(x, 0.25) != 0, first)
    assert first.float().mean().item() == pytest.approx(0.75, abs=0.025)
    for a, b in [(first, second), (first[1:], first[:-1]), *((first[:, n:], first[:, :-n]) for n in (1, 2, 4, 8))]:
        assert (a == b).float().mean().item() == pytest.approx(0.625, abs=0.035)
    x = x[:3]
    assert not softmax_dropout(x, 1.0).any()
    assert torch.equal(softmax_dropout(x, 0.25, training=False), softmax_dropout(x))


def test_dropout_does_not_depend_on_how_the_cpu_cuts_its_work(monkeypatch):
    monkeypatch.setattr(cpu, "PIECE", 100)
    check(torch.randn(2, 3, 5, 40, dtype=torch.float64), 0.2, bias=torch.randn(3, 1, 40, dtype=torch.float64))


def test_activation_checkpointing(backend):
    def recomputed(x, **options):
        return checkpoint(softmax_dropout, x, **options, use_reentrant=False)

    check(backend.randn(2, 2, 19, 40), 0.2, backend.randn(2, 1, 1, 40), backend.randn(2, 19, 40), call=recomputed)


@pytest.mark.parametrize("p", [0.0, 0.2])
def test_torch_compile(p):
    compiled = torch.compile(softmax_dropout, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        check(torch.randn(2, rows, 40), p, torch.rand(2, 1, 40) < 0.7, torch.randn(rows, 40), call=compiled)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \(\)"),
        ({"x": torch.ones(3, 5, dtype=torch.int64)}, TypeError, "x has dtype"),
        ({"p": 1.5}, ValueError, "p is 1.5"),
        ({"training": "yes"}, TypeError, "training"),
        ({"mask": torch.ones(4, 5)}, ValueError, r"mask.*\(4, 5\).*\(3, 5\)"),
        ({"mask": torch.ones(5, dtype=torch.int64)}, TypeError, "mask has dtype"),
        ({"mask": torch.ones(5, requires_grad=True)}, ValueError, "as bias"),
        ({"bias": torch.ones(2, 3, 5)}, ValueError, r"bias.*\(2, 3, 5\).*\(3, 5\)"),
        ({"bias": torch.ones(5, dtype=torch.bool)}, TypeError, "bias has dtype"),
        ({"bias": torch.ones(5, device="meta")}, ValueError, "bias is on device meta"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        softmax_dropout(**{"x": torch.ones(3, 5)} | change)


def test_unicore():
    def call(x, p, mask, bias):
        return unicore.softmax_dropout(x, p, True, mask, bias)

    x = torch.randn(2, 4, 3, 9)
    before = x.clone()
    check(x, 0.2, torch.randn(1, 4, 1, 9), torch.randn(4, 3, 9), call=call)
    assert torch.equal(x, before)
    assert torch.equal(unicore.softmax_dropout(x, 0.5, is_training=False), softmax_dropout(x))
    with pytest.raises(TypeError, match="mask has dtype"):
        unicore.softmax_dropout(x, 0.0, mask=x > 0)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    rows = 2**21 + 8
    x = torch.randn(1, 1024, device="cuda", dtype=torch.float16).repeat(rows, 1)
    x[-8:].normal_()
    out = softmax_dropout(x.requires_grad_())
    (dx,) = torch.autograd.grad(out, x, x)
    tail = x[-8:].detach()
    for got, want in zip((out, dx), check(tail, dout=tail), strict=True):
        assert torch.equal(got[-8:], want)


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew():
    x = torch.zeros(500, 40, dtype=torch.float16, device="cuda")
    attnkit.softmax_dropout(x, 0.25)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kept = attnkit.softmax_dropout(x, 0.25) != 0
    graph.replay()
    first = kept.clone()
    graph.replay()
    assert (first == kept).float().mean().item() == pytest.approx(0.625, abs=0.02)
