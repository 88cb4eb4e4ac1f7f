"""`score_mod` on each back end, against the reference: results, and the gradients of inputs and captured tensors."""

import functools
import math
import os
import random

import pytest
import torch
from support.compare import assert_forward_accurate, assert_near, assert_same, assert_within, differentiate, random_dout
from support.score_mods import check_mod, random_function, random_rule
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import attnkit
from attnkit import reference
from attnkit.compat.flex_attention import _block_masks
from attnkit.mods import trace_mask_mod
from attnkit.runtime import plan_cache
from attnkit.sparse import Pattern


def relative(s, b, h, i, j, table, reach=15):
    return s + table[h, (i - j).clamp(-reach, reach)]


def gated(s, b, h, i, j, gains, rows, table):
    """Loads that depend on neither axis, on each alone and on both. One tensor is read twice."""
    return gains[h] * s * rows[b, i].sigmoid() + rows[b, j] + table[h, (i - j) % 7] * s.tanh()


def captures(backend, heads, length, batch=2):
    shapes = {"gains": (heads,), "rows": (batch, length), "table": (heads, 32)}
    return {name: backend.randn(*shape, dtype=torch.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_learned_table_of_distances(backend, deterministic):
    """Long enough for tiles that read one element, two and many."""
    shape = (
        (1, 1500, 1500, 2, 1) if backend.on_gpu else (1, 60, 170, 2, 1) if backend.interpreted else (1, 270, 530, 2, 1)
    )
    x, table = backend.qkv(shape), backend.randn(2, 32, dtype=torch.float32)
    check_mod(*x, relative, {"table": table}, deterministic=deterministic)


def test_loads_of_every_shape(backend):
    check_mod(*backend.qkv((2, 70, 50, 2, 1)), gated, captures(backend, 2, 70))


def test_with_the_other_options(backend):
    x, bias = backend.qkv((2, 70, 50, 2, 1)), backend.randn(2, 70, 50)
    terms = {"bias": bias, "sinks": backend.randn(2), "alibi_slopes": backend.slopes(2), "softcap": 6.0}
    ranges = {"window": (30, 9), "q_offset": 3, "key_range": (backend.ints([5, 0]), None)}
    check_mod(*x, gated, captures(backend, 2, 70), **terms, **ranges, mask=backend.coins(2, 1, 1, 50), dropout_p=0.2)


def test_positions_count_within_a_packed_sequence(backend):
    q, k, v = (x[0] for x in backend.qkv((1, 90, 90, 2, 1)))
    packing = {"layout": "thd", "cu_seqlens_q": backend.ints([0, 20, 20, 85])}
    check_mod(q, k, v, gated, captures(backend, 2, 70, batch=3), **packing, causal=True)


@pytest.mark.parametrize("kind", ["rule", "lists"])
def test_with_a_pattern(backend, kind):
    if kind == "rule":
        pattern = Pattern.from_function(lambda b, h, i, j: (i + j) % 3 != 0, 70, 140, device=backend.device)
    elif backend.name == "hopper":
        pytest.skip("hopper takes no lists")
    else:
        counts = backend.ints([1, 1])
        pattern = Pattern.from_lists(counts, backend.ints([[7], [90]]), counts, backend.ints([[9], [3]]))
    check_mod(*backend.qkv((1, 70, 140, 2, 1)), relative, {"table": backend.randn(2, 32).float()}, sparsity=pattern)


def test_nan_where_a_score_is_hidden_or_does_not_exist_stays_there(backend):
    def function(s, b, h, i, j, gains, is_safe=False):
        distance, left = (i - j).clamp(min=0) if is_safe else i - j, 70 - i
        return s * (distance + 2).log() / 3 * gains[h] + s / left.sqrt()

    q, k, v = backend.qkv((1, 70, 70, 2, 2))
    inputs, dout = {"q": q, "k": k, "v": v, "bias": backend.randn(70, 70), "gains": torch.ones(2).to(q.device)}, q

    def run(attend, is_safe, gains, **x):
        return attend(**x, causal=True, score_mod=functools.partial(function, gains=gains, is_safe=is_safe))

    got = differentiate(
        functools.partial(run, functools.partial(attnkit.attention, return_lse=True), False), inputs, dout
    )
    want = differentiate(functools.partial(run, reference.attention, True), inputs, dout)
    for name in want:
        assert_within(name, got[name], want[name], 1e-2)


def test_a_row_that_the_function_hides_or_pushes_far_down(backend):
    def function(s, b, h, i, j):
        return torch.where(i == 5, -1e9, torch.where(i == 3, -math.inf, s))

    got = check_mod(*backend.qkv((1, 20, 40, 2, 2)), function, {})
    assert got["lse"][0, 0, 3] == -math.inf and got["out"][0, 5].any()


def test_a_tensor_that_is_only_compared_has_a_zero_gradient(backend):
    q, k, v = backend.qkv((1, 20, 40, 2, 2))
    limits = backend.randn(40).requires_grad_()
    out = attnkit.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + (limits[j] > 0))
    assert not torch.autograd.grad(out.sum(), limits)[0].any()


def test_repeatable_sums_scale_with_the_gradient_and_keep_nan(backend):
    length = 3000 if backend.on_gpu else 40
    q, k, v = backend.qkv((1, length, length, 2, 1))
    table, dout = backend.randn(2, 32, dtype=torch.float32).requires_grad_(), random_dout(q, v)
    _, lse = attnkit.attention(
        q, k, v, score_mod=functools.partial(relative, table=table), deterministic=True, return_lse=True
    )
    dlse = dout[..., 0].mT.float().contiguous()
    first, again, small, large, bad = (
        torch.autograd.grad(lse, table, dlse * factor, retain_graph=True)[0]
        for factor in (1, 1, 2.0**-60, 2.0**60, math.nan)
    )
    assert torch.equal(first, again) and bad.isnan().any()
    for scaled in (small * 2.0**60, large * 2.0**-60):
        assert_within("dtable", scaled, first, 1e-5)


def test_random_functions(backend):
    default = 30 if backend.name == "cpu" else 3
    for seed in range(int(os.environ.get("ATTNKIT_RANDOM_FUNCTIONS", default))):
        rng = random.Random(f"{backend.name} {seed}")
        torch.manual_seed(seed)
        longest = 300 if backend.on_gpu else 80
        shape = (rng.randint(1, 2), rng.randint(1, longest), rng.randint(1, longest), 2, rng.randint(1, 2))
        source, function = random_function(rng, backend.randint(0, 3, longest, torch.int64))
        captured = {name: x for name, x in captures(backend, 2, longest).items() if f"{name}[" in source}
        options = {"causal": rng.random() < 0.5, "deterministic": rng.random() < 0.3}
        check_mod(*backend.qkv(shape), function, captured, label=source, **options)


def test_random_rules_beside_random_functions(backend):
    """A rule goes in as a pattern's bits, or is evaluated by the attention kernels as a compiled `BlockMask`'s is."""
    default = 12 if backend.name == "cpu" else 2
    for seed in range(int(os.environ.get("ATTNKIT_RANDOM_FUNCTIONS", default))):
        rng = random.Random(f"rules {backend.name} {seed}")
        torch.manual_seed(seed)
        longest = 150 if backend.interpreted else 400
        batch, queries, keys = 1 if backend.interpreted else 2, rng.randint(1, longest), rng.randint(129, longest)
        ids = backend.randint(0, 3, longest, torch.int64).sort().values
        (rule_source, rule), (source, function) = random_rule(rng, ids), random_function(rng, ids)
        (q, k, v), device = backend.qkv((batch, queries, keys, 2, 1)), backend.device
        if seed % 2:
            blocks = create_block_mask(rule, batch, 2, queries, keys, device)
            sparsity = _block_masks._with_rule(blocks, trace_mask_mod(rule, q.device), q.transpose(1, 2), keys)
        else:
            sparsity = Pattern.from_function(rule, queries, keys, batch=batch, heads=2, device=device)
        captured = {name: x for name, x in captures(backend, 2, longest).items() if f"{name}[" in source}
        dense = create_mask(rule, batch, 2, queries, keys, device)
        check_mod(q, k, v, function, captured, label=f"{rule_source}; {source}", mask=dense, stand_in=sparsity)


def test_new_values_and_shapes_are_not_planned_again(backend, monkeypatch):
    q, k, v = backend.qkv((1, 40, 40, 2, 1))
    planned, plan = [], plan_cache.traced_plan
    monkeypatch.setattr(plan_cache, "traced_plan", lambda *x: planned.append(1) or plan(*x))
    plan_cache.clear()
    for width, reach in ((32, 15), (9, 4), (77, 1)):
        function = functools.partial(relative, table=backend.randn(2, width, dtype=torch.float32), reach=reach)
        out, lse = attnkit.attention(q, k, v, score_mod=function, return_lse=True)
        assert_forward_accurate(out, lse, q, k, v, score_mod=function, label=f"reach {reach}")
    assert len(planned) == 1


def test_probabilities_and_the_explicit_backward(backend):
    q, k, v = backend.qkv((2, 70, 50, 2, 1))
    mod = {"score_mod": functools.partial(gated, **captures(backend, 2, 70))}
    probs = attnkit.attention_probs(q, k, **mod)
    eye = torch.eye(50, device=q.device)[:, None].expand(2, 50, 1, 50)
    assert_near("probs", probs.transpose(1, 2), reference.attention(q, k, eye, **mod)[0], 4e-3)
    dout = random_dout(q, v)
    want = differentiate(lambda **x: attnkit.attention(**x, **mod, return_lse=True), {"q": q, "k": k, "v": v}, dout)
    got = attnkit.attention_backward(dout, q, k, v, want.pop("out"), want.pop("lse"), **mod)
    assert_same(dict(zip(("dq", "dk", "dv"), got, strict=False)), want)


def test_decoding_with_packed_heads_and_split_keys(backend):
    if backend.name == "hopper":
        pytest.skip("the portable kernel decodes")
    q, k, v = backend.qkv((2, 2, 130, 4, 1))
    lengths, table = backend.ints([130, 71]), backend.randn(4, 32, dtype=torch.float32)

    def function(s, b, h, i, j):
        return relative(s, b, h, i + lengths[b] - 2, j, table)

    out, lse = attnkit.attention_with_kvcache(
        q, k, v, cache_seqlens=lengths, score_mod=function, causal=True, num_splits=2, return_lse=True
    )
    same = {"key_range": (None, lengths), "q_offset": lengths - 2, "causal": True, "score_mod": function}
    assert_forward_accurate(out, lse, q, k, v, label="decoding", **same)


def test_fp8_gives_the_function_the_true_score(backend):
    """FP8 takes the keys' mean from them where that changes nothing, which here it would."""
    q, k, v = backend.qkv((1, 40, 64, 2, 2))
    mod = {"score_mod": lambda s, b, h, i, j: s.clamp(min=0) / 4}
    k = k + 1
    assert_within(
        "out", attnkit.attention(q, k, v, precision="fp8", **mod), reference.attention(q, k, v, **mod)[0], 0.1
    )
