"""Which keys a query sees: causal, window, q_offset and key_range."""

import pytest
import torch
from support.compare import assert_near, assert_same, check, random_dout, run
from support.shapes import FEW_SHAPES, MEDIUM, SHAPES, TINY, Shape
from torch import bfloat16, float16

import attnkit


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"causal": True}, ["11100", "11110", "11111"]),
        ({"causal": True, "q_offset": 0}, ["10000", "11000", "11100"]),
        ({"causal": True, "q_offset": -2}, ["00000", "00000", "10000"]),
        ({"window": (1, 1)}, ["01110", "00111", "00011"]),
        ({"window": (1, 1), "causal": True}, ["01100", "00110", "00011"]),
        ({"window": (None, 1)}, ["11110", "11111", "11111"]),
        ({"window": (-1, -1)}, ["11111", "11111", "11111"]),
    ],
    ids=str,
)
def test_visible_keys_spelled_out(backend, options, rows):
    """Independent of the reference: with equal scores and one-hot values, the output shows the keys seen."""
    q, k, _ = backend.qkv(Shape(1, 3, 5, 1, 1))
    v = torch.eye(5, 64, dtype=q.dtype, device=q.device)[None, :, None]
    out = attnkit.attention(torch.zeros_like(q), k, v, **options)
    assert ["".join(str(int(x > 0)) for x in row) for row in out[0, :, 0, :5].tolist()] == rows


def test_window_on_both_sides(backend):
    for shape in backend.affordable(SHAPES):
        check(*backend.qkv(shape), window=(shape.keys // 3, 5))
        check(*backend.qkv(shape), window=(17, 200), causal=True, lse_gradient=True)
    for shape in backend.affordable([TINY, MEDIUM]):
        check(*backend.qkv(shape), window=(0, 0))
    if not backend.interpreted:
        for window in [(63, 64), (64, 63), (127, 0), (128, 1), (129, 128), (0, 256)]:
            check(*backend.qkv(Shape(1, 520, 520, 2, 1)), window=window)


def test_window_open_to_the_right(backend):
    for shape in backend.affordable(FEW_SHAPES):
        check(*backend.qkv(shape, bfloat16, 32), window=(shape.keys // 4, None))


def test_window_wider_than_32_bits(backend):
    for window in backend.sample([(2**31 - 1, 2**31 - 1), (2**40, 3), (-1, 2**62)], 3):
        check(*backend.qkv(TINY), window=window)


def test_integer_offset(backend):
    for shape in backend.affordable([TINY, MEDIUM]):
        for q_offset in backend.sample([-shape.queries // 2, 0, shape.keys - 3, -(2**40), 2**31 - 1], 3):
            check(*backend.qkv(shape), causal=True, q_offset=q_offset)


def test_offset_for_each_batch_entry(backend):
    """On the larger shapes some entries see nothing at all, and the rest see unlike numbers of tiles."""
    for shape in backend.affordable(SHAPES):
        q_offset = backend.randint(-shape.queries, shape.keys, shape.batch)
        check(*backend.qkv(shape, bfloat16, 128), window=(shape.keys // 2, 0), q_offset=q_offset)
    for q_offset in backend.sample(
        [backend.ints([7, 0, -2, 0])[::2], backend.ints(5), backend.ints([3, -4], torch.int64)], 3
    ):
        check(*backend.qkv(TINY, bfloat16, 128), window=(9, 0), q_offset=q_offset)


def _outside(start, end, keys, device):
    j = torch.arange(keys, device=device)
    return (j < (0 if start is None else start[:, None])) | (j >= (keys if end is None else end[:, None]))


@pytest.mark.parametrize(
    ("dtype", "dim", "sides", "causal"),
    [(float16, 64, "start end", False), (bfloat16, 128, "end", True), (float16, 32, "start", True)],
    ids=str,
)
def test_nan_outside_the_key_range_reaches_nothing(backend, dtype, dim, sides, causal):
    for shape in backend.affordable(SHAPES):
        q, k, v = backend.qkv(shape, dtype, dim)
        start = backend.randint(0, shape.keys // 2, shape.batch) if "start" in sides else None
        end = backend.randint(shape.keys // 2, shape.keys, shape.batch) if "end" in sides else None
        outside = _outside(start, end, shape.keys, backend.device)
        k[outside], v[outside] = torch.nan, torch.nan
        got = check(q, k, v, key_range=(start, end), causal=causal)
        for name in ("dk", "dv"):
            assert_near(f"{name} outside key_range", got[name][outside], torch.zeros_like(k[outside]), 0, shape)


def test_key_ranges_that_are_empty_whole_or_on_tile_edges(backend):
    ranges = backend.sample([(64, 128), (0, 0), (0, 260), (128, 256), (70, 70), (260, 260), (127, 129), (0, 1)], 4)
    q, k, v = backend.qkv(Shape(len(ranges), 20, 260, 1, 1))
    start, end = backend.ints(ranges, torch.int64).unbind(1)
    outside = _outside(start, end, 260, backend.device)
    k[outside], v[outside] = torch.inf, -torch.inf
    check(q, k, v, key_range=(start, end), lse_gradient=True)


def test_key_range_open_on_both_sides(backend):
    q, k, v = backend.qkv(TINY)
    dout = random_dout(q, v)
    assert_same(run(q, k, v, dout, key_range=(None, None)), run(q, k, v, dout))
