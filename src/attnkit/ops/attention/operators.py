"""Attention's operators. Their tensors and settings are the fields of `Inputs` and `Options`, and a few more."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnkit.mods import graph
from attnkit.mods.words import words_of
from attnkit.ops.attention import planner, rules
from attnkit.ops.attention.schemas import LATER_TENSORS, TANGENTS, schema
from attnkit.ops.define import Operator, Results
from attnkit.problem import FP8, MODS, PAGES, SCORE_MOD, Saved
from attnkit.runtime import internals, plan_cache
from attnkit.runtime.plan_cache import Planner, Settings, Tensors

_operator = functools.partial(Operator, listed=LATER_TENSORS)
_ELSEWHERE = "derivatives.py gives this operator its derivative"
_checks_values = internals.environment_flag("ATTNKIT_CHECK")


def as_planned(tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """With the global settings, which are read when a call runs and not when it is traced, and functions' words."""
    q = tensors["q"]
    if "score_mod" in settings or "mask_mod" in settings:
        tensors, settings = dict(tensors), dict(settings)
        floats, ints = settings.pop("mod_floats", ()), settings.pop("mod_ints", ())
        for mod in MODS:
            if mod.text in settings:
                own = graph.parse(settings[mod.text])
                tensors[mod.words] = words_of(floats[: own.floats], ints[: own.ints])
                floats, ints = floats[own.floats :], ints[own.ints :]
    if q.dtype is torch.float32 and q.is_cuda:
        settings = settings | {"tf32": torch.backends.cuda.matmul.fp32_precision == "tf32"}
    return tensors, settings | {"check": True} if _checks_values() else settings


def _running(plan: Planner) -> Any:
    return lambda tensors, settings: plan_cache.run(plan, *as_planned(tensors, settings))


def _running_latent(plan: Planner) -> Any:
    """It tells the planner where v is a view of k's first channels."""

    def run(tensors: Tensors, settings: Settings) -> Results:
        if tensors["v"].data_ptr() == tensors["k"].data_ptr() and _is_latent(tensors["k"], tensors["v"]):
            settings = settings | {"v_in_k": True}
        return plan_cache.run(plan, *as_planned(tensors, settings))

    return run


def as_explained(tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """What the forward's planner would get. It takes no address, so meta and fake tensors will do."""
    k, v = tensors["k"], tensors["v"]
    is_latent = _is_latent(k, v) and k.storage_offset() == v.storage_offset() and internals.share_storage(k, v)
    return as_planned(tensors, settings | {"v_in_k": True} if is_latent else settings)


def _is_latent(k: Tensor, v: Tensor) -> bool:
    """For two tensors at one address. A narrow head that is its own value has too little to gain for a new kernel."""
    if k.ndim == 0 or v.shape[:-1] != k.shape[:-1] or v.ndim != k.ndim or not v.numel():
        return False
    is_view = all(a == b or size == 1 for a, b, size in zip(k.stride(), v.stride(), v.shape, strict=True))
    return is_view and (v.shape[-1] < k.shape[-1] or v.shape[-1] == k.shape[-1] > 256)


def _run_kvcache(tensors: Tensors, settings: Settings) -> Results:
    if tensors["v"].data_ptr() == tensors["k"].data_ptr() and _is_latent(tensors["k"], tensors["v"]):
        settings, k, v = settings | {"v_in_k": True}, tensors.get("new_k"), tensors.get("new_v")
        if k is not None and v is not None and v.data_ptr() == k.data_ptr() and (_is_latent(k, v) or not k.numel()):
            tensors = {name: x for name, x in tensors.items() if name != "new_v"}
    results = plan_cache.run(planner.kvcache, *as_planned(tensors, settings))
    if "new_k" in tensors:
        internals.mark_written((tensors["k"], tensors["v"]))
    return results


forward = _operator(
    schema("attention", results=5),
    _running_latent(planner.forward),
    rules.fake_forward,
    _ELSEWHERE,
    rules.forward_axes,
    rules.batched,
    rules.forward_flops,
)
"""(out, lse, lse_rest, out_rest, out_gain)"""

forward_with_maxima = _operator(
    schema("attention_with_maxima", results=6),
    lambda tensors, settings: forward.run(tensors, settings | {"row_maxima": True}),
    lambda *call: [*rules.fake_forward(*call), rules.fake_forward(*call)[1]],
    _ELSEWHERE,
    rules.forward_axes,
    rules.batched,
    rules.forward_flops,
)
"""(out, lse, lse_rest, out_rest, out_gain, row_max)"""

backward = _operator(
    schema(
        "attention_backward",
        ("dout", "dlse", "out", "lse", "lse_rest"),
        ("bool want_dbias=True", "Tensor? out_rest=None", "Tensor? out_gain=None"),
        results=5,
    ),
    _running_latent(planner.backward),
    rules.fake_backward,
    _ELSEWHERE,
    rules.backward_axes,
    flops=rules.backward_flops,
)
"""(dq, dk, dv, dbias, delta)"""

excess_share = _running(planner.excess_share)
"""(share, delta): the shares of a row's keys and sink sum to delta's error. Nothing traces it, so it is no operator."""

captured_backward = _operator(
    schema(
        "attention_captured_backward",
        Saved._fields,
        ("int[]? wanted=None",),
        results=len(SCORE_MOD.tensors),
    ),
    _running(planner.captured_backward),
    rules.fake_captured_backward,
    "attnkit does not offer a double backward: the gradients of what score_mod captures have no gradient",
    flops=rules.forward_flops,
)
"""The gradient of each tensor that `score_mod` captures, if its place is in `wanted`."""

dual = _operator(
    schema("attention_dual", TANGENTS, results=7, without=PAGES | FP8),
    _running(planner.dual),
    lambda *call: [*rules.fake_forward(*call), *rules.fake_forward(*call)[:2]],
    _ELSEWHERE,
    flops=rules.tangent_flops,
)
"""(out, lse, lse_rest, out_rest, out_gain), and the tangents of the first two."""

hessian = _operator(
    schema(
        "attention_hessian",
        (*Saved._fields, *TANGENTS),
        ("bool want_dbias=True",),
        results=len(TANGENTS),
        without=PAGES | FP8,
    ),
    _running(planner.hessian),
    rules.fake_hessian,
    "attnkit does not offer a third derivative of attention",
    flops=rules.hessian_flops,
)
"""The Hessian of out . dout + lse . dlse, times the tangents: the fields of `Tangents`."""

kvcache = _operator(
    schema(
        "attention_with_kvcache",
        ("new_k", "new_v", "rotary_cos", "rotary_sin"),
        ("bool interleaved=True", "SymInt? cache_length=None"),
        results=2,
        written=("k", "v"),
    ),
    _run_kvcache,
    lambda *call: rules.fake_forward(*call)[:2],
    "attention_with_kvcache has no gradient",
    rules.forward_axes,
    flops=rules.forward_flops,
)
"""(out, lse), after the new keys and values have been written to the cache."""

probabilities = _operator(
    schema("attention_probs", results=1),
    _running(planner.probabilities),
    rules.fake_probabilities,
    "attention_probs has no gradient",
    rules.probability_axes,
    flops=rules.probability_flops,
)
