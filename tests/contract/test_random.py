"""Seeded random mixes of options, each on random shapes, values and strides."""

import random
from functools import partial

import pytest
import torch
from support.compare import check, random_dout
from support.shapes import Packing, Shape
from support.strides import ALIGNED, UNALIGNED, aligned_pitch

FEATURES = "packed causal window q_offset key_range mask bias alibi_slopes softcap sinks dropout_p".split()


def draw_length(rng, longest):
    near_a_tile_edge = 64 * rng.randint(1, max(1, longest // 64)) + rng.randint(-1, 1)
    return rng.choice([rng.randint(2, 8), rng.randint(2, longest), rng.randint(2, longest), near_a_tile_edge])


def draw_call(rng, backend, features, dtype, dim, stores):
    longest, most = (900, 4) if backend.on_gpu else (50, 2) if backend.interpreted else (300, 3)
    batch, key_heads = rng.randint(1, most), rng.randint(1, most - 1)
    heads = key_heads * rng.randint(1, min(most, 3))
    if "packed" in features:
        lengths = [tuple(draw_length(rng, longest) for _ in range(batch)) for _ in range(2)]
        packing = Packing(*lengths, heads, key_heads, spare=rng.choice([0, 5]))
        (q, k, v), options = backend.packed(packing, dtype, dim)
        options |= packing.max_seqlens
        queries, keys = map(max, lengths)
        key_counts = backend.ints(packing.keys)
    else:
        queries, keys = draw_length(rng, longest), draw_length(rng, longest)
        q, k, v = backend.qkv(Shape(batch, queries, keys, heads, key_heads), dtype, dim)
        options = {"layout": rng.choice(["bshd", "bhsd"])}
        if options["layout"] == "bhsd":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        key_counts = backend.ints([keys] * batch)

    def score_term(make):
        sizes = [rng.choice([size, size, 1]) for size in (batch, heads, queries, keys)]
        # On a GPU, each alignment and each broadcast along queries or keys would be another kernel to compile.
        return aligned_pitch(make(*sizes[:2], queries, keys)) if backend.on_gpu else rng.choice(stores)(make(*sizes))

    values = {
        "causal": True,
        "window": (rng.randint(0, keys), rng.randint(0, keys // 2)),
        "q_offset": backend.randint(-queries // 2, keys, batch, torch.int64),
        "key_range": (key_counts // rng.randint(3, 9), key_counts - key_counts // rng.randint(2, 9)),
        "mask": score_term(backend.coins),
        "bias": score_term(partial(backend.randn, dtype=dtype)),
        "alibi_slopes": backend.slopes(*rng.choice([(heads,), (batch, heads)])),
        "softcap": rng.uniform(2, 20),
        "sinks": backend.randn(heads, dtype=torch.float32),
        "dropout_p": rng.choice([0.125, 0.5]),
    }
    options |= {name: x for name, x in values.items() if name in features}
    options["scale"] = rng.choice([None, rng.uniform(0.3 if backend.on_gpu else -1.5, 1.5) * dim**-0.5])
    q, k, v, dout = (rng.choice(stores)(x) for x in (q, k, v, random_dout(q, v)))
    return (q, k, v), options | {"dout": dout, "lse_gradient": rng.random() < 0.5}


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(backend, seed):
    """A GPU pays for each mix and not for its calls; the others pay for each call."""
    mixes, calls = (1, 16) if backend.on_gpu else (3, 1) if backend.interpreted else (30, 1)
    rng = random.Random(f"{backend.name} {seed}")
    for _ in range(mixes):
        features = {name for name in FEATURES if rng.random() < 0.45}
        dtype = rng.choice([torch.float16, torch.bfloat16] + [torch.float32] * (backend.name != "hopper"))
        dim = rng.choice([8, 32, 56, 64, 104, 128] if backend.on_gpu else [1, 7, 16, 33, 64, 130])
        stores = [torch.Tensor.contiguous, *ALIGNED, *([] if backend.on_gpu else UNALIGNED)]
        for _ in range(calls):
            inputs, options = draw_call(rng, backend, features, dtype, dim, stores)
            check(*inputs, **options)
