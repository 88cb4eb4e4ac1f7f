"""The Philox generators (Salmon et al., 2011): random bits as a function of a counter. All words are uint32."""

import triton
import triton.language as tl

ROUNDS = tl.constexpr(10)


@triton.jit
def halves(x: tl.tensor) -> tuple:
    """The low and high words of a 64-bit integer."""
    return x.to(tl.uint32), (x >> 32).to(tl.uint32)


@triton.jit
def _multiply(x: tl.tensor, FACTOR: tl.constexpr) -> tuple:
    return halves(x.to(tl.uint64) * FACTOR)


@triton.jit
def philox4(c0: tl.tensor, c1: tl.tensor, c2: tl.tensor, c3: tl.tensor, key0: tl.tensor, key1: tl.tensor) -> tuple:
    """Philox4x32-10."""
    for _ in tl.static_range(ROUNDS):
        low0, high0 = _multiply(c0, 0xD2511F53)
        low2, high2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0 += 0x9E3779B9
        key1 += 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def philox2(c0: tl.tensor, c1: tl.tensor, key: tl.tensor) -> tuple:
    """Philox2x32-10."""
    for _ in tl.static_range(ROUNDS):
        low, high = _multiply(c0, 0xD256D193)
        c0, c1 = high ^ key ^ c1, low
        key += 0x9E3779B9
    return c0, c1
