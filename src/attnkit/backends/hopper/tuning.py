"""The Hopper kernels' tile sizes."""

from typing import NamedTuple

from attnkit.backends.hopper.products import tile_width
from attnkit.backends.hopper.staged_terms import staged_bytes
from attnkit.problem import E4M3, Problem


class ForwardTiles(NamedTuple):
    groups: int
    """Warpgroups, with 64 queries each. With only one, two programs share an SM."""
    keys: int
    stages: int
    slices: int = 1
    """Runs of keys in a tile."""
    term_room: int = 8
    """Bytes of shared memory for each score of a mask or bias."""


class BackwardTiles(NamedTuple):
    """A step always takes 64 queries."""

    keys: int
    """128 gives each of the two warpgroups its own. With 64 they share the keys and divide the columns."""
    stages: int
    term_room: int


FORWARD = {
    32: ForwardTiles(3, 128, 2),
    64: ForwardTiles(3, 128, 2),
    128: ForwardTiles(2, 128, 2),
    256: ForwardTiles(2, 64, 2, term_room=0),
}
FP8 = ForwardTiles(2, 128, 2, slices=2, term_room=0)
BACKWARD = {
    32: BackwardTiles(128, 3, 6),
    64: BackwardTiles(128, 3, 6),
    128: BackwardTiles(128, 2, 2),
    256: BackwardTiles(64, 2, 0),
}


def width_of(problem: Problem) -> int:
    return tile_width(max(problem.dim, problem.v_dim))


def takes_fp8(problem: Problem) -> bool:
    """Wider heads leave no registers for FP8's second sum."""
    return (problem.options.fp8 or problem.inputs.q.dtype == E4M3) and width_of(problem) <= 128


def forward_tiles(problem: Problem) -> ForwardTiles:
    options, width = problem.options, width_of(problem)
    tiles = FP8 if takes_fp8(problem) else FORWARD[width]
    terms = (problem.inputs.bias, problem.inputs.mask)
    heavy = options.dropout_p or any(term and term.step(-1) for term in terms)  # These need registers by the tile.
    if heavy or problem.sparse or -problem.queries % 192 > -problem.queries % 128 + problem.queries // 10:
        tiles = tiles._replace(groups=2)
    if tiles.term_room and staged_bytes(problem) > (0 if width == 128 else 3):
        tiles = tiles._replace(keys=64 if staged_bytes(problem) <= 5 else 32)
    if width == 32 and 0 < staged_bytes(problem) <= 2:  # Two programs on an SM hide each other's waits for the terms.
        tiles = tiles._replace(groups=1)
    if options.block_q == 64:
        tiles = tiles._replace(groups=1, keys=tiles.keys if tiles.slices == 2 else min(tiles.keys, 64))
    if options.block_k and tiles.keys > options.block_k:
        tiles = tiles._replace(slices=2, term_room=0)
    return tiles


def backward_tiles(problem: Problem) -> BackwardTiles:
    return BACKWARD[width_of(problem)]
