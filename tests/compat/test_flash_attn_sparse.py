"""The sparse functions of flash-attn's forks, and their utilities."""

import pytest
import torch
from compat.cases import DEVICE, assert_right, assert_trains, dense, ints, packed, randn, slopes

import attnkit
from attnkit.compat.flash_attn import sparse_attn_func, sparse_attn_varlen_func, sparse_attn_with_sla
from attnkit.compat.flash_attn.utils import sparse_utils as utils
from attnkit.sparse import similarity_blocks, topk_blocks


def spread(block_map, block_q, queries, keys):
    return block_map.bool().repeat_interleave(block_q, -2).repeat_interleave(64, -1)[..., :queries, :keys]


def lists(batch, rows, starts, columns):
    """Row r has one run, from starts[r], and these columns, before padding. Then the same as a mask of 300 keys."""
    counts = torch.ones(batch, 4, rows, dtype=torch.int32, device=DEVICE)
    offsets = torch.stack([ints(start, 640_000_000) for start in starts[:rows]]).expand(batch, 4, -1, -1)
    index, keys = ints(*columns, 10_000_000).expand(batch, 4, rows, -1), torch.arange(300, device=DEVICE)
    in_run = (keys >= offsets[..., :1]) & (keys < offsets[..., :1] + 64)
    return (counts, offsets, len(columns) * counts, index), in_run | torch.isin(keys, ints(*columns))


@pytest.mark.parametrize("block_q", [64, 128])
def test_the_lists_shape_gives_the_block_and_gradients_flow(block_q):
    q, k, v = dense(150, 300)
    given, mask = lists(2, -(-150 // block_q), (37, 128, 250), (200, 3))
    options = {"mask": mask.repeat_interleave(block_q, 2)[:, :, :150], "scale": 0.2, "causal": True}
    assert_trains(lambda *x: sparse_attn_func(*x, *given, 0.0, 0.2, True), q, k, v, **options)


def test_score_terms_the_lse_and_a_buffer():
    (q, k, v), (given, mask) = dense(50, 300), lists(2, 1, (37,), (200, 3))
    buffer = torch.empty_like(q)
    out, lse = sparse_attn_func(
        q, k, v, *given, softcap=4.0, alibi_slopes=slopes(), return_softmax_lse=True, out=buffer
    )
    assert out is buffer
    assert_right({"out": out, "lse": lse}, q, k, v, mask=mask, softcap=4.0, alibi_slopes=slopes())


def test_is_sla_never_looks_at_the_columns():
    (q, k, v), (given, mask) = dense(50, 300), lists(2, 1, (64,), ())
    junk = torch.full((7,), -5, device=DEVICE)
    out = sparse_attn_func(q, k, v, *given[:2], junk, junk, is_sla=True, enable_dynamic_skip=True, pv_threshold=1)
    assert_right({"out": out}, q, k, v, mask=mask)


def test_varlen_counts_keys_from_each_sequences_start():
    qkv, edges, where = packed()
    given, mask = lists(3, 2, (4, 3), (0, 2))
    options = {"mask": mask.repeat_interleave(64, 2)[:, :, :70, :75], "max_seqlen_q": 70, "max_seqlen_k": 75}
    assert_trains(
        lambda *x: sparse_attn_varlen_func(*x, *given, *edges, causal=True), *qkv, causal=True, **options, **where
    )


@pytest.mark.parametrize(("queries", "block_q"), [(200, 64), (2049, 128)])
def test_sla_attends_to_the_best_blocks(queries, block_q):
    q, k, v = (x[:1] for x in dense(queries, 300))
    mask = spread(topk_blocks(q, k, 0.5, block_q=block_q).block_map, block_q, queries, 300)
    assert_trains(lambda *x: sparse_attn_with_sla(*x, 0.5, "elu", False), q, k, v, mask=mask)
    assert [sparse_attn_with_sla(q, k, v, topk, return_sparsity=True)[1] for topk in (0.5, 0.1)] == [0.4, 0.2]


def test_sla_returns_the_inputs_dtype_and_fp8_wins():
    q, k, v = dense(200, 300)
    exact, rounded = sparse_attn_with_sla(q, k, v, 0.5), sparse_attn_with_sla(q, k, v, 0.5, use_fp8=True)
    assert rounded.dtype == q.dtype and 0.01 < (rounded - exact).float().norm() / exact.float().norm() < 0.12
    wide = sparse_attn_with_sla(q.float(), k.float(), v.float(), 0.5)
    assert wide.dtype == torch.float32
    torch.testing.assert_close(wide.bfloat16(), exact)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8], ids=str)
def test_converters(dtype):
    block_map = torch.tensor([[[[0, 0, 1, 0, 1], [0] * 5, [1] * 5]]], device=DEVICE).to(dtype)
    pad = 10_000_000
    offsets = [[2, 4, pad, pad, pad], [pad] * 5, [0, 1, 2, 3, 4]]
    for convert, want in (
        (utils.block_map_to_block_offset, offsets),
        (utils.block_map_to_block_offset_triton, offsets),
        (utils.block_map_lut, [[2, 2, 9_999_995, 0, 0], [9_999_999, 0, 0, 0, 0], [0, 1, 1, 1, 1]]),
        (utils.block_map_lut_triton, [[2, 2, 0, 0, 0], [0] * 5, [0, 1, 1, 1, 1]]),
    ):
        entries, counts = convert(block_map)
        assert entries.dtype == counts.dtype == torch.int32
        assert (entries.tolist(), counts.tolist()) == ([[want]], [[[2, 0, 5]]])


def test_hyperparameters_become_one_for_each_head():
    for given in (2, 2.0, torch.tensor(2.0), torch.full((3,), 2.0)):
        found = utils.hyperparameter_check(given, 3, DEVICE)
        assert found.tolist() == [2, 2, 2] and found.device.type == DEVICE


def test_top_k_maps_in_both_layouts():
    q, k, _ = dense(200, 450)
    for (block_map, indices, count), block_q in (
        (utils.get_block_map(q.transpose(1, 2), k.transpose(1, 2), 0.4), 64),
        (utils.get_block_map_fast(q, k, 0.4), 128),
    ):
        assert (block_map.dtype, indices.dtype, count, indices.shape[-1]) == (torch.int8, torch.int64, 3, 3)
        assert torch.equal(block_map.bool(), topk_blocks(q, k, 0.4, block_q=block_q).block_map)
        assert torch.equal(torch.zeros_like(block_map).scatter(-1, indices, 1), block_map)


def leaning(length, block):
    """(1, 2, length, 64), whose rows lean one way in each block."""
    return randn(1, 2, length, 64) + randn(1, 2, 16, 64).repeat_interleave(block, 2)[:, :, :length]


def test_meansim_is_the_similarity_selector():
    q, k = leaning(256, 128), leaning(640, 64)
    found = utils.get_block_map_meansim(q, k, cdfthreshd=torch.tensor([0.5, 0.8]))
    want = similarity_blocks(q, k, mass=torch.tensor([0.5, 0.8], device=DEVICE), layout="bhsd").block_map
    assert torch.equal(found, want) and not found.all()
    assert utils.get_block_map_meansim(randn(1, 2, 256, 64), randn(1, 2, 640, 64)).all()
    for flag, convert in (
        ("return_lut", utils.block_map_lut_triton),
        ("return_block_offset", utils.block_map_to_block_offset),
    ):
        got = utils.get_block_map_meansim(q, k, cdfthreshd=torch.tensor([0.5, 0.8]), **{flag: True})
        assert all(map(torch.equal, got, convert(found)))


def test_meansim_top_k_short_blocks_causal_and_sink():
    q, k = leaning(300, 128), leaning(600, 64)
    best = topk_blocks(q[:, :, :256], k[:, :, :576], 0.34, layout="bhsd").block_map
    found = utils.get_block_map_meansim(q, k, cdfthreshd=None, topk=0.35)
    assert torch.equal(found[..., :2, :9], best) and found[..., 2, :].all() and found[..., 9].all()
    k[:, :, :64] = -q[:, :, 128:192]  # the worst block for the second row
    plain, sunk = (
        utils.get_block_map_meansim(q, k, True, cdfthreshd=None, topk=0.2, attention_sink=x) for x in (False, True)
    )
    assert plain.sum(-1).tolist() == [[[2, 2, 6]] * 2] and plain[..., 0, :2].all() and not plain[..., 1, 4:].any()
    assert not plain[..., 1, 0].any() and sunk[..., 0].all() and torch.equal(sunk[..., 1:], plain[..., 1:])


def test_a_converted_map_means_the_same_pattern():
    q, k, v = dense(200, 300)
    pattern = topk_blocks(q, k, 0.5)
    indices, counts = utils.block_map_to_block_offset(pattern.block_map)
    out = sparse_attn_func(q, k, v, counts, 64 * indices, 0 * counts, indices[..., :1])
    torch.testing.assert_close(out, attnkit.attention(q, k, v, sparsity=pattern), atol=2e-2, rtol=2e-2)


def test_what_cannot_be_honoured_is_named():
    (q, k, v), (given, _) = dense(50, 300), lists(2, 1, (37,), (200, 3))
    for words, call in {
        r"block_count has shape \(2, 4, 1\); for 300 queries.* 5 for blocks of 64, or 3": lambda: sparse_attn_func(
            k, k, v, *given
        ),
        "return_attn_probs": lambda: sparse_attn_func(q, k, v, *given, return_attn_probs=True),
        "out has shape": lambda: sparse_attn_func(q, k, v, *given, out=k),
        "feature_map is 'hedgehog'": lambda: sparse_attn_with_sla(q, k, v, feature_map="hedgehog"),
        "topk is 20": lambda: sparse_attn_with_sla(q, k, v, 20),
        "topk needs cdfthreshd=None": lambda: utils.get_block_map_meansim(q, q, topk=0.5),
        "both True": lambda: utils.get_block_map_meansim(q, q, return_lut=True, return_block_offset=True),
        r"hyper has shape \(2,\)": lambda: utils.hyperparameter_check(torch.ones(2), 3, "cpu"),
        "hyper is 'high'": lambda: utils.hyperparameter_check("high", 3, "cpu"),
        "block_map has shape": lambda: utils.block_map_lut(given[0]),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
