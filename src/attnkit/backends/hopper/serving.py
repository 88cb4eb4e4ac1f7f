"""Which of the forward's forms a call takes: packed heads, split keys, a producer that gathers, or latent heads."""

from attnkit.backends.common.fixed_splits import fixed_splitting
from attnkit.backends.common.split_kv import Splitting, is_decode, mean_lengths, queries_in_tile, splitting_of
from attnkit.backends.hopper.page_runs import is_readable
from attnkit.backends.hopper.tensor_maps import mappable
from attnkit.backends.hopper.wgmma import WIDEST, tile_width
from attnkit.problem import E4M3, PAGES, PLAIN, RANGES, Problem
from attnkit.runtime.sizes import cdiv

INDICES = frozenset({"key_indices", "block_q", "block_k", "sparse_cache"})
LATENT = PLAIN | RANGES | PAGES | {"packed_cache", "sinks", "softcap"}
"""The features that the kernel for latent heads knows, beside either `INDICES` or a tree."""
FULL_WAVES, FEWEST_STEPS = 0.85, 8
"""Keys are split until the waves of programs are this full, if each part keeps this many steps."""


def is_latent(problem: Problem) -> bool:
    inputs = problem.inputs
    if not problem.options.v_in_k or problem.v_dim <= WIDEST or inputs.k.dtype == E4M3:
        return False
    known = LATENT | (INDICES if inputs.key_indices else {"tree_mask"})
    return problem.features <= known and is_copyable(problem)


def is_copyable(problem: Problem) -> bool:
    """Whether k and v can go to shared memory as they are, 16 bytes at a time."""
    return all(x.dtype == problem.dtype and x.aligned_rows and x.shape[-1] % 8 == 0 for x in problem.qkv[1:])


def packs_heads(problem: Problem) -> bool:
    """Whether a warpgroup's rows go through several heads for each query. Only then can the keys be split."""
    options = problem.options
    if is_latent(problem):
        return True
    if problem.sparse or options.fp8 or problem.inputs.q.dtype == E4M3 or problem.v_dim > WIDEST:
        return False
    is_serving = options.appended is not None or options.batch_invariant
    return problem.packed_cache or (options.num_splits or 1) > 1 or (is_serving and is_decode(problem))


def gathers(problem: Problem) -> bool:
    """Whether the producer fetches k and v row by row, where TMA cannot."""
    inputs, options = problem.inputs, problem.options
    if is_latent(problem) or inputs.k.dtype != inputs.q.dtype or (problem.indirect and not is_readable(problem)):
        return True
    if not options.batch_invariant:
        return False
    if options.appended is None:  # TMA would start a tile at the first key, and not at a multiple of its size.
        return inputs.key_start is not None
    is_mappable = mappable(problem, inputs.k) and mappable(problem, inputs.v)
    return not inputs.block_table and (inputs.key_start is not None or options.left is not None or not is_mappable)


def splitting(problem: Problem, keys: int) -> Splitting | None:
    """For tiles of this many keys."""
    if problem.options.batch_invariant:
        found = fixed_splitting(problem, 64, tile_width(problem.v_dim), 1)
        return found if packs_heads(problem) else Splitting(1, 1, 1, keys=found.keys)
    if not packs_heads(problem):
        return None
    found = splitting_of(problem, 64, keys, 1)
    if problem.options.num_splits:
        return found
    even = max(found.if_even, _to_fill_waves(problem, found.heads, keys))
    return found._replace(splits=max(found.splits, even), if_even=even)


def _to_fill_waves(problem: Problem, heads: int, tile_keys: int) -> int:
    """An SM takes one tile at a time, so a few more tiles than SMs take two waves."""
    (queries, keys), slots = mean_lengths(problem), problem.machine.processors
    if indices := problem.inputs.key_indices:
        keys = indices.shape[-1]
    programs = problem.batch * (problem.heads // heads) * cdiv(queries, queries_in_tile(problem, 64, heads))
    if problem.options.left is None and slots // 2 < programs < 3 * slots:
        for splits in (1, 2, 3):
            tiles = programs * splits
            is_full = 100 * tiles >= int(100 * FULL_WAVES) * slots * cdiv(tiles, slots)
            if is_full and keys >= splits * FEWEST_STEPS * tile_keys:
                return splits
    return 1
