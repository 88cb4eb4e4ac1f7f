"""What a warpgroup that owns 64 keys does besides its products: it makes a step's probabilities.

The scores are transposed, keys down and queries across, so that p and ds are operands of the products for dv and dk
just as the registers hold them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import step_of, tile_of
from attnkit.backends.common.dropout import kept, open_stream
from attnkit.backends.common.positions import Place, across, down, unsplit
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import alibi_slope, capped, load_term, masked, only_visible, with_terms
from attnkit.backends.common.sequences import Sequence
from attnkit.backends.common.softmax import replay
from attnkit.backends.hopper.backward_producer import Call, Shared
from attnkit.backends.hopper.channels import stage_of
from attnkit.backends.hopper.staged_terms import take_term
from attnkit.backends.hopper.versions import reinterpret
from attnkit.backends.hopper.wgmma import result_layout
from attnkit.backends.side_kernels.row_stats import REST

SCORES = gl.constexpr(result_layout(64))


class Keys(NamedTuple):
    """What a warpgroup knows about its 64 keys and the query head at hand."""

    sequence: Any
    head: Any
    start: Any
    stop: Any
    slope: Any
    stream: Any
    mask: Any
    """These keys' entries of a mask that is the same for all queries."""


@gluon.jit
def open_keys(call: Call, sequence: Sequence, head: gl.tensor, start: gl.tensor, stop: gl.tensor) -> Keys:
    slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
    mask = 1
    if call.terms.mask is not None and not call.terms.mask.BY_ROW:
        mask = load_term(call.terms.mask, call.batch, sequence, head, _place(start, start * 0), True)
    return Keys(sequence, head, start, stop, slope, stream, mask)


@gluon.jit
def has_holes(call: Call, sequence: Sequence, work: Work, head: gl.tensor) -> gl.tensor:
    """Whether a padding mask changes some of these keys' scores. Every step then counts as an edge."""
    holed = False
    if call.alive is not None:
        step = gl.minimum(step_of(call.alive, sequence, head, 0, work.tile, call.KEYS), call.alive.blocks - 1)
        holed = tile_of(call.alive, sequence, head, 0, step, call.KEYS)[1] != 0
    return holed


@gluon.jit
def row_stat(call: Call, shared: Shared, count: gl.tensor, PLANE: gl.constexpr) -> gl.tensor:
    stats = shared.stats.index(stage_of(shared.queries, count) * call.stats.PLANES + PLANE)
    flat = reinterpret(stats, gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return flat.load(gl.SliceLayout(0, SCORES))[None, :]


@gluon.jit
def probabilities(
    call: Call,
    shared: Shared,
    keys: Keys,
    products: gl.tensor,
    shift: gl.tensor,
    tile: gl.tensor,
    edge: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's k . q to p, and what the way back to k . q needs."""
    sequence, head, place = keys.sequence, keys.head, _place(keys.start, tile)
    tanh = capped(products, call.terms)
    if call.terms.bias is None:
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, True, GROUP, True)
        s = with_terms(tanh, call.terms, sequence, place, keys.slope, bias)
    mask = keys.mask
    if call.terms.mask is not None and call.alive is None:
        if call.terms.mask.BY_ROW:
            mask = take_term(shared.mask, count, call.terms.mask, call.batch, sequence, head, place, True, GROUP, True)
        s = masked(s, call.terms, mask)
    if edge:
        # A side effect keeps this a branch. Otherwise the compiler may do its work in every step, and discard that.
        gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
        if call.alive is not None:
            s = masked(s, call.terms, mask)
        s = only_visible(s, call.batch, sequence, place, keys.stop)
        if call.batch.score_rows is not None:  # A term's rows past a packed sequence's end may hold anything.
            s = gl.where(place.query.step < sequence.queries - place.query.base, s, float("-inf"))

    rest = row_stat(call, shared, count, REST) if call.stats.PLANES > REST else 0.0
    return replay(s, shift, rest, call.terms), tanh, mask


@gluon.jit
def survivors(call: Call, keys: Keys, tile: gl.tensor) -> gl.tensor:
    place = _place(keys.start, tile)
    if call.batch.LATE_START:
        place = Place(place.query, unsplit(place.key))
    return kept(call.terms.dropout, keys.stream, place)


@gluon.jit
def _place(start: gl.tensor, tile: gl.tensor) -> Place:
    queries = across(tile * 64, gl.arange(0, 64, gl.SliceLayout(0, SCORES)))
    return Place(queries, down(start, gl.arange(0, 64, gl.SliceLayout(1, SCORES))))
