"""The operators of `softmax_dropout`. Their tensors are the fields of the softmax's `Inputs`."""

from collections.abc import Collection

from torch import Tensor

from attnkit.ops.define import Derivative, Operator, Results, stacked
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
    Derivative(_save, _backward),
    _axes,
    _batched,
)

backward = Operator(
    "softmax_dropout_backward(Tensor x, Tensor? mask, Tensor? bias, Tensor? rng_state, Tensor dout, float p,"
    " str? backend, SymInt[] dbias_shape, ScalarType? dbias_dtype) -> (Tensor, Tensor)",
    lambda tensors, settings: plan_cache.run(planner.backward, tensors, settings),
    _fake_backward,
    "attnkit does not offer a double backward: softmax_dropout's gradients have none",
)
"""(dx, dbias). There is a dbias only if it is given a dtype."""
