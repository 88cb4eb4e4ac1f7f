"""The portable kernels' tile sizes: a table for each kind of GPU, cut down where shared memory is short."""

from typing import NamedTuple

import triton

from attnkit.problem import Problem

SMALLEST = 16
"""The least that a tensor-core product takes on each axis."""


class Tiles(NamedTuple):
    owned: int
    """The rows whose results a program accumulates: queries, or keys in the kernel for dk and dv."""
    streamed: int
    """The rows of the other side that it takes in each step."""
    warps: int
    stages: int


Table = dict[int, dict[str, Tiles]]
"""By the bytes in a row of q or v, up to this many, and then by kernel."""

ANY_GPU: Table = {
    128: {"forward": Tiles(128, 64, 4, 3), "dq": Tiles(128, 32, 4, 3), "dkdv": Tiles(128, 32, 4, 3)},
    256: {"forward": Tiles(128, 64, 8, 3), "dq": Tiles(128, 32, 8, 3), "dkdv": Tiles(128, 32, 8, 3)},
    512: {"forward": Tiles(64, 32, 4, 2), "dq": Tiles(64, 32, 8, 2), "dkdv": Tiles(32, 32, 8, 2)},
    1024: {"forward": Tiles(32, 32, 8, 2), "dq": Tiles(16, 16, 4, 1), "dkdv": Tiles(16, 16, 8, 1)},
    2048: {"forward": Tiles(16, 16, 8, 1), "dq": Tiles(16, 16, 8, 1), "dkdv": Tiles(16, 16, 8, 1)},
}
TABLES: dict[int | str, Table] = {
    90: ANY_GPU
    | {
        128: {"forward": Tiles(128, 64, 8, 3), "dq": Tiles(128, 64, 8, 3), "dkdv": Tiles(64, 64, 4, 3)},
        256: {"forward": Tiles(128, 128, 8, 3), "dq": Tiles(128, 64, 8, 3), "dkdv": Tiles(64, 64, 4, 2)},
        512: {"forward": Tiles(128, 64, 8, 2), "dq": Tiles(128, 32, 8, 2), "dkdv": Tiles(64, 32, 8, 2)},
    },
}
INTERPRETED = Tiles(64, 32, 4, 1)


def tile_width(size: int) -> int:
    return max(SMALLEST, triton.next_power_of_2(size))


def choose_tiles(problem: Problem, kernel: str) -> Tiles:
    if not problem.machine.is_gpu:
        return INTERPRETED
    row_bytes = tile_width(max(problem.dim, problem.v_dim)) * problem.dtype.itemsize
    if problem.dtype.itemsize == 4:
        row_bytes = max(row_bytes, 512)  # An fp32 product takes its operands in two parts, and so twice the registers.
    table = TABLES.get(problem.machine.arch, ANY_GPU)
    row = table[min(size for size in table if size >= row_bytes)]
    if kernel == "dbias":  # It streams both sides, and holds three tiles of scores.
        side = min(64, row["dkdv"].owned)
        row = {kernel: Tiles(side, side, 4, row["dkdv"].stages)}
    tiles = row[kernel]
    if _term_bytes(problem) or problem.options.dropout_p:
        tiles = tiles._replace(streamed=min(tiles.streamed, 64))
    while _shared_memory(problem, kernel, tiles) > problem.machine.shared_memory and (smaller := _shrink(tiles)):
        tiles = smaller
    return tiles


def _term_bytes(problem: Problem) -> int:
    """For each score, the bytes of the masks and biases that vary both by query and by key."""
    terms = (problem.inputs.bias, problem.inputs.mask)
    return sum(term.dtype.itemsize for term in terms if term and term.step(-2) and term.step(-1))


def _shared_memory(problem: Problem, kernel: str, tiles: Tiles) -> int:
    """An upper bound, which the compile tests hold against what Triton really takes."""
    dim, v_dim = (tile_width(size) * problem.dtype.itemsize for size in (problem.dim, problem.v_dim))
    parts = problem.dtype.itemsize // 2
    owned = tiles.owned * (dim if kernel == "forward" else dim + v_dim) * parts
    step = tiles.streamed * (dim + v_dim + _term_bytes(problem) * tiles.owned + 16)
    if kernel == "dbias":
        owned, step = 0, step + owned
    return owned + step * (tiles.stages + 2 * (parts - 1))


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
