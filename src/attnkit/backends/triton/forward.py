"""The portable forward. A program owns a tile of queries, and streams the keys past it."""

import triton
import triton.language as tl

from attnkit.backends.launch import launch
from attnkit.backends.passes.key_list import list_keys
from attnkit.backends.tiles.dropout import dropped, kept, open_stream
from attnkit.backends.tiles.places import Place, across, down
from attnkit.backends.tiles.schedule import Schedule, query_work, schedule_of
from attnkit.backends.tiles.scores import Terms, alibi_slope, scores_of, terms_of
from attnkit.backends.tiles.sequences import Batch, batch_of, key_origin, open_sequence, query_origin
from attnkit.backends.tiles.softmax import LOWEST, Results, absorb, conclude
from attnkit.backends.tiles.strided import by_row, store_rows
from attnkit.backends.tiles.walks import KeyList, key_tile, key_walk, part_length, part_step
from attnkit.backends.triton.operands import Config, Operands, config_of, launch_options, load_tile, operands_of, tiled
from attnkit.backends.triton.tuning import choose_tiles
from attnkit.plan import Plan
from attnkit.problem import Outputs, Problem
from attnkit.view import View


def forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    tiles = choose_tiles(problem, "forward")
    schedule = schedule_of(problem, problem.heads, problem.queries, tiles.owned, at_once=2)
    results = Results(tiled(problem, outputs.out), *(by_row(x, problem.batch_shape) for x in outputs[1:]))
    listed = list_keys(plan, problem, tiles.streamed)
    config = config_of(problem, tiles.owned, tiles.streamed)
    arguments = (operands_of(problem), results, batch_of(problem), terms_of(problem), listed, schedule, config)
    launch(plan, problem.machine, portable_forward, schedule.total, *arguments, **launch_options(tiles))


@triton.jit
def portable_forward(
    x: Operands, results: Results, batch: Batch, terms: Terms, listed: KeyList, schedule: Schedule, config: Config
) -> None:
    work = query_work(schedule, batch, tl.program_id(0), config.QUERIES)
    sequence, head, row = open_sequence(batch, work.sequence), work.head, work.tile * config.QUERIES
    if row >= sequence.queries:
        return
    q = load_tile(x.q, query_origin(x.q, sequence, head), row, 0, sequence.queries, config.QUERIES, config.D, True)
    keys, values = key_origin(x.k, sequence, head // batch.group), key_origin(x.v, sequence, head // batch.group)
    slope, stream = alibi_slope(terms, sequence, head), open_stream(terms.dropout, sequence, head)
    walk = key_walk(sequence, listed, head, row, config.QUERIES, config.KEYS)

    out = tl.zeros([config.QUERIES, config.DV], tl.float32)
    row_max = tl.full([config.QUERIES], LOWEST, tl.float32)
    row_sum = tl.zeros([config.QUERIES], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(part_length(walk, EDGE)):
            key = key_tile(sequence, listed, head, part_step(walk, index, EDGE))[0] * config.KEYS
            place = Place(down(row, tl.arange(0, config.QUERIES)), across(key, tl.arange(0, config.KEYS)))
            k = load_tile(x.k, keys, key, sequence.key_start, sequence.key_end, config.KEYS, config.D, EDGE)
            products = tl.dot(q, k.T, input_precision=config.PRECISION)
            s = scores_of(products, batch, terms, sequence, head, place, slope, EDGE)[0]
            weights, decay, row_max, row_sum = absorb(s, row_max, row_sum, terms)
            weights = dropped(weights, terms.dropout, kept(terms.dropout, stream, place)).to(q.dtype)
            v = load_tile(x.v, values, key, sequence.key_start, sequence.key_end, config.KEYS, config.DV, EDGE)
            out = tl.dot(weights, v, out * decay[:, None], input_precision=config.PRECISION)

    rows = row + tl.arange(0, config.QUERIES)
    out *= conclude(row_max, row_sum, terms, results, sequence, head, rows)[:, None]
    origin, columns = query_origin(results.out, sequence, head), tl.arange(0, config.DV)[None, :]
    store_rows(results.out, origin, rows[:, None], columns, rows[:, None] < sequence.queries, out)
