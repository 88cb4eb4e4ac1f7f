"""Attention's operators. Their tensors and settings are the fields of `Inputs` and `Options`, and a few more."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.attention import planner, rules
from attnkit.ops.attention.schemas import schema
from attnkit.ops.define import Derivative, Operator, Results
from attnkit.problem import Saved, is_additive
from attnkit.runtime import internals, plan_cache
from attnkit.runtime.plan_cache import Planner, Settings, Tensors

_checks_values = internals.environment_flag("ATTNKIT_CHECK")


def with_global_settings(q: Tensor, settings: Settings) -> Settings:
    """They are read when a call runs, and not when it is traced."""
    if q.dtype is torch.float32 and q.is_cuda:
        settings = settings | {"tf32": torch.backends.cuda.matmul.fp32_precision == "tf32"}
    return settings | {"check": True} if _checks_values() else settings


def _running(plan: Planner) -> Any:
    return lambda tensors, settings: plan_cache.run(plan, tensors, with_global_settings(tensors["q"], settings))


def _run_kvcache(tensors: Tensors, settings: Settings) -> Results:
    results = plan_cache.run(planner.kvcache, tensors, with_global_settings(tensors["q"], settings))
    if "new_k" in tensors:
        internals.mark_written((tensors["k"], tensors["v"]))
    return results


def gradients(tensors: Tensors, settings: Settings, wanted: Collection[str]) -> dict[str, Tensor]:
    """From the fields of `Inputs` and `Saved`, to `delta` and the gradients, by the names of their inputs."""
    want_dbias = "bias" in wanted and "bias" in tensors
    dq, dk, dv, dbias, delta = backward(tensors, settings | {"want_dbias": want_dbias})
    found = {"q": dq, "k": dk, "v": dv, "delta": delta}
    if want_dbias:
        found["bias"] = dbias
    if "sinks" in wanted and "sinks" in tensors:
        found["sinks"] = _sink_gradient(tensors, delta)
    return found


def _sink_gradient(tensors: Tensors, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient is p * (dlse - delta)."""
    log_p = tensors["sinks"][:, None] - tensors["lse"]
    if "lse_rest" in tensors:
        log_p = log_p - tensors["lse_rest"]
    by_row = log_p.exp() * (tensors["dlse"] - delta if "dlse" in tensors else -delta)
    by_row = by_row.masked_fill(tensors["lse"] == -math.inf, 0)
    return by_row.sum([*range(by_row.ndim - 2), -1]).to(tensors["sinks"].dtype)


def _save(tensors: Tensors, settings: Settings, results: Results) -> tuple[Tensors, Settings]:
    saved = {**tensors, "out": results[0], "lse": results[1]}
    if is_additive(tensors, settings):
        saved["lse_rest"] = results[2]
    return saved, settings


def _backward(saved: Tensors, settings: Settings, incoming: Results, wanted: Collection[str]) -> dict[str, Tensor]:
    dout, dlse, _ = incoming
    if "out_dtype" in settings:
        settings = {name: x for name, x in settings.items() if name != "out_dtype"}
    if settings.get(
        "fp8"
    ):  # Its LSE and output do not fit the exact scores, and a common offset in k would magnify that.
        settings, inputs = (
            settings | {"fp8": False},
            {name: x for name, x in saved.items() if name not in Saved._fields},
        )
        with torch.no_grad():
            saved = _save(inputs, settings, forward(inputs, settings))[0]
    tensors = {"q": saved["q"], **saved, "dout": torch.zeros_like(saved["out"]) if dout is None else dout}
    if dlse is not None:
        tensors["dlse"] = dlse
    return gradients(tensors, {**settings, "whole_rows": True}, wanted)


forward = Operator(
    schema("attention", results=3),
    _running(planner.forward),
    rules.fake_forward,
    Derivative(_save, _backward, constant=(2,)),
    rules.forward_axes,
    rules.batched,
    rules.forward_flops,
)
"""(out, lse, lse_rest)"""

backward = Operator(
    schema("attention_backward", ("dout", "dlse", "out", "lse", "lse_rest"), ("bool want_dbias=True",), results=5),
    _running(planner.backward),
    rules.fake_backward,
    "attnkit does not offer a double backward: attention's gradients have no gradient",
    rules.backward_axes,
    flops=rules.backward_flops,
)
"""(dq, dk, dv, dbias, delta)"""

kvcache = Operator(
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

probabilities = Operator(
    schema("attention_probs", results=1),
    _running(planner.probabilities),
    rules.fake_probabilities,
    "attention_probs has no gradient",
    rules.probability_axes,
    flops=rules.probability_flops,
)
