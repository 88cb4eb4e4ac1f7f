"""Attention, and the functions that look inside it. docs/api.md gives the meaning of each option."""

from typing import Literal, NamedTuple, Unpack, overload

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.functional import call_cache as shortcut
from attnkit.functional.arguments import AttentionOptions, flag, parse, probability, require_tensors
from attnkit.ops.attention import autograd as ops
from attnkit.ops.attention import planner
from attnkit.problem import E4M3, Inputs, Options, Saved
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import signature


class AttentionGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None
    dsinks: Tensor | None
    delta: Tensor


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[AttentionOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q k^T * scale) v, fused and differentiable. Every option combines with every other.

    Args:
        q, k, v: (..., Sq, H, D), (..., Sk, Hk, D) and (..., Sk, Hk, Dv) in the default layout. Hk divides H.
        layout: "bshd", "bhsd", or "thd" for sequences packed end to end.
        scale: D ** -0.5 by default.
        causal: Keep the keys up to the query's position.
        window: (left, right) keys kept around the query's position. None or -1 leaves a side open.
        q_offset: Query i stands at key position i + q_offset. An int, or a tensor (B,). The default is Sk - Sq.
        key_range: (start, end), each None or (B,): only these keys exist.
        cu_seqlens_q, cu_seqlens_k: (B + 1,) edges of the packed sequences. The second defaults to the first.
        max_seqlen_q, max_seqlen_k: The lengths that shape a packed batch's mask or bias.
        mask: Broadcasts to (..., H, Sq, Sk). True keeps; a float is added.
        bias: Broadcasts likewise, is added, and has a gradient.
        alibi_slopes: (H,) or (B, H): adds -slope * distance.
        softcap: Replaces a score s by softcap * tanh(s / softcap).
        sinks: (H,): one more logit for each head, with no value.
        sparsity: A `sparse.Pattern`: the keys that each block of queries visits.
        dropout_p: The chance that a probability is dropped.
        rng_state: An int64 (2,) that replays a dropout mask. By default it is drawn from PyTorch's generator.
        precision: "fp8" rounds q, k and v to e4m3 inside the call.
        descale: (q, k, v), each None, a number or (B, heads): the factors of inputs that are e4m3 already.
        deterministic: Makes the backward repeatable bit for bit. None follows `torch.use_deterministic_algorithms`.
        out_dtype: q's by default.
        return_lse: Also return the log of each softmax's sum: fp32, (..., H, Sq), or (H, total) if packed.
    """
    return_lse = flag(return_lse, "return_lse")
    if "dropout_p" in options and probability(options["dropout_p"], "dropout_p") and options.get("rng_state") is None:
        require_tensors(q=q)
        options["rng_state"] = draw_rng_state(q.device)
    results = shortcut.run(prepare, q, k, v, options) or ops.attention(*parse(q, k, v, **options))  # type: ignore[arg-type]
    return (results[0], results[1]) if return_lse else results[0]


def prepare(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]) -> tuple[Plan, Inputs[Tensor]]:
    inputs, settled = parse(q, k, v, **options)
    return planner.forward(settled, signature(inputs)).plan, inputs


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> AttentionGradients:
    """Attention's gradients without autograd. `out_dtype` is that of dq, dk and dv.

    `out` and `lse` may be merged over more keys than `k` holds: the result is then these keys' share. It is
    computed from q, k and v as they are, whatever the `precision` that `out` and `lse` came from.
    """
    require_tensors(dout=dout, out=out, lse=lse, **({} if dlse is None else {"dlse": dlse}))
    inputs, settled = parse(q, k, v, **options)
    _require_rng_state(inputs, settled)
    if q.dtype == E4M3:
        raise TypeError(f"q has dtype {E4M3}, for which attention has no backward")
    settled = settled._replace(fp8=False)
    with torch.no_grad():
        return AttentionGradients(*ops.backward(inputs, Saved(dout, dlse, out, lse, None), settled, True, True))


def attention_probs(q: Tensor, k: Tensor, **options: Unpack[AttentionOptions]) -> Tensor:
    """The probabilities (..., H, Sq, Sk), for inspection: negative where dropout removes them, and with no gradient."""
    inputs, settled = parse(q, k, k, True, **options)
    inputs = inputs._replace(v_descale=None)
    _require_rng_state(inputs, settled)
    probs = ops.probabilities(inputs, settled._replace(out_dtype=None))
    return probs.to(settled.out_dtype or probs.dtype)


def explain(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[AttentionOptions]) -> str:
    """The back end and tiles that `attention` would use, and why the others decline. Nothing is run."""
    inputs, settled = parse(q, k, v, **options)
    if settled.dropout_p and inputs.rng_state is None:
        inputs = inputs._replace(rng_state=q.new_empty(2, dtype=torch.int64))
    _, problem, backend = planner.forward(settled, signature(inputs))
    lines = [
        f"backend: {backend}",
        "no scores to compute" if problem.empty else dispatch.load(backend).describe(problem),
    ]
    for name in dispatch.BACKENDS:
        if name != backend:
            lines.append(f"not {name}: {dispatch.refusal(name, problem) or f'{backend} comes first'}")
    return "\n".join(lines)


def draw_rng_state(device: torch.device) -> Tensor:
    """A fresh (seed, offset). Drawn on the device, so each replay of a CUDA graph draws its own."""
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=device)


def _require_rng_state(inputs: Inputs[Tensor], options: Options) -> None:
    if options.dropout_p and inputs.rng_state is None:
        raise ValueError(
            f"rng_state is None; with dropout_p {options.dropout_p}, expected the one the forward was given"
        )
