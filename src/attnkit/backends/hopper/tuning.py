"""The Hopper kernels' tile sizes."""

from typing import NamedTuple

from attnkit.backends.hopper.staged_terms import staged_bytes
from attnkit.backends.hopper.wgmma import spans_of, tile_width
from attnkit.problem import E4M3, SHIFTED_SCORES, Problem


class ForwardTiles(NamedTuple):
    groups: int
    """Consumer warpgroups, with 64 queries each."""
    keys: int
    stages: int
    slices: int = 1
    """Runs of keys in a tile."""
    term_room: int = 8
    """Bytes of shared memory for each score of a mask or bias."""
    programs: int = 1
    """On each SM. More than one only with a single warpgroup."""
    held: bool = False
    """q is kept in registers."""
    ping_pong: bool = True
    """The warpgroups take turns to issue their products."""


class BackwardTiles(NamedTuple):
    """A step always takes 64 queries."""

    keys: int
    """128 gives each of the two warpgroups its own. With 64 one sums dv and the other dk, and neither dq."""
    stages: int
    piece: int = 0
    """The columns of dq that a warpgroup sums at a time."""
    outbox: int = 0
    """Slots for such pieces on their way out."""
    term_room: int = 0


FORWARD = {
    32: ForwardTiles(3, 128, 2),
    64: ForwardTiles(3, 128, 2),
    128: ForwardTiles(2, 128, 2),
    256: ForwardTiles(2, 64, 2, term_room=0),
}
FP8 = ForwardTiles(3, 128, 2, slices=2, term_room=0, ping_pong=False)
BACKWARD = {
    32: BackwardTiles(128, 3, 32, 4),
    64: BackwardTiles(128, 3, 64, 4),
    128: BackwardTiles(128, 2, 128, 2),
    256: BackwardTiles(64, 2),
}
BACKWARD_WITH_TERMS = BACKWARD | {
    32: BackwardTiles(128, 3, 32, 4, term_room=6),
    64: BackwardTiles(128, 3, 64, 2, term_room=6),
    128: BackwardTiles(128, 2, 64, 2, term_room=2),
}
"""A staged mask or bias takes part of the outbox's memory."""

LIGHT = SHIFTED_SCORES | {"softcap", "fill_masked"}
"""The features that are known to leave registers for a third warpgroup, or for q."""


def width_of(problem: Problem) -> int:
    return tile_width(max(problem.dim, problem.v_dim))


def takes_fp8(problem: Problem) -> bool:
    """Wider heads leave no registers for FP8's second sum."""
    return (problem.options.fp8 or problem.inputs.q.dtype == E4M3) and width_of(problem) <= 128


def forward_tiles(problem: Problem) -> ForwardTiles:
    options, width = problem.options, width_of(problem)
    tiles = FP8 if takes_fp8(problem) else FORWARD[width]
    terms = (problem.inputs.bias, problem.inputs.mask)
    # Dropout, and terms that vary along a row, need registers by the tile.
    heavy = not problem.features <= LIGHT or options.dropout_p or any(term and term.step(-1) for term in terms)
    if heavy or problem.sparse:
        tiles = tiles._replace(groups=2)
    elif tiles.groups == 3 and -problem.queries % 192 > problem.queries // 10:
        # Less padding. FP8's loop has too many registers for three programs.
        tiles = tiles._replace(groups=2) if takes_fp8(problem) else tiles._replace(groups=1, keys=64, programs=3)
    if tiles.term_room and staged_bytes(problem) > (0 if width == 128 else 3):
        tiles = tiles._replace(keys=64 if staged_bytes(problem) <= 5 else 32)
    if tiles.term_room and width == 32 and 0 < staged_bytes(problem) <= 2:  # Programs hide each other's waits.
        tiles = tiles._replace(groups=1, keys=64, programs=3 if options.dropout_p else 4)
    if options.block_q == 64 and tiles.groups > 1:
        tiles = tiles._replace(groups=1, programs=2, keys=tiles.keys if tiles.slices == 2 else min(tiles.keys, 64))
    if options.block_k and tiles.keys > options.block_k:
        tiles = tiles._replace(slices=2, term_room=0)
    return tiles._replace(held=not (heavy or takes_fp8(problem)) and width == 128 and len(spans_of(problem.dim)) == 1)


def backward_tiles(problem: Problem) -> BackwardTiles:
    return (BACKWARD_WITH_TERMS if staged_bytes(problem) else BACKWARD)[width_of(problem)]


def dq_tiles(problem: Problem) -> ForwardTiles:
    """At wide heads, where dq has a kernel of its own."""
    groups = 1 if problem.options.block_q == 64 else 2
    return ForwardTiles(groups, 64, 2, programs=2 // groups, ping_pong=False)
