"""Launches each kernel on small, ragged inputs and prints its name, for compute-sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/every_kernel.py [CASE ...]

Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the tool then knows.
"""

import sys
from functools import partial
from unittest.mock import patch

import torch
from support.backends import Backend
from support.caches import rotary_tables
from support.patterns import fine_pattern, list_pattern, map_pattern
from support.shapes import Packing, Shape

import attnkit
from attnkit import nn, sparse
from attnkit.backends.side_kernels import mask_tiles
from attnkit.compat.flash_attn.layers.rotary import apply_rotary_emb
from attnkit.functional.arguments import parse
from attnkit.ops.attention import operators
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
        torch.func.jvp(partial(attnkit.attention, causal=True), GPU.qkv(SHAPE), GPU.qkv(SHAPE))


def programmed(backend):
    table = GPU.randn(512, dtype=torch.float32).requires_grad_()
    attend(backend, 64, score_mod=lambda score, b, h, i, j: score + table[i - j + 300])


def partial_tiles(backend):
    for source in ("function", "ranges"):
        attend(backend, 64, sparsity=fine_pattern(GPU, source, (2, 4), 181, 300)[0])


def trained(dim, value_dim, shape=SHAPE):
    """In bf16, with an offset for dq to be corrected for, and a key whose tile must be redone."""
    q, k, v = GPU.qkv(shape, torch.bfloat16, dim, value_dim)
    k[0, 3] *= 50
    train(attnkit.attention, q, k + 4, v, causal=True)


def diffuse(backend):
    """Even attention over values with an offset, so that delta is mended."""
    q, k, v = GPU.qkv(SHAPE)
    with attnkit.use_backend(backend):
        train(attnkit.attention, q / 2**14, k, v + 8, sinks=GPU.randn(4, dtype=torch.float32))


@torch.no_grad()
def handed():
    """The same in an explicit backward, and in a ring's block."""
    q, k, v = GPU.qkv(SHAPE, dim=72)
    inputs, sinks = (q / 2**14, k, v + 8), GPU.randn(4, dtype=torch.float32)
    out, lse = attnkit.attention(*inputs, sinks=sinks, return_lse=True)
    attnkit.attention_backward(q, *inputs, out, lse, sinks=sinks)
    tensors, settings = parse(*inputs, {})
    operators.excess_share(tensors | {"dout": q, "out": out.float(), "lse": lse}, settings)


def bits():
    """From many ranges, and from a mask."""
    starts = torch.randint(300, (2, 1, 181, 5), device=GPU.device)
    sparse.Pattern.from_ranges(starts, starts + 9, 300)
    with patch.object(mask_tiles, "FEWEST_SCORES", 0):
        attend("hopper", 64, mask=GPU.coins(2, 1, 181, 300))


def rotary():
    tables = rotary_tables(GPU, 181, 32, torch.float16)
    train(lambda x: apply_rotary_emb(x, tables["rotary_cos"], tables["rotary_sin"]), GPU.qkv(SHAPE)[0])


def selectors():
    q, k, _ = GPU.qkv(Shape(1, 300, 300, 2, 2))
    sparse.vertical_slash(q, k, columns=20, diagonals=5)
    attnkit.attention_probs(q, k)
    train(nn.SparseLinearAttention(64, 0.5).to(GPU.device), *GPU.randn(3, 1, 2, 300, 64))


def softmax():
    for length in (77, 70_001):
        train(attnkit.softmax_dropout, GPU.randn(3, length), p=0.1, bias=GPU.randn(length).requires_grad_())


CASES = {"lists": lambda: attend("triton", 64, sparsity=list_pattern(GPU, (2, 4), 181, 300))}
CASES |= {case.__name__: case for case in (decode, latent, triangle, selectors, softmax, bits, rotary, handed)}
CASES["pages"], CASES["gathered"] = partial(serving, 16, num_splits=3), partial(serving, 3, batch_invariant=True)
CASES["e4m3"] = partial(serving, 16, torch.float8_e4m3fn, descale=(None, 0.5, 0.5))
for name in ("hopper", "triton"):
    CASES |= {f"{name}-{case.__name__}": partial(case, name) for case in (terms, packed, blocks, derivatives)}
    CASES |= {f"{name}-{case.__name__}": partial(case, name) for case in (programmed, partial_tiles, diffuse)}
    CASES[f"{name}-fp8"] = partial(attend, name, 128, precision="fp8")
    for size in (64, 128, 256):
        CASES[f"{name}-{size}"] = partial(attend, name, size, causal=True)
CASES["hopper-deterministic"] = partial(attend, "hopper", 128, causal=True, deterministic=True)
CASES |= {f"trained-{dims[0]}": partial(trained, *dims) for dims in ((128, 128), (192, 128), (256, 256), (512, 512))}
CASES["many-tiles"] = partial(trained, 64, 64, Shape(9, 131, 300, 12, 12))
CASES["long-rows"] = partial(attend, "hopper", 64, Shape(2, 181, 2100, 4, 2))
CASES["few-keys"] = partial(trained, 40, 40, Shape(2, 181, 77, 4, 2))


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
