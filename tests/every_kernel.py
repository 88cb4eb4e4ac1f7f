"""Launches each kernel on small, ragged inputs and prints its name, for compute-sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/every_kernel.py [CASE ...]

Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the tool then knows.
"""

import sys
from functools import partial

import torch
from support.backends import Backend
from support.patterns import list_pattern, map_pattern
from support.shapes import Packing, Shape

import attnkit
from attnkit import nn, sparse
from attnkit.runtime.launch import Launch

GPU = Backend("triton", "cuda")
SHAPE = Shape(2, 181, 300, 4, 2)


def train(function, *inputs, **options):
    out = function(*(x.requires_grad_() for x in inputs), **options)
    out.backward(torch.randn_like(out))


def attend(backend, dim, shape=SHAPE, **options):
    with attnkit.use_backend(backend):
        train(attnkit.attention, *GPU.qkv(shape, dim=dim), **options)


def terms(backend):
    bias, mask = GPU.randn(4, 181, 304)[..., :300].requires_grad_(), GPU.coins(2, 1, 1, 300)
    attend(backend, 32, bias=bias, mask=mask)
    attend(backend, 128, bias=bias, mask=mask, dropout_p=0.1)


def packed(backend):
    inputs, options = GPU.packed(Packing((70, 0, 133), (200, 5, 65), 2, 2, spare=3))
    with attnkit.use_backend(backend):
        train(attnkit.attention, *inputs, causal=True, **options)


def blocks(backend):
    """More tiles than SMs, so that they are put in order."""
    attend(backend, 128, Shape(9, 181, 300, 8, 8), sparsity=map_pattern(GPU, (9, 8), 181, 300))


def decode():
    q, k, v = GPU.qkv(Shape(2, 1, 1, 4, 2))
    caches, table = GPU.randn(2, 80, 16, 2, 64), torch.randperm(80, device=GPU.device).view(2, 40)
    attnkit.attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=GPU.ints([639, 17]), block_table=table)


def serving(page, dtype=torch.float16, **options):
    """Packed heads, on pages that TMA copies or that are gathered."""
    q, k, v = (x[0] for x in GPU.qkv(Shape(1, 75, 75, 6, 2)))
    caches, table = GPU.randn(2, 4800 // page, page, 2, 64).to(dtype), torch.randperm(4800 // page, device=GPU.device)
    places = {
        "cache_seqlens": GPU.ints([2399, 17]),
        "cu_seqlens_q": GPU.ints([0, 1, 73]),
        "block_table": table.view(2, -1),
    }
    with attnkit.use_backend("hopper"):
        attnkit.attention_with_kvcache(q, *caches, k=k, v=v, causal=True, **places, **options)


def latent():
    q, k, _ = GPU.qkv(Shape(2, 3, 300, 20, 1), dim=576)
    attnkit.attention_with_kvcache(q, k, k[..., :512], cache_seqlens=GPU.ints([300, 17]), causal=True)
    pattern = sparse.Pattern.from_indices(torch.randint(-1, 300, (2, 1, 3, 150), device=GPU.device))
    train(lambda q, k: attnkit.attention(q, k, k[..., :512], sparsity=pattern), q, k)


def triangle():
    """One pair row is padding, and another is redone."""
    q, k, v = GPU.randn(3, 1, 9, 2, 131, 32, dtype=torch.bfloat16)
    bias, mask = GPU.randn(1, 1, 2, 131, 131, dtype=torch.bfloat16), GPU.coins(1, 9, 1, 1, 131)
    mask[:, 2], k[:, 5, :, 100] = False, 90
    train(lambda *x: attnkit.triangle_attention(*x, mask), q, k, v, bias)


def derivatives(backend):
    with attnkit.use_backend(backend):
        inputs = [x.requires_grad_() for x in GPU.qkv(SHAPE)]
        gradients = torch.autograd.grad(attnkit.attention(*inputs, causal=True).sin().sum(), inputs, create_graph=True)
        sum(x.square().sum() for x in gradients).backward()


def selectors():
    q, k, _ = GPU.qkv(Shape(1, 300, 300, 2, 2))
    sparse.vertical_slash(q, k, columns=20, diagonals=5)
    attnkit.attention_probs(q, k)
    train(nn.SparseLinearAttention(64, 0.5).to(GPU.device), *GPU.randn(3, 1, 2, 300, 64))


def softmax():
    for length in (77, 70_001):
        train(attnkit.softmax_dropout, GPU.randn(3, length), p=0.1, bias=GPU.randn(length).requires_grad_())


CASES = {"lists": lambda: attend("triton", 64, sparsity=list_pattern(GPU, (2, 4), 181, 300))}
CASES |= {case.__name__: case for case in (decode, latent, triangle, selectors, softmax)}
CASES["pages"], CASES["gathered"] = partial(serving, 16, num_splits=3), partial(serving, 3, batch_invariant=True)
CASES["e4m3"] = partial(serving, 16, torch.float8_e4m3fn, descale=(None, 0.5, 0.5))
for name in ("hopper", "triton"):
    CASES |= {f"{name}-{case.__name__}": partial(case, name) for case in (terms, packed, blocks, derivatives)}
    CASES[f"{name}-fp8"] = partial(attend, name, 128, precision="fp8")
    for size in (64, 128, 256):
        CASES[f"{name}-{size}"] = partial(attend, name, size, causal=True)
CASES["hopper-deterministic"] = partial(attend, "hopper", 128, causal=True, deterministic=True)


def main(*names):
    launched, run = set(), Launch.__call__
    Launch.__call__ = lambda self, *given: launched.add(self.kernel.__name__) or run(self, *given)
    for name in names or CASES:
        CASES[name]()
        torch.cuda.synchronize()
        print(f"{name}: {' '.join(sorted(launched))}", flush=True)
        launched.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
