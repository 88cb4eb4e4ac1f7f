"""Attention's derivatives, as calls of its operators.

With J the Jacobian of (out, lse), `backward` gives J^T u, `dual` J t beside them, and `hessian` gives the derivative of
J^T u along t. That is symmetric in its two directions, so these three make up each mix of two derivatives. The last
takes `out` and `lse` as functions of the inputs, and so hands them nothing.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from attnkit.ops.attention import operators
from attnkit.ops.attention.schemas import TANGENTS
from attnkit.ops.define import Derivative, Results, require_derivatives, save_inputs
from attnkit.problem import FP8, PAGES, SCORE_MOD, Saved, Tangents, is_additive
from attnkit.runtime.plan_cache import Settings, Tensors

INPUTS = Tangents._fields
_RESULTS = ("out", "lse", "lse_rest", "out_rest", "out_gain")
"""The forward's. Only the first two have derivatives, and `dual` gives their tangents after all five."""
_OF_FORWARD, _OF_TANGENTS = slice(len(_RESULTS)), slice(len(_RESULTS), None)
_CONSTANT = tuple(range(2, len(_RESULTS)))


def gradients(tensors: Tensors, settings: Settings, wanted: Collection[str]) -> dict[str, Tensor]:
    """From the fields of `Inputs` and `Saved`, to `delta` and the gradients, by the names of their inputs."""
    want_dbias = "bias" in wanted and "bias" in tensors
    dq, dk, dv, dbias, delta = operators.backward(tensors, settings | {"want_dbias": want_dbias})
    found = {"q": dq, "k": dk, "v": dv, "delta": delta}
    if "score_mod" in settings and (places := tuple(at for at, x in enumerate(SCORE_MOD.tensors) if x in wanted)):
        results = operators.captured_backward(tensors, settings | {"wanted": places})
        found |= {SCORE_MOD.tensors[at]: results[at] for at in places}
    if want_dbias:
        found["bias"] = dbias
    if "sinks" in wanted and "sinks" in tensors:
        ds = sink_ds(tensors, delta)
        if "cu_seqlens_q" in tensors and not settings.get("whole_rows"):  # A handed LSE may mark the spare rows with 0.
            ds = ds.masked_fill(torch.arange(ds.shape[-1], device=ds.device) >= tensors["cu_seqlens_q"][-1], 0)
        found["sinks"] = _over_rows(ds, tensors["sinks"])
    return found


def sink_ds(tensors: Tensors, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient is p * (dlse - delta)."""
    log_p, is_empty = tensors["sinks"][:, None] - tensors["lse"], tensors["lse"].isinf()
    if "lse_rest" in tensors:
        log_p = log_p - tensors["lse_rest"]
    by_row = tensors["dlse"] - delta if "dlse" in tensors else -delta
    return log_p.masked_fill(is_empty, 0).exp() * by_row.masked_fill(is_empty, 0)


def _over_rows(by_row: Tensor, sinks: Tensor) -> Tensor:
    return by_row.sum([*range(by_row.ndim - 2), -1]).to(sinks.dtype)


def rounds_weights(q: Tensor, backend: str | None) -> bool:
    """The kernels do, to 16 bits. The CPU computes in fp32."""
    return q.itemsize == 2 and backend != "cpu" and (q.is_cuda or backend is not None)


def _before_backward(tensors: Tensors, settings: Settings) -> Settings:
    """The CPU's backward works the output out again, and so does one after FP8."""
    is_rounded = rounds_weights(tensors["q"], settings.get("backend"))
    return {"keeps_rest": True} if is_rounded and not settings.get("fp8") else {}


def _save(tensors: Tensors, settings: Settings, results: Results) -> tuple[Tensors, Settings]:
    found = dict(zip(_RESULTS, results, strict=False))
    saved = {**tensors, "out": found["out"], "lse": found["lse"]}
    if is_additive(tensors, settings):
        saved["lse_rest"] = found["lse_rest"]
    for name in ("out_rest", "out_gain"):
        if (x := found[name]) is not None and x.ndim > 1:  # The dispatcher gives an empty vector in place of None.
            saved[name] = x
    return saved, settings


def _without_fp8(saved: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """Its LSE and output do not fit the exact scores, and a common offset in k would magnify that."""
    inputs, settings = _less(saved, Saved._fields), settings | {"fp8": False}
    return _save(inputs, settings, operators.forward(inputs, settings | _before_backward(inputs, settings)))


def _for_backward(saved: Tensors, settings: Settings, incoming: Results) -> tuple[Tensors, Settings]:
    dout, dlse = incoming[:2]
    settings = {**settings, "whole_rows": True}
    settings.pop("out_dtype", None)
    settings.pop("keeps_rest", None)
    if settings.get("fp8"):
        saved, settings = _without_fp8(saved, settings)
    tensors = {"q": saved["q"], **saved, "dout": torch.zeros_like(saved["out"]) if dout is None else dout}
    if dlse is not None:
        tensors["dlse"] = dlse
    return tensors, settings


def _backward(saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]) -> dict[str, Tensor]:
    if incoming[0] is None and incoming[1] is None:  # A second derivative comes by here, and hands `out` nothing.
        return {}
    return gradients(*_for_backward(saved, settings, incoming), wanted)


def _dual(inputs: Tensors, settings: Settings, given: Tensors) -> Results:
    require_derivatives(given, INPUTS, "forward-mode")
    return operators.dual(_along(inputs, given), settings | {"fp8": False})


def _tangent(saved: Tensors, settings: Settings, given: Tensors) -> Results:
    """J t."""
    return _tangents_in(_dual(_less(saved, Saved._fields), settings, given))


def _tangents_in(dual: Results) -> Results:
    return *dual[_OF_TANGENTS], *(None for _ in _CONSTANT)


def _in_one_pass(inputs: Tensors, settings: Settings, given: Tensors) -> tuple[Results, Results] | None:
    if settings.get("fp8") or settings.get("batch_invariant"):  # Only the forward's own kernels give that output.
        return None
    results = _dual(inputs, settings, given)
    return results[_OF_FORWARD], _tangents_in(results)


def _hessian(saved: Tensors, settings: Settings, given: Tensors, wanted: Collection[str]) -> dict[str, Tensor]:
    want_dbias = "bias" in wanted and "bias" in saved
    q, k, v, bias, sinks = operators.hessian(_along(saved, given), settings | {"want_dbias": want_dbias})
    found = {"q": q, "k": k, "v": v} | ({"bias": bias} if want_dbias else {})
    return found | {"sinks": _over_rows(sinks, saved["sinks"])} if "sinks" in saved else found


def _along(saved: Tensors, given: Tensors) -> Tensors:
    if saved.keys() & (PAGES | FP8) or saved["q"].itemsize == 1:
        raise NotImplementedError("attention over pages or on e4m3 inputs has no forward-mode or second derivative")
    pairs = zip(INPUTS, TANGENTS, strict=True)
    return {"q": saved["q"], **saved} | {own: given[name].to(saved[name].dtype) for name, own in pairs if name in given}


def _backward_of_backward(
    saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]
) -> dict[str, Tensor]:
    _require_second_order(settings, wanted)
    given = {name: x for name, x in zip(INPUTS, incoming[:4], strict=False) if x is not None}
    found: dict[str, Tensor] = {}
    if given:
        found = _hessian(saved, settings, given, wanted)
    if given and ("dout" in wanted or "dlse" in wanted):
        found["dout"], found["dlse"], *_ = _tangent(saved, _less(settings, ["want_dbias"]), given)
    if incoming[4] is not None:  # delta is rowsum(out * dout).
        weights = by_token(incoming[4], settings)[..., None]
        found["out"], found["dout"] = weights * saved["dout"], weights * saved["out"] + found.get("dout", 0)
    return found


def _tangent_of_backward(saved: Tensors, settings: Settings, given: Tensors) -> Results:
    _require_second_order(settings, given)
    wanted = ["bias"] if settings["want_dbias"] else []
    parts = []
    if given.keys() & INPUTS:
        parts.append(_hessian(saved, settings, given, wanted))
    if given.keys() & ("dout", "dlse"):
        incoming = [given[name].to(saved[name].dtype) if name in given else None for name in ("dout", "dlse")]
        parts.append(_backward(_less(saved, ["dlse"]), settings, incoming, wanted))
    dtype = saved["lse"].dtype
    pairs = [(given[a], saved[b]) for a, b in (("out", "dout"), ("dout", "out")) if a in given]
    shares = (by_token((a.to(dtype) * b).sum(-1), settings) for a, b in pairs)
    found = [sum(part[name] for part in parts) for name in ("q", "k", "v", *wanted)]
    return *found, *[saved["q"].new_empty(0)] * (not wanted), sum(shares, torch.zeros_like(saved["lse"]))


def _backward_of_tangent(
    saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]
) -> dict[str, Tensor]:
    require_derivatives(wanted, (*INPUTS, *Saved._fields, *TANGENTS), "second")
    names = [(name, own) for name, own in zip(INPUTS, TANGENTS, strict=True) if own in saved]
    tensors, settings = _for_backward(_less(saved, TANGENTS), settings, incoming)
    found: dict[str, Tensor] = {}
    if any(name in wanted for name in INPUTS):
        found = _hessian(tensors, settings, {name: saved[own] for name, own in names}, wanted)
    if linear := {name: own for name, own in names if own in wanted}:
        found |= {linear[name]: x for name, x in gradients(tensors, settings, linear).items() if name in linear}
    return found


def _backward_of_dual(
    saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]
) -> dict[str, Tensor]:
    parts = [_backward(_less(saved, TANGENTS), settings, incoming, wanted)]
    if any(x is not None for x in incoming[_OF_TANGENTS]):
        parts.append(_backward_of_tangent(saved, settings, incoming[_OF_TANGENTS], wanted))
    shares = {name: [part[name] for part in parts if name in part] for name in wanted}
    return {name: sum(own[1:], own[0]) for name, own in shares.items() if own}


def _require_second_order(settings: Settings, names: Collection[str]) -> None:
    if not settings.get("whole_rows"):
        raise NotImplementedError("attention_backward has no forward-mode or second derivative; use autograd")
    require_derivatives(names, (*INPUTS, *Saved._fields), "second")


def by_token(x: Tensor, settings: Settings) -> Tensor:
    """From the LSE's axes to the output's, less its last; and back."""
    return x if settings.get("layout") == "bhsd" else x.mT


def _less(x: dict[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    return {name: value for name, value in x.items() if name not in names}


operators.forward.derivative = Derivative(_save, _backward, _CONSTANT, _tangent, _in_one_pass, _before_backward)
operators.forward_with_maxima.derivative = Derivative(
    _save, _backward, (*_CONSTANT, len(_RESULTS)), lambda *x: (*_tangent(*x), None), asks=_before_backward
)
operators.backward.derivative = Derivative(save_inputs, _backward_of_backward, (), _tangent_of_backward)
operators.dual.derivative = Derivative(_save, _backward_of_dual, _CONSTANT, asks=_before_backward)
