"""The Hopper forward. One warp loads by TMA, and up to three warpgroups attend with 64 queries each.

This file sets them up and holds the loading warp. `forward_loop.py` holds what the warpgroups do.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnkit.backends.hopper import fp8
from attnkit.backends.hopper.board import Tickets, close_board, first_ticket, next_ticket, open_board, post, tickets_of
from attnkit.backends.hopper.channels import FIRST_NAME, drain, open_channel, open_inbox
from attnkit.backends.hopper.forward_loop import Call, Shared, attend, key_slice, step_count
from attnkit.backends.hopper.products import constant, spans_of, tile_width
from attnkit.backends.hopper.staged_terms import open_term, send_term, term_maps
from attnkit.backends.hopper.transfers import (
    TensorMap,
    allocate_tiles,
    key_rows,
    load_into,
    mappable,
    query_rows,
    staged,
    token_map,
)
from attnkit.backends.hopper.tuning import ForwardTiles, forward_tiles, takes_fp8
from attnkit.backends.launch import Descriptor, await_earlier, launch
from attnkit.backends.passes.long_first import long_first
from attnkit.backends.passes.quantise import quantised, rounded
from attnkit.backends.passes.tile_lists import list_keys
from attnkit.backends.tiles.schedule import Schedule, query_work, schedule_of
from attnkit.backends.tiles.scores import terms_of
from attnkit.backends.tiles.sequences import Sequence, batch_of, open_sequence
from attnkit.backends.tiles.softmax import Results
from attnkit.backends.tiles.strided import by_row, strided
from attnkit.backends.tiles.walks import Walk, key_walk
from attnkit.plan import Plan
from attnkit.problem import Outputs, Problem
from attnkit.view import View


class Maps(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any
    mask: Any


def plan_forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    tiles, shape, scales = forward_tiles(problem), problem.batch_shape, None
    dim, v_dim = tile_width(problem.dim), tile_width(problem.v_dim)
    if takes_fp8(problem):
        blocks = quantised(plan, problem, dim, v_dim)
        maps = [token_map(problem, view.widen(len(shape) + 3), *view.shape[1:]) for view in blocks[:3]]
        scales = fp8.Scales(blocks.gains, blocks.scales, gl.constexpr(max(dim, v_dim)))
        problem, spans = replace(problem, shifts=blocks.shifts), (spans_of(dim), spans_of(v_dim))
    else:
        problem, spans = rounded(plan, problem), (spans_of(problem.dim), spans_of(problem.v_dim))
        maps = _maps(plan, problem, tiles)
    by_tma = outputs.out.dtype == problem.dtype and mappable(problem, outputs.out)
    out_map = token_map(problem, outputs.out, 64, min(v_dim, 128)) if by_tma else None
    terms = term_maps(problem, 64, tiles.keys, tiles.term_room)

    results = Results(None if by_tma else strided(outputs.out, shape, v_dim), *(by_row(x, shape) for x in outputs[1:]))
    listed = list_keys(plan, problem, tiles.keys // tiles.slices)
    turns = 1 if takes_fp8(problem) else tiles.groups
    constants = map(gl.constexpr, (tiles.groups, turns, tiles.keys, tiles.slices, tiles.stages, dim, v_dim, tiles.held))
    call = Call(batch_of(problem), terms_of(problem), listed, scales, results, *map(constant, spans), *constants)
    queries = 64 * tiles.groups
    schedule = schedule_of(problem, problem.heads, problem.queries, queries, tiles.programs)
    schedule = long_first(plan, problem, schedule, problem.inputs.by_query, queries, problem.options.block_q)
    programs = min(schedule.total, problem.machine.processors * tiles.programs)
    arguments = (*maps, *terms, out_map, call, schedule, tickets_of(plan, problem, schedule, programs))
    # An even share of the SM's 512 for a thread of each warpgroup. The kernel then moves the loader's to the others.
    registers = 512 // (tiles.programs * (tiles.groups + 1)) // 8 * 8
    launch(plan, problem.machine, hopper_forward, programs, *arguments, num_warps=4, maxnreg=registers)


def _maps(plan: Plan, problem: Problem, tiles: ForwardTiles) -> list[Descriptor]:
    q, k, v = (staged(plan, problem, view) for view in problem.inputs[:3])
    widest = 256 if tiles.slices == 1 else 64  # See `load_into`.
    keys = (token_map(problem, x, tiles.keys // tiles.slices, min(tile_width(x.shape[-1]), widest)) for x in (k, v))
    return [token_map(problem, q, 64, tile_width(problem.dim)), *keys]


@gluon.jit
def hopper_forward(
    q_map: TensorMap,
    k_map: TensorMap,
    v_map: TensorMap,
    bias_map: TensorMap,
    mask_map: TensorMap,
    out_map: TensorMap,
    call: Call,
    schedule: Schedule,
    tickets: Tickets,
    EARLY: gl.constexpr,
) -> None:
    V_TILE: gl.constexpr = [call.KEYS, call.DV] if call.scales is None else [call.DV, call.KEYS]
    shared = Shared(
        open_board(call.GROUPS),
        open_channel(allocate_tiles(q_map, call.GROUPS), call.GROUPS, 1),
        open_inbox(allocate_tiles(k_map, call.STAGES, [call.KEYS, call.D]), call.GROUPS, FIRST_NAME),
        open_inbox(allocate_tiles(v_map, call.STAGES, V_TILE), call.GROUPS, FIRST_NAME + call.STAGES),
        open_term(bias_map, call.GROUPS),
        open_term(mask_map, call.GROUPS),
    )
    fence_async_shared()
    await_earlier(EARLY)
    out = () if out_map is None else (out_map, allocate_tiles(out_map, call.GROUPS))
    if call.GROUPS == 1:
        gl.warp_specialize(
            [
                (attend, (call, shared, out, gl.constexpr(0))),
                (_load, (call, shared, Maps(q_map, k_map, v_map, bias_map, mask_map), schedule, tickets)),
            ],
            [1],
            [24],
        )
    elif call.GROUPS == 2:
        gl.warp_specialize(
            [
                (attend, (call, shared, out, gl.constexpr(0))),
                (attend, (call, shared, out, gl.constexpr(1))),
                (_load, (call, shared, Maps(q_map, k_map, v_map, bias_map, mask_map), schedule, tickets)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (call, shared, out, gl.constexpr(0))),
                (attend, (call, shared, out, gl.constexpr(1))),
                (attend, (call, shared, out, gl.constexpr(2))),
                (_load, (call, shared, Maps(q_map, k_map, v_map, bias_map, mask_map), schedule, tickets)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _load(call: Call, shared: Shared, maps: Maps, schedule: Schedule, tickets: Tickets) -> None:
    """Keys are visited from the last to the first, so a causal walk meets its edge at once."""
    items, asked, count, ticket = 0, 0, 0, first_ticket(tickets)
    while ticket < schedule.total:
        work = query_work(schedule, call.batch, ticket, 64 * call.GROUPS)
        sequence, head, row = open_sequence(call.batch, work.sequence), work.head, work.tile * 64 * call.GROUPS
        if row < sequence.queries:
            post(shared.board, items, work)
            walk = key_walk(call.listed, sequence, head, row, 64 * call.GROUPS, call.KEYS // call.SLICES)
            steps = step_count(call, walk.first, walk.last)
            for index in range(steps):
                keys, values, start = _sources(call, sequence, head, row, walk, steps - 1 - index)
                load_into(shared.k, count, maps.k, keys)
                if index == 0:  # After the first keys, since the last queries stay in use for longer.
                    for group in gl.static_range(call.GROUPS):
                        load_into(shared.q, asked + group, maps.q, (_queries(call, sequence, head, row + 64 * group),))
                send_term(shared.bias, count, maps.bias, call.terms.bias, sequence, head, row, start, False)
                send_term(shared.mask, count, maps.mask, call.terms.mask, sequence, head, row, start, False)
                load_into(shared.v, count, maps.v, values)
                count += 1
            asked += gl.where(steps > 0, call.GROUPS, 0)
            items += 1
        ticket = next_ticket(tickets, ticket)
    close_board(shared.board, items)
    drain(shared.k, count)
    drain(shared.v, count)


@gluon.jit
def _queries(call: Call, sequence: Sequence, head: gl.tensor, row: gl.tensor) -> tuple:
    if call.scales is None:
        rows = query_rows(sequence, head, row)
    else:
        rows = _block(fp8.query_block(call.batch, sequence, head, row), 64, row < sequence.queries)
    return rows


@gluon.jit
def _sources(call: Call, sequence: Sequence, head: gl.tensor, row: gl.tensor, walk: Walk, step: gl.tensor) -> tuple:
    """Where a step's slices of k and v come from."""
    keys, values, kv_head = (), (), head // call.batch.group
    for at in gl.static_range(call.SLICES):
        start, stop, _ = key_slice(call, sequence, head, row, walk.first + step * call.SLICES + at, walk.last)
        if call.scales is None:
            keys += (key_rows(sequence, kv_head, start, stop),)
            values = keys
        else:
            block = fp8.key_block(call.batch, sequence, kv_head, start // 64)
            keys += (_block(block, 64, start < stop),)
            values += (_block(block, call.DV, start < stop),)
    return keys, values, start


@gluon.jit
def _block(block: gl.tensor, ROWS: gl.constexpr, live: gl.tensor) -> tuple:
    """A map of quantised blocks takes each for a head."""
    return 0, block, ROWS, gl.where(live, ROWS, 0)
