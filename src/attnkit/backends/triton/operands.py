"""The arguments that every portable kernel takes."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.e4m3 import from_e4m3, is_native
from attnkit.backends.common.pages import Pages, key_pointers
from attnkit.backends.common.scores import Terms, descale
from attnkit.backends.common.sequences import Sequence, key_origin, query_origin
from attnkit.backends.common.split_kv import heads_in_tile
from attnkit.backends.common.strided import Strided, load_rows, store_rows, strided
from attnkit.backends.triton.loop_parts import parts_of
from attnkit.backends.triton.tuning import Tiles, precision_of, spans_of, tile_width
from attnkit.problem import Problem
from attnkit.runtime.view import View


class Config(NamedTuple):
    """Constants."""

    QUERIES: tl.constexpr
    """A tile's extent on each axis."""
    KEYS: tl.constexpr
    D: tl.constexpr
    """With the next three, see `Spans`."""
    TAIL: tl.constexpr
    DV: tl.constexpr
    V_IN_K: tl.constexpr
    PRECISION: tl.constexpr
    NATIVE_E4M3: tl.constexpr
    FIRST_PART: tl.constexpr
    """The range of parts in which a key walk is taken."""
    LAST_PART: tl.constexpr
    HEADS: tl.constexpr = tl.constexpr(0)
    """In the backward of a pattern from indices: a tile's rows are this many heads of one query."""


class Operands(NamedTuple):
    q: Strided  # (..., H, Sq, D)
    k: Strided  # (..., Hk, Sk, D)
    v: Strided  # (..., Hk, Sk, Dv)
    dout: Strided | None  # (..., H, Sq, Dv)


def config_of(problem: Problem, queries: int, keys: int) -> Config:
    widths, precision = spans_of(problem), precision_of(problem)
    return Config(
        *map(tl.constexpr, (queries, keys, *widths, precision)), is_native(problem.machine), *parts_of(problem)
    )


def query_tiling(problem: Problem, tiles: Tiles) -> tuple[Config, int, int]:
    """For a kernel that owns queries: its constants, and the heads and the queries in one of its tiles."""
    config = config_of(problem, tiles.owned, tiles.streamed)
    if problem.inputs.key_indices is None:
        return config, 1, tiles.owned
    heads = heads_in_tile(problem, tiles.owned)
    return config._replace(HEADS=tl.constexpr(heads)), heads, 1


def tiled(problem: Problem, view: View) -> Strided:
    """A cache that a table points into has a batch size of its own."""
    return strided(view, view.shape[:-3], tile_width(view.shape[-1]))


def operands_of(problem: Problem, dout: View | None = None) -> Operands:
    return Operands._make(view and tiled(problem, view) for view in (*problem.qkv, dout))


def launch_options(tiles: Tiles) -> dict[str, int]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages}


@triton.jit
def load_tile(
    x: Strided,
    origin: tl.tensor,
    first: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGE: tl.constexpr,
    COLUMN: tl.constexpr = 0,
) -> tl.tensor:
    """ROWS rows from `first`. At an EDGE those outside `low` up to `high` are not read, and give zeros."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(COLUMN, COLUMN + WIDTH)[None, :]
    origin += first * x.row
    if EDGE:
        tile = load_rows(x, origin, rows, columns, (rows >= low - first) & (rows < high - first))
    else:
        tile = load_rows(x, origin, rows, columns, None)
    return tile


@triton.jit
def load_keys(
    x: Strided,
    pages: Pages,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
    EDGE: tl.constexpr,
    COLUMN: tl.constexpr = 0,
) -> tl.tensor:
    """The rows of k or v at first + offsets. At an EDGE those that do not exist are not read, and give zeros."""
    rows, columns = offsets[:, None], tl.arange(COLUMN, COLUMN + WIDTH)[None, :]
    live = (rows >= sequence.key_start - first) & (rows < sequence.key_end - first)
    pointers = key_pointers(x, pages, sequence, head, first, rows, live)
    return load_rows(x, pointers, 0, columns, live) if EDGE else load_rows(x, pointers, 0, columns, None)


@triton.jit
def add_to_keys(
    total: Strided, sequence: Sequence, head: tl.tensor, keys: tl.tensor, tile: tl.tensor, COLUMN: tl.constexpr = 0
) -> None:
    columns = tl.arange(COLUMN, COLUMN + tile.shape[1])[None, :]
    live = (keys >= sequence.key_start) & (keys < sequence.key_end)
    store_rows(total, key_origin(total, sequence, head), keys, columns, live, tile, ADD=True)


@triton.jit
def widen_queries(
    q: tl.tensor, x: Operands, terms: Terms, sequence: Sequence, heads: tl.tensor, kv_head: tl.tensor, config: Config
) -> tuple:
    """q in the dtype of the products, and the factor that they then need.

    e4m3 is quick to turn into fp16 and slow into bf16. So a bf16 q follows it there, by a power of 2 that makes it fit.
    """
    gain = descale(terms.q_descale, sequence, heads) * descale(terms.k_descale, sequence, kv_head)
    if q.dtype == tl.uint8:
        q = from_e4m3(q, config.NATIVE_E4M3)
    elif q.dtype == tl.bfloat16 and x.k.pointer.dtype.element_ty == tl.uint8:
        size = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), 1, keep_dims=True), 2.0**-100)
        unit = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
        q, gain = (q.to(tl.float32) / unit).to(tl.float16), gain * unit
    return q, gain


@triton.jit
def load_queries(
    x: Operands,
    terms: Terms,
    sequence: Sequence,
    heads: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    config: Config,
) -> tuple:
    """`widen_queries` of WIDTH channels of `rows`, [M, 1]. `heads` is one head, or one for each row."""
    columns = tl.arange(COLUMN, COLUMN + WIDTH)[None, :]
    q = load_rows(x.q, query_origin(x.q, sequence, heads), rows, columns, rows < sequence.queries)
    return widen_queries(q, x, terms, sequence, heads, kv_head, config)


@triton.jit
def with_tail(
    products: tl.tensor,
    x: Operands,
    terms: Terms,
    sequence: Sequence,
    head: tl.tensor,
    kv_head: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    offsets: tl.tensor,
    config: Config,
) -> tl.tensor:
    """Adds the tails' share to a tile of q . k, for a kernel that has no other use for them."""
    if config.TAIL:
        rows = row + tl.arange(0, config.QUERIES)[:, None]
        q, gain = load_queries(x, terms, sequence, head, kv_head, rows, config.D, config.TAIL, config)
        k = load_keys(x.k, None, sequence, kv_head, key, offsets, config.TAIL, True, config.D)
        products += tl.dot(q, like_queries(k, q, config).T, input_precision=config.PRECISION) * gain
    return products


@triton.jit
def like_queries(tile: tl.tensor, q: tl.tensor, config: Config) -> tl.tensor:
    return from_e4m3(tile, config.NATIVE_E4M3).to(q.dtype) if tile.dtype == tl.uint8 else tile
