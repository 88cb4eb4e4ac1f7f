"""The Hopper forward's epilogue: it stores a warpgroup's LSE and output, or its part of a split softmax."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.out_rest import rest_of
from attnkit.backends.common.scores import descale
from attnkit.backends.common.sequences import Sequence, query_origin
from attnkit.backends.common.softmax import Results, softmax_epilogue
from attnkit.backends.common.strided import Strided, store_rows
from attnkit.backends.hopper import forward_fp8_scales as fp8
from attnkit.backends.hopper.forward_call import ForwardCall
from attnkit.backends.hopper.forward_loop_fp8 import HEADROOM
from attnkit.backends.hopper.forward_scores import Rows, rows_of
from attnkit.backends.hopper.tensor_maps import query_rows, store
from attnkit.backends.hopper.wgmma import by_fours, result_layout, store_spans


@gluon.jit
def close_rows(
    call: ForwardCall, results: Results, rows: Rows, row_max: gl.tensor, row_sum: gl.tensor, rounded: gl.tensor
) -> gl.tensor:
    """Stores the LSE, or a part's maximum and sums. Returns each row's factor for its weighted sum of the values."""
    place, row_sum = rows.place, row_sum * sequence_verdict(call.batch, rows.place.sequence)
    if call.PACKED:
        heads, queries, live = rows_of(call, place, rows.first, result_layout(call.KEYS))
        queries = gl.where(live, queries, place.sequence.queries)
    else:
        heads, queries = place.head, rows.first + gl.arange(0, 64, row_max.type.layout)
    if call.PACKED and place.shares > 1:
        at = _part_origin(call, rows, heads) + queries * call.split.parts.row + call.DV
        gl.store(at, row_max, mask=queries < place.sequence.queries)
        gl.store(at + 1, row_sum, mask=queries < place.sequence.queries)
        if results.out_gain is not None:
            gl.store(at + 2, rounded, mask=queries < place.sequence.queries)
        factors = gl.full_like(row_sum, 1.0)
    else:
        factors = softmax_epilogue(row_max, row_sum, rounded, call.terms, results, place.sequence, heads, queries)
        if call.gathered is not None:
            factors *= descale(call.terms.v_descale, place.sequence, place.head // call.batch.group)
    return factors


@gluon.jit
def _part_origin(call: ForwardCall, rows: Rows, heads: gl.tensor) -> gl.tensor:
    return query_origin(call.split.parts, rows.place.sequence, heads * call.split.count + rows.place.share)


@gluon.jit
def store_result(
    call: ForwardCall, results: Results, rows: Rows, result: gl.tuple, spans: gl.tuple, out: gl.tuple
) -> None:
    """By TMA, a tile's columns at a time, if `out` is its map and that tile. Or else from the registers."""
    sequence, head = rows.place.sequence, rows.place.head
    if call.PACKED:
        if rows.place.shares > 1:
            store_packed(call, rows, call.split.parts, result, spans, True)
        else:
            store_packed(call, rows, results.out, result, spans, False)
            for at in gl.static_range(len(result) if results.out_rest is not None else 0):
                rest = rest_of(result[at], results.REST_SHIFT)
                store_packed(call, rows, results.out_rest, (rest,), (spans[at],), False)
    else:
        for at in gl.static_range(len(result)):
            x = result[at]
            if call.scales is not None:
                channels = spans[at][0] + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
                x *= fp8.channel_gains(call.scales, call.batch, sequence, head, channels) * 2.0**-HEADROOM
            if len(out) == 0:
                origin = query_origin(results.out, sequence, head)
                store_spans(results.out, origin, rows.first, sequence.queries, (x,), (spans[at],))
            else:
                tile = out[1]
                if spans[at][0] % tile.shape[1] == 0:
                    tma.store_wait(0)
                tile.slice(spans[at][0] % tile.shape[1], x.shape[1], dim=1).store(x.to(tile.dtype))
                if x.shape[1] == tile.shape[1] or at == len(result) - 1:
                    fence_async_shared()
                    store(
                        out[0],
                        query_rows(sequence, head, rows.first),
                        spans[at][0] // tile.shape[1] * tile.shape[1],
                        tile,
                    )
        store_rest(results, sequence, head, rows.first, result, spans)


@gluon.constexpr_function
def _by_runs(width: int, swaps: int) -> Any:
    """`result_layout` after neighbours swap pairs once or twice. A thread then has up to 16 columns in a row."""
    run = min(width, 64) // 4
    lanes = [run, 4 if swaps == 1 else 2 * run]
    registers = [[0, 1 << bit] for bit in range(width.bit_length() - 1) if 1 << bit not in lanes]
    rows = [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [*registers, [8, 0]], [[0, x] for x in lanes] + rows, [[16, 0], [32, 0]], [], [64, width]
    )


@gluon.jit
def store_rest(
    results: Results, sequence: Sequence, head: gl.tensor, first: gl.tensor, result: gl.tuple, spans: gl.tuple
) -> None:
    """`out_rest`, if it is kept, for the 64 rows from `first`."""
    for at in gl.static_range(len(result) if results.out_rest is not None else 0):
        rest = rest_of(result[at], results.REST_SHIFT)
        if spans[at][1] > 16:  # Triton would do both swaps at once through shared memory.
            rest = gl.convert_layout(gl.convert_layout(rest, _by_runs(spans[at][1], 1)), _by_runs(spans[at][1], 2))
        rows = first + gl.arange(0, 64, gl.SliceLayout(1, rest.type.layout))[:, None]
        channels = spans[at][0] + gl.arange(0, spans[at][1], gl.SliceLayout(0, rest.type.layout))[None, :]
        origin = query_origin(results.out_rest, sequence, head)
        store_rows(results.out_rest, origin, rows, channels, rows < sequence.queries, rest)


@gluon.jit
def store_packed(
    call: ForwardCall, rows: Rows, x: Strided, result: gl.tuple, spans: gl.tuple, IS_PART: gl.constexpr
) -> None:
    """Under PACKED: to a tensor like the output, or to the parts."""
    for at in gl.static_range(len(result)):
        tile = gl.convert_layout(result[at].to(x.pointer.dtype.element_ty), by_fours(spans[at][1]))
        heads, queries, live = rows_of(call, rows.place, rows.first, by_fours(spans[at][1]))
        origin = _part_origin(call, rows, heads) if IS_PART else query_origin(x, rows.place.sequence, heads)
        channels = spans[at][0] + gl.arange(0, spans[at][1], gl.SliceLayout(0, tile.type.layout))[None, :]
        store_rows(x, origin[:, None], queries[:, None], channels, live[:, None], tile)
