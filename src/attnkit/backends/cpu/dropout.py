"""The dropout streams, which the GPU kernels match bit for bit.

Philox is from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). A 32-bit word is held in an int64,
since PyTorch has little unsigned arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
ROUNDS = 10
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

Word = Any
"""An int, or an int64 tensor of them."""


def _multiply(word: Word, factor: int) -> tuple[Word, Word]:
    """The product's high and low words. It may wrap into an int64's sign, which leaves its bits right."""
    product = word * factor
    return (product >> 32) & WORD, product & WORD


def philox4x32(counter: tuple[Word, Word, Word, Word], key: tuple[int, int]) -> tuple[Word, Word, Word, Word]:
    (a, b, c, d), (key_0, key_1) = counter, key
    for _ in range(ROUNDS):
        (high_a, low_a), (high_c, low_c) = _multiply(a, 0xD2511F53), _multiply(c, 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ key_0, low_c, high_a ^ d ^ key_1, low_a
        key_0, key_1 = (key_0 + KEY_STEPS[0]) & WORD, (key_1 + KEY_STEPS[1]) & WORD
    return a, b, c, d


def philox2x32(counter: tuple[Word, Word], key: Word) -> tuple[Word, Word]:
    a, b = counter
    for _ in range(ROUNDS):
        high, low = _multiply(a, 0xD256D193)
        a, b = high ^ key ^ b, low
        key = (key + KEY_STEPS[0]) & WORD
    return a, b


def state_words(rng_state: Tensor) -> list[tuple[int, int]]:
    """The seed and the offset, each as its low and high word."""
    return [(value & WORD, (value >> 32) & WORD) for value in rng_state.tolist()]


def head_streams(rng_state: Tensor, batch: Tensor, head: Tensor) -> Tensor:
    """(..., 3): where each head's counters start along the queries and along the keys, and the head's key."""
    seed, offset = state_words(rng_state)
    return torch.stack(philox4x32((*offset, batch, head), seed)[:3], -1)


def dropped(streams: Tensor, rows: slice, columns: slice, threshold: int) -> Tensor:
    """(..., rows, columns): True where dropout removes a probability.

    One call gives 16 bits to each of (i, j), (i, j + 8), (i + 8, j) and (i + 8, j + 8), since one GPU thread holds
    those four scores of a tensor core's result. So the tile is widened to multiples of 16, and cut back at the end.
    """
    row_start, column_start, key = streams[..., None, None, None, None].unbind(-5)
    i, j = _counters(rows)[:, :, None, None], _counters(columns)
    words = philox2x32(((i + row_start) & WORD, (j + column_start) & WORD), key)
    halves = [torch.stack(((word & 0xFFFF) < threshold, (word >> 16) < threshold), -2) for word in words]
    wide = torch.stack(halves, -5).flatten(-3).flatten(-4, -2)
    return wide.narrow(-2, rows.start % 16, rows.stop - rows.start).narrow(
        -1, columns.start % 16, columns.stop - columns.start
    )


def _counters(span: slice) -> Tensor:
    """(n, 8): the first 8 positions of each aligned run of 16 that meets `span`."""
    return torch.arange(span.start & ~15, span.stop, 16, device="cpu")[:, None] + torch.arange(8, device="cpu")
