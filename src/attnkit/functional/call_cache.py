"""Takes a repeated call straight to its plan. Checking the arguments again would take as long as a short kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.attention import autograd as ops
from attnkit.runtime.plan import Plan, cached
from attnkit.runtime.view import signature

Prepare = Callable[..., tuple[Plan, tuple[Tensor | None, ...]]]
"""Checks a call's arguments, and returns its plan with the tensors to run it on."""

PLAIN = {type(None), bool, int, float, str, torch.dtype}
READ_ON_THE_HOST = ("max_seqlen_q", "max_seqlen_k")


def run(prepare: Prepare, q: Any, k: Any, v: Any, options: dict[str, Any]) -> list[Any] | None:
    """The plan's results. None leaves the call to the usual path: it is traced, cast, differentiated or unusual."""
    found = _is_plain(q, k, v) and _find(prepare, [q, k, v], options)
    return found[0](q, k, v, *found[1]) if found else None


def rerun(
    memo: dict[Any, Any], label: Any, prepare: Prepare, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> list[Any] | None:
    """`run`, where the caller vouches that calls with one `memo` and `label` have the same options and settings."""
    if torch.is_grad_enabled() or not _is_plain(q, k, v):
        return None
    key = (label, signature((q, k, v)))
    if (found := memo.get(key)) is None:
        found = memo[key] = _find(prepare, [q, k, v], options)
    return found[0](q, k, v, *found[1]) if found else None


def _is_plain(q: Any, k: Any, v: Any) -> bool:
    return not ops.is_traced(q) and type(k) is type(v) is Tensor and not torch._C._is_any_autocast_enabled()


def _find(prepare: Prepare, tensors: list[Any], options: dict[str, Any]) -> tuple[Plan, list[Any]] | None:
    """The plan, and what it takes after q, k and v, which are `tensors`."""
    key: list[Any] = [prepare, dispatch.forced, ops.ambient(tensors[0]), *options]
    for value in options.values():
        if type(value) is tuple:
            key.append(len(value))
        for member in value if type(value) is tuple else (value,):
            key.append(kind := type(member))
            if kind in PLAIN:
                key.append(member)
            elif kind is Tensor or kind is torch.nn.Parameter:
                tensors.append(member)
            else:
                return None
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return None
    try:
        known = _known(*key, signature(tensors))
    except RuntimeError:  # Such as a sparse tensor, which has no strides. The usual path names it.
        return None
    if not known:
        known.append(_learn(prepare, tensors, options))
    if known[0] is None:
        return None
    plan, places = known[0]
    tensors.append(None)
    return plan, [tensors[at] for at in places]


@cached
def _known(*key: Any) -> list[tuple[Plan, list[int]] | None]:
    return []


def _learn(prepare: Prepare, tensors: list[Tensor], options: dict[str, Any]) -> tuple[Plan, list[int]] | None:
    """The plan, and the argument for each slot after v's. None if it takes a tensor that is made on the way."""
    if any(isinstance(options.get(name), Tensor) for name in READ_ON_THE_HOST):
        return None
    aliases = [x.detach() for x in tensors]  # Distinct objects, even where one tensor was given twice.
    unused = iter(aliases[3:])

    def aliased(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(aliased, value))
        return next(unused) if isinstance(value, Tensor) else value

    plan, given = prepare(*aliases[:3], **{name: aliased(value) for name, value in options.items()})
    places = {id(x): at for at, x in enumerate([*aliases, None])}
    return (plan, [places[id(x)] for x in given[3:]]) if all(id(x) in places for x in given) else None
