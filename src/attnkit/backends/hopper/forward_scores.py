"""What a consumer that owns 64 rows does besides its products: it finds its steps, and makes their scores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkit.backends.common.block_ranges import FIRST_HALF, PARTIAL, Walk, at_edge
from attnkit.backends.common.key_bits import key_bits
from attnkit.backends.common.partial_tiles import only_kept
from attnkit.backends.common.positions import Positions, across, down, unsplit
from attnkit.backends.common.schedule import Work
from attnkit.backends.common.scores import Head, descale, masked, modify, only_visible, open_head
from attnkit.backends.common.sequences import query_origin
from attnkit.backends.common.strided import Strided
from attnkit.backends.common.tree_mask import only_ancestors
from attnkit.backends.hopper.channels import await_turn, pass_turn, receive, release
from attnkit.backends.hopper.forward_call import (
    ForwardCall,
    ForwardShared,
    Place,
    key_slice,
    loaded_walk,
    place_of,
    step_count,
    walk_of,
    within,
)
from attnkit.backends.hopper.forward_gather import BY_ROWS, fetch_rows
from attnkit.backends.hopper.staged_terms import skip_term, take_term
from attnkit.backends.hopper.wgmma import result_layout
from attnkit.backends.hopper.work_queue import NOBODY, is_wanted


class Rows(NamedTuple):
    """What a warpgroup knows about its 64 rows."""

    place: Place
    head: Head
    first: gl.tensor
    """Its first query."""
    gain: gl.tensor
    """Of q . k, over an e4m3 cache."""
    walk: Walk
    whole: Walk
    """The walk of all the warpgroups' queries, which is what gets loaded."""
    loaded: gl.tensor
    """The steps of that."""
    steps: gl.tensor
    """How many of those, the last to come, these queries take."""


@gluon.jit
def open_rows(call: ForwardCall, work: Work, again: gl.tensor, GROUP: gl.constexpr) -> Rows:
    place = place_of(call, work)
    first, heads, gain = place.top + call.span * GROUP, place.head, 1.0
    whole, walk = loaded_walk(call, place), walk_of(call, place, first, 1)
    if call.PACKED:
        walk, heads = within(walk, whole.first, whole.last), rows_of(call, place, first, result_layout(call.KEYS))[0]
        heads = heads[:, None]
    if call.gathered is not None:
        gain = descale(call.terms.k_descale, place.sequence, place.head // call.batch.group)
    loaded = gl.where(again == NOBODY, 0, step_count(call, whole.first, whole.last))
    steps = gl.where((walk.first < walk.last) & is_wanted(again, GROUP), step_count(call, whole.first, walk.last), 0)
    return Rows(place, open_head(call.terms, place.sequence, heads), first, gain, walk, whole, loaded, steps)


@gluon.jit
def rows_within(rows: Rows, low: gl.tensor, high: gl.tensor) -> Rows:
    """With only these of the loaded steps."""
    walk = within(rows.walk, low, high)
    steps = gl.where(walk.first < walk.last, walk.last - low, 0)
    return Rows(rows.place, rows.head, rows.first, rows.gain, walk, within(rows.whole, low, high), high - low, steps)


@gluon.jit
def rows_of(call: ForwardCall, place: Place, first: gl.tensor, LAYOUT: gl.constexpr) -> tuple:
    """Under PACKED, for the rows of a tile with this layout: each one's head and query, and whether it exists.

    Rows that are left over repeat the first queries.
    """
    slots = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    queries = first + slots // call.split.heads % call.span
    live = (slots < call.span * call.split.heads) & (queries < place.sequence.queries)
    return place.head + slots % call.split.heads, queries, live


@gluon.jit
def fetch_queries(
    call: ForwardCall, rows: Rows, tile: gl.base_value, x: Strided, FIRST: gl.constexpr, EVERY: gl.constexpr
) -> None:
    """Under PACKED: `fetch_rows` of a tensor like q."""
    heads, queries, live = rows_of(call, rows.place, rows.first, BY_ROWS)
    pointers = query_origin(x, rows.place.sequence, heads) + queries * x.row
    fetch_rows(tile, x, pointers[:, None], live[:, None], FIRST, EVERY)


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
    sequence, head, offsets = rows.place.sequence, rows.place.head, gl.arange(0, call.KEYS, gl.SliceLayout(0, LAYOUT))
    step = rows.whole.first + step * call.SLICES
    start, stop, flags = key_slice(call, rows.place, step, rows.whole.last)
    if call.SLICES == 2:
        other = key_slice(call, rows.place, step + 1, rows.whole.last)
        second = (offsets & 64 != 0)[None, :]
        start, stop, flags = gl.where(second, other[0] - 64, start), gl.where(second, other[1], stop), flags | other[2]
    if call.PACKED:
        queries = unsplit(down(0, rows_of(call, rows.place, rows.first, LAYOUT)[1]))
    else:
        queries = down(rows.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))
    positions = Positions(queries, across(start, offsets))
    edge = at_edge(rows.walk, step) | at_edge(rows.walk, step + call.SLICES - 1)

    bias = take_term(shared.bias, count, call.terms.bias, call.batch, rows.head, positions, edge, GROUP, False)
    SOME_TILES: gl.constexpr = (
        call.listed is not None and call.listed.OF_MASK and not (call.terms.FILLED and len(shared.dout) > 0)
    )
    mask = 1 if SOME_TILES else _mask(call, shared, rows, positions, start, offsets, edge, count, GROUP)
    s, chain = modify(products * rows.gain, call.terms, rows.head, positions, bias, mask, not SOME_TILES)
    if SOME_TILES and flags & PARTIAL != 0:
        s = masked(s, call.terms, _mask(call, shared, rows, positions, start, offsets, edge, count, GROUP))
    if call.partial.rows is not None and flags & PARTIAL != 0:
        s = only_kept(s, call.partial, sequence, head, positions, rows.first, start, not call.batch.LATE_START)
    s = only_ancestors(s, call.tree, call.batch, sequence, positions, stop)
    if edge:
        s = only_visible(s, call.batch, sequence, positions, stop)
    return s, Positions(positions.query, unsplit(positions.key)) if call.batch.LATE_START else positions, chain


@gluon.jit
def gives_reference(call: ForwardCall, rows: Rows, step: gl.tensor) -> gl.tensor:
    """Whether each row that has keys left to see, sees one in this step."""
    start, _, flags = key_slice(call, rows.place, rows.whole.first + step * call.SLICES, rows.whole.last)
    if (
        call.terms.mask is not None
        and call.terms.mask.pointer.dtype.element_ty == gl.uint8
        and call.batch.right is None
    ):
        gives = flags & FIRST_HALF != 0  # What a mask over the keys keeps, it keeps for all.
    else:
        gives = (start <= rows.first + rows.place.sequence.ahead) & (flags & PARTIAL == 0)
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
    if call.terms.KEY_BITS and call.SLICES == 1:  # Heads whose masks differ are not packed.
        mask = key_bits(call.terms.mask, rows.place.sequence, rows.place.head, start, offsets[None, :])
    else:
        mask = take_term(shared.mask, count, call.terms.mask, call.batch, rows.head, positions, edge, GROUP, False)
    return mask
