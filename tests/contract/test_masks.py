"""Bool and additive masks."""

from itertools import product

import pytest
import torch
from support.compare import check
from support.shapes import FEW_SHAPES, MEDIUM, SHAPES, TINY, Shape, aligned
from support.strides import aligned_pitch, last_axis_outermost, unaligned
from torch import bfloat16, float16, float32


def key_padding(backend, batch, keys):
    """(B, 1, 1, Sk), with holes, hidden runs that cover whole tiles, and an entry with no key at all."""
    j = torch.arange(keys, device=backend.device)
    start = backend.randint(0, keys // 2, batch)[:, None]
    run_hidden = (j >= start) & (j < start + keys // 2)
    patterns = torch.stack(
        [
            ~run_hidden & backend.coins(batch, keys, p=0.9),
            j < start + 1,  # padded on the right
            j >= start + keys // 3,  # padded on the left
            torch.zeros_like(run_hidden),
            torch.ones_like(run_hidden),
            (j == keys - 1).expand(batch, keys),
        ]
    )
    entries = torch.arange(batch, device=backend.device)
    return patterns[entries % len(patterns), entries][:, None, None]


def additive(keep, hidden, dtype):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, hidden)


def test_bool_mask(backend):
    for shape in backend.affordable(aligned(SHAPES)):
        mask = backend.coins(shape.batch, shape.heads, shape.queries, shape.keys)
        mask[:, :, 1::5] = False
        mask[:, :, ::2, : shape.keys // 2] = False  # these rows meet their first key late
        check(*backend.qkv(shape), mask=mask, lse_gradient=True)


def test_bool_mask_under_every_broadcast(backend):
    shape = backend.affordable([TINY, Shape(2, 140, 200, 2, 1)])[-1]
    q, k, v = backend.qkv(shape)
    full = (shape.batch, shape.heads, shape.queries, shape.keys)
    sizes = [*product(*((size, 1) for size in full)), full[1:], full[2:], full[3:], ()]
    for size in backend.sample(sizes, 7):
        check(q, k, v, mask=backend.coins(*size))
    check(q, k, v, mask=backend.coins(shape.batch, 1, 1, shape.keys).expand(full))
    check(q, k, v, mask=last_axis_outermost(backend.coins(*full)))


@pytest.mark.parametrize(
    ("dtype", "dim", "causal", "store"), [(bfloat16, 128, False, aligned_pitch), (float16, 32, True, unaligned)]
)
def test_key_padding_mask(backend, dtype, dim, causal, store):
    for shape in backend.affordable([Shape(4, 9, 90, 1, 1), Shape(6, 130, 700, 2, 1), *SHAPES[2:]]):
        check(*backend.qkv(shape, dtype, dim), mask=store(key_padding(backend, shape.batch, shape.keys)), causal=causal)


def test_additive_mask_with_minus_infinity(backend):
    for shape in backend.affordable(FEW_SHAPES):
        size = (shape.batch, 1, shape.queries, shape.keys)
        mask = backend.randn(*size).masked_fill(~backend.coins(*size), -torch.inf)
        mask[:, :, 2] = -torch.inf
        mask[:, :, ::2, : shape.keys // 2] = -torch.inf
        check(*backend.qkv(shape), mask=unaligned(mask), lse_gradient=True)


def test_additive_key_padding_mask(backend):
    for shape in backend.affordable(aligned([Shape(4, 9, 90, 1, 1), Shape(6, 130, 700, 2, 1), FEW_SHAPES[-1]])):
        keep = key_padding(backend, shape.batch, shape.keys)
        inputs = backend.qkv(shape, bfloat16, 32)
        check(*inputs, mask=additive(keep, -torch.inf, float32))
        # A finite mask hides nothing in an entry that is all padding, so its tiles cannot be skipped.
        check(*inputs, mask=additive(keep, -1e9, float32), exact_dtype=float32)


@pytest.mark.parametrize(
    ("dtype", "dim", "mask_dtype"), [(float16, 64, float16), (bfloat16, 64, float32), (float32, 32, float32)], ids=str
)
def test_finite_masks_are_numbers(backend, dtype, dim, mask_dtype):
    """A row that is all -3e4 keeps its softmax. A row that is all -1e9 or less is uniform, because fp32 has no digits
    left for the scores: there the truth is fp32 eager PyTorch, in the backward too."""
    backend.require(dtype)
    values = {-3e4, torch.finfo(mask_dtype).min} | ({-1e9} if mask_dtype == float32 else set())
    for shape, value in product(backend.affordable([Shape(1, 20, 150, 1, 1), MEDIUM]), sorted(values)):
        keep = backend.coins(shape.batch, 1, shape.queries, shape.keys)
        keep[:, :, ::3] = False
        keep[:, :, 1::3, :128] = False
        mask = unaligned(additive(keep, value, mask_dtype))
        check(*backend.qkv(shape, dtype, dim), mask=mask, exact_dtype=float32 if value <= -1e9 else torch.float64)
