"""Reads a bool mask over the keys as bits, on NVIDIA's GPUs.

A thread holds scores from all across a tile, so it would load dozens of the mask's bytes. Here each of a warp's 32
threads loads one, and a vote hands all of them to everyone.
"""

import torch
import triton
import triton.language as tl

from attnkit.backends.common.sequences import Sequence
from attnkit.backends.common.strided import Strided, plane
from attnkit.problem import Problem

VOTE = tl.constexpr(
    "{ .reg .pred p; .reg .b32 lane, byte; .reg .b64 at; mov.u32 lane, %laneid; setp.lt.s32 p, lane, $2;"
    " cvt.u64.u32 at, lane; add.s64 at, at, $1; mov.b32 byte, 0; @p ld.global.u8 byte, [at];"
    " setp.ne.u32 p, byte, 0; vote.sync.ballot.b32 $0, p, -1; }"
)
"""A word from the 32 bytes at $1, of which only the first $2 are read."""


def has_key_bits(problem: Problem) -> bool:
    mask = problem.inputs.mask
    if mask is None or problem.machine.kind != "cuda":
        return False
    return mask.dtype == torch.bool and mask.step(-2) == 0 and mask.step(-1) == 1


@triton.jit
def key_bits(mask: Strided, sequence: Sequence, head: tl.tensor, start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Not 0 where the mask keeps key start + offsets. `offsets` is a range from 0, shaped [1, n]."""
    origin, words = plane(mask, sequence.batch, head) + start, offsets * 0
    for first in tl.static_range(0, offsets.shape[1], 32):
        operands = [origin + first, sequence.key_end - start - first]
        word = tl.inline_asm_elementwise(VOTE, "=r,l,r", operands, tl.int32, False, 1)
        words = tl.where(offsets & ~31 == first, word >> (offsets & 6), words)
    return words & (1 << (offsets & 25))  # As in `across`: only bits 1 and 2 of an offset differ between threads.
