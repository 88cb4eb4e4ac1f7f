"""The backward's step at head sizes above 128, where a warpgroup's registers cannot hold both dk and dv.

The two warpgroups take the same keys. One makes p and sums dv; the other makes dp and sums dk. dq has its own kernel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnkit.backends.common.dropout import dropped
from attnkit.backends.common.scores import modify_backward
from attnkit.backends.common.softmax import score_gradient
from attnkit.backends.hopper.backward_producer import BackwardCall, BackwardShared
from attnkit.backends.hopper.backward_scores import Keys, Step, probabilities, row_stat, tile_survivors
from attnkit.backends.hopper.channels import FIRST_TURN, arrive, meet, receive, release, slot, stage_of
from attnkit.backends.hopper.wgmma import finished, resident, result_layout, start_scores, start_sums
from attnkit.backends.side_kernels.row_stats import DELTA, SHIFT


@gluon.jit
def dv_step(
    call: BackwardCall,
    shared: BackwardShared,
    keys: Keys,
    k_held: gl.tuple,
    dv: gl.tuple,
    step: Step,
    count: gl.tensor,
) -> tuple:
    """The first warpgroup's half. What it hands over is the factor that turns dp into ds."""
    stage = stage_of(shared.queries, count)
    q, dout = slot(shared.queries, count), shared.dout.index(stage)
    receive(shared.queries, count)
    shift = row_stat(call, shared, count, SHIFT)
    products = warpgroup_mma_wait(
        0, deps=[start_scores(resident(shared.keys.slots, 0, count), q, call.k_spans, k_held)]
    )
    p, chain = probabilities(call, shared, keys, products, shift, step, count, 0)
    weights = dropped(p, call.terms.dropout, tile_survivors(call, keys, step.tile)).to(q.dtype)
    next_dv = start_sums(weights, dout, call.owned[0][1], dv)
    shared.swap.index(stage).store(modify_backward(p, call.terms, chain))
    arrive(FIRST_TURN + stage, 256)
    dv = finished(next_dv)
    release(shared.queries, count)
    return dv


@gluon.jit
def dk_step(
    call: BackwardCall,
    shared: BackwardShared,
    keys: Keys,
    v_held: gl.tuple,
    dk: gl.tuple,
    tile: gl.tensor,
    count: gl.tensor,
) -> tuple:
    """The second warpgroup's half."""
    stage = stage_of(shared.queries, count)
    q, dout = slot(shared.queries, count), shared.dout.index(stage)
    receive(shared.queries, count)
    delta = row_stat(call, shared, count, DELTA)
    dp = warpgroup_mma_wait(0, deps=[start_scores(resident(shared.v, 0, count), dout, call.v_spans, v_held)])
    meet(FIRST_TURN + stage, 256)
    ds = score_gradient(
        shared.swap.index(stage).load(result_layout(call.QUERIES)),
        dp,
        delta,
        call.terms,
        tile_survivors(call, keys, tile),
    )
    dk = finished(start_sums(ds.to(q.dtype), q, call.owned[1][0], dk))
    release(shared.queries, count)
    return dk
