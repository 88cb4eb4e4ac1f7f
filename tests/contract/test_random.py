"""Seeded random mixes of options, each on random shapes, values and strides, in poisoned and guarded buffers.

By default this is a quick sample. For 2,000 calls on each back end, in 20 mixes that compile side by side:

    ATTNKIT_SWEEP=2000 pytest tests/contract/test_random.py -n 8 --dist load
"""

import math
import os
import random
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
from support.caches import check_cache, rotary_tables
from support.compare import assert_accurate, assert_forward_accurate, check, describe, oracle_for, random_dout, run
from support.derivatives import check_derivatives
from support.guards import guarded_plans
from support.patterns import fine_pattern, list_pattern, map_pattern, picks
from support.score_mods import check_mod
from support.serving import check_packed, latent_step, trees
from support.shapes import Packing, Shape
from support.strides import ALIGNED, UNALIGNED, aligned_pitch

import attnkit
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan import Plan
from attnkit.sparse import Pattern

SWEEP = int(os.environ.get("ATTNKIT_SWEEP", "0"))
SWEEP_CALLS = 100  # for each seed

FEATURES = "packed causal window q_offset key_range mask bias alibi_slopes softcap sinks sparsity dropout_p".split()
PACKED_CACHE_FEATURES = "causal window rotary softcap sinks num_splits descale score_mod mask sparsity".split()
CACHE_FEATURES = "causal window cache_leftpad rotary alibi_slopes softcap sinks num_splits descale".split()


def draw_length(rng, longest):
    near_a_tile_edge = 64 * rng.randint(1, max(1, longest // 64)) + rng.randint(-1, 1)
    return rng.choice([rng.randint(2, 8), rng.randint(2, longest), rng.randint(2, longest), near_a_tile_edge])


def lift_a_key(rng, q, k, options):
    """Puts one key's score 60 to 500 above the rest for every query, by giving it a channel of its own."""
    scale = options["scale"] or q.shape[-1] ** -0.5
    tokens = k.movedim(-2 if options["layout"] == "bhsd" else -3, 0)
    q[..., 0], k[..., 0] = math.copysign(16, scale), 0
    key = rng.choice([0, len(tokens) - 1, rng.randrange(len(tokens))])
    tokens[key, ..., 0] = min(rng.uniform(60, 500) / (16 * abs(scale)), 2000)


def partial_pattern(source):
    return lambda backend, *extent: fine_pattern(backend, source, *extent)[0]


def index_pattern(backend, lead, queries, keys):
    return Pattern.from_indices(picks(backend, lead[0], 1, queries, int(torch.randint(1, 150, ())), keys=keys))


def draw_pattern(rng, backend, partial_tiles=True, indices=True):
    """A function that makes patterns of one kind."""
    patterns = [partial(map_pattern, block_q=rows, block_k=keys) for rows, keys in product((64, 128), repeat=2)]
    patterns += [partial_pattern(source) for source in ("function", "ranges") * 2 * partial_tiles]
    if backend.name != "hopper":
        patterns += [partial(list_pattern, block_q=rows) for rows in (64, 128)] + [index_pattern] * 2 * indices
    return rng.choice(patterns)


def draw_dims(rng, backend, dtype, widest):
    sizes = (
        [8, 32, 56, 64, 64, 80, 96, 104, 128, 128, 192, 192, 256, 320, 512]
        if backend.on_gpu
        else [1, 7, 16, 33, 64, 130]
    )
    dim = rng.choice([size for size in sizes if size <= (min(130, widest) if dtype == torch.float32 else widest)])
    return dim, rng.choice([dim, dim, min(dim, 128), min(dim, rng.choice(sizes))])


def draw_dtype(rng, backend):
    return rng.choice([torch.float16, torch.bfloat16] * 2 + [torch.float32] * (backend.name != "hopper"))


def fading(score, b, h, i, j):
    return score / (1 + (i - j).abs() / 256) + (h - b) / 4 * (j % 3)


def learned(score, b, h, i, j, table):
    return score + table[(i - j).clamp(-20, 19)]


def draw_call(rng, backend, features, dtype, dims, stores, pattern, share=1):
    longest, most = (900 // share, 4) if backend.on_gpu else (50, 2) if backend.interpreted else (300 // share, 3)
    batch, key_heads = rng.randint(1, most), rng.randint(1, most - 1)
    heads = key_heads * rng.randint(1, min(most, 3))
    if "packed" in features:
        lengths = [tuple(draw_length(rng, longest) for _ in range(batch)) for _ in range(2)]
        packing = Packing(*lengths, heads, key_heads, spare=rng.choice([0, 5]))
        (q, k, v), options = backend.packed(packing, dtype, *dims)
        options |= packing.max_seqlens
        queries, keys = map(max, lengths)
        key_counts = backend.ints(packing.keys)
    else:
        queries, keys = draw_length(rng, longest), draw_length(rng, longest)
        q, k, v = backend.qkv(Shape(batch, queries, keys, heads, key_heads), dtype, *dims)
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
        "sparsity": pattern(backend, (batch, heads), queries, keys),
        "dropout_p": rng.choice([0.125, 0.5]),
        "score_mod": fading,
        "batch_invariant": True,
    }
    options |= {name: x for name, x in values.items() if name in features}
    options["scale"] = rng.choice([None, rng.uniform(0.3 if backend.on_gpu else -1.5, 1.5) * dims[0] ** -0.5])
    if "offset" in features:
        k += 2 * backend.randn(dims[0]).sign()
        if torch.rand(()) < 0.5:  # Even attention over values with an offset. The more even has its delta mended.
            is_faint = backend.coins(*q.shape[:-1], 1, p=torch.randint(3, ()).item() / 2)
            q, v = torch.where(is_faint, q / 2**13, q / 8), v + 8
    if "far_above" in features:
        lift_a_key(rng, q, k, options)
    q, k, v, dout = (rng.choice(stores)(x) for x in (q, k, v, random_dout(q, v)))
    return (q, k, v), options | {"dout": dout, "lse_gradient": rng.random() < 0.5}


def check_fp8(q, k, v, *, dout, lse_gradient, **options):
    """The error rule with a floor for e4m3's three bits, on scores of deviation 1. It finds faults, not lost bits."""
    q.copy_(q / 2.5)
    if options.get("dropout_p"):
        options["rng_state"] = torch.randint(2**40, (2,), device=q.device)
    got = run(q, k, v, dout, precision="fp8", **options)
    inputs = {"q": q, "k": k, "v": v} | {name: options[name] for name in ("bias", "sinks") if name in options}
    rule = {"label": describe(q=q, k=k, v=v, precision="fp8", **options), "layout": options["layout"], "slack": 0.2}
    # The sum that makes a sink's or a shared bias's gradient may cancel to less than its terms' errors.
    assert all(got.pop(name).isfinite().all() for name in ("dbias", "dsinks") if name in got), rule["label"]
    assert not got.pop("lse").isnan().any(), rule["label"]
    oracle = oracle_for(q, k, options)
    assert_accurate({"out": got["out"]}, oracle, inputs, dout, **rule)
    # The backward takes its delta from a forward of its own, in 16 bits.
    got["out"] = attnkit.attention(q, k, v, **options | {"out_dtype": None})
    assert_accurate(got, oracle, inputs, dout, **rule)


def check_learned(q, k, v, *, dout, lse_gradient, **options):
    check_mod(q, k, v, learned, {"table": torch.randn(40, device=q.device)}, **options)


def attention_calls(rng, backend, guards, count, special=None):
    """`count` calls that share their options, dtype and head sizes, and so, mostly, their kernels."""
    features = {name for name in FEATURES if rng.random() < 0.4} | {special}
    is_invariant = special == "batch_invariant"
    features -= {"batch_invariant" if backend.name == "cpu" else "sparsity"} if is_invariant else set()
    dtype = rng.choice([torch.float16, torch.bfloat16]) if special == "fp8" else draw_dtype(rng, backend)
    dims = draw_dims(rng, backend, dtype, 128 if is_invariant else 512)
    checker = check_fp8 if special == "fp8" else rng.choice([check, check_learned]) if special == "score_mod" else check
    if checker is check_fp8:
        dims = tuple(max(16, dim) for dim in dims)
    if checker is check_learned:
        features.remove("score_mod")
    pattern = draw_pattern(rng, backend, partial_tiles=checker is not check_fp8, indices=checker is check)
    fixed = {"deterministic": rng.random() < 0.3, "out_dtype": torch.float32 if rng.random() < 0.2 else None}
    stores = [guards.around, *ALIGNED, *([] if backend.on_gpu else UNALIGNED)]
    for _ in range(count):
        # e4m3 would keep nothing of the other channels.
        values = {rng.choice([None, None, "offset", "far_above"] if checker is not check_fp8 else [None])}
        inputs, options = draw_call(rng, backend, features | values, dtype, dims, stores, pattern)
        checker(*inputs, **options, **fixed)
        yield describe(q=inputs[0], k=inputs[1], v=inputs[2], **options, **fixed)


def derivative_calls(rng, backend, guards, count):
    features = {name for name in (*FEATURES, "score_mod") if rng.random() < 0.3}
    dtype, pattern, stores = draw_dtype(rng, backend), draw_pattern(rng, backend), [guards.around, *ALIGNED]
    dims = draw_dims(rng, backend, dtype, 64 if dtype == torch.float32 else 128)
    for _ in range(count):
        inputs, options = draw_call(rng, backend, features, dtype, dims, stores, pattern, share=3)
        del options["dout"], options["lse_gradient"]
        if "dropout_p" in options:
            options["rng_state"] = torch.randint(2**40, (2,), device=backend.device)
        check_derivatives(*inputs, every_mix=not backend.interpreted, may_cancel=True, **options)
        yield describe(q=inputs[0], k=inputs[1], v=inputs[2], **options)


def packed_cache_calls(rng, backend, guards, count):
    features = {name for name in PACKED_CACHE_FEATURES if rng.random() < 0.35}
    features -= {"rotary"} if "mask" in features else set()
    features -= {"sparsity"} if backend.name == "hopper" else set()
    if backend.name != "cpu" and not features & {"sparsity", "num_splits"} and rng.random() < 0.4:
        features.add("batch_invariant")
    fixed = rng.choice([{"page": rng.choice([1, 16, 48, 256])}, {"indexed": True}, {}]) | {
        "dim": rng.choice([32, 64, 80, 128])
    }
    longest, most = (2500, 6) if backend.on_gpu else (50, 2) if backend.interpreted else (300, 3)
    for _ in range(count):
        batch, key_heads = rng.randint(1, most), rng.randint(1, most // 2)
        old = [rng.choice([0, draw_length(rng, longest), draw_length(rng, longest)]) for _ in range(batch)]
        new = [rng.choice([0, 1, 1, 4, rng.randint(1, longest // 8)]) for _ in range(batch)]
        capacity, heads, rows = max(old) + max(new) + rng.randint(2, 9), key_heads * rng.randint(1, most), max(2, *new)
        capacity += -capacity % fixed.get("page", 1)
        starts = backend.randint(0, capacity // 2, rows)[:, None]
        values = {
            "causal": True,
            "window": (rng.randint(0, capacity), 0),
            "softcap": rng.uniform(2, 20),
            "sinks": backend.randn(heads, dtype=torch.float32),
            "num_splits": rng.randint(2, 9),
            "descale": (None, 0.03, 0.05),
            "score_mod": lambda score, b, h, i, j: fading(score, 0, h, i, j),
            "mask": trees(backend, batch, rows),
            "sparsity": Pattern.from_ranges(starts, starts + capacity // 2, capacity),
            "batch_invariant": True,
        }
        options = {name: x for name, x in values.items() if name in features} | fixed
        if "rotary" in features:
            options |= rotary_tables(backend, capacity, 32, torch.float16)
        check_packed(backend, old, new, capacity, heads, key_heads, **options)
        yield describe(old=old, new=new, heads=heads, key_heads=key_heads, **options)


def latent_calls(rng, backend, guards, count):
    """A step over a paged cache, or both passes over each query's own keys."""
    dtype, (dim, value_dim) = rng.choice([torch.float16, torch.bfloat16]), rng.choice([(576, 512), (328, 320)])
    features = {name for name in ("softcap", "sinks") if rng.random() < 0.3}
    longest, most, groups = (900, 4, [1, 16, 20, 64, 128]) if backend.on_gpu else (30, 1, [1, 3])
    for _ in range(count):
        batch, queries, key_heads = rng.randint(1, most), rng.randint(1, 2 * most), rng.choice([1, 1, min(2, most)])
        shape = Shape(batch, queries, queries + draw_length(rng, longest), key_heads * rng.choice(groups), key_heads)
        values = {"softcap": rng.uniform(2, 20), "sinks": backend.randn(shape.heads, dtype=torch.float32)}
        options, label = {name: values[name] for name in features}, f"{shape} {dim} {dtype} {features}"
        if rng.random() < 0.5:
            q, keys, terms, got = latent_step(backend, shape, dim, value_dim, dtype, **options)
            assert_forward_accurate(*got, q, keys, keys[..., :value_dim], label=label, **terms, **options)
        else:
            q, k, _ = map(guards.around, backend.qkv(shape, dtype, dim))
            check(q, k, k[..., :value_dim], sparsity=index_pattern(backend, shape, queries, shape.keys), **options)
        yield label


def cache_calls(rng, backend, guards, count):
    features = {name for name in CACHE_FEATURES if rng.random() < 0.4}
    dtype, dim = rng.choice([torch.float16, torch.bfloat16]), rng.choice([32, 64, 80, 128, 256])
    place = rng.choice([{"page": rng.choice([1, 16, 48, 256])}, {"indexed": True}, {}])
    interleaved, few = rng.random() < 0.5, rng.choice([1, 4, 4, 70])
    longest, most = (5000, 6) if backend.on_gpu else (100, 2) if backend.interpreted else (300, 3)
    for _ in range(count):
        batch, queries, key_heads = rng.randint(1, most), rng.randint(1, few), rng.randint(1, most // 2)
        shape = Shape(batch, queries, queries + draw_length(rng, longest), key_heads * rng.randint(1, most), key_heads)
        new = queries if "rotary" in features else rng.choice([0, 1, queries])
        lengths = backend.randint(0, shape.keys - new, batch)
        values = {
            "causal": True,
            "window": (rng.randint(0, shape.keys), 0),
            "cache_leftpad": lengths // rng.randint(1, 5),
            "alibi_slopes": backend.slopes(batch, shape.heads),
            "softcap": rng.uniform(2, 20),
            "sinks": backend.randn(shape.heads, dtype=torch.float32),
            "num_splits": rng.randint(2, 9),
            "descale": (None, *(1 + torch.rand(2, batch, key_heads, device=backend.device)) / 40),
        }
        options = {name: x for name, x in values.items() if name in features} | place
        if "rotary" in features:
            options |= rotary_tables(backend, shape.keys, 32, backend.dtype(dtype)) | {
                "rotary_interleaved": interleaved
            }
        check_cache(backend, shape, lengths, new=new, dtype=dtype, dim=dim, store=guards.around, **options)
        yield describe(shape=shape, lengths=lengths, new=new, dim=dim, **options)


KINDS = [attention_calls] * 3 + [partial(attention_calls, special=x) for x in ("fp8", "score_mod", "batch_invariant")]
KINDS += [cache_calls, packed_cache_calls, latent_calls, derivative_calls]


@pytest.mark.parametrize("seed", range(math.ceil(SWEEP / SWEEP_CALLS) or len(KINDS)))
def test_random_calls(backend, seed):
    """A GPU pays for each mix and not for its calls; the others pay for each call."""
    calls = 1 if backend.interpreted else SWEEP_CALLS if SWEEP else 12
    mixes, each = (1, calls) if backend.on_gpu else (calls, 1)
    rng = random.Random(f"{backend.name} {seed}")
    torch.manual_seed(seed)
    with guarded_plans() as guards:
        for _ in range(mixes):
            for label in KINDS[seed % len(KINDS)](rng, backend, guards, each):
                guards.check(label)


@pytest.mark.parametrize(("step", "place"), [(-1, "before"), (6, "after"), (5, None)])
def test_the_guards_poison_a_buffer_and_notice_a_stray_write(step, place):
    with guarded_plans() as guards:
        plan = Plan(cpu := torch.device("cpu"), machine_of(cpu), 0)
        plan.results = [plan.empty((2, 3), torch.float16)]
        (buffer,) = plan.run([], plan.data)
        assert buffer.isnan().all()
        buffer.as_strided((), (), buffer.storage_offset() + step).zero_()
        with pytest.raises(AssertionError, match=place) if place else nullcontext():
            guards.check()
