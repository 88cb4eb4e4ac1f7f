"""The portable backward: one kernel for dq, and one for dk and dv.

Both rebuild the probabilities, so together they take seven matrix products where five would do. In return every
gradient has a single owner: there are no atomics and no fp32 copy of dq, and the result is always repeatable.
"""

import triton
import triton.language as tl

from attnkit.backends.launch import launch
from attnkit.backends.passes.key_list import list_keys
from attnkit.backends.passes.partial_sums import head_splits, key_gradient_parts
from attnkit.backends.passes.row_stats import RowStats, load_stats, prepare_rows, stats_origin
from attnkit.backends.tiles.dropout import dropped, keep_scale, kept, open_stream
from attnkit.backends.tiles.places import Place, across, down
from attnkit.backends.tiles.schedule import Schedule, key_work, query_work, schedule_of
from attnkit.backends.tiles.scores import Terms, alibi_slope, scores_of, terms_of, through_cap, through_mask
from attnkit.backends.tiles.sequences import Batch, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.tiles.softmax import replay, score_gradient
from attnkit.backends.tiles.strided import Strided, store_rows
from attnkit.backends.tiles.walks import KeyList, key_step, key_tile, key_walk, part_length, part_step, query_walk
from attnkit.backends.triton.bias_gradient import bias_gradient
from attnkit.backends.triton.operands import Config, Operands, config_of, launch_options, load_tile, operands_of, tiled
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.plan import Plan
from attnkit.problem import Gradients, Problem, Saved
from attnkit.view import View


def backward(plan: Plan, problem: Problem, saved: Saved[View], gradients: Gradients[View]) -> None:
    by_query, by_key = choose_tiles(problem, "dq"), choose_tiles(problem, "dkdv")
    stats = prepare_rows(plan, problem, saved, gradients.delta, max(by_query.owned, by_key.streamed))
    shared = (operands_of(problem, saved.dout), stats, batch_of(problem), terms_of(problem))

    schedule = schedule_of(problem, problem.heads, problem.queries, by_query.owned, at_once=2)
    config = config_of(problem, by_query.owned, by_query.streamed)
    arguments = (*shared, list_keys(plan, problem, by_query.streamed), schedule, config, tiled(problem, gradients.dq))
    launch(plan, problem.machine, portable_dq, schedule.total, *arguments, **launch_options(by_query))

    splits = head_splits(problem, by_key.owned)
    schedule = schedule_of(problem, problem.kv_heads * splits, problem.keys, by_key.owned, at_once=2)
    config = config_of(problem, by_key.streamed, by_key.owned)
    with key_gradient_parts(plan, gradients, splits) as parts:
        arguments = (*shared, list_keys(plan, problem, by_key.owned), schedule, config)
        results = (tiled(problem, view) for view in parts)
        launch(plan, problem.machine, portable_dkdv, schedule.total, *arguments, *results, **launch_options(by_key))

    if gradients.dbias is not None:
        bias_gradient(plan, problem, saved.dout, stats, gradients.dbias)


@triton.jit
def portable_dq(
    x: Operands, stats: RowStats, batch: Batch, terms: Terms, listed: KeyList, schedule: Schedule, config: Config, result: Strided
) -> None:
    work = query_work(schedule, batch, tl.program_id(0), config.QUERIES)
    sequence, head, row = open_sequence(batch, work.sequence), work.head, work.tile * config.QUERIES
    if row >= sequence.queries:
        return
    rows = row + tl.arange(0, config.QUERIES)[:, None]
    q = load_tile(x.q, query_origin(x.q, sequence, head), row, 0, sequence.queries, config.QUERIES, config.D, True)
    dout = load_tile(x.dout, query_origin(x.dout, sequence, head), row, 0, sequence.queries, config.QUERIES, config.DV, True).to(q.dtype)
    shift, delta, rest = load_stats(stats, stats_origin(stats, batch, sequence, head) + rows)
    keys, values = key_origin(x.k, sequence, head // batch.group), key_origin(x.v, sequence, head // batch.group)
    slope, stream = alibi_slope(terms, sequence, head), open_stream(terms.dropout, sequence, head)
    walk = key_walk(sequence, listed, head, row, config.QUERIES, config.KEYS)

    dq = tl.zeros([config.QUERIES, config.D], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(part_length(walk, EDGE)):
            key = key_tile(sequence, listed, head, part_step(walk, index, EDGE))[0] * config.KEYS
            place = Place(down(row, tl.arange(0, config.QUERIES)), across(key, tl.arange(0, config.KEYS)))
            k = load_tile(x.k, keys, key, sequence.key_start, sequence.key_end, config.KEYS, config.D, EDGE)
            v = load_tile(x.v, values, key, sequence.key_start, sequence.key_end, config.KEYS, config.DV, EDGE)
            products = tl.dot(q, k.T, input_precision=config.PRECISION)
            dp = tl.dot(dout, v.T, input_precision=config.PRECISION)
            s, tanh, mask = scores_of(products, batch, terms, sequence, head, place, slope, EDGE)
            ds = score_gradient(replay(s, shift, rest, terms), dp, delta, terms, kept(terms.dropout, stream, place))
            ds = through_cap(through_mask(ds, terms, mask), terms, tanh)
            dq = tl.dot(ds.to(q.dtype), k, dq, input_precision=config.PRECISION)

    columns = tl.arange(0, config.D)[None, :]
    store_rows(result, query_origin(result, sequence, head), rows, columns, rows < sequence.queries, dq * terms.scale)


@triton.jit
def portable_dkdv(
    x: Operands,
    stats: RowStats,
    batch: Batch,
    terms: Terms,
    listed: KeyList,
    schedule: Schedule,
    config: Config,
    dk_result: Strided,
    dv_result: Strided,
) -> None:
    """A program owns a tile of keys for some of their query heads. Its scores are transposed: keys down, queries across."""
    work = key_work(schedule, batch, tl.program_id(0), config.KEYS)
    sequence, key = open_sequence(batch, work.sequence), work.tile * config.KEYS
    if key >= sequence.keys:
        return
    heads = batch.heads // schedule.heads
    kv_head, start, end = work.head * heads // batch.group, sequence.key_start, sequence.key_end
    k = load_tile(x.k, key_origin(x.k, sequence, kv_head), key, start, end, config.KEYS, config.D, True)
    v = load_tile(x.v, key_origin(x.v, sequence, kv_head), key, start, end, config.KEYS, config.DV, True)

    dk = tl.zeros([config.KEYS, config.D], tl.float32)
    dv = tl.zeros([config.KEYS, config.DV], tl.float32)
    for head in range(work.head * heads, (work.head + 1) * heads):
        queries, douts = query_origin(x.q, sequence, head), query_origin(x.dout, sequence, head)
        row_stats = stats_origin(stats, batch, sequence, head)
        slope, stream = alibi_slope(terms, sequence, head), open_stream(terms.dropout, sequence, head)
        alive = key_step(sequence, listed, head, work.tile, config.KEYS)[1]
        walk = query_walk(sequence, alive, key, config.KEYS, config.QUERIES)
        for EDGE in tl.static_range(2):
            for index in range(part_length(walk, EDGE)):
                row = part_step(walk, index, EDGE) * config.QUERIES
                place = Place(across(row, tl.arange(0, config.QUERIES)), down(key, tl.arange(0, config.KEYS)))
                q = load_tile(x.q, queries, row, 0, sequence.queries, config.QUERIES, config.D, EDGE)
                dout = load_tile(x.dout, douts, row, 0, sequence.queries, config.QUERIES, config.DV, EDGE).to(q.dtype)
                shift, delta, rest = load_stats(stats, row_stats + place.query.at)
                products = tl.dot(k, q.T, input_precision=config.PRECISION)
                dp = tl.dot(v, dout.T, input_precision=config.PRECISION)
                s, tanh, mask = scores_of(products, batch, terms, sequence, head, place, slope, EDGE)
                p, keep = replay(s, shift, rest, terms), kept(terms.dropout, stream, place)
                dv = tl.dot(dropped(p, terms.dropout, keep).to(q.dtype), dout, dv, input_precision=config.PRECISION)
                ds = through_cap(through_mask(score_gradient(p, dp, delta, terms, keep), terms, mask), terms, tanh)
                dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=config.PRECISION)

    rows = key + tl.arange(0, config.KEYS)[:, None]
    origin, columns = key_origin(dk_result, sequence, work.head), tl.arange(0, config.D)[None, :]
    store_rows(dk_result, origin, rows, columns, rows < sequence.keys, dk * terms.scale)
    origin, columns = key_origin(dv_result, sequence, work.head), tl.arange(0, config.DV)[None, :]
    store_rows(dv_result, origin, rows, columns, rows < sequence.keys, dv * keep_scale(terms.dropout))
