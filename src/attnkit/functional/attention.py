"""Attention, and the functions that look inside it. docs/api.md gives the meaning of each option."""

from typing import Literal, NamedTuple, Unpack, overload

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.functional.arguments import AttentionOptions, parse
from attnkit.ops.attention import derivatives, operators, validate
from attnkit.ops.checks import flag, require_tensors
from attnkit.ops.rng import draw_rng_state, reserve_rng_state  # noqa: F401
from attnkit.problem import E4M3, is_additive
from attnkit.runtime import plan_cache
from attnkit.runtime.machine import machine_of
from attnkit.runtime.plan_cache import Settings, Tensors

COARSE = 2**20
"""From here on an fp32 LSE is rounded by more than 6%, and has begun to lose the log of its row's sum."""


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
        score_mod: `score_mod(score, b, h, i, j)` gives a new score, after the softcap and before the other terms. It
            is pointwise PyTorch code, which may index the tensors that it captures. Those get gradients.
        sinks: (H,): one more logit for each head, with no value.
        sparsity: A `sparse.Pattern`: the keys that each query, or each block of queries, visits.
        dropout_p: The chance that a probability is dropped.
        rng_state: An int64 (2,) that replays a dropout mask. By default it is drawn from PyTorch's generator.
        precision: "fp8" rounds q, k and v to e4m3 inside the call.
        descale: (q, k, v), each None, a number or (B, heads): the factors of inputs that are e4m3 already.
        deterministic: Makes the backward repeatable bit for bit. None follows `torch.use_deterministic_algorithms`.
        batch_invariant: On a GPU, gives a row's output and LSE the same bits whatever else is in the call, and the same
            as `attention_with_kvcache` gives.
        out_dtype: q's by default.
        return_lse: Also return the log of each softmax's sum: fp32, (..., H, Sq), or (H, total) if packed.
    """
    return_lse = return_lse is not False and flag(return_lse, "return_lse")
    tensors, settings = parse(q, k, v, options)
    if settings.get("dropout_p") and "rng_state" not in tensors:
        tensors["rng_state"] = reserve_rng_state(q)
    results = operators.forward(tensors, settings, not return_lse)
    return (results[0], results[1]) if return_lse else results[0]


def attend_with_maxima(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]) -> tuple[Tensor, ...]:
    """For the drop-ins: the output, the LSE, and each row's largest logit, which has no gradient."""
    tensors, settings = parse(q, k, v, options)
    _require_rng_state(tensors, settings)
    out, lse, *_, row_max = operators.forward_with_maxima(tensors, settings)
    return out, lse, row_max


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
    computed from q, k and v as they are, whatever the `precision` that `out` and `lse` came from. What a `score_mod`
    captures gets its gradients only through autograd.
    """
    saved = {"dout": dout, "out": out, "lse": lse, **({} if dlse is None else {"dlse": dlse})}
    require_tensors(**saved)
    tensors, settings = parse(q, k, v, options)
    _require_rng_state(tensors, settings)
    if q.dtype == E4M3:
        raise TypeError(f"q has dtype {E4M3}, for which attention has no backward")
    with torch.no_grad():
        if is_additive(tensors, settings):
            saved["lse_rest"] = _lost_digits(tensors, settings, saved)
        settings = settings | {"fp8": False, "checks_delta": q.itemsize == 2}
        found = derivatives.gradients(tensors | saved, settings, ("bias", "sinks"))
    return AttentionGradients(*(found.get(name) for name in ("q", "k", "v", "bias", "sinks", "delta")))  # type: ignore[arg-type]


def _lost_digits(tensors: Tensors, settings: Settings, saved: Tensors) -> Tensor:
    """What rounding took from the LSE, which under a large finite mask is the whole log of a row's sum.

    Another forward finds it for the rows that have no other keys. For the others it is gone, so where it matters and
    the row has a gradient, that is NaN.
    """
    out, lse, rest, *_ = operators.forward(tensors, settings)
    for name, like in (("out", out), ("dout", out), ("lse", lse)):
        if saved[name].shape != like.shape or saved[name].device != like.device:
            return rest  # The backward says what is wrong.

    error, size = (derivatives.by_token(x.abs().amax(-1), settings) for x in (saved["out"] - out, out))
    is_whole = (saved["lse"] == lse) & (error <= 2**-6 * size)
    is_lost = (lse.abs() > COARSE) & (lse - saved["lse"] > -16) & derivatives.by_token(saved["dout"].any(-1), settings)
    return rest.where(is_whole, torch.zeros_like(rest).masked_fill(is_lost, torch.nan))


def attention_probs(q: Tensor, k: Tensor, **options: Unpack[AttentionOptions]) -> Tensor:
    """The probabilities (..., H, Sq, Sk), for inspection: negative where dropout removes them, and with no gradient."""
    tensors, settings = parse(q, k, k, options, shaped=True)
    _require_rng_state(tensors, settings)
    tensors.pop("v_descale", None)
    if k.ndim and k.shape[-1] > validate.MAX_HEAD_SIZE:
        tensors["v"] = tensors["k"][..., :1]
    dtype = settings.pop("out_dtype", None)
    with torch.no_grad():
        (probs,) = operators.probabilities(tensors, settings)
    return probs.to(dtype or probs.dtype)


def explain(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[AttentionOptions]) -> str:
    """The back end and tiles that `attention` would use, and why the others decline. Nothing is run."""
    tensors, settings = parse(q, k, v, options)
    tensors, settings = operators.as_explained(tensors, settings)
    problem = validate.problem_of(machine_of(q.device), plan_cache.views_of(tensors), settings)
    backend = dispatch.choose(problem)
    lines = [
        f"backend: {backend}",
        "no scores to compute" if problem.empty else dispatch.load(backend).describe(problem),
    ]
    for name in dispatch.BACKENDS:
        if name != backend:
            lines.append(f"not {name}: {dispatch.refusal(name, problem) or f'{backend} comes first'}")
    return "\n".join(lines)


def _require_rng_state(tensors: Tensors, settings: Settings) -> None:
    if (p := settings.get("dropout_p")) and "rng_state" not in tensors:
        raise ValueError(f"rng_state is None; with dropout_p {p}, expected the one the forward was given")
