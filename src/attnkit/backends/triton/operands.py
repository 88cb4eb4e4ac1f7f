"""The arguments that every portable kernel takes."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.e4m3 import from_e4m3, is_native
from attnkit.backends.common.pages import Pages, key_pointers
from attnkit.backends.common.scores import Terms, descale
from attnkit.backends.common.sequences import Sequence
from attnkit.backends.common.strided import Strided, load_rows, strided
from attnkit.backends.triton.loop_parts import parts_of
from attnkit.backends.triton.tuning import Tiles, precision_of, tile_width
from attnkit.problem import Problem
from attnkit.runtime.view import View


class Config(NamedTuple):
    """Constants."""

    QUERIES: tl.constexpr
    """A tile's extent on each axis."""
    KEYS: tl.constexpr
    D: tl.constexpr
    DV: tl.constexpr
    PRECISION: tl.constexpr
    NATIVE_E4M3: tl.constexpr
    FIRST_PART: tl.constexpr
    """The range of parts in which a key walk is taken."""
    LAST_PART: tl.constexpr


class Operands(NamedTuple):
    q: Strided  # (..., H, Sq, D)
    k: Strided  # (..., Hk, Sk, D)
    v: Strided  # (..., Hk, Sk, Dv)
    dout: Strided | None  # (..., H, Sq, Dv)


def config_of(problem: Problem, queries: int, keys: int) -> Config:
    widths = tile_width(problem.dim), tile_width(problem.v_dim)
    precision = precision_of(problem)
    return Config(
        *map(tl.constexpr, (queries, keys, *widths, precision)), is_native(problem.machine), *parts_of(problem)
    )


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
) -> tl.tensor:
    """ROWS rows from `first`. At an EDGE those outside `low` up to `high` are not read, and give zeros."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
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
) -> tl.tensor:
    """The rows of k or v at first + offsets. At an EDGE those that do not exist are not read, and give zeros."""
    rows, columns = offsets[:, None], tl.arange(0, WIDTH)[None, :]
    live = (rows >= sequence.key_start - first) & (rows < sequence.key_end - first)
    pointers = key_pointers(x, pages, sequence, head, first, rows, live)
    return load_rows(x, pointers, 0, columns, live) if EDGE else load_rows(x, pointers, 0, columns, None)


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
def like_queries(tile: tl.tensor, q: tl.tensor, config: Config) -> tl.tensor:
    return from_e4m3(tile, config.NATIVE_E4M3).to(q.dtype) if tile.dtype == tl.uint8 else tile
