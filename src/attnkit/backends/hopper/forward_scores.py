"""What a consumer that owns 64 queries does besides its products: it finds its steps, and makes their scores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import FIRST_HALF, PARTIAL, Walk, at_edge, key_walk
from attnkit.backends.common.key_bits import key_bits
from attnkit.backends.common.partial_tiles import only_kept
from attnkit.backends.common.positions import Positions, across, down, unsplit
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import Head, masked, modify, only_visible, open_head
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release
from attnkit.backends.hopper.forward_producer import ForwardCall, ForwardShared, key_slice, sequence_of, step_count
from attnkit.backends.hopper.staged_terms import skip_term, take_term
from attnkit.backends.hopper.work_queue import NOBODY, is_wanted


class Rows(NamedTuple):
    """What a warpgroup knows about its 64 queries."""

    head: Head
    first: gl.tensor
    walk: Walk
    whole: Walk
    """The walk of all the warpgroups' queries, which is what gets loaded."""
    loaded: gl.tensor
    """The steps of that."""
    steps: gl.tensor
    """How many of those, the last to come, these queries take."""


@gluon.jit
def open_rows(call: ForwardCall, work: Work, again: gl.tensor, GROUP: gl.constexpr) -> Rows:
    sequence, head, top = sequence_of(call, work), work.head, work.tile * 64 * call.GROUPS
    first = top + 64 * GROUP
    whole = key_walk(call.listed, sequence, head, top, 64 * call.GROUPS, call.KEYS // call.SLICES)
    walk = key_walk(call.listed, sequence, head, first, 64, call.KEYS // call.SLICES)
    loaded = gl.where(again == NOBODY, 0, step_count(call, whole.first, whole.last))
    steps = gl.where((walk.first < walk.last) & is_wanted(again, GROUP), step_count(call, whole.first, walk.last), 0)
    return Rows(open_head(call.terms, sequence, head), first, walk, whole, loaded, steps)


@gluon.jit
def skip_others(call: ForwardCall, shared: ForwardShared, rows: Rows, first: gl.tensor, GROUP: gl.constexpr) -> None:
    """Lets the steps go by that only other warpgroups' queries see, each with the turn that would come after it."""
    for count in range(first, first + rows.loaded - rows.steps):
        receive(shared.k, count)
        release(shared.k, count)
        skip_term(shared.bias, count)
        skip_term(shared.mask, count)
        if count + 1 < first + rows.loaded:
            await_turn(GROUP, call.PING_PONG)
            pass_turn(GROUP, call.PING_PONG)
        receive(shared.v, count)
        release(shared.v, count)


@gluon.jit
def tile_scores(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    products: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple:
    """From one tile's q . k to its scores, their positions, and their `Chain`."""
    LAYOUT: gl.constexpr = products.type.layout
    sequence, head, offsets = rows.head.sequence, rows.head.index, gl.arange(0, call.KEYS, gl.SliceLayout(0, LAYOUT))
    step = rows.whole.first + step * call.SLICES
    start, stop, flags = key_slice(call, sequence, head, rows.first - 64 * GROUP, step, rows.whole.last)
    if call.SLICES == 2:
        other = key_slice(call, sequence, head, rows.first - 64 * GROUP, step + 1, rows.whole.last)
        second = (offsets & 64 != 0)[None, :]
        start, stop, flags = gl.where(second, other[0] - 64, start), gl.where(second, other[1], stop), flags | other[2]
    positions = Positions(down(rows.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))), across(start, offsets))
    edge = at_edge(rows.walk, step) | at_edge(rows.walk, step + call.SLICES - 1)

    bias = take_term(shared.bias, count, call.terms.bias, call.batch, rows.head, positions, edge, GROUP, False)
    SOME_TILES: gl.constexpr = (
        call.listed is not None and call.listed.OF_MASK and not (call.terms.FILLED and len(shared.dout) > 0)
    )
    mask = 1 if SOME_TILES else _mask(call, shared, rows, positions, start, offsets, edge, count, GROUP)
    s, chain = modify(products, call.terms, rows.head, positions, bias, mask, not SOME_TILES)
    if SOME_TILES and flags & PARTIAL != 0:
        s = masked(s, call.terms, _mask(call, shared, rows, positions, start, offsets, edge, count, GROUP))
    if call.partial.rows is not None and flags & PARTIAL != 0:
        s = only_kept(s, call.partial, sequence, head, positions, rows.first, start, not call.batch.LATE_START)
    if edge:
        s = only_visible(s, call.batch, sequence, positions, stop)
    return s, Positions(positions.query, unsplit(positions.key)) if call.batch.LATE_START else positions, chain


@gluon.jit
def gives_reference(call: ForwardCall, rows: Rows, step: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """Whether each row that has keys left to see, sees one in this step."""
    step = rows.whole.first + step * call.SLICES
    start, _, flags = key_slice(
        call, rows.head.sequence, rows.head.index, rows.first - 64 * GROUP, step, rows.whole.last
    )
    if (
        call.terms.mask is not None
        and call.terms.mask.pointer.dtype.element_ty == gl.uint8
        and call.batch.right is None
    ):
        gives = flags & FIRST_HALF != 0  # What a mask over the keys keeps, it keeps for all.
    else:
        gives = (start <= rows.first + rows.head.sequence.ahead) & (flags & PARTIAL == 0)
    return gives


@gluon.jit
def _mask(
    call: ForwardCall,
    shared: ForwardShared,
    rows: Rows,
    positions: Positions,
    start: gl.tensor,
    offsets: gl.tensor,
    edge: gl.tensor,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    if call.terms.KEY_BITS and call.SLICES == 1:
        mask = key_bits(call.terms.mask, rows.head.sequence, rows.head.index, start, offsets[None, :])
    else:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, rows.head, positions, edge, GROUP, False)
    return mask
