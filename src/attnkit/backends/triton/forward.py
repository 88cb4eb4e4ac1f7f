"""The portable forward. A program owns a tile of queries, and streams the keys past it."""

import triton
import triton.language as tl

from attnkit.backends.common.block_ranges import TileList
from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.faults import sequence_verdict
from attnkit.backends.common.fixed_splits import UNFUSED, fixed_split_of, fixed_splits_in_use, merged, no_keys_yet
from attnkit.backends.common.pages import Pages, page_verdict, pages_of, without_padding
from attnkit.backends.common.partial_tiles import PartialTiles, partial_tiles_of
from attnkit.backends.common.positions import Positions, down, unsplit
from attnkit.backends.common.schedule import Schedule, query_work, schedule_of
from attnkit.backends.common.scores import Terms, open_head, scores_of, survivors, terms_of
from attnkit.backends.common.sequences import Batch, batch_of, open_sequence
from attnkit.backends.common.softmax import Results, results_of, softmax_step, store_output, sum_as_rounded
from attnkit.backends.common.split_kv import (
    Split,
    is_decode,
    open_split,
    packs_heads,
    queries_in_tile,
    split_of,
    splits_in_use,
    store_part,
)
from attnkit.backends.common.strided import Strided, broadcast
from attnkit.backends.common.tree_mask import only_ancestors
from attnkit.backends.side_kernels.longest_first import longest_first
from attnkit.backends.side_kernels.mask_tiles import with_mask_tiles
from attnkit.backends.side_kernels.merge_splits import merge_splits
from attnkit.backends.side_kernels.quantise import rounded
from attnkit.backends.side_kernels.tile_lists import list_keys
from attnkit.backends.triton.fixed_reference import can_fix_reference, clear_steps
from attnkit.backends.triton.loop_parts import (
    CLEAR,
    COLUMNS,
    EDGES,
    WHOLE,
    Sparse,
    kept_if_partial,
    key_axis,
    list_verdict,
    lists_of,
    part_keys,
    part_length,
    walk_of,
)
from attnkit.backends.triton.operands import (
    Config,
    Operands,
    config_of,
    launch_options,
    like_queries,
    load_keys,
    load_queries,
    operands_of,
    tiled,
)
from attnkit.backends.triton.tuning import choose_tiles, decode_tiles, programs_to_fill
from attnkit.problem import Outputs, Problem
from attnkit.runtime.launch import launch, wait_for_previous
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import View


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    problem = with_mask_tiles(plan, rounded(plan, problem))
    results, inputs = results_of(problem, outputs, lambda view: tiled(problem, view)), problem.inputs
    terms = terms_of(problem)
    if packs_heads(problem):
        tiles, splitting = decode_tiles(problem)
        span = queries_in_tile(problem, tiles.owned, splitting.heads)
        schedule = schedule_of(problem, problem.heads // splitting.heads, problem.queries, span)
        config = config_of(problem, tiles.owned, tiles.streamed)
        if is_decode(problem) or splitting.keys:
            config = config._replace(FIRST_PART=WHOLE, LAST_PART=tl.constexpr(WHOLE.value + 1))
        split = open_split(plan, problem, splitting, config.DV.value)
        # Left alone, CUDA gives some SMs more than their share, and those lag.
        at_once = programs_to_fill(tiles) if splitting.is_long and is_decode(problem) else None
        programs = schedule.total * split.count
    else:
        tiles, split = choose_tiles(problem, "forward"), None
        schedule = schedule_of(problem, problem.heads, problem.queries, tiles.owned, at_once=2)
        lengths = inputs.by_query or inputs.run_count
        schedule = longest_first(plan, problem, schedule, lengths, tiles.owned, problem.options.block_q)
        config, programs, at_once = config_of(problem, tiles.owned, tiles.streamed), schedule.total, None
        if can_fix_reference(problem) and terms.FOLDED.value and not config.V_IN_K.value:
            config = config._replace(FIRST_PART=EDGES)
    patterns = (list_keys(plan, problem, tiles.streamed), lists_of(problem), partial_tiles_of(problem))
    keys = (*patterns, broadcast(inputs.tree_mask, problem.batch_shape), pages_of(problem))
    arguments = (operands_of(problem), results, batch_of(problem), terms, *keys, schedule, split, config)
    options = launch_options(tiles) | (UNFUSED if problem.options.batch_invariant else {})
    launch(plan, portable_forward, programs, *arguments, at_once=at_once, **options)
    if split and split.count > 1:
        merge_splits(plan, problem, split, results)


@triton.jit
def portable_forward(
    x: Operands,
    results: Results,
    batch: Batch,
    terms: Terms,
    listed: TileList,
    sparse: Sparse,
    partial: PartialTiles,
    tree: Strided,
    pages: Pages,
    schedule: Schedule,
    split: Split,
    config: Config,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    FIXED: tl.constexpr = 0 if split is None else split.KEYS
    TRACKED: tl.constexpr = results.out_gain is not None
    share, shares = tl.program_id(0) // schedule.total, 1 if split is None or FIXED else splits_in_use(split, batch)
    slots = tl.arange(0, config.QUERIES)
    span = config.QUERIES if split is None else config.QUERIES // split.heads if sparse.indices is None else 1
    work = query_work(schedule, batch, tl.program_id(0) % schedule.total, span)
    sequence, row = open_sequence(batch, work.sequence), work.tile * span
    if FIXED:
        shares = fixed_splits_in_use(split, sequence)
    if (row >= sequence.queries) | (share >= shares):
        return
    sequence = without_padding(pages, batch, sequence)
    is_sound = sequence_verdict(batch, sequence)
    if split is None:
        head, heads, own_heads, rows, queries = work.head, work.head, work.head, row + slots, down(row, slots)
        walk = walk_of(listed, sparse, sequence, head, row, span, config.KEYS)
    else:  # The tile's rows go through several heads for each query, and the program takes a share of the keys.
        head = work.head * split.heads
        own_heads = head + slots % split.heads
        rows = tl.where(slots < span * split.heads, row + slots // split.heads, sequence.queries)
        heads, queries = own_heads[:, None], unsplit(down(0, rows))
        walk = walk_of(listed, sparse, sequence, head, row, span, config.KEYS)
        if FIXED:
            walk = fixed_split_of(walk, split, share, listed, sequence, head, config.KEYS)
        else:
            walk = split_of(walk, share, shares)
    kv_head = head // batch.group
    q, gain = load_queries(x, terms, sequence, heads, kv_head, queries.at, 0, config.D, config)
    if config.TAIL:
        q_tail, tail_gain = load_queries(x, terms, sequence, heads, kv_head, queries.at, config.D, config.TAIL, config)
    own = open_head(terms, sequence, heads)

    if config.FIRST_PART == EDGES:
        state, walk = clear_steps(x, q, queries, batch, terms, own, listed, pages, walk, row, config, TRACKED)
    else:
        state = no_keys_yet(config.QUERIES, config.DV)
    out, row_max, row_sum, rounded_sum = state
    if FIXED:
        earlier, current = no_keys_yet(config.QUERIES, config.DV), share
    for PART in tl.static_range(config.FIRST_PART, config.LAST_PART):
        for index in range(part_length(walk, sparse, sequence, head, row, PART, config.KEYS)):
            key, offsets, flags = part_keys(walk, listed, sparse, sequence, head, row, index, PART, config.KEYS)
            if FIXED:
                if key // FIXED != current:
                    earlier, current = merged(earlier, (out, row_max, row_sum, rounded_sum), terms), key // FIXED
                    out, row_max, row_sum, rounded_sum = no_keys_yet(config.QUERIES, config.DV)
            positions = Positions(queries, key_axis(key, offsets, PART))
            k = load_keys(x.k, pages, sequence, kv_head, key, offsets, config.D, PART != CLEAR)
            k = like_queries(k, q, config)
            products = tl.dot(q, k.T, input_precision=config.PRECISION) * gain
            if config.TAIL:
                tail = load_keys(x.k, pages, sequence, kv_head, key, offsets, config.TAIL, PART != CLEAR, config.D)
                products += (
                    tl.dot(q_tail, like_queries(tail, q, config).T, input_precision=config.PRECISION) * tail_gain
                )
            s = scores_of(products, batch, terms, own, positions, PART != CLEAR)[0]
            s = kept_if_partial(s, flags, partial, sequence, head, positions, row, key)
            s = only_ancestors(
                s, tree, batch, sequence, positions, batch.keys if PART >= COLUMNS else key + config.KEYS
            )
            weights, decay, row_max = softmax_step(s, tl.max(s, 1), row_max, terms)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            if TRACKED:
                rounded_sum = rounded_sum * decay + sum_as_rounded(weights, q.dtype)
            weights = dropped(weights, terms.dropout, survivors(terms, own, positions)).to(q.dtype)
            v = k if config.V_IN_K else load_keys(x.v, pages, sequence, kv_head, key, offsets, config.DV, PART != CLEAR)
            out = tl.dot(weights, like_queries(v, q, config), out * decay[:, None], input_precision=config.PRECISION)

    if FIXED:
        out, row_max, row_sum, rounded_sum = merged(earlier, (out, row_max, row_sum, rounded_sum), terms)
    if listed is None and sparse.indices is None:
        is_sound *= page_verdict(pages, batch, sequence, walk.first * config.KEYS, walk.last * config.KEYS)
    else:
        is_sound *= page_verdict(pages, batch, sequence, sequence.key_start, sequence.key_end)
    row_sum *= is_sound * list_verdict(sparse, batch, sequence, head, row)
    if split is not None and shares > 1:
        store_part(split, share, out, row_max, row_sum, rounded_sum if TRACKED else None, sequence, own_heads, rows)
    else:
        store_output(out, row_max, row_sum, rounded_sum, terms, results, sequence, own_heads, kv_head, rows)
