"""Sparse patterns: block maps on every back end, and lists of runs and columns on those that take them."""

from functools import partial

import pytest
import torch
from support.backends import CPU
from support.compare import assert_near, assert_same, check, random_dout, run
from support.faults import faulty
from support.patterns import PADDING, list_pattern, map_pattern, random_lists, random_map
from support.shapes import CROWDED, FEW_PACKINGS, LONG, MEDIUM, Shape
from support.strides import aligned_pitch, every_other, last_axis_outermost
from torch import bfloat16, float16, float32

import attnkit
from attnkit import reference
from attnkit.sparse import Pattern

SMALL = Shape(1, 135, 150, 1, 1)  # two blocks or more each way, and ragged
GROUPED = Shape(2, 19, 140, 2, 1)
SHAPES = [SMALL, MEDIUM, Shape(3, 256, 384, 6, 2), Shape(2, 1, 700, 4, 1), CROWDED, LONG]


def sizes(shape):
    return (shape.batch, shape.heads), shape.queries, shape.keys


def every_option(backend, batch, heads, queries, keys):
    return {
        "causal": True,
        "window": (keys * 3 // 4, None),
        "mask": aligned_pitch(backend.coins(batch, 1, queries, keys)),
        "bias": aligned_pitch(backend.randn(1, heads, queries, keys)),
        "alibi_slopes": backend.slopes(batch, heads),
        "softcap": 6.0,
        "sinks": backend.randn(heads, dtype=float32),
        "dropout_p": 0.25,
        "lse_gradient": True,
    }


def check_packed_with_every_option(backend, make_pattern):
    for packing in backend.affordable(FEW_PACKINGS):
        inputs, options = backend.packed(packing)
        lead, longest = (len(packing.queries), packing.heads), packing.max_seqlens
        options |= longest | every_option(backend, *lead, *longest.values())
        check(*inputs, sparsity=make_pattern(backend, lead, *longest.values()), **options)


def check_repeatable(backend, make_pattern):
    for shape in backend.affordable([SMALL, MEDIUM, CROWDED, LONG])[-2:]:
        q, k, v = backend.qkv(shape)
        dout, options = random_dout(q, v), {"sparsity": make_pattern(backend, *sizes(shape)), "deterministic": True}
        first = check(q, k, v, dout=dout, **options)
        for _ in range(4 if backend.on_gpu else 1):
            assert_same(run(q, k, v, dout, **options), first, shape, exactly=True)


def test_the_reference_visits_what_is_listed():
    """Against a gather written out by hand: runs at 3 and 40, a column inside both, and a dead entry in each list."""
    q, k, v = CPU.qkv(Shape(1, 5, 100, 1, 1), torch.float64)
    lists = (torch.tensor(x)[None, None, None] for x in (2, [40, 3, 0], 2, [50, 1, 2]))
    keys = [*range(40, 100), *range(3, 67), 50, 1]
    got = reference.attention(q, k, v, sparsity=Pattern.from_lists(*lists))
    torch.testing.assert_close(got, reference.attention(q, k[:, keys], v[:, keys]))
    got = reference.attention(q, k, v, sparsity=Pattern.from_block_map(torch.tensor([[[[0, 1]]]])))
    torch.testing.assert_close(got, reference.attention(q, k[:, 64:], v[:, 64:]))


@pytest.mark.parametrize(
    ("block_q", "block_k", "dtype", "dim", "causal"),
    [
        (128, 128, bfloat16, 128, False),
        (128, 64, bfloat16, 128, True),
        (128, 64, float16, 64, False),
        (64, 64, bfloat16, 128, False),
        (64, 128, float16, 64, True),
    ],
    ids=str,
)
def test_block_maps(backend, block_q, block_k, dtype, dim, causal):
    for index, shape in enumerate(backend.affordable(SHAPES)):
        pattern = map_pattern(backend, *sizes(shape), block_q, block_k)
        check(*backend.qkv(shape, dtype, dim), sparsity=pattern, causal=causal, lse_gradient=index % 2 == 1)


def test_rows_and_columns_of_very_unlike_lengths(backend):
    """One query block sees every key and one key block is seen by every query. The rest keep nothing."""
    for shape in backend.affordable([SMALL, MEDIUM, LONG]):
        blocks = torch.zeros_like(random_map(backend, *sizes(shape)))
        blocks[:, 0, -1] = True
        blocks[:, 1:2, :, 1] = True
        got = check(*backend.qkv(shape), sparsity=Pattern.from_block_map(blocks))
        assert not got["out"][:, :128, 0].any() and got["out"][:, -1, 0].any()


def test_a_map_that_keeps_nothing_and_one_that_keeps_all(backend):
    shape = backend.affordable([GROUPED, MEDIUM])[-1]
    q, k, v = backend.qkv(shape)
    nothing = torch.zeros_like(random_map(backend, *sizes(shape)))
    got = check(q, k, v, sparsity=Pattern.from_block_map(nothing))
    assert not any(got[name].any() for name in ("out", "dq", "dk", "dv"))
    check(q, k, v, sparsity=Pattern.from_block_map(~nothing))


def test_maps_broadcast_and_come_in_any_integer_type_or_strides(backend):
    shape = backend.affordable([GROUPED, MEDIUM])[-1]
    inputs = backend.qkv(shape)
    cases = [
        ((1, shape.heads), lambda x: x.to(torch.int8) * -3),
        ((shape.batch, 1), last_axis_outermost),
        ((shape.heads,), lambda x: every_other(x.long() * 256)),
    ]
    for lead, store in backend.sample(cases, 2):
        blocks = random_map(backend, lead, shape.queries, shape.keys)
        pattern = Pattern.from_block_map(store(blocks))
        assert torch.equal(pattern.block_map.expand_as(blocks), blocks)
        check(*inputs, sparsity=pattern)


def test_one_pattern_serves_many_calls_and_layouts(backend):
    shape = backend.affordable([GROUPED, MEDIUM])[-1]
    pattern = map_pattern(backend, *sizes(shape))
    check(*backend.qkv(shape), sparsity=pattern)
    # Fewer keys in as many blocks, and other groups of heads: what the pattern kept from the first call must still fit.
    other = shape._replace(keys=shape.keys - 5, key_heads=shape.heads)
    check(*(x.transpose(1, 2) for x in backend.qkv(other)), layout="bhsd", sparsity=pattern)


def test_nan_outside_the_key_range_stays_out_of_kept_blocks(backend):
    for shape in backend.affordable([GROUPED, MEDIUM, CROWDED]):
        q, k, v = backend.qkv(shape)
        end = backend.randint(shape.keys // 2, shape.keys, shape.batch)
        j = torch.arange(shape.keys, device=backend.device)
        outside = ((j < end[:, None] // 3) | (j >= end[:, None]))[..., None, None]
        k, v = (x.masked_fill(outside, torch.nan) for x in (k, v))
        check(q, k, v, key_range=(end // 3, end), sparsity=map_pattern(backend, *sizes(shape)))


def test_a_map_over_a_packed_batch_with_every_option(backend):
    check_packed_with_every_option(backend, map_pattern)


def test_a_maps_backward_repeats_on_request(backend):
    check_repeatable(backend, map_pattern)


def test_the_manual_backward_and_the_probabilities(backend):
    shape = backend.affordable([SMALL, MEDIUM])[-1]
    q, k, v = backend.qkv(shape)
    dout, pattern = random_dout(q, v), map_pattern(backend, *sizes(shape))
    want = run(q, k, v, dout, sparsity=pattern)
    got = attnkit.attention_backward(dout, q, k, v, want["out"], want["lse"], sparsity=pattern)
    assert_same({"dq": got.dq, "dk": got.dk, "dv": got.dv}, {name: want[name] for name in ("dq", "dk", "dv")})
    eye = torch.eye(shape.keys, device=q.device)[None, :, None].expand(shape.batch, -1, shape.key_heads, -1)
    exact = reference.attention(q, k, eye, sparsity=pattern)[0].transpose(1, 2)
    assert_near("probs", attnkit.attention_probs(q, k, sparsity=pattern), exact, 2e-3)


@pytest.mark.parametrize(
    ("block_q", "dtype", "dim", "causal"), [(64, float16, 64, False), (128, bfloat16, 128, True)], ids=str
)
def test_lists(general_backend, block_q, dtype, dim, causal):
    backend = general_backend
    for index, shape in enumerate(backend.affordable(SHAPES)):
        pattern = list_pattern(backend, *sizes(shape), block_q)
        check(*backend.qkv(shape, dtype, dim), sparsity=pattern, causal=causal, lse_gradient=index % 2 == 1)


def test_runs_alone_in_strided_int64_lists(general_backend):
    backend = general_backend
    shape = backend.affordable([GROUPED, MEDIUM])[-1]
    lists = random_lists(backend, (1, shape.heads), shape.queries, shape.keys, dtype=torch.int64)[:2]
    check(*backend.qkv(shape), sparsity=Pattern.from_lists(*map(every_other, lists)))


def test_a_key_listed_twice_counts_twice(general_backend):
    backend = general_backend
    q, k, v = backend.qkv(Shape(1, 20, 64, 1, 1))
    lists = (backend.ints(x)[None, None, None] for x in (2, [0, 0], 64, list(range(64))))
    out, lse = attnkit.attention(q, k, v, sparsity=Pattern.from_lists(*lists), return_lse=True)
    want_out, want_lse = reference.attention(q, k, v)
    assert_near("out", out, want_out, 5e-3)
    assert_near("lse", lse, want_lse + torch.tensor(3.0).log(), 2e-3)


def test_lists_over_a_packed_batch_with_every_option(general_backend):
    check_packed_with_every_option(general_backend, list_pattern)


def test_the_backward_over_lists_repeats_on_request(general_backend):
    check_repeatable(general_backend, list_pattern)


@pytest.mark.parametrize(
    ("place", "value", "name"),
    [
        (0, 99, "block_count"),
        (0, -1, "block_count"),
        (1, -64, "block_offset"),
        (1, 2**31 - 1, "block_offset"),
        (2, 2**30, "column_count"),
        (3, 90, "column_index"),
        (3, -(2**31), "column_index"),
    ],
)
def test_lists_that_point_outside(general_backend, monkeypatch, place, value, name):
    backend = general_backend
    q, k, v = backend.qkv(Shape(1, 9, 90, 1, 1))
    lists = [backend.ints(x)[None, None, None] for x in (2, [70, 5], 3, [89, 0, 4])]
    lists[place].view(-1)[0] = value
    if backend.name != "cpu":
        call = partial(attnkit.attention, q, k, v, sparsity=Pattern.from_lists(*lists))
        assert faulty(backend, call, "sparsity").isnan().all()
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    with pytest.raises(ValueError, match=name):
        attnkit.attention(q, k, v, sparsity=Pattern.from_lists(*lists))


@pytest.mark.gpu
def test_a_pattern_is_built_and_used_without_waiting_for_the_device(gpu_backend):
    q, k, v = gpu_backend.qkv(MEDIUM)
    dout, blocks = random_dout(q, v), random_map(gpu_backend, *sizes(MEDIUM))
    lists = random_lists(gpu_backend, *sizes(MEDIUM))

    def build_and_run():
        results = [run(q, k, v, dout, sparsity=Pattern.from_block_map(blocks))]
        if gpu_backend.name != "hopper":
            results.append(run(q, k, v, dout, sparsity=Pattern.from_lists(*lists)))
        return results

    build_and_run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which a wait is an error
        replayed = build_and_run()
    blocks.logical_not_()
    lists[0].floor_divide_(2)
    graph.replay()
    for got, want in zip(replayed, build_and_run(), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("wrong", [(2, 4, 2, 7), (2, 4, 3, 6), (2, 4, 3, 8), (2, 2, 3, 7), (3, 4, 3, 7)], ids=str)
def test_a_map_of_the_wrong_shape_names_both_shapes(wrong):
    pattern = Pattern.from_block_map(torch.ones(wrong, dtype=torch.bool))
    with pytest.raises(ValueError, match="sparsity") as caught:
        attnkit.attention(*CPU.qkv(MEDIUM), sparsity=pattern)
    assert str(wrong)[1:-1] in str(caught.value) and "2, 4, 3, 7" in str(caught.value)


def test_lists_for_another_block_size_name_both_shapes():
    pattern = Pattern.from_lists(*random_lists(CPU, *sizes(MEDIUM), block_q=128), block_q=64)
    with pytest.raises(ValueError, match=r"sparsity.*2, 4, 3.*2, 4, 5"):
        attnkit.attention(*CPU.qkv(MEDIUM), sparsity=pattern)


def test_a_call_refuses_what_is_not_a_pattern_for_it():
    with pytest.raises(TypeError, match="sparsity"):
        attnkit.attention(*CPU.qkv(MEDIUM), sparsity=random_map(CPU, *sizes(MEDIUM)))
    inputs, options = CPU.packed(FEW_PACKINGS[0])
    with pytest.raises(ValueError, match="max_seqlen"):
        attnkit.attention(*inputs, sparsity=map_pattern(CPU, (4, 1), 70, 40), **options)


MAP, COUNT, STARTS = torch.ones(1, 2, 3, 4, dtype=torch.bool), torch.ones(1, 2, 3).int(), torch.ones(1, 2, 3, 5).int()


@pytest.mark.parametrize(
    ("build", "arguments", "name"),
    [
        (Pattern.from_block_map, (MAP.tolist(),), "block_map"),
        (Pattern.from_block_map, (MAP.float(),), "block_map"),
        (Pattern.from_block_map, (MAP[0, 0, 0],), "block_map"),
        (Pattern.from_block_map, (MAP, 32), "block_q"),
        (Pattern.from_block_map, (MAP, 128, 256), "block_k"),
        (Pattern.from_lists, (COUNT.float(), STARTS), "block_count"),
        (Pattern.from_lists, (COUNT, STARTS[:, :, :2]), "block_offset"),
        (Pattern.from_lists, (STARTS, COUNT), "block_offset"),
        (Pattern.from_lists, (COUNT, STARTS, COUNT), "column_index"),
        (Pattern.from_lists, (COUNT, STARTS, None, STARTS), "column_count"),
        (Pattern.from_lists, (COUNT, STARTS, COUNT[..., :2], STARTS[:, :, :2]), "column_"),
        (Pattern.from_lists, (COUNT, STARTS, COUNT, STARTS, 96), "block_q"),
    ],
)
def test_a_bad_pattern_is_refused_when_it_is_built(build, arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        build(*arguments)


def test_a_map_reports_its_counts_and_density():
    pattern = Pattern.from_block_map(torch.tensor([[[[1, 0], [0, 0]], [[1, 1], [0, 1]]]]), 64, 128)
    assert (pattern.block_q, pattern.block_k, pattern.lists) == (64, 128, None)
    counts = pattern.counts(130)
    assert (counts.dtype, counts.shape) == (torch.int32, (1, 2, 2, 130))
    assert counts.sum(-1).tolist() == [[[128, 0], [130, 2]]]
    assert pattern.density() == 0.5


def test_lists_report_their_counts_and_density():
    rows = ([2, 0], [[90, 0, 7], [1, 2, PADDING]], [0, 1], [[3, 3], [99, 3]])
    pattern = Pattern.from_lists(*(torch.tensor(x)[None, None] for x in rows))
    assert pattern.block_map is None and len(pattern.lists) == 4
    assert pattern.counts(100).tolist() == [[[[1] * 64 + [0] * 26 + [1] * 10, [0] * 99 + [1]]]]
    assert pattern.density(100) == pytest.approx(75 / 200)
    with pytest.raises((TypeError, ValueError), match="keys"):
        pattern.density()
    twice = Pattern.from_lists(torch.tensor([[[2]]]), torch.tensor([[[[0, 60]]]]))
    assert twice.counts(70).flatten().tolist() == [1] * 60 + [2] * 4 + [1] * 6


def test_a_plot_shows_the_chosen_head(tmp_path):
    blocks = torch.zeros(1, 2, 3, 5, dtype=torch.bool)
    blocks[0, 1, 2] = True
    pictures = [Pattern.from_block_map(blocks).plot(index=n).axes[0].images[0].get_array() for n in (0, 1)]
    assert not pictures[0].any() and pictures[1].mean() == pytest.approx(1 / 3)
    list_pattern(CPU, (1, 2), 200, 300).plot(300).savefig(tmp_path / "lists.png")
    assert (tmp_path / "lists.png").read_bytes().startswith(b"\x89PNG")
