"""What a consumer that owns 64 keys does besides its products: it makes a step's probabilities.

The scores are transposed, keys down and queries across, so that p and ds are operands of the products for dv and dk
just as the registers hold them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import PARTIAL, step_of, tile_of
from attnkit.backends.common.partial_tiles import PartialTiles, load_span, next_span, only_kept, span_bits
from attnkit.backends.common.positions import Positions, across, down, unsplit
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import Head, load_term, masked, modify, only_visible, open_head, survivors
from attnkit.backends.common.sequences import Sequence
from attnkit.backends.common.softmax import recompute_p
from attnkit.backends.hopper.backward_producer import BackwardCall, BackwardShared, stats_slot
from attnkit.backends.hopper.channels import stage_of
from attnkit.backends.hopper.staged_terms import take_term
from attnkit.backends.hopper.versions import reinterpret
from attnkit.backends.hopper.wgmma import keep_branch, result_layout
from attnkit.backends.side_kernels.row_stats import REST, SHIFT, has_offset


class Keys(NamedTuple):
    """What a warpgroup knows about its 64 keys and the query head at hand."""

    head: Head
    start: gl.tensor
    stop: gl.tensor
    mask: gl.tensor
    """These keys' entries of a mask that is the same for all queries."""
    has_offset: gl.tensor
    slot: gl.tensor
    """That of the tile's first 64 keys in shared memory."""


class Step(NamedTuple):
    tile: gl.tensor
    """Of queries."""
    flags: gl.tensor
    edge: gl.tensor


@gluon.jit
def open_keys(
    call: BackwardCall, sequence: Sequence, head: gl.tensor, start: gl.tensor, stop: gl.tensor, slot: gl.tensor
) -> Keys:
    own, mask = open_head(call.terms, sequence, head), 1
    if call.terms.mask is not None and not call.terms.mask.BY_ROW:
        mask = load_term(call.terms.mask, call.batch, own, _positions(call, start, start * 0), True)
    offset = call.stats.CENTRED and has_offset(call.stats, call.batch, sequence, head)
    return Keys(own, start, stop, mask, offset, slot)


@gluon.jit
def has_holes(call: BackwardCall, sequence: Sequence, work: Work, head: gl.tensor) -> gl.tensor:
    """Whether a padding mask changes some of these keys' scores. Every step then counts as an edge."""
    holed = False
    if call.alive is not None:
        step = gl.minimum(step_of(call.alive, sequence, head, 0, work.tile, call.KEYS), call.alive.blocks - 1)
        holed = tile_of(call.alive, sequence, head, 0, step, call.KEYS)[1] & PARTIAL != 0
    return holed


@gluon.jit
def row_stat(call: BackwardCall, shared: BackwardShared, count: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    stats = stats_slot(call, shared, stage_of(shared.queries, count), FIELD)
    flat = reinterpret(stats, gl.float32, [call.QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return flat.load(gl.SliceLayout(0, result_layout(call.QUERIES)))[None, :]


@gluon.jit
def probabilities(
    call: BackwardCall,
    shared: BackwardShared,
    keys: Keys,
    products: gl.tensor,
    shift: gl.tensor,
    step: Step,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's k . q to p, and its `Chain`. `shift` is None if it is still to be read."""
    sequence, positions = keys.head.sequence, _positions(call, keys.start, step.tile)
    bias = take_term(shared.bias, count, call.terms.bias, call.batch, keys.head, positions, True, GROUP, True)
    mask = keys.mask
    if call.terms.mask is not None and call.terms.mask.BY_ROW:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, keys.head, positions, True, GROUP, True)
    s, chain = modify(products, call.terms, keys.head, positions, bias, mask, call.alive is None)
    if call.partial.rows is not None and step.flags & PARTIAL != 0:
        query, index = step.tile * call.QUERIES, keys.head.index
        if call.partial.slots is None:
            s = _only_in_ranges(s, call.partial, keys, query)
        else:
            s = only_kept(s, call.partial, sequence, index, positions, query, keys.start, not call.batch.LATE_START)
    if step.edge:
        keep_branch()
        if call.alive is not None:
            s = masked(s, call.terms, mask)
        s = only_visible(s, call.batch, sequence, positions, keys.stop)
        if call.batch.score_rows is not None:  # A term's rows past a packed sequence's end may hold anything.
            s = gl.where(positions.query.step < sequence.queries - positions.query.base, s, float("-inf"))

    if shift is None:
        shift = row_stat(call, shared, count, SHIFT)
    rest = row_stat(call, shared, count, REST) if call.stats.FIELDS > REST else 0.0
    return recompute_p(s, shift, rest, call.terms), chain


@gluon.jit
def _only_in_ranges(s: gl.tensor, partial: PartialTiles, keys: Keys, first: gl.tensor) -> gl.tensor:
    """`only_kept` would have each thread read the ranges of 16 queries. Here it reads two queries', as bits for its
    warp's 16 keys, and the warp passes those words around."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, s.type.layout))[:, None]
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    query = first + gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    key, word, span = keys.start + (rows & 48), rows * 0, 0
    while span < partial.columns:
        for half in gl.static_range(2):
            start, end = load_span(partial, keys.head.sequence, keys.head.index, query + 32 * half, span)
            word |= (span_bits(start - key, end - key) & 0xFFFF) << 16 * half
        span = next_span(partial, span)
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    words = gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [word, columns & 31], gl.int32, True, 1) >> (rows & 7)
    return gl.where(words & (1 << ((rows & 8) + (columns >> 1 & 16))) != 0, s, float("-inf"))


@gluon.jit
def tile_survivors(call: BackwardCall, keys: Keys, tile: gl.tensor) -> gl.tensor:
    positions = _positions(call, keys.start, tile)
    if call.batch.LATE_START:
        positions = Positions(positions.query, unsplit(positions.key))
    return survivors(call.terms, keys.head, positions)


@gluon.jit
def _positions(call: BackwardCall, start: gl.tensor, tile: gl.tensor) -> Positions:
    SCORES: gl.constexpr = result_layout(call.QUERIES)
    queries = across(tile * call.QUERIES, gl.arange(0, call.QUERIES, gl.SliceLayout(0, SCORES)))
    return Positions(queries, down(start, gl.arange(0, 64, gl.SliceLayout(1, SCORES))))
