"""Checks each of attention's arguments on its own, and sorts them into the fields of `Inputs` and of `Options`.

Only the keywords that are given are looked at, so an absent option costs nothing.
"""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.mods import Traced, trace_score_mod
from attnkit.mods.graph import IDENTITY
from attnkit.ops.checks import FLOATS, flag, integer, probability, real, refuse_gradients, tensor
from attnkit.problem import E4M3, MASK_MOD, SCORE_MOD, ModFields, Sparsity
from attnkit.runtime import internals
from attnkit.runtime.plan_cache import Settings, Tensors

Window = tuple[int | None, int | None]
KeyRange = tuple[Tensor | None, Tensor | None]
Descale = tuple[Tensor | float | None, Tensor | float | None, Tensor | float | None]

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

LONGEST_REACH = 2**60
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
    score_mod: ScoreMod | None
    sinks: Tensor | None
    sparsity: Sparsity | None
    dropout_p: float
    rng_state: Tensor | None
    precision: str | None
    descale: Descale | None
    deterministic: bool | None
    batch_invariant: bool
    out_dtype: torch.dtype | None


def parse(
    q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any], shaped: bool = False
) -> tuple[Tensors, Settings]:
    """`shaped` says that the scores' shape is needed even without a mask or bias."""
    tensors = {"q": tensor(q, "q"), "k": tensor(k, "k"), "v": tensor(v, "v")}
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        tensors = {name: autocast(x) for name, x in tensors.items()}
    settings: Settings = {"deterministic": True} if torch.are_deterministic_algorithms_enabled() else {}
    for name, value in options.items():
        if name not in READERS:
            nearest = difflib.get_close_matches(name, READERS, 1, 0.5)
            raise TypeError(f"{name} is not an option of attention{''.join(f'; did you mean {x}?' for x in nearest)}")
        if value is not None:
            READERS[name](value, name, tensors, settings)
    if "cu_seqlens_q" in tensors or "cu_seqlens_k" in tensors or settings.get("layout") == "thd":
        _packing(options, shaped, tensors, settings)
    if backend := dispatch.forced():
        settings["backend"] = backend
    if q.dtype is E4M3:
        refuse_gradients("attention over e4m3 inputs", tensors.values())
    return tensors, settings


def autocast(x: Tensor) -> Tensor:
    if x.is_floating_point() and x.dtype not in (torch.float64, E4M3):
        return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu"))
    return x


def constant(x: Any, name: str) -> Tensor:
    """A tensor that gets no gradient."""
    if tensor(x, name).requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and gets none; detach it, or pass the term as bias")
    return x


def _constant(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    tensors[name] = constant(value, name)


def _learned(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    tensors[name] = tensor(value, name)


def _setting(check: Callable[[Any, str], Any]) -> Callable[..., None]:
    def read(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
        settings[name] = check(value, name)

    return read


def _layout(value: Any, name: str) -> str:
    if value not in ("bshd", "bhsd", "thd"):
        raise ValueError(f"layout is {value!r}; expected 'bshd', 'bhsd' or 'thd'")
    return value


def _out_dtype(value: Any, name: str) -> torch.dtype:
    if value not in FLOATS:
        raise TypeError(f"out_dtype is {value!r}; expected {' or '.join(map(str, FLOATS))}")
    return value


def _causal(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if flag(value, name):
        settings["right"] = 0


def _window(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    for field, side in zip(("left", "right"), _pair(value, name), strict=True):
        if side is None or (side := integer(side, "a side of window")) == -1:
            continue
        if side < 0:
            raise ValueError(f"a side of window is {side}; expected 0 or more, or None or -1 to leave it open")
        settings.setdefault(field, min(side, LONGEST_REACH))  # `causal` overrides the right side.


def _q_offset(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if isinstance(value, Tensor):
        tensors[name] = constant(value, name)
    else:
        settings[name] = max(-LONGEST_REACH, min(integer(value, name), LONGEST_REACH))


def _key_range(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    for field, bound in zip(("key_start", "key_end"), _pair(value, name), strict=True):
        if bound is not None:
            tensors[field] = constant(bound, name)


def _longest(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    """Mostly a mere hint, which `_packing` takes up only where it is needed. A tensor stays on its device till then."""
    if not isinstance(value, Tensor) and integer(value, name) < 0:
        raise ValueError(f"{name} is {value}; expected 0 or more")


def _softcap(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if (value := real(value, name)) < 0:
        raise ValueError(f"softcap is {value}; expected a positive number, or None or 0 for no cap")
    if value:
        settings[name] = value


def _sparsity(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if not isinstance(value, Sparsity):
        raise TypeError(f"sparsity is a {type(value).__name__}; expected an attnkit.sparse.Pattern")
    tensors.update(value._tensors)
    if "tile_bits" in tensors and "range_starts" in tensors:  # They say the same, and bits are quicker to read.
        del tensors["range_starts"], tensors["range_ends"]
    settings.update(block_q=value.block_q, block_k=value.block_k)
    if value.lengths is not None:
        settings["pattern_queries"], settings["pattern_keys"] = value.lengths
    if value.rule is not None:
        _spread(value.rule, MASK_MOD, tensors, settings)


def _score_mod(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    traced = value if isinstance(value, Traced) else trace_score_mod(value, tensors["q"].device)
    if traced.text != IDENTITY:
        _spread(traced, SCORE_MOD, tensors, settings)
    if internals.is_transformed() and tensors["q"].dtype is not E4M3:
        for x in traced.tensors:  # vmap does not look into the list that holds these, so q is mapped where they are.
            tensors["q"] = tensors["q"] + x.new_zeros((), dtype=tensors["q"].dtype)


def _spread(traced: Traced, fields: ModFields, tensors: Tensors, settings: Settings) -> None:
    settings[fields.text] = traced.text
    for name, own in (("mod_floats", traced.floats), ("mod_ints", traced.ints)):
        if own:
            settings[name] = (*own, *settings.get(name, ())) if fields is SCORE_MOD else (*settings.get(name, ()), *own)
    for at, x in enumerate(traced.tensors):
        tensors[fields.tensors[at]] = x


def _precision(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if value != "fp8":
        raise ValueError(f"precision is {value!r}; expected None or 'fp8'")
    settings["fp8"] = True


def _descale(value: Any, name: str, tensors: Tensors, settings: Settings) -> None:
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise TypeError(f"descale is {value!r}; expected three factors, for q, k and v")
    for field, x in zip(("q_descale", "k_descale", "v_descale"), value, strict=True):
        if isinstance(x, Tensor):
            tensors[field] = constant(x, name)
        elif x is not None:
            tensors[field] = torch.full((), real(x, name), dtype=torch.float32, device=tensors["q"].device)


READERS: dict[str, Callable[[Any, str, Tensors, Settings], None]] = {
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "mask", "alibi_slopes", "rng_state"), _constant),
    **dict.fromkeys(("bias", "sinks"), _learned),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), _longest),
    "layout": _setting(_layout),
    "scale": _setting(real),
    "dropout_p": _setting(probability),
    "deterministic": _setting(flag),
    "batch_invariant": _setting(flag),
    "out_dtype": _setting(_out_dtype),
    "causal": _causal,
    "window": _window,
    "q_offset": _q_offset,
    "key_range": _key_range,
    "softcap": _softcap,
    "score_mod": _score_mod,
    "sparsity": _sparsity,
    "precision": _precision,
    "descale": _descale,
}


def _pair(value: Any, name: str) -> Any:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} is {value!r}; expected a pair")
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries; expected a pair")
    return value


def _packing(options: Mapping[str, Any], shaped: bool, tensors: Tensors, settings: Settings) -> None:
    if (layout := settings.get("layout", "bshd")) != "thd":
        name = "cu_seqlens_q" if "cu_seqlens_q" in tensors else "cu_seqlens_k"
        raise ValueError(f"{name} is given with layout {layout!r}; expected layout 'thd'")
    if "cu_seqlens_q" not in tensors:
        raise ValueError("cu_seqlens_q is None; layout 'thd' needs it")
    tensors.setdefault("cu_seqlens_k", tensors["cu_seqlens_q"])
    if shaped or "mask" in tensors or "bias" in tensors or "block_q" in settings:
        for name in ("max_seqlen_q", "max_seqlen_k"):
            if (value := options.get(name)) is None:
                raise ValueError(
                    f"{name} is None; a packed batch needs it to shape a mask, bias, pattern or probabilities"
                )
            settings[name] = integer(value.item() if isinstance(value, Tensor) else value, name)
            _longest(settings[name], name, tensors, settings)
