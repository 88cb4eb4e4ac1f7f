"""The rotary operators. x is (B, S, H, D), or (total, H, D) with `cu_seqlens`; cos and sin are (positions, pairs)."""

from collections.abc import Collection

from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.checks import refuse_gradients, require_tensors
from attnkit.ops.define import Derivative, Operator, Results, require_derivatives
from attnkit.ops.rotary import planner
from attnkit.ops.sharding import Axis
from attnkit.runtime import internals, plan_cache
from attnkit.runtime.plan_cache import Settings, Tensors

_is_checked = internals.environment_flag("ATTNKIT_CHECK")


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor | int,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    conjugate: bool = False,
    in_place: bool = False,
) -> Tensor:
    """Turns each pair of x's first channels through the angle at position `offsets[b] + t`, or back if `conjugate`.

    Rows of a packed batch that lie past its last sequence stay as they are. Only x has a gradient, and not in place.
    """
    tensors = {"x": x, "cos": cos, "sin": sin}
    settings = {"offset": 0, "interleaved": interleaved, "conjugate": conjugate, "backend": dispatch.forced()}
    if isinstance(offsets, Tensor):
        tensors["offsets"] = offsets
    else:
        settings["offset"] = offsets
    if cu_seqlens is not None:
        tensors["cu_seqlens"] = cu_seqlens
    require_tensors(**tensors)
    refuse_gradients("rotary embedding", (cos, sin, x if in_place else None))
    if not in_place:
        return copied(tensors, settings)[0]
    overwritten(tensors, settings)
    return x


def _save(tensors: Tensors, settings: Settings, results: Results) -> tuple[Tensors, Settings]:
    return {name: x for name, x in tensors.items() if name != "x"}, settings | {"conjugate": not settings["conjugate"]}


def _backward(saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]) -> dict[str, Tensor]:
    """The opposite rotation."""
    return {} if incoming[0] is None else {"x": copied({"x": incoming[0], **saved}, settings)[0]}


def _tangent(saved: Tensors, settings: Settings, given: Tensors) -> Results:
    require_derivatives(given, ("x",), "forward-mode")
    return copied({"x": given["x"], **saved}, settings | {"conjugate": not settings["conjugate"]})


def _copy(tensors: Tensors, settings: Settings) -> Results:
    return plan_cache.run(planner.copied, tensors, settings | {"check": _is_checked()})


def _overwrite(tensors: Tensors, settings: Settings) -> Results:
    results = plan_cache.run(planner.in_place, tensors, settings | {"check": _is_checked()})
    internals.mark_written([tensors["x"]])
    return results


def _heads(tensors: Tensors, settings: Settings, result: int | None = -2) -> list[Axis]:
    return [Axis({"x": -2}, (result,))]


_ARGUMENTS = (
    "Tensor cos, Tensor sin, Tensor? offsets, Tensor? cu_seqlens, SymInt offset, bool interleaved, bool conjugate,"
    " str? backend"
)

copied = Operator(
    f"rotary(Tensor x, {_ARGUMENTS}) -> Tensor",
    _copy,
    lambda tensors, settings: [tensors["x"].new_empty(tensors["x"].shape)],
    Derivative(_save, _backward, tangent=_tangent),
    _heads,
)

overwritten = Operator(
    f"rotary_in_place(Tensor(a!) x, {_ARGUMENTS}) -> Tensor",
    _overwrite,
    lambda tensors, settings: [None],
    "rotary embedding in place has no gradient",
    lambda tensors, settings: _heads(tensors, settings, None),
)
"""Its result is empty."""
