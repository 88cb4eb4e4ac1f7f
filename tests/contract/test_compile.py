"""torch.compile, torch.export, opcheck, autocast and vmap, on the best device and as dispatched.

Each function below makes a call and its inputs at a size n. The results under a transform are held to the eager ones,
which the other tests hold to the reference.
"""

from itertools import accumulate

import pytest
import torch
from support.backends import BACKENDS, CPU
from support.caches import rotary_tables
from support.compare import assert_same
from support.patterns import random_lists, random_map
from support.shapes import Shape
from support.strides import aligned_pitch
from torch import float32
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import attnkit
from attnkit.sparse import Pattern

BEST = BACKENDS[-1] if BACKENDS[-1].on_gpu else CPU


def qkv(n):
    return [x.requires_grad_() for x in BEST.qkv(Shape(3, n, n + 11, 4, 2))]


def causal(n):
    return lambda q, k, v: attnkit.attention(q, k, v, causal=True, return_lse=True), qkv(n)


def score_terms(n):
    def call(q, k, v, bias, sinks, end, rng_state):
        options = {"key_range": (None, end), "window": (90, 5), "softcap": 6.0, "dropout_p": 0.25}
        return attnkit.attention(q, k, v, bias=bias, sinks=sinks, rng_state=rng_state, **options)

    learned = [x.requires_grad_() for x in (BEST.randn(1, 4, n, n + 11), BEST.randn(4, dtype=float32))]
    return call, [*qkv(n), *learned, BEST.randint(n // 2, n, 3), BEST.ints([n, 0], torch.int64)]


def packed(n):
    inputs = [x[0].requires_grad_() for x in BEST.qkv(Shape(1, n, n, 4, 2))]
    bounds = BEST.ints([*accumulate([0, 9, 0, n // 2, n - n // 2 - 9])])
    return lambda q, k, v, bounds: attnkit.attention(q, k, v, layout="thd", cu_seqlens_q=bounds), [*inputs, bounds]


def block_map(n):
    def call(q, k, v, blocks):
        return attnkit.attention(q, k, v, sparsity=Pattern.from_block_map(blocks))

    return call, [*qkv(n), random_map(BEST, (3, 4), n, n + 11)]


def lists(n):
    def call(q, k, v, *lists):
        return attnkit.attention(q, k, v, sparsity=Pattern.from_lists(*lists))

    return call, [*qkv(n), *random_lists(BEST, (3, 4), n, n + 11)]


def fp8(n):
    return lambda q, k, v: attnkit.attention(q, k, v, causal=True, precision="fp8"), qkv(n)


def merge(n):
    outs, lses = BEST.randn(2, 3, n, 4, 64, dtype=float32), BEST.randn(2, 3, 4, n, dtype=float32)
    return lambda outs, lses: attnkit.merge(outs.unbind(), lses.unbind()), [x.requires_grad_() for x in (outs, lses)]


def kvcache(n):
    def call(q, k, v, k_cache, v_cache, lengths, cos, sin):
        options = {"rotary_cos": cos, "rotary_sin": sin, "causal": True}
        return attnkit.attention_with_kvcache(q, k_cache, v_cache, k=k, v=v, cache_seqlens=lengths, **options)

    caches, tables = BEST.qkv(Shape(3, 1, n, 4, 2))[1:], rotary_tables(BEST, n, 64, torch.float16)
    return call, [*BEST.qkv(Shape(3, 1, 1, 4, 2)), *caches, BEST.randint(0, n - 1, 3), *tables.values()]


def softmax(n):
    x, bias = (BEST.randn(*shape, n, 32).requires_grad_() for shape in ((3, 4), (1, 4)))
    return lambda x, bias, mask: attnkit.softmax_dropout(x, mask=mask, bias=bias), [x, bias, BEST.randn(3, 1, 1, 32)]


def triangle(n):
    learned = [BEST.randn(*shape).requires_grad_() for shape in [(2, 3, 4, n, 32)] * 3 + [(2, 1, 4, n, n)]]
    return attnkit.triangle_attention, [*learned, aligned_pitch(BEST.coins(2, 3, 1, 1, n))]


def each(*makers):
    return pytest.mark.parametrize("make", makers, ids=lambda make: make.__name__)


ALL = (causal, score_terms, packed, block_map, lists, fp8, merge, kvcache, softmax, triangle)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with shape_config.patch(use_duck_shape=False):  # or sizes that happen to be equal are assumed to stay so
        yield


def copied(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x.detach())


def results(function, inputs):
    """The outputs, the gradients, and the inputs afterwards, since a cache is written in place."""
    inputs = [copied(x).requires_grad_(x.requires_grad) for x in inputs]
    outputs = tree_leaves(function(*inputs))
    found = {f"output {n}": x.detach() for n, x in enumerate(outputs)}
    found |= {f"input {n}": x.detach() for n, x in enumerate(inputs) if x.is_floating_point()}
    if leaves := [x for x in inputs if x.requires_grad]:
        weights = [torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype) for x in outputs]
        found |= {f"gradient {n}": x for n, x in enumerate(torch.autograd.grad(outputs, leaves, weights))}
    return found


@each(*ALL)
def test_one_graph_serves_every_length(make):
    function, inputs = make(133)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(results(compiled, inputs), results(function, inputs))
    _, longer = make(261)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(results(compiled, longer), results(function, longer))


@each(causal, kvcache)
def test_inductor(make):
    """It trusts the strides that an op's fake kernel gives, and reuses the buffers that an op says it leaves alone."""
    function, inputs = make(133)
    inputs[0] = inputs[0].detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(inputs[0].requires_grad)
    assert_same(results(torch.compile(function, fullgraph=True), inputs), results(function, inputs))


def test_a_pattern_built_outside_the_graph_is_an_input():
    def function(q, k, v, pattern):
        return attnkit.attention(q, k, v, sparsity=pattern)

    compiled, inputs = torch.compile(function, fullgraph=True, backend="aot_eager"), qkv(133)
    for stance in ("default", "fail_on_recompile"):
        pattern = Pattern.from_block_map(random_map(BEST, (3, 4), 133, 144))
        with torch.compiler.set_stance(stance):
            got, want = (results(lambda *x: f(*x, pattern), inputs) for f in (compiled, function))  # noqa: B023
        assert_same(got, want)


def test_compiled_dropout_draws_anew_and_its_backward_agrees():
    """One-hot values show the forward's mask in the output, and one-hot output gradients the backward's in dv."""
    zeros = torch.zeros(2, 4, 64, 64, dtype=torch.float16, device=BEST.device)
    eye = (zeros + torch.eye(64, device=BEST.device).half()).requires_grad_()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(v):
        return [attnkit.attention(zeros, zeros, v, layout="bhsd", dropout_p=0.5) for _ in range(2)]

    first, second = twice(eye)
    assert torch.equal(torch.autograd.grad(first, eye, eye.detach())[0].mT != 0, first != 0)
    for other in (second, twice(eye)[0]):
        assert ((first != 0) == (other != 0)).float().mean().item() == pytest.approx(0.5, abs=0.02)


def test_a_compiled_call_still_refuses_bad_input():
    q, k, v = qkv(20)
    compiled = torch.compile(attnkit.attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match=r"\bv\b.*30"):
        compiled(q, k, v[:, :30])


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@each(*ALL)
def test_export(make, tmp_path):
    function, inputs = make(133)
    _, longer = make(261)
    if make is triangle:  # PyTorch 2.10 loads no program at all that has a padded input of five axes.
        inputs, longer = ([x.contiguous() for x in each] for each in (inputs, longer))
    sizes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.dim()) if x.shape[axis] != y.shape[axis]}
        for x, y in zip(inputs, longer, strict=True)
    )
    program = torch.export.export(Module(function), tuple(inputs), dynamic_shapes=(sizes,))
    torch.export.save(program, tmp_path / "program.pt2")
    assert_same(results(torch.export.load(tmp_path / "program.pt2").module(), longer), results(function, longer))


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each of attnkit's ops."""

    def __init__(self, calls, tracked):
        super().__init__()
        self.calls, self.tracked = calls, tracked

    def kept(self, x):
        return copied(x).requires_grad_(self.tracked and x.requires_grad)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnkit":
            self.calls.append((op, *tree_map_only(torch.Tensor, self.kept, (args, kwargs))))
        return op(*args, **kwargs or {})


@each(*(make for make in ALL if make is not merge))
def test_opcheck(make):
    """On the very arguments with which a compiled forward, and then its backward, call the ops."""
    function, inputs = make(133)
    calls = []

    def recording(graph, _):
        def run(*inputs):
            with Recorder(calls, tracked=True):
                return graph(*inputs)

        return run

    out = tree_leaves(torch.compile(function, fullgraph=True, backend=recording)(*inputs))[0]
    assert calls
    if out.requires_grad:
        with Recorder(calls, tracked=False):
            out.backward(torch.randn_like(out))
    for op, args, kwargs in calls:
        torch.library.opcheck(op, args, kwargs, atol=2e-2, rtol=2e-2)


@each(causal, block_map, triangle)
def test_autocast(make):
    function, inputs = make(133)
    inputs[:3] = (x.detach().float().requires_grad_() for x in inputs[:3])
    want = results(lambda q, k, v, *rest: function(q.half(), k.half(), v.half(), *rest), inputs)
    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        got = results(torch.autocast(BEST.device, torch.float16)(call), inputs)
        assert (got["output 0"].dtype, got["gradient 0"].dtype) == (torch.float16, float32)
        assert_same(*({name: x.half() for name, x in found.items()} for found in (got, want)))


@pytest.mark.parametrize(
    ("make", "mapped"),
    [
        (causal, (0, 1, 2)),
        (causal, (0,)),
        (causal, (2,)),
        (score_terms, (0, 1, 2, 3, 5)),
        (packed, (0, 1, 2)),
        (block_map, (0, 1, 2, 3)),
        (block_map, (0, 1, 2)),
        (merge, (0, 1)),
        (softmax, (0,)),
        (triangle, (0, 1, 2, 3)),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_vmap_is_a_loop(make, mapped):
    """`mapped` are the inputs that gain an axis. The others are shared, so their gradients are sums."""
    (function, first), (_, second) = make(133), make(133)
    if make is score_terms:  # the mask of dropout depends on an entry's place in the batch

        def function(q, k, v, bias, sinks, end, _):
            return attnkit.attention(q, k, v, bias=bias, sinks=sinks, key_range=(None, end))

    inputs = [
        torch.stack([x, y]).detach().requires_grad_(x.requires_grad) if n in mapped else x
        for n, (x, y) in enumerate(zip(first, second, strict=True))
    ]

    def loop(*inputs):
        entries = [function(*(x[i] if n in mapped else x for n, x in enumerate(inputs))) for i in range(2)]
        return [torch.stack(parts) for parts in zip(*map(tree_leaves, entries), strict=True)]

    in_dims = tuple(0 if n in mapped else None for n in range(len(inputs)))
    assert_same(results(torch.vmap(function, in_dims), inputs), results(loop, inputs))


def test_gradients_for_each_sample():
    q, k, v = (x.detach() for x in qkv(133))

    def loss(q, k, v):
        return attnkit.attention(q, k, v, causal=True).float().square().sum()

    got = torch.vmap(torch.func.grad(loss, argnums=(0, 1, 2)))(q, k, v)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    want = torch.autograd.grad(loss(*leaves), leaves)
    assert_same(*(dict(zip("qkv", found, strict=True)) for found in (got, want)))
