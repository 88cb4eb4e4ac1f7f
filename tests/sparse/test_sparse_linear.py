"""`SparseLinearAttention` against its formula, with every weight of both branches written out."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import BACKENDS, CPU

import attnkit
from attnkit.nn import SparseLinearAttention
from attnkit.nn.linear_branch import add_linear_branch
from attnkit.sparse import Pattern, topk_blocks

FEATURES = {"softmax": lambda x: x.softmax(-1), "elu": lambda x: F.elu(x) + 1, "relu": F.relu}
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float64: 1e-6}
BEST = BACKENDS[-1] if BACKENDS[-1].on_gpu else CPU


@pytest.fixture(params=BACKENDS[:2], ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param


def inputs(backend, shape, dtype=torch.bfloat16, dim=64):
    return [x.transpose(1, 2) for x in backend.qkv(shape, dtype, dim)]


def mask_of(pattern, q, k):
    return pattern.counts(k.shape[2]).bool().repeat_interleave(pattern.block_q, 2)[:, :, : q.shape[2]]


def linear_branch(q, k, v, weight, bias, feature_map, skipped):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = FEATURES[feature_map](q) @ FEATURES[feature_map](k).mT
    if skipped is not None:
        weights = weights.masked_fill(mask_of(skipped, q, k), 0)
    total = weights.sum(-1, keepdim=True) + (1e-5 if skipped is None else 0)
    return F.linear(weights @ v / total.masked_fill(total == 0, 1), weight, bias)


def assert_agree(ours, theirs, tensors, tolerance):
    mine, wide = (
        [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors] for dtype in (None, torch.float64)
    )
    got, want = ours(*mine), theirs(*wide)
    dout = torch.randn_like(got)
    results = (got, *torch.autograd.grad(got, mine, dout)), (want, *torch.autograd.grad(want, wide, dout.double()))
    assert got.dtype == tensors[0].dtype and got.shape == want.shape
    for at, (a, b) in enumerate(zip(*results, strict=True)):
        assert (a - b).norm() <= tolerance * b.norm(), f"result {at}: {(a - b).norm():.3g} against {b.norm():.3g}"


@pytest.mark.parametrize(
    ("feature_map", "by_block", "dim", "dtype"),
    [
        ("softmax", False, 128, torch.bfloat16),
        ("softmax", True, 128, torch.bfloat16),
        ("softmax", False, 24, torch.float16),
        ("elu", True, 40, torch.float16),
        ("relu", True, 64, torch.bfloat16),
        ("elu", False, 160, torch.bfloat16),
    ],
    ids=str,
)
def test_the_linear_branch_and_its_gradients(backend, feature_map, by_block, dim, dtype, monkeypatch):
    """Alone, since beside the sparse branch's gradients its own are too small to check."""
    if backend.interpreted:
        monkeypatch.setattr("attnkit.nn.linear_branch.CHUNK", 96)
    for shape in [(2, 140, 130, 2, 1)] + [(1, 2100, 1100, 2, 2), (1, 3, 70, 1, 1)] * (not backend.interpreted):
        q, k, v = inputs(backend, shape, dtype, dim)
        kept = backend.coins(shape[0], shape[3], -(-shape[1] // 128), -(-shape[2] // 64), p=0.3)
        kept[..., 0], kept[0, 0, 1:] = False, True  # The second leaves some queries no key.
        skipped = Pattern.from_block_map(kept) if by_block else None
        weight, bias = torch.randn(dim, dim, device=q.device), 0.1 * torch.randn(dim, device=q.device)
        assert_agree(
            lambda *x, skipped=skipped: add_linear_branch(*x, feature_map, skipped),
            lambda base, *x, skipped=skipped: base + linear_branch(*x, feature_map, skipped),
            (0.3 * torch.randn_like(q), q, k, v, weight, bias),
            TOLERANCE[q.dtype],
        )


def test_fp16_sums_may_pass_its_range(backend):
    q, k, v = (x.abs() * 40 for x in inputs(backend, (1, 20, 200, 1, 1), torch.float16, 40))
    weight, bias = torch.eye(40, device=q.device), torch.zeros(40, device=q.device)
    got = add_linear_branch(torch.zeros_like(q), q, k, v, weight, bias, "elu", None)
    want = linear_branch(*(x.double() for x in (q, k, v, weight, bias)), "elu", None)
    torch.testing.assert_close(got.double(), want, rtol=3e-3, atol=0)


def trained(dim, device, **options):
    module = SparseLinearAttention(dim, 0.4, **options)
    module.load_state_dict({"proj_l.weight": torch.randn(dim, dim), "proj_l.bias": 0.1 * torch.randn(dim)})
    return module.to(device)


@pytest.mark.parametrize("linear_keys", ["all", "unselected"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_module_adds_both_branches(linear_keys, compiled):
    """The fused passes trace with symbolic shapes in the next test. PyTorch's take 10 s to, and so are spared it."""
    module = trained(128, BEST.device, BLKQ=128, linear_keys=linear_keys)

    def ours(q, k, v, weight, bias):
        return torch.func.functional_call(module, {"proj_l.weight": weight, "proj_l.bias": bias}, (q, k, v))

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, dynamic=BEST.on_gpu, backend="aot_eager") if compiled else ours
    for length in (330, 1200)[: 1 + BEST.on_gpu]:
        qkv = inputs(BEST, (1, length, length, 4, 2), dim=128)
        pattern = topk_blocks(*qkv[:2], 0.4, layout="bhsd")

        def theirs(q, k, v, *projection, pattern=pattern):
            sparse = F.scaled_dot_product_attention(q, k, v, mask_of(pattern, q, k), enable_gqa=True)
            return sparse + linear_branch(q, k, v, *projection, "softmax", None if linear_keys == "all" else pattern)

        assert_agree(ours, theirs, (*qkv, *module.parameters()), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("backend", BACKENDS[1:2], ids=lambda backend: backend.name, indirect=True)
def test_the_fused_passes_trace(backend):
    """As operators, which `torch.compile` reaches on the CPU only with the Triton back end forced."""
    q, k, v = inputs(backend, (1, 70, 70, 1, 1), torch.float16, 24)
    tensors = (torch.zeros_like(q), q, k, v, torch.randn(24, 24, device=q.device), torch.randn(24, device=q.device))
    torch.compiler.reset()
    ours = torch.compile(
        lambda *x: add_linear_branch(*x, "softmax", None), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_agree(ours, lambda base, *x: base + linear_branch(*x, "softmax", None), tensors, TOLERANCE[q.dtype])


def test_a_new_module_is_sparse_attention_and_learns_its_projection():
    module = SparseLinearAttention(128, 0.4, BLKQ=128).to(BEST.device)
    q, k, v = inputs(BEST, (1, 330, 400, 4, 2), dim=128)
    out, kept = module(q, k, v, return_sparsity=True)
    assert kept == 2 / 7
    assert torch.equal(out, attnkit.attention(q, k, v, layout="bhsd", sparsity=topk_blocks(q, k, 0.4, layout="bhsd")))
    out.sum().backward()
    assert all(x.grad.dtype == torch.float32 and x.grad.all() for x in module.parameters())


@pytest.mark.parametrize(("use_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_fp32_is_computed_in_16_bits_with_or_without_autocast(use_bf16, dtype):
    module, qkv = trained(16, "cpu", use_bf16=use_bf16), inputs(CPU, (1, 200, 200, 2, 2), torch.float32, 16)
    with torch.autocast("cpu"):
        got = module(*qkv)
    assert got.dtype == torch.float32 and torch.equal(got, module(*(x.to(dtype) for x in qkv)).float())


@pytest.mark.parametrize("linear_keys", ["all", "unselected"])
def test_empty_inputs(backend, linear_keys):
    module = trained(128, backend.device, linear_keys=linear_keys)
    for shape in ((0, 70, 70, 2, 1), (1, 0, 70, 2, 1), (1, 70, 0, 2, 1)):
        q, k, v = inputs(backend, shape, dim=128)
        out = module(q.requires_grad_(), k.requires_grad_(), v)
        assert torch.equal(out, module.proj_l.bias.to(q.dtype).expand(q.shape))
        assert not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k)))


def test_an_adapter_around_the_projection_is_refused():
    module = SparseLinearAttention(8, 0.5)
    module.proj_l = torch.nn.Sequential(module.proj_l)
    with pytest.raises(TypeError, match="proj_l is a"):
        module(X, X, X)


X = torch.zeros(1, 2, 70, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: SparseLinearAttention(0, 0.5), ValueError, "head_dim is 0"),
        (lambda: SparseLinearAttention(8, 20), ValueError, "topk is 20"),
        (lambda: SparseLinearAttention(8, 0.5, "hedgehog"), ValueError, "feature_map is 'hedgehog'"),
        (lambda: SparseLinearAttention(8, 0.5, BLKQ=32), ValueError, "BLKQ is 32"),
        (lambda: SparseLinearAttention(8, 0.5, linear_keys="rest"), ValueError, "linear_keys is 'rest'"),
        (lambda: SparseLinearAttention(8, 0.5)(X, X, X[..., :4]), ValueError, r"v has shape \(1, 2, 70, 4\)"),
        (lambda: SparseLinearAttention(8, 0.5)(X, X, X[:, :, :9]), ValueError, "v has shape"),
        (lambda: SparseLinearAttention(8, 0.5)(X, X.long(), X), TypeError, "k has dtype torch.int64"),
        (lambda: SparseLinearAttention(8, 0.5).to("meta")(X, X, X), ValueError, "proj_l is on device meta"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
