"""What a forward keeps beside its output, for the backward's delta = rowsum(out * dout).

An error in a row's delta adds that error times the row's mean key to its dq. Where attention is spread over many values
with an offset, the output is large and dq small, so two roundings would each cost dq many times eager's error.

The *rest* undoes that of a 16-bit output. A byte holds eight bits of the fp32 number: the last one kept, which tells
which way it was rounded, and the next seven.

The *gain* undoes that of the weights, which may all go one way. It is the sum of a row's weights over their sum as they
were rounded, so with it an offset in the values comes through whole.
"""

import torch
import triton
import triton.language as tl


def rest_shift(dtype: torch.dtype) -> tl.constexpr:
    """Where the byte starts in an fp32 number."""
    return tl.constexpr(9 if dtype == torch.bfloat16 else 6)


@triton.jit
def rest_of(out: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return ((out.to(tl.int32, bitcast=True) + 2 ** (SHIFT - 1)) >> SHIFT).to(tl.int8)


@triton.jit
def exact_out(out: tl.tensor, rest: tl.tensor, gain: tl.tensor, lse: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """`gain` times the fp32 number with that byte that is nearest to `out`, which is [M, N].

    A row that attends to one key is that key's value, and differs from this only by the noise of a logit in fp32. So
    eight channels that all lie within that noise stay as they are.
    """
    if rest is None:
        exact = out * gain
    else:
        bits = out.to(tl.int32, bitcast=True)
        gaps = tl.where(out == 0, 0, ((rest.to(tl.int32) << 24) - (bits << (24 - SHIFT))) >> (24 - SHIFT))
        gaps = ((bits + gaps).to(tl.float32, bitcast=True) * gain).to(tl.int32, bitcast=True) - bits
        gaps = gaps.reshape(out.shape[0], out.shape[1] // 8, 8)
        noise = tl.minimum(2 * tl.abs(lse), 2.0 ** (SHIFT + 5)).to(tl.int32)[:, :, None]
        gaps = tl.where(tl.max(tl.abs(gaps), 2, keep_dims=True) > noise, gaps, 0)
        exact = (bits + gaps.reshape(out.shape)).to(tl.float32, bitcast=True)
    return exact
