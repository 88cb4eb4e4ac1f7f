"""The arguments that every portable kernel takes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkit.backends.tiles.strided import Strided, load_rows, strided
from attnkit.backends.triton.tuning import Tiles, tile_width
from attnkit.problem import Problem
from attnkit.view import View


class Config(NamedTuple):
    """Constants."""

    QUERIES: Any
    """A tile's extent on each axis."""
    KEYS: Any
    D: Any
    DV: Any
    PRECISION: Any


class Operands(NamedTuple):
    """Each is `Strided`."""

    q: Any
    k: Any
    v: Any
    dout: Any


def config_of(problem: Problem, queries: int, keys: int) -> Config:
    widths = tile_width(problem.dim), tile_width(problem.v_dim)
    precision = "ieee"
    if problem.dtype == torch.float32 and problem.machine.kind == "cuda":
        # Three TF32 products, of the high and low parts, are as good as one in fp32 and far quicker.
        precision = "tf32" if problem.options.tf32 else "tf32x3" if max(widths) <= 128 else "ieee"
    return Config._make(map(tl.constexpr, (queries, keys, *widths, precision)))


def tiled(problem: Problem, view: View) -> Strided:
    return strided(view, problem.batch_shape, tile_width(view.shape[-1]))


def operands_of(problem: Problem, dout: View | None = None) -> Operands:
    return Operands._make(view and tiled(problem, view) for view in (*problem.inputs[:3], dout))


def launch_options(tiles: Tiles) -> dict[str, int]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages}


@triton.jit
def load_tile(
    x: Strided, origin: tl.tensor, first: tl.tensor, low: tl.tensor, high: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    """ROWS rows from `first`. At an EDGE those outside `low` up to `high` are not read, and give zeros."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    origin += first * x.row
    if EDGE:
        tile = load_rows(x, origin, rows, columns, (rows >= low - first) & (rows < high - first))
    else:
        tile = load_rows(x, origin, rows, columns, None)
    return tile
