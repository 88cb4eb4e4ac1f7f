"""What an emitted function needs and Triton lacks. None makes a tensor from nothing, so Gluon can call them."""

import math

import triton
import triton.language as tl

LOG2E = tl.constexpr(math.log2(math.e))
QUARTER_PI = tl.constexpr(math.pi / 4)


@triton.jit
def low_float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def clamped(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index counts from the end, and one out of range stands for the last.

    Without a sign, a negative index is larger than its sum with the size, and any other is smaller.
    """
    TYPE: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    index, size = index.to(TYPE), tl.cast(size, TYPE)
    return tl.minimum(tl.minimum(index, index + size), size - 1).to(tl.int32)


@triton.jit
def offset_of(indices: tl.tuple, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.cast(0, tl.int32)
    for axis in tl.static_range(len(indices)):
        offset += clamped(indices[axis], sizes[axis]) * strides[axis]
    return offset


@triton.jit
def gather(pointers: tl.tensor) -> tl.tensor:
    """`tl.load`, for NVIDIA. The compiler may merge equal ones and take them out of loops, and each thread reads
    what it needs. Triton's own would bring a tile through shared memory, in several stages.
    """
    TYPE: tl.constexpr = pointers.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    addresses = [pointers.to(tl.int64)]
    if BITS == 8:
        x = tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", addresses, tl.int32, True, 1)
    elif BITS == 16:
        x = tl.inline_asm_elementwise("ld.global.b16 $0, [$1];", "=h,l", addresses, tl.int16, True, 1)
    elif BITS == 32:
        x = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", addresses, tl.int32, True, 1)
    else:
        x = tl.inline_asm_elementwise("ld.global.b64 $0, [$1];", "=l,l", addresses, tl.int64, True, 1)
    return x if BITS == 8 else x.to(TYPE, bitcast=True)


@triton.jit
def quotient(x: tl.tensor, word: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """An int32 x // n, from the second of n's words. For x < 0 that is ~(~x // n)."""
    sign = x >> 31 if SIGNED else 0
    high = tl.umulhi((x ^ sign).to(tl.uint32) << 1, (word >> 32).to(tl.uint32))
    return (high >> word.to(tl.uint32)).to(tl.int32) ^ sign


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's own rounds towards 0."""
    x, y = tl.broadcast(x, y)
    if x.dtype.is_floating():
        q = tl.floor(tl.div_rn(x, y))
        rest = tl.fma(-q, y, x)
    else:
        y = tl.where(y == 0, 1, y)
        q = x // y
        rest = x - q * y
    return tl.where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), q - 1, q)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - floor_divide(x, y) * tl.where(y == 0, 1, y)


@triton.jit
def bitwise_left_shift(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((y >= 0) & (y < 64), x << (y & 63), 0)


@triton.jit
def bitwise_right_shift(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    LAST: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((y >= 0) & (y < LAST), y, LAST)


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    is_odd = y.to(tl.int64) & 1 != 0
    if x.dtype.is_floating():
        size = tl.exp2(y * tl.log2(tl.abs(x)))
        signed = tl.where(y == tl.floor(y), tl.where(is_odd, -size, size), float("nan"))
        power = tl.where((y == 0) | (x == 1), 1.0, tl.where(x < 0, signed, size))
    else:
        power, square = tl.where(is_odd, x, 1), x * x
        for bit in tl.static_range(1, 6):  # Any higher power of 2 overflows.
            power, square = tl.where((y >> bit) & 1 != 0, power * square, power), square * square
        power = tl.where(((y < 0) & (tl.abs(x) != 1)) | ((y != 0) & (x == 0)), 0, power)
    return power


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    """To even."""
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@triton.jit
def bfloat16(x: tl.tensor) -> tl.tensor:
    """The nearest one, or the even one of two. The interpreter's own cast does not round so."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """The series, about the nearest of 0, 1 and infinity."""
    size = tl.abs(x)
    is_far, is_near = size > 2.4142, size < 0.4142
    t = tl.where(is_far, -1.0, tl.where(is_near, size, size - 1)) / tl.where(
        is_far, size, tl.where(is_near, 1.0, size + 1)
    )
    u = t * t
    series = t + t * u * (
        -1 / 3 + u * (1 / 5 + u * (-1 / 7 + u * (1 / 9 + u * (-1 / 11 + u * (1 / 13 - u * (1 / 15))))))
    )
    y = tl.where(is_near, series, series + tl.where(is_far, 2.0, 1.0) * QUARTER_PI)
    return tl.where(x < 0, -y, y)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * (1 / 5 - x * (1 / 6))))))
    return tl.where(tl.abs(x) < 0.0625, series, tl.log(1 + x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(tl.abs(x) < 0.125, series, tl.exp(x) - 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if QUICK:
        # One instruction, and as accurate as fp16.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # The closed form cancels near zero, where the series is exact to fp32.
        x2 = x * x
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835 - x2 * (1382 / 155925)))))
        y = tl.where(x2 < 0.125, series, 1 - 2 / (tl.exp2(tl.minimum(x, 20.0) * (2 * LOG2E)) + 1))
        y = tl.where(x == x, y, x)
    return y
