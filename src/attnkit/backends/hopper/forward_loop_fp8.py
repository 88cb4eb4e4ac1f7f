"""The forward's main loop on the FP8 tensor cores.

They sum in only 14 bits, so a long sum would stop growing. Each tile's p . v is therefore formed on its own, and then
added in fp32. It takes the registers that held the scores, which leaves room for three warpgroups. Each waits for its
own products, and the others fill those gaps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.scores import LOG2E, Terms, survivors
from attnkit.backends.common.softmax import in_powers, power
from attnkit.backends.hopper.channels import receive, release, slot
from attnkit.backends.hopper.forward_call import ForwardCall, ForwardShared
from attnkit.backends.hopper.forward_fp8_scales import row_gains
from attnkit.backends.hopper.forward_scores import Rows, tile_scores
from attnkit.backends.hopper.wgmma import by_rows, resident, result_layout, row_shares, row_totals, start_scores

HEADROOM = gl.constexpr(8)
"""Weights are 2^8 times too large, which puts them at the top of e4m3's range."""
DEPTH = gl.constexpr(24)
"""How far a tile's own maximum may lie under the row's, and still be what its weights are measured from."""
PACK = gl.constexpr(
    "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    " mov.b32 $0, {low, high}; }"
)


@gluon.jit
def sweep_fp8(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    sums: gl.tuple,
    row_max: gl.tensor,
    q_count: gl.tensor,
    first: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """The weighted sum of the values, HEADROOM powers of 2 too large, with each row's maximum and sum."""
    ROW: gl.constexpr = row_max.type.layout
    gain = row_gains(call.scales, call.batch, rows.head.sequence, rows.head.index, rows.first, ROW)
    total, maxima = sums[0], (row_max, row_max)
    row_sums = row_shares(gl.zeros([64, call.KEYS], gl.float32, result_layout(call.KEYS, 8)))
    for index in range(rows.steps):
        count = first + index
        receive(shared.k, count)
        next_products = start_scores(resident(shared.q.slots, GROUP, count), slot(shared.k, count), call.k_spans, ())
        products = warpgroup_mma_wait(0, deps=[next_products])
        release(shared.k, count)
        if not call.terms.BARE:  # A term has to see true scores. Else the gain joins the exponential's multiply-add.
            products *= gain[:, None]
        s, positions = tile_scores(call, shared, rows, products, count, rows.steps - 1 - index, GROUP)[:2]
        e, decay, maxima = _softmax_step(s, gain if call.terms.BARE else gl.full_like(gain, 1.0), maxima, call.terms)
        row_sums = row_sums * by_rows(decay, row_sums) + row_shares(e)
        weights = _narrowed(dropped(e, call.terms.dropout, survivors(call.terms, rows.head, positions)))
        left = gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 4), assert_trivial=True)
        values = slot(shared.v, count).permute((1, 0))
        receive(shared.v, count)
        next_tile = warpgroup_mma(left, values, gl.zeros_like(total), use_acc=False, is_async=True)
        total = total * by_rows(decay, total) + warpgroup_mma_wait(0, deps=[next_tile])
        release(shared.v, count)
    release(shared.q, q_count)
    return (total,), maxima[0], row_totals(row_sums, row_max) * 2.0**-HEADROOM


@gluon.jit
def _softmax_step(s: gl.tensor, gain: gl.tensor, maxima: gl.tuple, terms: Terms) -> tuple:
    """The online softmax of gain * s, with a reference that may fall as well as rise.

    e4m3 spans 17 powers of 2. Measured from the row's maximum, a long tail of small weights would round to nothing.
    """
    reference, peak = maxima
    tile_max = in_powers(gl.max(s, 1), terms) * gain
    peak = gl.maximum(peak, tile_max)
    new = gl.maximum(tile_max, peak - DEPTH)
    if terms.FOLDED:
        weights = gl.exp2(s * in_powers(gain, terms)[:, None] - (new - HEADROOM)[:, None])
    else:
        weights = gl.exp2((s - new[:, None]) * LOG2E + HEADROOM)
    return weights, power(reference - new, terms), (new, peak)


@gluon.jit
def _narrowed(weights: gl.tensor) -> gl.tensor:
    """To e4m3, four to a word. That moves no data between threads, as v's keys have been shuffled to match."""
    KEYS: gl.constexpr = weights.shape[1]
    even, odd = weights.reshape(64, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, KEYS // 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    words = gl.inline_asm_elementwise(PACK, "=r,r,r,r,r", [first, second, third, fourth], gl.int32, True, 1)
    low = gl.join(words.to(gl.int8), (words >> 16).to(gl.int8))
    high = gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8))
    return gl.join(low, high).reshape(64, KEYS).to(gl.float8e4nv, bitcast=True)
