"""Matrix products over a head size that need not be a power of 2.

Shared memory holds tiles as wide as the next power of 2, and TMA fills the spare columns with zeros. The products take
only the *spans* that are in use, so 96 costs what 64 + 32 do. An accumulator is a tuple, with one tensor for each span.
An operand is one tile, or such a tuple, whose members may be in registers or be *bands* of 64 columns, with no spares.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.common.strided import Strided, store_rows
from attnkit.backends.hopper.channels import bands
from attnkit.runtime.sizes import next_power_of_2

Spans = tuple[tuple[int, int], ...]

WIDEST = 256
"""The columns of one accumulator. A wider result takes two launches, each of which works out the scores."""


def tile_width(size: int) -> int:
    return max(32, next_power_of_2(size))


def spans_of(size: int, widest: int = 128) -> Spans:
    """(first column, width) pairs."""
    size, width = int(size), tile_width(size)
    if width < 128 or (width == widest == 128 and size > 96):
        return ((0, width),)
    step = min(width // 2, widest)
    return tuple((at, min(step, max(next_power_of_2(size - at), min(width // 8, 32)))) for at in range(0, size, step))


def spans_from(size: int, first: int, widest: int = 128) -> Spans:
    """Those that one accumulator holds."""
    return tuple(span for span in spans_of(size, widest) if first <= span[0] < first + WIDEST)


def constant(spans: Spans) -> tuple[tuple[Any, ...], ...]:
    return tuple((gl.constexpr(first), gl.constexpr(width)) for first, width in spans)


@gluon.constexpr_function
def result_layout(width: int, bits: int = 16) -> Any:
    """How a warpgroup's registers hold a product of 64 x width, whose operands have this many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def zeros(spans: gl.tuple, BITS: gl.constexpr = 16) -> tuple:
    result = ()
    for at in gl.static_range(len(spans)):
        result += (gl.zeros([64, spans[at][1]], gl.float32, result_layout(spans[at][1], BITS)),)
    return result


@gluon.jit
def columns(tile: gl.base_value, spans: gl.tuple, AT: gl.constexpr) -> gl.base_value:
    """An operand's part for one span."""
    if isinstance(tile, gl.tuple):
        part = tile[AT] if spans[AT][1] == tile[AT].shape[1] else tile[AT].slice(0, spans[AT][1], dim=1)
    else:
        part = tile if spans[AT][1] == tile.shape[1] else tile.slice(spans[AT][0], spans[AT][1], dim=1)
    return part


@gluon.jit
def held(tile: gl.base_value, spans: gl.tuple, COUNT: gl.constexpr, WIDTH: gl.constexpr) -> tuple:
    """The first COUNT spans of the left operand of 64 x WIDTH scores, in registers. That spares shared memory's
    bandwidth, of which a product of 64 x 64 would otherwise take all."""
    parts = ()
    for at in gl.static_range(COUNT):
        parts += (columns(tile, spans, at).load(gl.DotOperandLayout(0, result_layout(WIDTH), 2)),)
    return parts


@gluon.jit
def resident(tiles: gl.shared_memory_descriptor, at: gl.tensor, count: gl.tensor, BANDS: gl.constexpr = 1) -> Any:
    """A tile that every step reads. The added zero keeps its descriptors from being hoisted, and then spilled."""
    return bands(tiles, at + (count >> 31), BANDS)


@gluon.jit
def start_scores(a: gl.base_value, b: gl.base_value, spans: gl.tuple, a_held: gl.tuple) -> Any:
    """Issues a b^T, as one group of products for each span. `a_held` is what `held` made of a, if anything."""
    first = columns(b, spans, 0)
    WIDTH: gl.constexpr = first.shape[0]
    total = gl.zeros([64, WIDTH], gl.float32, result_layout(WIDTH, first.dtype.primitive_bitwidth))
    for at in gl.static_range(len(spans)):
        right = columns(b, spans, at).permute((1, 0))
        if at < len(a_held):
            total = warpgroup_mma(a_held[at], right, total, use_acc=at > 0, is_async=True)
        else:
            total = warpgroup_mma(columns(a, spans, at), right, total, use_acc=at > 0, is_async=True)
    return total


@gluon.jit
def start_sums(weights: gl.tensor, b: gl.shared_memory_descriptor, spans: gl.tuple, sums: gl.tuple) -> tuple:
    """Issues sums + weights b, likewise. `weights` is in registers."""
    started = ()
    for at in gl.static_range(len(spans)):
        left = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[at].type.layout, 2), assert_trivial=True)
        started += (warpgroup_mma(left, columns(b, spans, at), sums[at], is_async=True),)
    return started


@gluon.jit
def packed(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """x.to(dtype), two to a word. Carried round a loop as 16-bit values, they would be packed again in every step."""
    CODE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpacked(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Undoes that, at no cost."""
    return (
        gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True).reshape(64, 2 * words.shape[1])
    )


@gluon.jit
def in_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """x.to(dtype). Next to a select, or to a conversion back, the compiler would round them one by one."""
    return gl.convert_layout(unpacked(packed(x, dtype), dtype), x.type.layout, assert_trivial=True)


@gluon.jit
def finished(started: gl.tuple, NEWER: gl.constexpr = 0) -> tuple:
    """Waits for products, while the NEWER groups that were issued after them run on."""
    result = ()
    for at in gl.static_range(len(started)):
        result += (warpgroup_mma_wait(NEWER, deps=[started[at]]),)
    return result


@gluon.jit
def computed(x: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Waits for all products, but only once x is worked out.

    ptxas moves a wait up as far as the last branch, so here is one, never taken.
    """
    BRANCH: gl.constexpr = (
        "{ .reg .pred p; stay: setp.lt.s32 p, $1, 0; @p nanosleep.u32 1; @p bra stay; mov.b32 $0, 0; }"
    )
    gl.inline_asm_elementwise(BRANCH, "=r,r", [count], gl.int32, False, 1)
    return warpgroup_mma_wait(0, deps=[x])


@gluon.jit
def by_rows(factors: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def row_shares(x: gl.tensor) -> gl.tensor:
    """A row is spread over four threads, which need not add up their sums until the end."""
    return gl.sum(gl.sum(x.reshape(64, x.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def rounded_shares(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The same after `packed`, whose words it shares with whoever else asks for them."""
    words = packed(x, dtype)
    if dtype == gl.bfloat16:  # Triton's own conversion would take one more instruction for each word.
        wide = gl.join(words << 16, words & -65536).to(gl.float32, bitcast=True).reshape(x.shape)
    else:
        wide = unpacked(words, dtype).to(gl.float32)
    return row_shares(gl.convert_layout(wide, x.type.layout, assert_trivial=True))


@gluon.jit
def row_peaks(x: gl.tensor) -> gl.tensor:
    """`row_shares` for the maximum of x >= 0, as its bits. Hopper compares three integers in one instruction."""
    by_thread = x.to(gl.int32, bitcast=True).reshape(64, x.shape[1] // 8, 4, 2).permute((0, 2, 1, 3))
    return gl.max(by_thread.reshape(64, 4, x.shape[1] // 4), 2)


@gluon.jit
def row_totals(shares: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(shares, 1), like.type.layout, assert_trivial=True)


@gluon.jit
def scaled(sums: gl.tuple, factor: gl.tensor) -> tuple:
    """By one factor, or by one for each row."""
    result = ()
    for at in gl.static_range(len(sums)):
        result += (sums[at] * (factor if len(factor.shape) == 0 else by_rows(factor, sums[at])),)
    return result


@gluon.constexpr_function
def by_fours(width: int) -> Any:
    """`result_layout` after neighbours swap pairs. A thread then has four columns in a row, and stores fill sectors."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, width.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def store_spans(
    x: Strided,
    origin: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    sums: gl.tuple,
    spans: gl.tuple,
    ADD: gl.constexpr = False,
) -> None:
    """From the registers, to the 64 rows from `first` as far as they lie before `end`."""
    for at in gl.static_range(len(sums)):
        tile = gl.convert_layout(sums[at].to(x.pointer.dtype.element_ty), by_fours(spans[at][1]))
        rows = first + gl.arange(0, 64, gl.SliceLayout(1, tile.type.layout))[:, None]
        channels = spans[at][0] + gl.arange(0, spans[at][1], gl.SliceLayout(0, tile.type.layout))[None, :]
        store_rows(x, origin, rows, channels, rows < end, tile, ADD)


@gluon.constexpr_function
def _rescale_code(count: int) -> str:
    """For `count` sums that are updated in place, and a factor for each. The first four of those cover both rows."""
    tests = "".join(f"setp.neu.or.f32 p, ${2 * count + at}, 1.0, p; " for at in range(4))
    products = "".join(f"mul.f32 ${at}, ${at}, ${2 * count + at}; " for at in range(count))
    return f"{{ .reg .pred p; mov.pred p, 0; {tests}vote.sync.any.pred p, p, -1; @!p bra.uni same; {products}same: }}"


@gluon.constexpr_function
def _rescale_operands(count: int) -> str:
    return ",".join(["=f"] * count + [str(at) for at in range(count)] + ["f"] * count)


@gluon.jit
def rescaled(sums: gl.tuple, factors: gl.tensor) -> tuple:
    """`scaled`, but a warp whose 16 factors are all 1 does nothing. In a long row that is most steps.

    Gluon's own branches are taken by a whole warpgroup, whose vote would go through shared memory.
    """
    result = ()
    for at in gl.static_range(len(sums)):
        result += (_rescaled(sums[at], by_rows(factors, sums[at]), sums[at].shape[1] // 2),)
    return result


@gluon.jit
def _rescaled(x: gl.tensor, factors: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_rescale_code(COUNT), _rescale_operands(COUNT), [x, factors], x.dtype, True, COUNT)


@gluon.jit
def keep_branch() -> None:
    """A side effect. Without one, the compiler may do a branch's work in every step, and then discard it."""
    gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
