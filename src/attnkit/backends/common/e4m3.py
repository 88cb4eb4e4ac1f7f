"""e4m3 numbers, which the kernels hold as bytes. Only NVIDIA cards from sm_89 on convert them in hardware."""

import torch
import triton
import triton.language as tl

from attnkit.problem import E4M3
from attnkit.runtime.machine import Machine

LARGEST = tl.constexpr(torch.finfo(E4M3).max)


def is_native(machine: Machine) -> tl.constexpr:
    return tl.constexpr(machine.kind == "cuda" and int(machine.arch) >= 89)


@triton.jit
def from_e4m3(bits: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """To fp16, which holds each of them exactly."""
    if NATIVE:
        x = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size, sign = (bits & 0x7F).to(tl.uint16), (bits & 0x80).to(tl.uint16)
        word = tl.where(size == 0x7F, 0x7FFF, size << 7 | sign << 8).to(tl.uint16)
        x = (word.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)  # The exponents' biases differ by 8.
    return x


@triton.jit
def to_e4m3(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """From fp32, to the nearest finite number. NaN stays NaN."""
    if NATIVE:
        bits = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), LARGEST)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        # Adding 2^20 times as much leaves the three leading bits, rounded, at the end of the mantissa.
        large = (exponent + 20) << 23
        steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        bits = tl.where(x == x, ((exponent - (127 - 6)) * 8 + steps) | sign, 0x7F).to(tl.uint8)
    return bits
