"""The Hopper forward. One warp loads by TMA; two or three warpgroups each attend with 64 queries.

A warpgroup keeps two products in flight, the next tile's q . k and the last tile's p . v, and does its softmax while
they run. The warpgroups also take turns to issue theirs, so that one's softmax falls under another's products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from attnkit.backends.hopper.board import NO_MORE, Tickets, close_board, first_ticket, next_ticket, open_board, post, programs, read, tickets_of
from attnkit.backends.hopper.channels import open_channel, receive, release, slot
from attnkit.backends.hopper.staged_terms import open_term, send_term, skip_term, take_term, term_maps
from attnkit.backends.hopper.transfers import TensorMap, allocate_tiles, key_extent, key_rows, load_into, mappable, query_rows, staged, store, token_map
from attnkit.backends.hopper.tuning import forward_tiles, tile_width
from attnkit.backends.launch import launch
from attnkit.backends.passes.key_list import list_keys
from attnkit.backends.tiles.dropout import dropped, kept, open_stream
from attnkit.backends.tiles.places import Place, across, down, unsplit
from attnkit.backends.tiles.schedule import Schedule, query_work, schedule_of
from attnkit.backends.tiles.scores import alibi_slope, capped, load_term, masked, only_visible, terms_of, with_terms
from attnkit.backends.tiles.sequences import batch_of, open_sequence, query_origin
from attnkit.backends.tiles.softmax import LOWEST, Results, absorb, conclude
from attnkit.backends.tiles.strided import by_row, store_rows, strided
from attnkit.backends.tiles.walks import at_edge, key_tile, key_walk
from attnkit.plan import Plan
from attnkit.problem import Outputs, Problem
from attnkit.view import View

FIRST_TURN_BARRIER = gl.constexpr(12)
"""Of the 16 named barriers, Triton takes the lowest few."""


class Call(NamedTuple):
    batch: Any
    terms: Any
    listed: Any
    results: Any
    GROUPS: Any
    KEYS: Any
    STAGES: Any
    DV: Any
    TAKE_TURNS: Any
    LATE: Any


class Shared(NamedTuple):
    board: Any
    q: Any
    """Its messages go to the warpgroups in turn, so each has a slot of its own."""
    k: Any
    v: Any
    bias: Any
    mask: Any


class Rows(NamedTuple):
    """What a warpgroup knows about its 64 queries."""

    sequence: Any
    head: Any
    first: Any
    walk: Any
    slope: Any
    stream: Any


def plan_forward(plan: Plan, problem: Problem, outputs: Outputs[View]) -> None:
    tiles, shape = forward_tiles(problem), problem.batch_shape
    dim, v_dim = tile_width(problem.dim), tile_width(problem.v_dim)
    q, k, v = (staged(plan, problem, view) for view in problem.inputs[:3])
    by_tma = outputs.out.dtype == problem.dtype and mappable(problem, outputs.out)
    maps = (
        token_map(problem, q, 64, dim),
        token_map(problem, k, tiles.keys, dim),
        token_map(problem, v, tiles.keys, v_dim),
        token_map(problem, outputs.out, 64, v_dim) if by_tma else None,
        *term_maps(problem, 64, tiles.keys),
    )
    results = Results(None if by_tma else strided(outputs.out, shape, v_dim), *(by_row(x, shape) for x in outputs[1:]))
    constants = map(gl.constexpr, (tiles.groups, tiles.keys, tiles.stages, v_dim, tiles.take_turns, tiles.late))
    call = Call(batch_of(problem), terms_of(problem), list_keys(plan, problem, tiles.keys), results, *constants)
    schedule = schedule_of(problem, problem.heads, problem.queries, 64 * tiles.groups)
    arguments = (*maps, call, schedule, tickets_of(plan, problem, schedule))
    registers = 65536 // (128 * (tiles.groups + 1)) // 8 * 8  # An even share; the kernel then moves the loader's.
    launch(plan, problem.machine, hopper_forward, programs(problem, schedule), *arguments, num_warps=4, maxnreg=registers)


@gluon.jit
def hopper_forward(
    q_map: TensorMap, k_map: TensorMap, v_map: TensorMap, out_map: TensorMap, bias_map: TensorMap, mask_map: TensorMap, call: Call, schedule: Schedule, tickets: Tickets
) -> None:
    shared = Shared(
        open_board(call.GROUPS),
        open_channel(allocate_tiles(q_map, call.GROUPS), call.GROUPS, 1),
        open_channel(allocate_tiles(k_map, call.STAGES), call.STAGES, call.GROUPS),
        open_channel(allocate_tiles(v_map, call.STAGES), call.STAGES, call.GROUPS),
        open_term(bias_map, call.GROUPS),
        open_term(mask_map, call.GROUPS),
    )
    fence_async_shared()
    out = () if out_map is None else (out_map, allocate_tiles(out_map, call.GROUPS))
    if call.GROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (call, shared, out, gl.constexpr(0))),
                (_attend, (call, shared, out, gl.constexpr(1))),
                (_load, (call, shared, q_map, k_map, v_map, bias_map, mask_map, schedule, tickets)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (call, shared, out, gl.constexpr(0))),
                (_attend, (call, shared, out, gl.constexpr(1))),
                (_attend, (call, shared, out, gl.constexpr(2))),
                (_load, (call, shared, q_map, k_map, v_map, bias_map, mask_map, schedule, tickets)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _load(
    call: Call, shared: Shared, q_map: TensorMap, k_map: TensorMap, v_map: TensorMap, bias_map: TensorMap, mask_map: TensorMap, schedule: Schedule, tickets: Tickets
) -> None:
    """Keys are visited from the last to the first, so a causal walk meets its edge at once."""
    items, asked, count, ticket = 0, 0, 0, first_ticket(tickets)
    while ticket < schedule.total:
        work = query_work(schedule, call.batch, ticket, 64 * call.GROUPS)
        sequence, row = open_sequence(call.batch, work.sequence), work.tile * 64 * call.GROUPS
        if row < sequence.queries:
            post(shared.board, items, work)
            walk = key_walk(sequence, call.listed, work.head, row, 64 * call.GROUPS, call.KEYS)
            for index in range(walk.last - walk.first):
                tile = key_tile(sequence, call.listed, work.head, walk.last - 1 - index)[0]
                start, stop = key_extent(sequence, tile, call.KEYS)
                keys = key_rows(sequence, work.head // call.batch.group, start, stop)
                load_into(shared.k, count, k_map, keys)
                if index == 0:  # After the first keys, since the last queries stay in use for longer.
                    for group in gl.static_range(call.GROUPS):
                        load_into(shared.q, asked + group, q_map, query_rows(sequence, work.head, row + 64 * group))
                send_term(shared.bias, count, bias_map, call.terms.bias, sequence, work.head, row, start, False)
                send_term(shared.mask, count, mask_map, call.terms.mask, sequence, work.head, row, start, False)
                load_into(shared.v, count, v_map, keys)
                count += 1
            asked += gl.where(walk.first < walk.last, call.GROUPS, 0)
            items += 1
        ticket = next_ticket(tickets, ticket)
    close_board(shared.board, items)


@gluon.jit
def _attend(call: Call, shared: Shared, out: gl.tuple, GROUP: gl.constexpr) -> None:
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.DV, 16])
    ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    if GROUP == call.GROUPS - 1:
        _pass_turn(call, GROUP)
    items, asked, count = 0, gl.to_tensor(GROUP), 0
    work = read(shared.board, items)
    while work.tile != NO_MORE:
        sequence, head, top = open_sequence(call.batch, work.sequence), work.head, work.tile * 64 * call.GROUPS
        first = top + 64 * GROUP
        whole = key_walk(sequence, call.listed, head, top, 64 * call.GROUPS, call.KEYS)
        walk = key_walk(sequence, call.listed, head, first, 64, call.KEYS)
        slope, stream = alibi_slope(call.terms, sequence, head), open_stream(call.terms.dropout, sequence, head)
        steps = whole.last - whole.first
        mine = gl.where(walk.first < walk.last, walk.last - whole.first, 0)

        result = gl.zeros([64, call.DV], gl.float32, OUT)
        row_max, row_sum = gl.full([64], LOWEST, gl.float32, ROW), gl.zeros([64], gl.float32, ROW)
        if steps > 0:
            for index in range(steps - mine):  # Tiles that only the other warpgroups' queries see.
                _skip(call, shared, count + index, index + 1 < steps, GROUP)
            count += steps
            receive(shared.q, asked)
            if mine > 0:
                rows = Rows(sequence, head, first, walk, slope, stream)
                result, row_max, row_sum = _sweep(call, shared, rows, asked, count - mine, mine, GROUP)
            else:
                release(shared.q, asked)
            asked += call.GROUPS

        at = first + gl.arange(0, 64, ROW)
        result *= conclude(row_max, row_sum, call.terms, call.results, sequence, head, at)[:, None]
        if len(out) == 0:
            origin, columns = query_origin(call.results.out, sequence, head), gl.arange(0, call.DV, gl.SliceLayout(0, OUT))
            store_rows(call.results.out, origin, at[:, None], columns[None, :], at[:, None] < sequence.queries, result)
        else:
            tile = out[1].index(GROUP)
            tma.store_wait(0)
            tile.store(result.to(tile.dtype))
            fence_async_shared()
            store(out[0], query_rows(sequence, head, first), tile)
        items += 1
        work = read(shared.board, items)
    if GROUP == 0:
        _await_turn(call, GROUP)  # Takes the last turn that was passed, and leaves the barrier clean.
    tma.store_wait(0)


@gluon.jit
def _sweep(call: Call, shared: Shared, rows: Rows, asked: gl.tensor, count: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr) -> tuple:
    """The main loop: the weighted sum of the values, with each row's maximum and sum."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.KEYS, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, call.DV, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    q, unused = slot(shared.q, asked), gl.zeros([64, call.KEYS], gl.float32, SCORES)
    row_max = gl.full([64], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))

    receive(shared.k, count)
    products = warpgroup_mma(q, slot(shared.k, count).permute((1, 0)), unused, use_acc=False, is_async=True)
    products = warpgroup_mma_wait(0, deps=[products])
    release(shared.k, count)
    e, decay, row_max, row_sum = _weigh(call, shared, rows, products, row_max, row_max * 0, count, rows.walk.last - 1, GROUP)
    carried = _packed(e, q.dtype) if call.LATE < 2 else e
    result = gl.zeros([64, call.DV], gl.float32, OUT)
    for index in range(1, steps):
        last, count = count, count + 1
        weights = _operand(carried, q.dtype, WEIGHTS, call.LATE < 2)
        receive(shared.k, count)
        _await_turn(call, GROUP)
        next_products = warpgroup_mma(q, slot(shared.k, count).permute((1, 0)), unused, use_acc=False, is_async=True)
        if call.LATE % 2:
            result = warpgroup_mma_wait(1, deps=[result])
            result *= gl.convert_layout(decay, ROW)[:, None]
        receive(shared.v, last)
        next_result = warpgroup_mma(weights, slot(shared.v, last), result, is_async=True)
        _pass_turn(call, GROUP)
        products = warpgroup_mma_wait(1, deps=[next_products])
        release(shared.k, count)
        e, decay, row_max, row_sum = _weigh(call, shared, rows, products, row_max, row_sum, count, rows.walk.last - 1 - index, GROUP)
        receive(shared.v, last)  # Passes at once. Without a branch here, ptxas moves the next wait above the softmax.
        result, weights, e = warpgroup_mma_wait(0, deps=[next_result, weights, e])
        release(shared.v, last)
        carried = _packed(e, q.dtype) if call.LATE < 2 else e
        if call.LATE % 2 == 0:
            result *= gl.convert_layout(decay, ROW)[:, None]
    release(shared.q, asked)
    if call.LATE % 2:
        result *= gl.convert_layout(decay, ROW)[:, None]
    weights = _operand(carried, q.dtype, WEIGHTS, call.LATE < 2)
    receive(shared.v, count)
    next_result = warpgroup_mma(weights, slot(shared.v, count), result, is_async=True)
    result, weights = warpgroup_mma_wait(0, deps=[next_result, weights])
    release(shared.v, count)
    return result, gl.convert_layout(row_max, ROW), gl.convert_layout(row_sum, ROW)


@gluon.jit
def _weigh(
    call: Call, shared: Shared, rows: Rows, products: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, count: gl.tensor, step: gl.tensor, GROUP: gl.constexpr
) -> tuple:
    """From one tile's q . k to what `absorb` returns."""
    LAYOUT: gl.constexpr = products.type.layout
    sequence, head = rows.sequence, rows.head
    tile, changed = key_tile(sequence, call.listed, head, step)
    start, stop = key_extent(sequence, tile, call.KEYS)
    keys = across(tile * call.KEYS if call.batch.key_start is None else start, gl.arange(0, call.KEYS, gl.SliceLayout(0, LAYOUT)))
    place = Place(down(rows.first, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))), keys)

    if call.terms.bias is None:
        s = with_terms(capped(products, call.terms), call.terms, sequence, place, rows.slope, None)
    else:
        bias = take_term(shared.bias, count, call.terms.bias, call.batch, sequence, head, place, GROUP, LAYOUT, False)
        s = with_terms(capped(products, call.terms), call.terms, sequence, place, rows.slope, bias)
    if call.listed is not None:
        if changed:
            s = masked(s, call.terms, load_term(call.terms.mask, call.batch, sequence, head, place, True))
    elif call.terms.mask is not None:
        s = masked(s, call.terms, take_term(shared.mask, count, call.terms.mask, call.batch, sequence, head, place, GROUP, LAYOUT, False))
    if at_edge(rows.walk, step):
        s = only_visible(s, call.batch, sequence, place, stop)

    e, decay, row_max, row_sum = absorb(s, row_max, row_sum, call.terms)
    if call.batch.key_start is not None:
        place = Place(place.query, unsplit(keys))
    return dropped(e, call.terms.dropout, kept(call.terms.dropout, rows.stream, place)), decay, row_max, row_sum


@gluon.jit
def _packed(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """x.to(dtype), two to a word. Carried round a loop as 16-bit values, they would be packed again in every step."""
    CODE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def _operand(words: gl.tensor, dtype: gl.constexpr, LAYOUT: gl.constexpr, PACKED: gl.constexpr) -> gl.tensor:
    """Undoes `_packed`, at no cost."""
    if PACKED:
        pairs = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)
        x = pairs.reshape(words.shape[0], 2 * words.shape[1])
    else:
        x = words.to(dtype)
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _skip(call: Call, shared: Shared, count: gl.tensor, has_turn: gl.tensor, GROUP: gl.constexpr) -> None:
    """Lets a step go by, with the turn that would have come after it."""
    receive(shared.k, count)
    release(shared.k, count)
    skip_term(shared.bias, count)
    skip_term(shared.mask, count)
    if has_turn:
        _await_turn(call, GROUP)
        _pass_turn(call, GROUP)
    receive(shared.v, count)
    release(shared.v, count)


@gluon.jit
def _await_turn(call: Call, GROUP: gl.constexpr) -> None:
    if call.TAKE_TURNS:
        barrier = gl.to_tensor(FIRST_TURN_BARRIER + GROUP)
        gl.inline_asm_elementwise("bar.sync $1, 256; mov.b32 $0, 0;", "=r,r", [barrier], gl.int32, False, 1)


@gluon.jit
def _pass_turn(call: Call, GROUP: gl.constexpr) -> None:
    if call.TAKE_TURNS:
        barrier = gl.to_tensor(FIRST_TURN_BARRIER + (GROUP + 1) % call.GROUPS)
        gl.inline_asm_elementwise("bar.arrive $1, 256; mov.b32 $0, 0;", "=r,r", [barrier], gl.int32, False, 1)
