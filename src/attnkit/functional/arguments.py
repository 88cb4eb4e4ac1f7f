"""Checks each of attention's arguments on its own, and sorts them into tensors and hashable options."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypedDict

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.attention.autograd import ambient
from attnkit.ops.attention.validate import FLOATS, PATTERN, argument
from attnkit.problem import E4M3, Inputs, Options, Sparsity

Window = tuple[int | None, int | None]
KeyRange = tuple[Tensor | None, Tensor | None]
Descale = tuple[Tensor | float | None, Tensor | float | None, Tensor | float | None]

NO_PATTERN = (None,) * len(PATTERN)
FAR = 2**60
"""Windows and offsets are clamped to this, so that their sum fits in 64 bits."""


class AttentionOptions(TypedDict, total=False):
    """The keywords that `attention` shares with the functions beside it."""

    layout: str
    scale: float | None
    causal: bool
    window: Window | None
    q_offset: int | Tensor | None
    key_range: KeyRange | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    mask: Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    sparsity: Sparsity | None
    dropout_p: float
    rng_state: Tensor | None
    precision: str | None
    descale: Descale | None
    deterministic: bool | None
    out_dtype: torch.dtype | None


def parse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shaped: bool = False,
    /,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    key_range: KeyRange | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    sparsity: Sparsity | None = None,
    dropout_p: float = 0.0,
    rng_state: Tensor | None = None,
    precision: str | None = None,
    descale: Descale | None = None,
    deterministic: bool | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Inputs[Tensor], Options]:
    """`shaped` says that the scores' shape is needed even without a mask or bias."""
    require_tensors(q=q, k=k, v=v)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        q, k, v = (autocast(x) for x in (q, k, v))
    if layout == "thd":
        if cu_seqlens_q is None:
            raise ValueError("cu_seqlens_q is None; layout 'thd' needs it")
        cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    elif layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}; expected 'bshd', 'bhsd' or 'thd'")
    elif cu_seqlens_q is not None or cu_seqlens_k is not None:
        name = "cu_seqlens_k" if cu_seqlens_q is None else "cu_seqlens_q"
        raise ValueError(f"{name} is given with layout {layout!r}; expected layout 'thd'")
    if sparsity is not None and not isinstance(sparsity, Sparsity):
        raise TypeError(f"sparsity is a {type(sparsity).__name__}; expected an attnkit.sparse.Pattern")
    if precision not in (None, "fp8"):
        raise ValueError(f"precision is {precision!r}; expected None or 'fp8'")
    shaped = layout == "thd" and (shaped or mask is not None or bias is not None or sparsity is not None)
    left, right = (None, None) if window is None else (_window_side(side) for side in _pair(window, "window"))
    key_start, key_end = (None, None) if key_range is None else _pair(key_range, "key_range")
    offsets, offset = (q_offset, None) if isinstance(q_offset, Tensor) else (None, q_offset)
    dropout_p = probability(dropout_p, "dropout_p")
    given = (bias, sinks, mask, alibi_slopes, offsets, key_start, key_end, cu_seqlens_q, cu_seqlens_k, rng_state)
    factors = (None, None, None) if descale is None else _factors(descale, q)
    _check_optional_tensors(given + factors)
    inputs = Inputs(q, k, v, *given, *factors, *(NO_PATTERN if sparsity is None else sparsity._tensors))
    if q.dtype == E4M3:
        refuse_gradients("attention over e4m3 inputs", inputs[:5])
    if softcap is not None and (softcap := real(softcap, "softcap")) < 0:
        raise ValueError(f"softcap is {softcap}; expected a positive number, or None or 0 for no cap")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected {' or '.join(map(str, FLOATS))}")
    options = Options(
        layout,
        None if scale is None else real(scale, "scale"),
        left,
        0 if flag(causal, "causal") else right,
        None if offset is None else max(-FAR, min(integer(offset, "q_offset"), FAR)),
        _longest(max_seqlen_q, "max_seqlen_q", shaped),
        _longest(max_seqlen_k, "max_seqlen_k", shaped),
        softcap or None,
        dropout_p,
        False,
        torch.are_deterministic_algorithms_enabled() if deterministic is None else flag(deterministic, "deterministic"),
        out_dtype,
        *((False, False) if torch.compiler.is_compiling() else ambient(q)),
        dispatch.forced,
        0 if sparsity is None else sparsity.block_q,
        0 if sparsity is None else sparsity.block_k,
        precision is not None,
    )
    return inputs, options


def refuse_gradients(call: str, tensors: Iterable[Tensor | None]) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise ValueError(f"an input requires a gradient, and {call} gives none; detach it, or use torch.no_grad()")


def require_tensors(**given: Any) -> None:
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")


def autocast(x: Tensor) -> Tensor:
    if x.is_floating_point() and x.dtype not in (torch.float64, E4M3):
        return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu"))
    return x


def real(value: Any, name: str) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not -math.inf < float(value) < math.inf:  # Comparisons are all that torch.compile can trace on a float.
        raise ValueError(f"{name} is {value}; expected a finite number")
    return float(value)


def probability(value: Any, name: str) -> float:
    if not 0 <= (value := real(value, name)) <= 1:
        raise ValueError(f"{name} is {value}; expected a probability, from 0 to 1")
    return value


def integer(value: Any, name: str) -> int:
    if isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    return value if type(value) is int else int(value)


def flag(value: Any, name: str) -> bool:
    if isinstance(value, Tensor) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} is {value!r}; expected a pair")
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries; expected a pair")
    return value[0], value[1]


def _window_side(side: Any) -> int | None:
    if side is None or (side := integer(side, "a side of window")) == -1:
        return None
    if side < 0:
        raise ValueError(f"a side of window is {side}; expected 0 or more, or None or -1 to leave it open")
    return min(side, FAR)


def _longest(value: Any, name: str, needed: bool) -> int | None:
    """The kernels find the lengths for themselves, so a mere hint stays out of the signature, and on the device."""
    if value is None and needed:
        raise ValueError(f"{name} is None; a packed batch needs it to shape a mask, bias, pattern or probabilities")
    if isinstance(value, Tensor):
        value = value.item() if needed else None
    if value is not None and (value := integer(value, name)) < 0:
        raise ValueError(f"{name} is {value}; expected 0 or more")
    return value if needed else None


def _factors(descale: Any, q: Tensor) -> tuple[Any, ...]:
    if not isinstance(descale, tuple | list) or len(descale) != 3:
        raise TypeError(f"descale is {descale!r}; expected three factors, for q, k and v")
    return tuple(
        x if x is None or isinstance(x, Tensor) else q.new_full((), real(x, "descale"), dtype=torch.float32)
        for x in descale
    )


def _check_optional_tensors(tensors: tuple[Any, ...]) -> None:
    """`tensors` are the fields of `Inputs` that follow v."""
    for at, x in enumerate(tensors):
        if x is None:
            continue
        name = argument(Inputs._fields[3 + at])
        require_tensors(**{name: x})
        if x.requires_grad and name not in ("bias", "sinks") and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, and gets none; detach it, or pass the term as bias")
