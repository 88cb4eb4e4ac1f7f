"""The Hopper kernels' tile sizes."""

from typing import NamedTuple

import triton

from attnkit.backends.hopper.staged_terms import staged_bytes
from attnkit.problem import Problem



class ForwardTiles(NamedTuple):
    groups: int
    """Warpgroups, with 64 queries each."""
    keys: int
    stages: int
    take_turns: bool = True
    late: bool = False


class BackwardTiles(NamedTuple):
    queries: int
    """In each step. A program always owns 128 keys, 64 for each of two warpgroups."""
    stages: int
    alternate: bool = False
    order: int = 0
    held: int = 0
    early: bool = False


FORWARD = {32: ForwardTiles(3, 128, 2), 64: ForwardTiles(3, 128, 2), 128: ForwardTiles(2, 128, 2)}
BACKWARD = {32: BackwardTiles(128, 2), 64: BackwardTiles(128, 2), 128: BackwardTiles(64, 2)}


def tile_width(size: int) -> int:
    return max(32, triton.next_power_of_2(size))


def _heavy(problem: Problem) -> bool:
    """Whether the score terms need registers by the tile."""
    terms = (problem.inputs.bias, problem.inputs.mask)
    return bool(problem.options.dropout_p) or any(term and term.step(-1) for term in terms)


def forward_tiles(problem: Problem) -> ForwardTiles:
    width = tile_width(max(problem.dim, problem.v_dim))
    tiles = FORWARD[width]
    if _heavy(problem):
        tiles = tiles._replace(groups=2)
    if staged_bytes(problem) > (0 if width == 128 else 3):
        tiles = tiles._replace(keys=64 if staged_bytes(problem) <= 5 else 32)
    return tiles


def backward_tiles(problem: Problem) -> BackwardTiles:
    width = tile_width(max(problem.dim, problem.v_dim))
    tiles = BACKWARD[width]
    if _heavy(problem) or problem.options.softcap:
        tiles = tiles._replace(queries=64)
    return tiles._replace(alternate=tiles.queries == 64 and (tiles.alternate or width < 128))
