"""The portable kernels' tile sizes: a table for each kind of GPU, cut down where shared memory is short."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from attnkit.backends.common.fixed_splits import fixed_splitting
from attnkit.backends.common.split_kv import Splitting, mean_lengths, packable_heads, splitting_of
from attnkit.problem import PLAIN, RANGES, Inputs, Options, Problem, Tangents
from attnkit.runtime.machine import Machine
from attnkit.runtime.sizes import next_power_of_2
from attnkit.runtime.view import View

SMALLEST = 16
"""The least that a tensor-core product takes on each axis."""
WIDEST = 512


class Tiles(NamedTuple):
    owned: int
    """The rows whose results a program accumulates: queries, or keys in the kernel for dk and dv."""
    streamed: int
    """The rows of the other side that it takes in each step."""
    warps: int
    stages: int


TABLES = Path(__file__).with_name("tables.json")
"""`attnkit.tools.tune` writes it. A kind of GPU has rows of its own, over those of "any"."""
INTERPRETED = Tiles(64, 32, 4, 1)

FEW_ROWS = {"plain": Tiles(16, 64, 4, 3), "paged": Tiles(16, 64, 4, 5), "e4m3": Tiles(16, 32, 1, 3)}
"""For decoding, where the loads are all that counts."""
BF16X6 = {64: Tiles(128, 64, 8, 2), 128: Tiles(64, 32, 4, 2)}
LATENT = Tiles(64, 32, 8, 3)
"""For Hopper, where v in k leaves room for the 64 rows that wgmma needs."""
WIDE_INDICES = Tiles(32, 16, 8, 1)
"""For Hopper's dq. The more heads a tile has, the fewer atomics go to dk and dv, and 64 do not fit."""
TANGENTS = (Tiles(128, 32, 8, 2), Tiles(64, 32, 4, 2), Tiles(32, 16, 4, 2), Tiles(16, 16, 4, 2), Tiles(16, 16, 4, 1))
HOPPER_HESSIAN = Tiles(128, 32, 8, 3)
"""For 16-bit heads of 128 channels with no terms, which just fit."""
WIDEST_TANGENT = 256
WARPS_TO_FILL = 8
"""On each SM, to keep memory busy."""


@functools.cache
def table_of(machine: Machine) -> dict[int, dict[str, Tiles]]:
    """By the bytes in a row of q or v, up to this many, and then by kernel."""
    tables = json.loads(TABLES.read_text())
    rows = tables["any"] | tables.get(str(machine.arch), {})
    return {int(size): {kernel: Tiles(*tiles) for kernel, tiles in row.items()} for size, row in rows.items()}


def tile_width(size: int) -> int:
    return max(SMALLEST, next_power_of_2(size))


class Spans(NamedTuple):
    """The widths of the tiles that cover a head."""

    key: int
    tail: int
    """Of a second tile for q and k, or 0. With it, 576 channels need no padding to 1,024."""
    value: int
    v_in_k: bool
    """The first tile of k is v's too."""


def spans_of(problem: Problem) -> Spans:
    dim, value = int(problem.dim), tile_width(problem.v_dim)
    v_in_k = problem.options.v_in_k and dim <= 2 * value and not problem.options.batch_invariant
    key = value if v_in_k else min(tile_width(dim), WIDEST)
    return Spans(key, tile_width(dim - key) if dim > key else 0, value, v_in_k)


def precision_of(problem: Problem) -> str:
    """Three TF32 products, of the operands' high and low parts, are as good as one in fp32 and far quicker.

    So are six in bf16, and Hopper's wgmma can transpose those, which the backward needs.
    """
    if problem.dtype != torch.float32 or problem.machine.kind != "cuda":
        return "ieee"
    if problem.options.tf32 or max(problem.dim, problem.v_dim) > 128:
        return "tf32" if problem.options.tf32 else "ieee"
    return "bf16x6" if problem.machine.arch == 90 else "tf32x3"


def choose_tiles(problem: Problem, kernel: str) -> Tiles:
    if not problem.machine.is_gpu:
        return INTERPRETED
    row_bytes = _row_bytes(problem)
    table = table_of(problem.machine)
    row = table[min(size for size in table if size >= row_bytes)]
    if kernel == "dbias":  # It streams both sides, and holds three tiles of scores.
        side = min(64, row["dkdv"].owned)
        row = {kernel: Tiles(side, side, 4, row["dkdv"].stages)}
    elif precision_of(problem) == "bf16x6":
        row = {kernel: BF16X6[max(tile_width(problem.dim), tile_width(problem.v_dim), 64)]}
    elif kernel == "forward" and spans_of(problem).v_in_k and _is_widest_on_hopper(problem):
        row = {kernel: LATENT}
    elif kernel == "dq" and problem.inputs.key_indices and _is_widest_on_hopper(problem):
        row = {kernel: WIDE_INDICES}
    tiles = row[kernel]
    if _term_bytes(problem) or problem.options.dropout_p:
        tiles = tiles._replace(streamed=min(tiles.streamed, 64))
    widths = set(spans_of(problem)[:3]) - {0}
    if problem.dtype.itemsize == 4 and min(widths) == SMALLEST < max(widths):
        # For this mix, ptxas 12.8 can give a wgmma a stale descriptor. With under 64 rows, Triton uses no wgmma.
        tiles = tiles._replace(owned=min(tiles.owned, 32), warps=4)
    if problem.inputs.key_indices and kernel != "dbias":  # A tile's rows are the heads of one query.
        rows = tile_width(problem.group)
        tiles = tiles if rows >= tiles.owned else Tiles(rows, min(tiles.streamed, 64), 4, tiles.stages)
    elif problem.sparse and not problem.inputs.key_indices:
        sides = (problem.options.block_q, problem.options.block_k)[:: -1 if kernel == "dkdv" else 1]
        warps = tiles.warps if tiles.owned <= sides[0] else 4
        tiles = Tiles(min(tiles.owned, sides[0]), min(tiles.streamed, sides[1]), warps, tiles.stages)
    return _fitted(problem, kernel, tiles)


def decode_tiles(problem: Problem) -> tuple[Tiles, Splitting]:
    """For the forward of a call that `packs_heads`."""
    if problem.options.batch_invariant:
        tiles = _invariant_tiles(problem)
        return tiles, fixed_splitting(problem, tiles.owned, tile_width(problem.v_dim), programs_to_fill(tiles))
    inputs, tiles = problem.inputs, choose_tiles(problem, "forward")
    if (1 if inputs.key_indices else mean_lengths(problem)[0]) * packable_heads(
        problem
    ) <= 16 and problem.machine.is_gpu:
        few = FEW_ROWS["e4m3" if inputs.k.dtype.itemsize == 1 else "paged" if inputs.block_table else "plain"]
        narrow = _row_bytes(problem) <= 256
        tiles = _fitted(problem, "forward", few if narrow else Tiles(16, min(tiles.streamed, 32), 4, few.stages))
    return tiles, splitting_of(problem, tiles.owned, tiles.streamed, programs_to_fill(tiles))


def _invariant_tiles(problem: Problem) -> Tiles:
    """Their shape and their warps set the order of each sum, so only the dtype and the head sizes may choose those."""
    bare = replace(problem, inputs=Inputs(*problem.qkv), options=Options(tf32=problem.options.tf32))
    tiles = choose_tiles(bare, "forward")
    if tiles.owned > 64:  # There are two accumulators.
        tiles = tiles._replace(owned=64, warps=4 if max(spans_of(bare)[:3]) <= 128 else tiles.warps)
    while tiles.stages > 1 and _shared_memory(problem, "forward", tiles) > problem.machine.shared_memory:
        tiles = tiles._replace(stages=tiles.stages - 1)
    return tiles


def tangent_tiles(problem: Problem, along: Tangents[View], second: bool) -> Tiles:
    """For forward mode, or the Hessian's product. They hold the tangents too, so the first that fit are taken."""
    if max(problem.dim, problem.v_dim) > WIDEST_TANGENT:
        raise NotImplementedError(
            f"the head sizes are {problem.dim} and {problem.v_dim}; on a GPU, forward mode and second derivatives "
            f"take up to {WIDEST_TANGENT}"
        )
    if not problem.machine.is_gpu:
        return INTERPRETED
    widest = max(problem.dim, problem.v_dim)
    if second and problem.machine.arch == 90 and problem.dtype.itemsize == 2 and problem.features <= PLAIN | RANGES:
        if problem.dim == problem.v_dim == 128:
            return HOPPER_HESSIAN
    most = 32 if problem.dtype.itemsize == 4 or widest > 128 else 128  # Under 64 rows, fp32 stays clear of wgmma.
    most = min(most, tile_width(problem.group) if problem.inputs.key_indices else problem.options.block_q or most)
    for tiles in TANGENTS:
        if tiles.owned <= most and _tangent_memory(problem, along, second, tiles) <= problem.machine.shared_memory:
            return tiles
    raise NotImplementedError(
        f"forward mode and second derivatives at head sizes {problem.dim} and {problem.v_dim} in {problem.dtype} need "
        f"more than this GPU's {problem.machine.shared_memory} bytes of shared memory; expected a 16-bit dtype"
    )


def require_room_for_backward(problem: Problem) -> None:
    """Even its smallest tiles hold q, k, v and dout."""
    needed, room = 2 * SMALLEST * sum(spans_of(problem)[:3]) * problem.dtype.itemsize, problem.machine.shared_memory
    if problem.machine.kind == "cuda" and needed > room:
        raise ValueError(
            f"a backward at head sizes {problem.dim} and {problem.v_dim} in {problem.dtype} needs {needed} bytes of "
            f"shared memory, and this GPU has {room}; expected a 16-bit dtype"
        )


def programs_to_fill(tiles: Tiles) -> int:
    """On each SM."""
    return max(WARPS_TO_FILL // tiles.warps, 1)


def _is_widest_on_hopper(problem: Problem) -> bool:
    return spans_of(problem).key == WIDEST and problem.inputs.k.dtype.itemsize == 2 and problem.machine.arch == 90


def _row_bytes(problem: Problem) -> int:
    size = max(spans_of(problem)[:3]) * problem.dtype.itemsize
    # An fp32 product takes its operands in two parts, and so twice the registers.
    return max(size, 512) if problem.dtype.itemsize == 4 else size


def _fitted(problem: Problem, kernel: str, tiles: Tiles) -> Tiles:
    while _shared_memory(problem, kernel, tiles) > problem.machine.shared_memory and (smaller := _shrink(tiles)):
        tiles = smaller
    return tiles


def _term_bytes(problem: Problem) -> int:
    """For each score, the bytes of the masks and biases that vary both by query and by key."""
    terms = (problem.inputs.bias, problem.inputs.mask)
    return sum(term.dtype.itemsize for term in terms if term and term.step(-2) and term.step(-1))


def _shared_memory(problem: Problem, kernel: str, tiles: Tiles) -> int:
    """An upper bound, which the compile tests hold against what Triton really takes."""
    spans = spans_of(problem)
    dim, v_dim = (size * problem.dtype.itemsize for size in (spans.key + spans.tail, spans.value * (not spans.v_in_k)))
    parts = problem.dtype.itemsize // 2
    owned = tiles.owned * (dim if kernel == "forward" else dim + v_dim) * parts
    step = tiles.streamed * (dim + v_dim + _term_bytes(problem) * tiles.owned + 16)
    if kernel == "dbias":
        owned, step = 0, step + owned
    if kernel == "dq" and problem.gathers:  # p, ds and a sum are transposed on their way.
        owned += tiles.streamed * (2 * tiles.owned * problem.dtype.itemsize * parts + 2 * max(dim, v_dim))
    # Through a table, half of the stages go to loading the table.
    buffers = tiles.stages // 2 + 1 if problem.inputs.block_table else tiles.stages
    if spans.v_in_k:  # With no pipeline, each of the two products makes its own copy.
        buffers = max(buffers, 2)
    if precision_of(problem) == "bf16x6":  # Its parts take 6 bytes where TF32's take 8.
        return owned * 3 // 4 + step * (2 * buffers + 3) // 2
    return owned + step * (buffers + 2 * (parts - 1))


def _tangent_memory(problem: Problem, along: Tangents[View], second: bool, tiles: Tiles) -> int:
    """Likewise. Only wgmma can read one copy of q both ways round."""
    size = problem.dtype.itemsize
    dim, v_dim = (tile_width(x) * size for x in (problem.dim, problem.v_dim))
    is_wgmma = problem.machine.arch == 90 and tiles.owned >= 64 and min(dim, v_dim) >= 128
    copies = (1 + (second and not is_wgmma)) * (1 + (precision_of(problem) in ("tf32x3", "bf16x6")))
    terms = _term_bytes(problem) + (along.bias.dtype.itemsize if along.bias else 0)
    owned = tiles.owned * (2 * dim + v_dim * second) * copies
    transposed = 4 * size * tiles.owned + 2 * max(dim, v_dim)
    return owned + tiles.streamed * (transposed * second + (2 * (dim + v_dim) + terms * tiles.owned) * tiles.stages)


def _shrink(tiles: Tiles) -> Tiles | None:
    if tiles.stages > 2:
        return tiles._replace(stages=2)
    if tiles.streamed > 32:
        return tiles._replace(streamed=tiles.streamed // 2)
    if tiles.owned > 32:
        return tiles._replace(owned=tiles.owned // 2, warps=4)
    if tiles.stages > 1:
        return tiles._replace(stages=1)
    return tiles._replace(owned=SMALLEST, streamed=SMALLEST) if max(tiles[:2]) > SMALLEST else None
