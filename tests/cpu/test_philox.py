import itertools

import pytest
import torch

from attnkit import attention_probs
from attnkit.backends.cpu.dropout import philox2x32, philox4x32

ONES = 0xFFFFFFFF


def as_ints_and_as_tensors(counter):
    return counter, tuple(torch.tensor(word) for word in counter)


# The known answers that come with the Random123 library.
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES, ONES), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox4x32(counter, key, answer):
    for words in as_ints_and_as_tensors(counter):
        assert tuple(map(int, philox4x32(words, key))) == answer


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        ((ONES, ONES), ONES, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox2x32(counter, key, answer):
    for words in as_ints_and_as_tensors(counter):
        assert tuple(map(int, philox2x32(words, key))) == answer


def test_attention_drops_what_the_stream_defines():
    seed, offset = 0xFEDCBA9876543210, 0x0123456789ABCDEF
    q, k = torch.zeros(2, 2, 3, 19, 4), torch.zeros(2, 2, 1, 40, 4)
    start = torch.tensor([0, 3, 11, 21])  # tiles that begin off a multiple of 16
    state = torch.tensor([seed - 2**64, offset])
    probs = attention_probs(q, k, layout="bhsd", key_range=(start, None), dropout_p=0.3, rng_state=state).flatten(0, 1)
    want = torch.zeros(probs.shape, dtype=torch.bool)
    for b, h in itertools.product(range(4), range(3)):
        w0, w1, w2, _ = philox4x32((offset & ONES, offset >> 32, b, h), (seed & ONES, seed >> 32))
        for i, j in itertools.product(range(19), range(start[b], 40)):
            x, y = philox2x32((((i & ~8) + w0) & ONES, ((j & ~8) + w1) & ONES), w2)
            word = y if i & 8 else x
            want[b, h, i, j] = (word >> 16 if j & 8 else word & 0xFFFF) < round(0.3 * 2**16)
    assert torch.equal(probs.signbit(), want)
