"""What forward mode and the Hessian's product share: a program's queries, and each tile's scores with their tangents.

A name that ends in _t is a tangent. With z = scale * q . k, and s = g(z) + bias:

    z_t = scale * (q_t . k + q . k_t)        s_t = g'(z) z_t + bias_t
    lse_t = sum(p s_t)                       p_t = p (s_t - lse_t)

A sink is one more score in that sum. A tangent that is missing is None, and its products compile away.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.positions import Axis, Positions, down, unsplit
from attnkit.backends.common.scores import Head, Terms, load_term, open_head, scores_of, terms_of
from attnkit.backends.common.sequences import Batch, Sequence, batch_of, query_origin
from attnkit.backends.common.strided import Strided, broadcast, load_rows
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.loop_parts import WHOLE, kept_if_partial, lists_of
from attnkit.backends.triton.operands import Config, load_keys, query_tiling, tiled
from attnkit.backends.triton.tuning import Tiles, precision_of
from attnkit.problem import Problem, Tangents
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


class Duals(NamedTuple):
    """The inputs and their tangents."""

    q: Strided
    k: Strided
    v: Strided
    q_t: Strided | None
    k_t: Strided | None
    v_t: Strided | None
    bias_t: Strided | None


class Rows(NamedTuple):
    """A program's queries. What is given for each of them is [M, 1]."""

    first: tl.tensor
    head: tl.tensor
    own: Head
    """Its index is `head`, or under `Config.HEADS` one for each row."""
    queries: Axis
    live: tl.tensor


def duals_config(problem: Problem, tiles: Tiles) -> tuple[Config, int, int]:
    """The constants, and the heads and the queries in a tile. The loops have no part for tiles that hide nothing."""
    precision = "tf32x3" if precision_of(problem) == "bf16x6" else precision_of(problem)
    config, heads, span = query_tiling(problem, tiles)
    config = config._replace(PRECISION=tl.constexpr(precision))
    if not problem.gathers:
        config = config._replace(FIRST_PART=WHOLE, LAST_PART=tl.constexpr(WHOLE.value + 1))
    return config, heads, span


def duals_of(plan: Plan, problem: Problem, along: Tangents[View], tiles: Tiles) -> tuple[Any, ...]:
    """The first arguments of both kernels."""
    operands = (view and tiled(problem, view) for view in (*problem.qkv, *along[:3]))
    duals = Duals._make((*operands, broadcast(along.bias, problem.batch_shape)))
    keys = (list_keys(plan, problem, tiles.streamed), lists_of(problem), partial_tiles_of(problem))
    return duals, batch_of(problem), terms_of(problem), *keys


@triton.jit
def open_rows(terms: Terms, sequence: Sequence, head: tl.tensor, row: tl.tensor, config: Config) -> Rows:
    slots = tl.arange(0, config.QUERIES)
    if config.HEADS:  # Rows that are left over repeat the first heads, with probabilities of 0.
        heads, queries = (head + slots % config.HEADS)[:, None], unsplit(down(row, slots * 0))
        live = slots[:, None] < config.HEADS
    else:
        heads, queries = head, down(row, slots)
        live = queries.at < sequence.queries
    return Rows(row, head, open_head(terms, sequence, heads), queries, live)


@triton.jit
def load_own(x: Strided, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """The program's rows of a tensor like q, or 0 for a missing one."""
    tile = 0
    if x is not None:
        origin = query_origin(x, rows.own.sequence, rows.own.index)
        tile = load_rows(x, origin, rows.queries.at, tl.arange(0, WIDTH)[None, :], rows.live)
    return tile


@triton.jit
def load_streamed(
    x: Strided, sequence: Sequence, kv_head: tl.tensor, key: tl.tensor, offsets: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Likewise a step's rows of one like k."""
    tile = 0
    if x is not None:
        tile = load_keys(x, None, sequence, kv_head, key, offsets, WIDTH, True)
    return tile


@triton.jit
def dual_scores(
    x: Duals,
    batch: Batch,
    terms: Terms,
    partial: PartialTiles,
    rows: Rows,
    positions: Positions,
    key: tl.tensor,
    flags: tl.tensor,
    tiles: tl.tuple,
    config: Config,
) -> tuple:
    """From `tiles`, which are q, q_t, k and k_t, to q . k, the scores' `Chain`, s, z_t and s_t."""
    q, q_t, k, k_t = tiles
    products = tl.dot(q, k.T, input_precision=config.PRECISION)
    z_t = tl.zeros_like(products)
    if x.q_t is not None:
        z_t = tl.dot(q_t, k.T, z_t, input_precision=config.PRECISION)
    if x.k_t is not None:
        z_t = tl.dot(q, k_t.T, z_t, input_precision=config.PRECISION)
    z_t *= terms.scale
    s, chain = scores_of(products, batch, terms, rows.own, positions, True)
    s = kept_if_partial(s, flags, partial, rows.own.sequence, rows.head, positions, rows.first, key)
    s_t = z_t * chain.gain
    if x.bias_t is not None:
        s_t += load_term(x.bias_t, batch, rows.own, positions, True).to(tl.float32)
    return products, chain, s, z_t, s_t
