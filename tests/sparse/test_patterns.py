"""Building patterns from functions and ranges. No attention kernel runs here."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.backends import BACKENDS, CPU
from support.compare import check
from support.patterns import fine_pattern, mask_of_spans, pattern_of_mask, random_mask, random_spans
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import attnkit
from attnkit.sparse import Pattern, rules


@pytest.fixture(params=[x for x in BACKENDS if x.name != "hopper"], ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param


def by_block(mask, outside):
    """(..., NQ, NK, the scores of a block)."""
    mask = F.pad(mask, (0, -mask.shape[-1] % 128, 0, -mask.shape[-2] % 128), value=outside)
    return mask.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).transpose(-3, -2).flatten(-2)


def assert_stands_for(pattern, mask):
    """Its map, both lists and both ways round of its bits. Returns the blocks that it takes to be full."""
    live, full = by_block(mask, False).any(-1), by_block(mask, True).all(-1)
    assert torch.equal(pattern.block_map.expand_as(live), live)
    flags = []
    for name, own in (("by_query", pattern.block_map), ("by_key", pattern.block_map.mT)):
        ranks, entries = pattern._tensors[name].split([own.shape[-1] + 1, own.shape[-1]], -1)
        assert torch.equal(ranks, F.pad(own.cumsum(-1), (1, 0)).int())
        entry = entries.gather(-1, ranks[..., :-1].long().clamp(max=own.shape[-1] - 1))
        assert torch.equal((entry >> 2)[own].long(), own.nonzero()[:, -1])
        flags.append((entry & 3) * own)
    assert torch.equal(flags[0], flags[1].mT) and not ((flags[0] == 1) & ~full).any()
    if pattern.bits is not None:
        slots, bits = pattern.bits
        kept = ((bits[slots][..., None] >> torch.arange(32, device=bits.device)) & 1).flatten(-2).bool()
        inside = by_block(torch.ones_like(mask), False)
        for way in (kept[..., 0, :, :], kept[..., 1, :, :].mT):
            assert torch.equal(way.flatten(-2) & inside, by_block(mask, False))
        assert torch.equal((flags[0] == 1).expand_as(full), full)
    return flags[0] == 1


def random_rule(dice, backend, queries, keys, depth=2):
    if depth:
        left, right = (random_rule(dice, backend, queries, keys, dice.randrange(depth)) for _ in range(2))
        join = dice.choice([torch.logical_and, torch.logical_or, lambda x, y: x & ~y])
        return lambda b, h, i, j: join(left(b, h, i, j), right(b, h, i, j))
    n, width = dice.randint(1, 260), dice.randint(5, 40)
    documents = backend.coins(2, max(queries, keys), p=0.005).cumsum(-1)
    prefixes, table = backend.randint(0, keys, 2), backend.coins(queries, 3)
    return dice.choice([
        lambda b, h, i, j: j <= i + n - 130,
        lambda b, h, i, j: (i - j).abs() < n * (h + 1),
        lambda b, h, i, j: documents[b, i] == documents[b][j],
        lambda b, h, i, j: j < prefixes[b],
        lambda b, h, i, j: ((i // width - j // width).abs() < 4) & ((i % width - j % width).abs() < 9),
        lambda b, h, i, j: h == 0,
        lambda b, h, i, j: table[i].sum() > j % 3,  # A reduction, which only PyTorch can run.
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
def test_random_rules(backend, seed, monkeypatch):
    if backend.name == "triton" and seed >= 3:
        pytest.skip("each rule is a kernel")
    monkeypatch.setattr(rules, "CPU_CHUNK", 5)
    dice = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = (dice.randint(100, 250 if backend.interpreted else 600) for _ in range(2))
    rule = random_rule(dice, backend, queries, keys)
    pattern = Pattern.from_function(rule, queries, keys, batch=2, heads=2, device=backend.device)
    assert_stands_for(pattern, create_mask(rule, 2, 2, queries, keys, backend.device))


@pytest.mark.parametrize("seed", range(20))
def test_random_patterns_with_random_options(seed):

    dice = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = dice.randint(1, 300), dice.randint(1, 700)
    if seed % 2:
        pattern = Pattern.from_function(random_rule(dice, CPU, queries, keys), queries, keys, batch=2, heads=2)
    else:
        pattern = fine_pattern(CPU, "ranges", dice.choice([(), (2,), (2, 1)]), queries, keys)[0]
    choices = {
        "causal": True,
        "window": (dice.randint(0, 300), dice.randint(0, 300)),
        "key_range": (CPU.randint(0, keys // 2, 2), CPU.randint(keys // 2, keys, 2)),
        "mask": CPU.coins(queries, keys),
        "bias": torch.randn(2, queries, keys),
        "sinks": torch.randn(2),
        "softcap": 5.0,
        "dropout_p": 0.25,
    }
    options = {name: x for name, x in choices.items() if dice.random() < 0.25}
    check(*CPU.qkv((2, queries, keys, 2, dice.choice([1, 2])), torch.float32, 8), sparsity=pattern, **options)


def test_a_rule_that_can_be_lowered_runs_in_the_kernel(backend, monkeypatch):
    if backend.name == "cpu":
        pytest.skip("it has no kernels")
    monkeypatch.delattr(rules, "_kept")
    at = torch.arange(260, device=backend.device)
    for reach in (3, 140):
        pattern = Pattern.from_function(lambda b, h, i, j: j <= at[i] + reach, 130, 260, device=at.device)  # noqa: B023
        assert_stands_for(pattern, at <= at[:130, None] + reach)


@pytest.mark.parametrize(("queries", "keys", "spans"), [(1, 1, 1), (300, 700, 3), (130, 70_000, 2)])
def test_random_ranges(backend, queries, keys, spans):
    if backend.interpreted and keys > 1000:
        pytest.skip("a program for each block of keys is too slow here")
    starts, ends = random_spans(backend, (2,), queries, keys, spans)
    ends[0, 0], starts[1, -1] = 2**40, -(2**40)
    pattern = Pattern.from_ranges(starts, ends, keys)
    full = assert_stands_for(pattern, mask_of_spans(starts, ends, keys))
    assert (pattern.bits is not None) == (spans > 2 and backend.name != "cpu")
    first = torch.arange(0, keys, 128, device=backend.device)
    covers = (starts[..., None] <= first) & (ends[..., None] >= (first + 128).clamp(max=keys))
    assert pattern.bits or torch.equal(full, torch.stack([x.all(-2) for x in covers.any(-2).split(128, -2)], -2))


@pytest.mark.parametrize("size", [128, (64, 256)])
def test_only_candidates_are_evaluated(size):
    blocks = create_block_mask(lambda b, h, i, j: j <= i + 200 * h, 1, 2, 400, 520, "cpu", BLOCK_SIZE=size)
    lists = (blocks.kv_num_blocks, blocks.kv_indices), (blocks.full_kv_num_blocks, blocks.full_kv_indices)
    pattern = Pattern._from_candidates(lambda b, h, i, j: j % 2 == 0, 400, 520, *lists, blocks.BLOCK_SIZE)
    candidates, full = (
        BlockMask.from_kv_blocks(*x).to_dense().bool().repeat_interleave(blocks.BLOCK_SIZE[0], -2) for x in lists
    )
    candidates, full = (x.repeat_interleave(blocks.BLOCK_SIZE[1], -1)[..., :400, :520] for x in (candidates, full))
    assert full.any() and not (full & ~create_mask(blocks.mask_mod, 1, 2, 400, 520, "cpu")).any()
    assert_stands_for(pattern, full | (candidates & (torch.arange(520) % 2 == 0)))


@pytest.mark.parametrize("source", ["function", "ranges"])
def test_density_counts_and_plot(source):
    pattern, mask = fine_pattern(CPU, source, (1, 2), 200, 1100)
    assert pattern.density(1100) == pytest.approx(mask.double().mean().item())
    assert pattern.density() == pytest.approx(by_block(mask, False).any(-1).double().mean().item())
    assert torch.equal(pattern.counts(1100), torch.stack([x.any(-2) for x in mask.split(128, -2)], -2).int())
    assert repr(pattern) == f"Pattern({source} (1, 2, 200, 1100))"
    with pytest.raises(ValueError, match="keys is 1101; expected the 1100"):
        pattern.counts(1101)
    pytest.importorskip("matplotlib")
    picture = torch.tensor(pattern.plot(index=1).axes[0].images[0].get_array())
    assert torch.equal(picture, F.avg_pool2d(mask[0].float(), 2)[1])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_scores(queries, keys):
    spans = torch.zeros(queries, 1, dtype=torch.int64)
    for pattern in (
        Pattern.from_function(lambda b, h, i, j: True, queries, keys),
        Pattern.from_ranges(spans, spans, keys),
    ):
        assert not attnkit.attention(*CPU.qkv((1, queries, keys, 1, 1)), sparsity=pattern).any()
        assert pattern.density(keys) == 0 and pattern.counts(keys).shape == (math.ceil(queries / 128), keys)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda x: Pattern.from_ranges(x.float(), x, 9), TypeError, "starts has dtype"),
        (lambda x: Pattern.from_ranges(x, x[:, 0], 9), ValueError, "ends has shape"),
        (lambda x: Pattern.from_ranges(x, x[:3], 9), ValueError, "expected that of starts"),
        (lambda x: Pattern.from_ranges(x, x, -1), ValueError, "keys is -1"),
        (lambda x: Pattern.from_function(x, 9, 9), TypeError, "mask_mod is a Tensor"),
        (lambda x: Pattern.from_function(lambda b, h, i, j: i - j, 9, 9), TypeError, "returns torch.int64"),
        (lambda x: Pattern.from_function(lambda b, h, i, j: x[i] > j, 4, 9), ValueError, r"returns shape \(2,\)"),
        (lambda x: Pattern.from_function(lambda b, h, i, j: i > j, 9.0, 9), TypeError, "queries is 9.0"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build(torch.zeros(4, 2, dtype=torch.int32))


@pytest.mark.parametrize("source", ["function", "ranges"])
@pytest.mark.parametrize("transform", ["compile", "export", "vmap"])
def test_built_and_used_under_a_transform(source, transform):
    class Model(torch.nn.Module):
        def forward(self, q, starts):
            if source == "ranges":
                pattern = Pattern.from_ranges(starts[:, None], starts[:, None] + 150, 200)
            else:
                pattern = Pattern.from_function(lambda b, h, i, j: (j >= starts[i]) & (j < starts[i] + 150), 200, 200)
            return attnkit.attention(q, q, q, sparsity=pattern)

    q, starts = torch.randn(2, 1, 200, 2, 8), torch.randint(100, (2, 200))
    masks = mask_of_spans(starts[..., None], starts[..., None] + 150, 200)
    want = torch.stack([attnkit.attention(x, x, x, mask=mask) for x, mask in zip(q, masks, strict=True)])
    if transform == "vmap":
        got = torch.vmap(Model())(q, starts)
    else:
        model = torch.compile(Model(), fullgraph=True, backend="aot_eager")
        model = torch.export.export(Model(), (q[0], starts[0])).module() if transform == "export" else model
        got = torch.stack([model(*x) for x in zip(q, starts, strict=True)])
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_built_in_a_cuda_graph():
    backend = BACKENDS[-1]
    mask = random_mask(backend, (1, 1), 300, 400)
    pattern_of_mask(mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pattern = pattern_of_mask(mask)
    mask.copy_(random_mask(backend, (1, 1), 300, 400))
    graph.replay()
    assert_stands_for(pattern, mask)


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (lambda b, h, i, j: i > j if i > 3 else i < j, "a branch"),
        (lambda b, h, i, j: int(i) > j, "a Python number"),
        (lambda b, h, i, j: torch.rand(()) < i, "random"),
    ],
)
def test_a_rule_that_cannot_be_evaluated_is_named_with_its_line(backend, rule, named):
    with pytest.raises(NotImplementedError, match=rf"(?s)mask_mod .*{named}.*line {rule.__code__.co_firstlineno}: "):
        Pattern.from_function(rule, 9, 9, device=backend.device)
