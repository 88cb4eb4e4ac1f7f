"""Fills tiles row by row, where TMA cannot: small pages, a query's own keys, an e4m3 cache, and packed heads' queries.

A whole warpgroup does that. Eight threads take 128 bytes of a row, and a row that does not exist gives zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from attnkit.backends.common.e4m3 import from_e4m3
from attnkit.backends.common.pages import locate
from attnkit.backends.common.sequences import clamp
from attnkit.backends.common.strided import Strided, load_rows, plane
from attnkit.backends.hopper.channels import Channel, Named, barriers, reserve, slot, stage_of
from attnkit.backends.hopper.forward_call import ForwardCall, Place, indexed_keys, key_slice
from attnkit.backends.hopper.versions import copy_rows

BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
THREADS = gl.constexpr(128)


@gluon.jit
def allocate_rows(DTYPE: gl.constexpr, COUNT: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """COUNT tiles, laid out as TMA would."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, SHAPE[0], SHAPE[1]], LAYOUT)


@gluon.jit
def open_gathered(call: ForwardCall, slots: gl.shared_memory_descriptor, NAME: gl.constexpr) -> Channel:
    """Like `open_inbox`, from a warpgroup, each of whose threads signals its own copies."""
    return Channel(slots, barriers(call.STAGES, THREADS), Named(NAME, 128 * call.GROUPS + THREADS))


@gluon.jit
def gather_step(
    call: ForwardCall, k: Channel, v: Channel, place: Place, step: gl.tensor, last: gl.tensor, count: gl.tensor
) -> None:
    sequence, offsets = place.sequence, gl.arange(0, call.KEYS, gl.SliceLayout(1, BY_ROWS))[:, None]
    if call.indices is None:
        first, stop, _ = key_slice(call, place, step, last)
        live = (offsets >= sequence.key_start - first) & (offsets < stop - first)
    else:
        offsets, live = indexed_keys(call, place, step, offsets)
        first, offsets = 0, gl.where(live, offsets, 0)
    if call.pages is None:
        entries, rows = sequence.batch, sequence.key_begin + first + offsets
    else:
        entries, rows = locate(call.pages, sequence, first + offsets, live)
        entries = clamp(entries, 0, call.pages.count - 1)
    index = (entries, place.head // call.batch.group, rows)
    _fill(k, count, call.gathered.k, index, live, call.gathered.COPIED)
    if len(v) > 0:
        _fill(v, count, call.gathered.v, index, live, call.gathered.COPIED)


@gluon.jit
def _fill(
    channel: Channel, count: gl.tensor, x: Strided, index: gl.tuple, live: gl.tensor, COPIED: gl.constexpr
) -> None:
    """`index` is each row's batch entry or page, its head, and its row there."""
    tile, full = slot(channel, count), channel.full.index(stage_of(channel, count))
    rows = plane(x, index[0], index[1]) + index[2] * x.row
    if COPIED:
        reserve(channel, count)
        parts = tile if isinstance(tile, gl.tuple) else (tile,)
        for at in gl.static_range(len(parts)):
            columns = _columns(64 * at, parts[at].shape[1])
            inside = live & (columns < x.width) if x.NARROW else live
            copy_rows(parts[at], rows + columns, inside, cache_modifier=".cg")
        async_copy.mbarrier_arrive(full, increment_count=False)
    else:
        values = load_rows(x, rows, 0, _columns(0, tile.shape[1]), live)
        reserve(channel, count)
        tile.store((from_e4m3(values, True).to(gl.float32) if values.dtype == gl.uint8 else values).to(tile.dtype))
        fence_async_shared()
        mbarrier.arrive(full, count=THREADS)


@gluon.jit
def _columns(FIRST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.arange(FIRST, FIRST + WIDTH, gl.SliceLayout(0, BY_ROWS))[None, :]


@gluon.jit
def fetch_rows(
    tile: gl.base_value, x: Strided, rows: gl.tensor, live: gl.tensor, FIRST: gl.constexpr, EVERY: gl.constexpr
) -> None:
    """Consumer: fills a tile, or EVERY so many of its bands from the FIRST. `rows` and `live` are [64, 1] `BY_ROWS`."""
    parts, values = tile if isinstance(tile, gl.tuple) else (tile,), ()
    for at in gl.static_range(FIRST, len(parts), EVERY):
        values += (load_rows(x, rows, 0, _columns(64 * at, parts[at].shape[1]), live),)
    for at in gl.static_range(len(values)):
        parts[FIRST + at * EVERY].store(values[at].to(parts[0].dtype))
    fence_async_shared()
