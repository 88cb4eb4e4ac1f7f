"""What a warpgroup that owns 64 queries does besides its products: it finds its steps, and makes their scores."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import at_edge, key_walk
from attnkit.backends.common.dropout import open_stream
from attnkit.backends.common.key_bits import key_bits
from attnkit.backends.common.positions import Place, across, down, unsplit
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import alibi_slope, capped, masked, only_visible, with_terms
from attnkit.backends.common.sequences import open_sequence
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release
from attnkit.backends.hopper.forward_producer import Call, Shared, key_slice, step_count
from attnkit.backends.hopper.staged_terms import skip_term, take_term


class Rows(NamedTuple):
    """What a warpgroup knows about its 64 queries."""

    sequence: Any
    head: Any
    first: Any
    walk: Any
    whole: Any
    """The walk of all the warpgroups' queries, which is what gets loaded."""
    loaded: Any
    """The steps of that."""
    steps: Any
    """How many of those, the last to come, these queries take."""
    slope: Any
    stream: Any


@gluon.jit
def open_rows(call: Call, work: Work, GROUP: gl.constexpr) -> Rows:
    sequence, head, top = open_sequence(call.batch, work.sequence), work.head, work.tile * 64 * call.GROUPS
    first = top + 64 * GROUP
    whole = key_walk(call.listed, sequence, head, top, 64 * call.GROUPS, call.KEYS // call.SLICES)
    walk = key_walk(call.listed, sequence, head, first, 64, call.KEYS // call.SLICES)
    slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
    loaded = step_count(call, whole.first, whole.last)
    steps = gl.where(walk.first < walk.last, step_count(call, whole.first, walk.last), 0)
    return Rows(sequence, head, first, walk, whole, loaded, steps, slope, stream)


@gluon.jit
def skip_others(call: Call, shared: Shared, rows: Rows, first: gl.tensor, GROUP: gl.constexpr) -> None:
    """Lets the steps go by that only other warpgroups' queries see, each with the turn that would come after it."""
    for count in range(first, first + rows.loaded - rows.steps):
        receive(shared.k, count)
        release(shared.k, count)
        skip_term(shared.bias, count)
        skip_term(shared.mask, count)
        if count + 1 < first + rows.loaded:
            await_turn(GROUP, call.TURNS)
            pass_turn(GROUP, call.TURNS)
        receive(shared.v, count)
        release(shared.v, count)


@gluon.jit
def tile_scores(
    call: Call,
    shared: Shared,
    rows: Rows,
    products: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's q . k to its scores, their positions, and what the way back to q . k needs."""
    LAYOUT: gl.constexpr = products.type.layout
    sequence, head, offsets = rows.sequence, rows.head, gl.arange(0, call.KEYS, gl.SliceLayout(0, LAYOUT))
    step = rows.whole.first + step * call.SLICES
    start, stop, flags = key_slice(call, sequence, head, rows.first - 64 * GROUP, step, rows.whole.last)
    if call.SLICES == 2:
        other = key_slice(call, sequence, head, rows.first - 64 * GROUP, step + 1, rows.whole.last)
        second = (offsets & 64 != 0)[None, :]
        start, stop, flags = gl.where(second, other[0] - 64, start), gl.where(second, other[1], stop), flags | other[2]
    place = Place(down(rows.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))), across(start, offsets))
    edge = at_edge(rows.walk, step) | at_edge(rows.walk, step + call.SLICES - 1)

    tanh = capped(products, call.terms)
    if call.terms.bias is None:
        s = with_terms(tanh, call.terms, sequence, place, rows.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, edge, GROUP, False)
        s = with_terms(tanh, call.terms, sequence, place, rows.slope, bias)
    mask = 1
    if call.terms.FILLED:  # Its tiles are never listed.
        mask = _mask(call, shared, rows, place, start, offsets, edge, count, GROUP)
        s = masked(s, call.terms, mask)
    elif call.terms.mask is not None:
        if call.listed is None or call.listed.OWNER != 0 or flags != 0:
            s = masked(s, call.terms, _mask(call, shared, rows, place, start, offsets, edge, count, GROUP))
    if edge:
        s = only_visible(s, call.batch, sequence, place, stop)
    return s, Place(place.query, unsplit(place.key)) if call.batch.LATE_START else place, tanh, mask


@gluon.jit
def _mask(
    call: Call,
    shared: Shared,
    rows: Rows,
    place: Place,
    start: gl.tensor,
    offsets: gl.tensor,
    edge: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    sequence, head = rows.sequence, rows.head
    if call.terms.KEY_BITS and call.SLICES == 1:
        mask = key_bits(call.terms.mask, sequence, head, start, offsets[None, :])
    else:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, sequence, head, place, edge, GROUP, False)
    return mask
