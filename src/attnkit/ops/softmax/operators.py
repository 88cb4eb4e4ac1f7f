"""The operators of `softmax_dropout`. Their tensors are the fields of the softmax's `Inputs`."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from attnkit.ops.define import Derivative, Operator, Results, require_derivatives, save_inputs, stacked
from attnkit.ops.sharding import Axis
from attnkit.ops.softmax import planner
from attnkit.runtime import plan_cache
from attnkit.runtime.plan_cache import Settings, Tensors


def _save(tensors: Tensors, settings: Settings, results: Results) -> tuple[Tensors, Settings]:
    """See `Problem.from_output`."""
    bias = tensors.get("bias")
    shape, dtype = ((), None) if bias is None else (tuple(bias.shape), bias.dtype)
    return tensors if "rng_state" in tensors else {"x": results[0]}, settings | {
        "dbias_shape": shape,
        "dbias_dtype": dtype,
    }


def _backward(saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]) -> dict[str, Tensor]:
    if incoming[0] is None:
        return {}
    if "bias" not in wanted:
        settings = settings | {"dbias_shape": (), "dbias_dtype": None}
    dx, dbias = backward({"x": saved["x"], **saved, "dout": incoming[0]}, settings)
    return {"x": dx, "bias": dbias} if "bias" in wanted else {"x": dx}


def _probabilities(saved: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    """Before dropout and after it. The derivatives below are as large as these, so they are plain PyTorch."""
    if "rng_state" not in saved:
        return _wide(saved["x"]), _wide(saved["x"])
    inputs: Tensors = {name: saved[name] for name in ("x", "mask", "bias") if name in saved}
    (p,) = forward(inputs, {"p": 0.0, "backend": settings.get("backend")})
    (out,) = forward(inputs | {"rng_state": saved["rng_state"]}, settings)
    return _wide(p), _wide(out)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _total(given: Iterable[Tensor | None], like: Tensor) -> Tensor:
    return sum((x for x in given if x is not None), torch.zeros_like(like))


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _tangent(saved: Tensors, settings: Settings, given: Tensors) -> Results:
    require_derivatives(given, ("x", "bias"), "forward-mode")
    p, out = _probabilities(saved, settings)
    along = _total(given.values(), p)
    return [(out * (along - _row_sum(p * along))).to(saved["x"].dtype)]


def _hessian(p: Tensor, out: Tensor, dout: Tensor, along: Tensor) -> Tensor:
    """The tangent of dx, for this tangent of the logits."""
    change = (along - _row_sum(p * along)) * (out * dout - p * _row_sum(out * dout))
    return change - p * _row_sum(change)


def _backward_of_backward(
    saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Without dropout, x is the forward's result, through which the gradient goes on to the logits."""
    (p, out), dout = _probabilities(saved, settings), saved["dout"]
    along = _total(incoming[: 1 + (settings.get("dbias_dtype") is not None)], p)
    found = {"dout": out * (along - _row_sum(p * along))}
    if "rng_state" not in saved:
        return found | {"x": along * (dout - _row_sum(p * dout)) - dout * _row_sum(p * along)}
    found["x"] = _hessian(p, out, dout, along)
    return found | {"bias": found["x"].sum_to_size(saved["bias"].shape)} if "bias" in wanted else found


def _tangent_of_backward(saved: Tensors, settings: Settings, given: Tensors) -> Results:
    require_derivatives(given, ("x", "bias", "dout"), "forward-mode")
    (p, out), dout = _probabilities(saved, settings), saved["dout"]
    along = _total(map(given.get, ("x", "bias")), p)
    if "rng_state" in saved:
        dx = _hessian(p, out, dout, along)
    else:
        dx = along * (dout - _row_sum(p * dout)) - p * _row_sum(along * dout)
    if "dout" in given:
        dx = dx + out * given["dout"] - p * _row_sum(out * given["dout"])
    dtype = settings.get("dbias_dtype")
    dbias = saved["x"].new_empty(0) if dtype is None else dx.sum_to_size(settings["dbias_shape"]).to(dtype)
    return dx.to(saved["x"].dtype), dbias


def _fake_backward(tensors: Tensors, settings: Settings) -> Results:
    x, dtype = tensors["x"], settings.get("dbias_dtype")
    return x.new_empty(x.shape), None if dtype is None else x.new_empty(settings["dbias_shape"], dtype=dtype)


def _axes(tensors: Tensors, settings: Settings) -> list[Axis]:
    return [Axis(dict.fromkeys(("x", "mask", "bias"), axis), (axis,)) for axis in range(-tensors["x"].ndim, -1)]


def _batched(tensors: Tensors, settings: Settings, mapped: Collection[str], size: int) -> Tensors | None:
    """Dropout's state is for one entry."""
    return None if "rng_state" in tensors else stacked(tensors, mapped, size, ("x",))


forward = Operator(
    "softmax_dropout(Tensor x, Tensor? mask, Tensor? bias, Tensor? rng_state, float p, str? backend) -> Tensor",
    lambda tensors, settings: plan_cache.run(planner.forward, tensors, settings),
    lambda tensors, settings: [tensors["x"].new_empty(tensors["x"].shape)],
    Derivative(_save, _backward, tangent=_tangent),
    _axes,
    _batched,
)

backward = Operator(
    "softmax_dropout_backward(Tensor x, Tensor? mask, Tensor? bias, Tensor? rng_state, Tensor dout, float p,"
    " str? backend, SymInt[] dbias_shape, ScalarType? dbias_dtype) -> (Tensor, Tensor)",
    lambda tensors, settings: plan_cache.run(planner.backward, tensors, settings),
    _fake_backward,
    Derivative(save_inputs, _backward_of_backward, tangent=_tangent_of_backward),
)
"""(dx, dbias). There is a dbias only if it is given a dtype."""
