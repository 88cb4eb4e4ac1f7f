"""Ring attention: queries stay, keys and values travel from rank to rank, and the partial results are merged."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnkit import merge, use_backend
from attnkit.functional.arguments import AttentionOptions, parse
from attnkit.ops.attention import derivatives, operators
from attnkit.parallel.blocks import Block, Schedule, block_options, schedule
from attnkit.parallel.calls import axes, check_call
from attnkit.parallel.groups import Group, on_any_rank, process_group, together
from attnkit.parallel.transfers import Arrival, shift
from attnkit.problem import Inputs, Options, Outputs, Saved, is_additive
from attnkit.runtime.plan_cache import Settings, Tensors


@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...
@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's shard of `attention` over the whole sequence. Every rank calls it, and runs its backward.

    Args:
        q, k, v: This rank's shards, as `shard` cuts them.
        group: A process group or a one-dimensional DeviceMesh. By default, all ranks.
        zigzag: Whether the shards were cut with `zigzag=True`, which gives each rank the same causal work.
        return_lse: Also return the LSE of this rank's queries.
        options: Those of `attention`, for the whole sequence and the same on every rank. The gradients of `bias` and
            `sinks` are this rank's share. A packed batch takes no `mask` or `bias`.
    """
    group = process_group(group)
    if options.get("cu_seqlens_k") is options.get("cu_seqlens_q"):
        options["cu_seqlens_k"] = None  # The schedule depends on this, so the ranks have to compare it.
    call = {"the function": "ring_attention", "q": q, "k": k, "v": v, "zigzag": zigzag, "return_lse": return_lse}
    with together(group, {**call, **options}):
        for name in ("mask", "bias"):
            if options.get("layout") == "thd" and options.get(name) is not None:
                raise ValueError(f"{name} is given with layout 'thd'; only ulysses_attention takes the two together")
        inputs, settled = check_call(q, k, v, group.size(), zigzag, return_lse, options)
    steps = schedule(inputs, settled, group.rank(), group.size(), zigzag)
    out, lse = _Ring.apply(group, steps, settled, *inputs)
    return (out, lse) if return_lse else out


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, steps: Schedule, options: Options, *inputs: Any) -> tuple[Tensor, ...]:
        own: Inputs[Tensor] = Inputs._make(inputs)
        keeps_gain = any(ctx.needs_input_grad) and derivatives.rounds_weights(own.q, options.backend)
        exact, lse, lse_rest, *_, out_gain = _forward(group, steps, options._replace(keeps_rest=keeps_gain), own)
        out = exact.to(options.out_dtype or own.q.dtype)
        # What rounding took from the output would reach dq through delta, magnified by any offset that the keys share.
        out_rest = (exact - out).to(out.dtype) if out.itemsize == 2 and any(ctx.needs_input_grad) else None
        ctx.save_for_backward(*inputs, out, lse, lse_rest, out_rest, out_gain)
        ctx.set_materialize_grads(False)
        ctx.call = group, steps, options
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("ring_attention does not offer a double backward, which create_graph asks for")
        *inputs, out, lse, lse_rest, out_rest, out_gain = ctx.saved_tensors
        group, steps, options = ctx.call
        dout = torch.zeros_like(out) if dout is None else dout
        out = out if out_rest is None else out.float() + out_rest
        # The settings that held in the forward, and not those around the call to backward.
        backend = use_backend(options.backend) if options.backend else contextlib.nullcontext()
        with backend, torch.autocast(out.device.type, enabled=False):
            own: Inputs[Tensor] = Inputs._make(inputs)
            saved = Saved(dout=dout, out=out, lse=lse, dlse=None, lse_rest=lse_rest, out_gain=out_gain)
            if derivatives.rounds_weights(own.q, options.backend):
                error = _delta_error(group, steps, options, own, saved)
                dlse = -error if dlse is None else dlse - error  # The kernels use delta - dlse.
            return None, None, None, *_backward(group, steps, options, own, saved._replace(dlse=dlse))


def _circulate(
    group: ProcessGroup, steps: Schedule, k: Tensor, v: Tensor
) -> Iterator[tuple[tuple[Block, ...], Tensor, Tensor]]:
    """Each step's blocks, keys and values. The next step's travel while the caller computes."""
    for blocks in steps[:-1]:
        arrival = shift(group, (k, v), 1)
        yield blocks, k, v
        k, v = arrival()
    yield steps[-1], k, v


def _forward(group: ProcessGroup, steps: Schedule, options: Options, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    q, dim, exact = inputs.q, axes(options.layout)[0], torch.promote_types(inputs.q.dtype, torch.float32)
    additive = is_additive(inputs._asdict(), options._asdict())
    parts: dict[int, Outputs[Tensor]] = {}  # for each chunk of queries, in the shard's order
    for blocks, k, v in _circulate(group, steps, inputs.k, inputs.v):
        for block in blocks:
            rows, columns = block
            keywords = block_options(inputs, options, group.size(), block) | {"out_dtype": exact}
            tensors, settings = parse(rows.of(q, dim), columns.of(k, dim), columns.of(v, dim), keywords)
            out, lse, rest, _, gain = operators.forward(tensors, settings | {"keeps_rest": options.keeps_rest})
            part = Outputs(out, lse, rest if additive else None, out_gain=gain if options.keeps_rest else None)
            parts[rows.slot] = _merged(parts[rows.slot], part, options.layout) if rows.slot in parts else part
    outs, *by_rows = zip(*parts.values(), strict=True)
    return Outputs._make([torch.cat(outs, dim), *(None if x[0] is None else torch.cat(x, -1) for x in by_rows)])


def _merged(a: Outputs[Tensor], b: Outputs[Tensor], layout: str) -> Outputs[Tensor]:
    """Under a large finite mask, a part's weight is all in its `lse_rest`. So the LSEs' common part is taken off."""
    if a.lse_rest is None or b.lse_rest is None:
        return _weighed(a, b, (a.lse, b.lse), layout)
    common = torch.maximum(a.lse, b.lse).nan_to_num(torch.nan, neginf=0)
    small = _weighed(a, b, (a.lse - common + a.lse_rest, b.lse - common + b.lse_rest), layout)
    lse = common + small.lse
    return small._replace(lse=lse, lse_rest=(common - lse + small.lse).masked_fill_(lse.isneginf(), 0))


def _weighed(a: Outputs[Tensor], b: Outputs[Tensor], lses: tuple[Tensor, Tensor], layout: str) -> Outputs[Tensor]:
    """The gains merge as one more channel of the output."""
    whole = Outputs(*merge((a.out, b.out), lses, layout=layout), None)
    if a.out_gain is None or b.out_gain is None:
        return whole
    gains = a.out_gain[..., None], b.out_gain[..., None]
    return whole._replace(out_gain=merge(gains, lses, layout="bhsd")[0][..., 0])


def _block_call(
    options: Options, inputs: Inputs[Tensor], saved: Saved[Tensor], size: int, block: Block, **changed: Any
) -> tuple[Tensors, Settings]:
    """For a backward on one block. `inputs` holds the keys and values that have arrived."""
    (rows, columns), dim = block, axes(options.layout)[0]
    keywords = block_options(inputs, options, size, block) | changed
    tensors, settings = parse(rows.of(inputs.q, dim), columns.of(inputs.k, dim), columns.of(inputs.v, dim), keywords)
    for name, x in saved._asdict().items():
        if x is not None:
            tensors[name] = rows.of(x, dim if name in ("out", "dout") else -1)
    return tensors, settings


def _delta_error(
    group: ProcessGroup, steps: Schedule, options: Options, inputs: Inputs[Tensor], saved: Saved[Tensor]
) -> Tensor:
    """The extra pass of `exact_delta.py`. The keys go round for it only if some rank has a coarse tile."""
    error, k, v = torch.zeros_like(saved.lse), inputs.k, inputs.v
    for step, blocks in enumerate(steps):
        if step == 1 and not on_any_rank(group, ~error.isnan().all()):
            break
        if step:
            k, v = shift(group, (k, v), 1)()
        for block in blocks:
            call = _block_call(options, inputs._replace(k=k, v=v), saved, group.size(), block, sinks=inputs.sinks)
            share, delta = operators.excess_share(*call)
            if inputs.sinks is not None and not block.diagonal:  # They sway which tiles are coarse, but count once.
                share -= derivatives.sink_ds(call[0], delta)
            block.queries.of(error, -1).add_(share)
    return error.nan_to_num_(0)


def _backward(
    group: ProcessGroup, steps: Schedule, options: Options, inputs: Inputs[Tensor], saved: Saved[Tensor]
) -> Inputs[Tensor]:
    """The sums of dk and dv follow their keys one step behind, so they too travel during a computation."""

    def zeros(x: Any) -> Any:
        return None if x is None else x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))

    q, dim, last = inputs.q, axes(options.layout)[0], len(steps) - 1
    dq, dsinks = zeros(q), zeros(inputs.sinks)
    dbias = zeros(inputs.bias) if inputs.bias is not None and inputs.bias.requires_grad else None
    arrival = None
    for step, (blocks, k, v) in enumerate(_circulate(group, steps, inputs.k, inputs.v)):
        dk, dv = zeros(k), zeros(v)
        for block in blocks:
            rows, columns = block
            call = _block_call(options, inputs._replace(k=k, v=v), saved, group.size(), block, out_dtype=dq.dtype)
            share = derivatives.gradients(*call, ("sinks",) if dbias is None else ("sinks", "bias"))
            rows.of(dq, dim).add_(share["q"])
            columns.of(dk, dim).add_(share["k"])
            columns.of(dv, dim).add_(share["v"])
            if dbias is not None:
                block.of(dbias).add_(share["bias"])
            if "sinks" in share:
                dsinks += share["sinks"]
        if step == 0:
            own = dk, dv
        else:
            arrival = shift(group, _add((dk, dv), arrival), 1 if step < last else -last)  # The last hop goes home.
    dk, dv = _add(own, arrival)
    return Inputs(q=dq, k=dk, v=dv, bias=dbias, sinks=dsinks)  # Autograd rounds each to its input's dtype.


def _add(sums: tuple[Tensor, Tensor], arrival: Arrival | None) -> tuple[Tensor, Tensor]:
    if arrival is not None:
        for total, theirs in zip(sums, arrival(), strict=True):
            total += theirs
    return sums
