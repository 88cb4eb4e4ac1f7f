"""Plans rotary embedding: validates a call, and picks the back end."""

import importlib
from collections.abc import Sequence

from attnkit.backends import dispatch
from attnkit.ops.checks import FLOATS, INDICES, MAX_LENGTH, expect, same_device
from attnkit.ops.rotary import cpu
from attnkit.ops.rotary.problem import Rotation
from attnkit.runtime.plan import Plan
from attnkit.runtime.plan_cache import Settings
from attnkit.runtime.view import View


def copied(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[View]:
    out = plan.empty(views["x"].shape, views["x"].dtype)
    _rotate(plan, views, settings, out)
    return [out]


def in_place(plan: Plan, views: dict[str, View], settings: Settings) -> Sequence[None]:
    x = views["x"]
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.strides, strict=True)):
        raise ValueError(f"x has strides {x.strides}, so its elements share memory; expected a copy to write to")
    _rotate(plan, views, settings, x)
    return [None]


def _rotate(plan: Plan, views: dict[str, View], settings: Settings, out: View) -> None:
    kernels = dispatch.uses_triton(plan.machine, settings.get("backend"))
    _check(views, settings["offset"], kernels)
    tensors = (
        views["x"].widen(4),
        out.widen(4),
        views["cos"],
        views["sin"],
        views.get("offsets"),
        views.get("cu_seqlens"),
    )
    rotation = Rotation(*tensors, settings["offset"], settings["interleaved"], settings["conjugate"])
    if 0 in out.shape:
        return
    if not kernels:
        plan.call(cpu.rotate, rotation)
        return
    if settings["check"]:
        plan.call(cpu.positions, rotation)
    importlib.import_module("attnkit.ops.rotary.gpu").rotate(plan, rotation)


def _check(views: dict[str, View], offset: int, kernels: bool) -> None:
    same_device(views)
    x, cos, edges, floats = views["x"], views["cos"], views.get("cu_seqlens"), FLOATS[:-1] if kernels else FLOATS
    expect(x, "x", floats)
    if len(x.shape) != (4 if edges is None else 3):
        expected = "(B, S, H, D)" if edges is None else "(total, H, D) with cu_seqlens"
        raise ValueError(f"x has shape {x.shape}; expected {expected}")
    if x.shape[-3] * x.shape[-2] > 2 * MAX_LENGTH:
        raise ValueError(f"x has shape {x.shape}; expected tokens times heads of at most {2 * MAX_LENGTH}")
    expect(cos, "cos", FLOATS)
    if len(cos.shape) != 2 or not 1 <= cos.shape[1] <= x.shape[-1] // 2:
        raise ValueError(f"cos has shape {cos.shape}; expected (positions, 1 to {x.shape[-1] // 2})")
    expect(views["sin"], "sin", FLOATS, cos.shape)
    if edges is not None:
        expect(edges, "cu_seqlens", INDICES)
        if len(edges.shape) != 1 or edges.shape[0] == 0:
            raise ValueError(f"cu_seqlens has shape {edges.shape}; expected (B + 1,)")
    if "offsets" in views:
        expect(views["offsets"], "seqlen_offsets", INDICES, (x.shape[0] if edges is None else edges.shape[0] - 1,))
    known = x.shape[1] if edges is None else 0
    if 0 not in x.shape and (offset < 0 or offset + known > cos.shape[0]):
        raise ValueError(f"cos has {cos.shape[0]} positions; expected {known} from an offset of {offset}")
