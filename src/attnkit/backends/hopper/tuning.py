"""The Hopper kernels' tile sizes."""

from typing import NamedTuple

import torch

from attnkit.backends.common.split_kv import mean_lengths
from attnkit.backends.hopper.serving import gathers, is_copyable, is_latent, packs_heads
from attnkit.backends.hopper.staged_terms import staged_bytes
from attnkit.backends.hopper.versions import COPIES_OPERANDS
from attnkit.backends.hopper.wgmma import tile_width
from attnkit.problem import BLOCKS, E4M3, PAGES, PARTIAL_TILES, PLAIN, RANGES, SHIFTED_SCORES, Problem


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
    """On each SM."""
    held: int = 0
    """The spans of q that are kept in registers."""
    bands: int = 1
    """More than 1 stores q and k as that many bands."""
    out_columns: int = 128
    """Of the output, in shared memory on their way out. With 0 it is stored from the registers."""
    fixed: bool = False
    """See `forward_loop.py`."""
    producer: int = 24
    """Its registers. With three consumers it has the 32 that are left."""
    ping_pong: bool = True
    """The warpgroups take turns to issue their products."""
    packs: bool = False
    """With the next two, see `serving.py`."""
    gathers: bool = False
    latent: bool = False
    pair_rows: int = 0
    """See `forward_triangle.py`."""

    @property
    def registers(self) -> int:
        """For a thread, at launch: an even share of the SM's 512. The producer's then go to the others."""
        return 512 // (self.programs * (self.groups + 1)) // 8 * 8


class BackwardTiles(NamedTuple):
    keys: int
    """128 gives each of the two warpgroups its own. With 64 one sums dv and the other dk, and neither dq."""
    stages: int
    piece: int = 0
    """The columns of dq that a warpgroup sums at a time."""
    outbox: int = 0
    """Slots for such pieces on their way out."""
    term_room: int = 0
    queries: int = 64
    """In each step."""
    held: int = 0
    """The spans of k, and of v, that are kept in registers."""
    bands: int = 1
    """More than 1 stores q and k as that many bands."""
    key_stages: int = 1
    """With 2, the next tile's k and v are loaded during this one. Only for tiles of 128 keys."""


FORWARD = {
    32: ForwardTiles(3, 128, 2),
    64: ForwardTiles(3, 128, 2),
    128: ForwardTiles(2, 128, 2, held=0 if COPIES_OPERANDS else 1),
    256: ForwardTiles(2, 64, 2, term_room=0, ping_pong=False),
    512: ForwardTiles(2, 32, 2, term_room=0, held=1, out_columns=0),
}
BANDED = ForwardTiles(2, 128, 2, term_room=0, held=1, bands=3, out_columns=64)
"""For keys of up to 192 channels, with values of up to 128."""
FP8 = ForwardTiles(3, 128, 2, slices=2, term_room=0, ping_pong=False)
LATENT = ForwardTiles(
    2, 64, 2, term_room=0, out_columns=0, producer=56, ping_pong=False, packs=True, gathers=True, latent=True
)
INDEXED_BACKWARD = LATENT._replace(stages=1, producer=40)
TRIANGLE = ForwardTiles(2, 64, 3, fixed=True, ping_pong=False, pair_rows=4)
BACKWARD = {
    32: BackwardTiles(128, 3, 32, 4, held=1, key_stages=2),
    64: BackwardTiles(128, 3, 64, 4, held=1, key_stages=2),
    128: BackwardTiles(128, 2, 128, 2),
    256: BackwardTiles(64, 2, held=1),
    512: BackwardTiles(64, 2, queries=16, held=2),
}
BANDED_BACKWARD = BackwardTiles(128, 2, 64, 2, bands=3)
BACKWARD_WITH_TERMS = BACKWARD | {
    32: BackwardTiles(128, 2, 32, 4, held=1, term_room=6),
    64: BackwardTiles(128, 3, 64, 2, held=1, term_room=4),
    128: BackwardTiles(128, 2, 64, 2, term_room=2),
}
"""A staged mask or bias, or at head size 128 even the rows' `lse_rest`, takes part of the outbox's memory."""

LIGHT = SHIFTED_SCORES | {"softcap", "fill_masked"}
"""The features that are known to leave registers for a third warpgroup, or for q."""


def width_of(problem: Problem) -> int:
    return tile_width(max(problem.dim, problem.v_dim))


def takes_fp8(problem: Problem) -> bool:
    """Wider heads leave no registers for FP8's second sum."""
    return (problem.options.fp8 or problem.inputs.q.dtype == E4M3) and width_of(problem) <= 128


def forward_tiles(problem: Problem) -> ForwardTiles:
    if is_latent(problem):
        return LATENT
    if _is_triangle(problem):
        return TRIANGLE
    options, width = problem.options, width_of(problem)
    tiles = FP8 if takes_fp8(problem) else FORWARD[width]
    terms = (problem.inputs.bias, problem.inputs.mask)
    # Dropout, and terms that vary along a row, need registers by the tile.
    heavy = not problem.features <= LIGHT or options.dropout_p or any(term and term.step(-1) for term in terms)
    if packs_heads(problem) or gathers(problem) or options.batch_invariant:
        return _serving_tiles(problem, tiles._replace(held=0 if heavy else tiles.held))
    if _is_banded(problem):
        tiles = BANDED
    if problem.inputs.block_table:  # The producer holds a page for each run of keys.
        tiles = tiles._replace(groups=2, producer=40)
    elif heavy or problem.sparse:
        tiles = tiles._replace(groups=2)
    elif width <= 64 and problem.features <= PLAIN and not takes_fp8(problem) and problem.keys <= 128:
        return _tiles_for_few_keys(problem, tiles)
    elif tiles.groups == 3 and _wastes_large_tiles(problem):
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
    return tiles._replace(held=0 if heavy else tiles.held, fixed=_can_fix_reference(problem))


def _tiles_for_few_keys(problem: Problem, tiles: ForwardTiles) -> ForwardTiles:
    """A fixed reference would save nothing. Rows that end inside a sector load slowly, so more queries share them."""
    if problem.dim % 16:
        return tiles._replace(groups=2, keys=64, programs=2)
    return tiles._replace(groups=1, programs=2, held=1)


def _serving_tiles(problem: Problem, tiles: ForwardTiles) -> ForwardTiles:
    """Under `batch_invariant` a tile's keys set the order of each sum, so only the head size may choose them."""
    packs, gathered = packs_heads(problem), gathers(problem)
    producer = 40 if not gathered else 56 if is_copyable(problem) else 72
    out_columns = 0 if packs or problem.options.batch_invariant else tiles.out_columns
    # Decoding rows wait for memory. They have the room that an output on its way out would take.
    is_deep = packs and not gathered and not problem.options.batch_invariant and width_of(problem) <= 128
    return tiles._replace(
        groups=2,
        stages=3 if is_deep else tiles.stages,
        term_room=0,
        out_columns=out_columns,
        fixed=_can_fix_reference(problem),
        held=0 if producer > 56 else tiles.held,
        producer=producer,
        packs=packs,
        gathers=gathered,
    )


def bias_sharers(problem: Problem) -> int:
    """How many batch entries in a row share a bias that varies by query and key."""
    bias = problem.inputs.bias
    if bias is None or not (bias.step(-2) and bias.step(-1)) or bias.dtype == torch.float64:
        return 1
    size, stride = bias.batch_axes(problem.batch_shape)[0]
    return 1 if stride else size


def _is_triangle(problem: Problem) -> bool:
    mask = problem.inputs.mask
    known = PLAIN | {"bias"} | ({"fill_masked", "bool_mask"} if problem.options.fill_masked else set())
    if not problem.features <= known or problem.dtype != torch.bfloat16 or width_of(problem) > 32:
        return False
    is_by_key = mask is None or (mask.step(-1) and not mask.step(-2) and not mask.step(-3))
    return bool(is_by_key) and problem.scale > 0 and problem.queries > 64 and bias_sharers(problem) >= 8


def _wastes_large_tiles(problem: Problem) -> bool:
    """Those of 192 queries would be padded too much, or have so few steps that only more programs hide their ends."""
    queries, keys = mean_lengths(problem)
    return keys <= 256 if problem.packed else 128 < keys <= 256 or -queries % 192 > queries // 10


def _can_fix_reference(problem: Problem) -> bool:
    """fp16 has too little range. Where a term may put the first tile far below the rest, too many would be redone."""
    mask, known = problem.inputs.mask, PLAIN | RANGES | BLOCKS | PARTIAL_TILES | PAGES
    known |= {"packed_cache", "sinks", "softcap", "k_descale", "v_descale"}
    if problem.options.right == 0:  # ALiBi's scores then fall along the walk.
        known |= {"alibi_slopes"}
    if mask and not mask.step(-2) and mask.step(-1) and not problem.sparse:  # Its list says which tiles it changes.
        known |= {"bool_mask", "float_mask"}
    if problem.options.fill_masked and "bool_mask" in known:  # Triangle attention, whose bias is no mask in disguise.
        known |= {"fill_masked", "bias"}
    return problem.inputs.q.dtype == torch.bfloat16 and problem.features <= known


def _is_banded(problem: Problem) -> bool:
    """DeepSeek's heads. Their tiles leave no registers for more than the scores."""
    return 128 < problem.dim <= 192 and problem.v_dim <= 128 and problem.features <= PLAIN | RANGES | {"sinks"}


def backward_tiles(problem: Problem) -> BackwardTiles:
    if _is_banded(problem):
        return BANDED_BACKWARD
    is_full = staged_bytes(problem) or (problem.additive and width_of(problem) == 128)
    tiles = (BACKWARD_WITH_TERMS if is_full else BACKWARD)[width_of(problem)]
    if tiles.keys == 64 and problem.v_dim <= 128:  # Beside a narrow dv, ptxas 12.8 can give k's registers to p.
        return tiles._replace(held=0)
    if width_of(problem) == 128 and problem.sparse:  # A pattern needs some shared memory too.
        return tiles._replace(term_room=0)
    return tiles


def is_lean(problem: Problem) -> bool:
    """Whether the backward's loop is so tight that a branch in it shows."""
    return backward_tiles(problem).keys == 128 and problem.features <= PLAIN | RANGES | {"score_shift"}


def dq_tiles(problem: Problem) -> ForwardTiles:
    """At wide heads, where dq has a kernel of its own."""
    if width_of(problem) == 512:
        return ForwardTiles(1, 32, 2, held=2, ping_pong=False)
    groups = 1 if problem.options.block_q == 64 else 2
    return ForwardTiles(groups, 64, 2, programs=2 // groups, ping_pong=False)


def dual_tiles(problem: Problem) -> ForwardTiles:
    """For forward mode."""
    return ForwardTiles(1 if problem.options.block_q == 64 else 2, 64, 2, term_room=0, out_columns=0)
