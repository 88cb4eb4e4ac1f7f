"""Combine attention over several sets of keys into attention over their union."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS


def merge(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    layout: str = "bshd",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `(out, lse)` of the same queries over the keys of all the parts, which must be disjoint.

    Args:
        outs: The parts' outputs, or one tensor that stacks them on its first axis. Each is (..., S, H, Dv) for
            "bshd", (..., H, S, Dv) for "bhsd" and (total, H, Dv) for "thd".
        lses: The parts' LSEs, likewise. Each is (..., H, S), or (H, total) for "thd". An infinite LSE of either sign
            marks a row that saw no key in that part: its output there is ignored, even if it is NaN.
        layout: The layout of the outputs.
        out_dtype: By default the outputs' dtype, or the one they promote to if they differ.

    The arithmetic and the LSE are fp32, or fp64 if an input is. Gradients flow to `outs` and to `lses`. A row that is
    empty in every part gives output 0, LSE -inf and zero gradients.
    """
    outs, lses = _as_parts("outs", outs), _as_parts("lses", lses)
    _check(outs, lses, layout, out_dtype)
    if out_dtype is None:
        out_dtype = outs[0].dtype
        for part in outs:
            out_dtype = torch.promote_types(out_dtype, part.dtype)
    exact = torch.float64 if any(x.dtype == torch.float64 for x in (*outs, *lses)) else torch.float32

    part_lses = torch.stack([lse.to(exact) for lse in lses])
    empty = part_lses.isinf()
    all_empty = empty.all(dim=0)
    part_lses = part_lses.masked_fill(empty, -math.inf)
    # Rows that are empty throughout get a maximum of 0 and a sum of 1, so that no NaN arises in either direction.
    row_max = part_lses.detach().amax(dim=0).masked_fill(all_empty, 0)
    weights = (part_lses - row_max).exp()
    row_sum = weights.sum(dim=0).masked_fill(all_empty, 1)
    lse = (row_max + row_sum.log()).masked_fill(all_empty, -math.inf)
    weights = weights / row_sum

    if layout != "bhsd":
        weights, empty = weights.mT, empty.mT
    out = torch.zeros_like(outs[0], dtype=exact)
    for index, part in enumerate(outs):
        out = out + part.masked_fill(empty[index, ..., None], 0) * weights[index, ..., None]
    return out.to(out_dtype), lse


def _as_parts(name: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(parts, Tensor) and parts.dim() > 0:
        parts = parts.unbind()
    if not isinstance(parts, Sequence):
        raise TypeError(f"{name} must be a list or tuple of tensors, or a stack of them, got {type(parts).__name__}")
    for index, part in enumerate(parts):
        if not isinstance(part, Tensor):
            raise TypeError(f"{name}[{index}] must be a tensor, got {type(part).__name__}")
        if part.dtype not in FLOATS:
            raise TypeError(f"{name}[{index}] must be fp16, bf16, fp32 or fp64, got {part.dtype}")
    return list(parts)


def _check(outs: list[Tensor], lses: list[Tensor], layout: str, out_dtype: torch.dtype | None) -> None:
    if layout not in ("bshd", "bhsd", "thd"):
        raise ValueError(f"layout must be 'bshd', 'bhsd' or 'thd', got {layout!r}")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be torch.float16, bfloat16, float32 or float64, got {out_dtype!r}")
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must hold as many parts, at least one, got {len(outs)} and {len(lses)}")

    shape, device = tuple(outs[0].shape), outs[0].device
    if len(shape) < 3 or (layout == "thd" and len(shape) > 3):
        expected = "3 axes" if layout == "thd" else "at least 3 axes"
        raise ValueError(f"outs[0] must have {expected} in layout {layout!r}, got shape {shape}")
    lse_shape = shape[:-1] if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    for name, parts, expected_shape in (("outs", outs, shape), ("lses", lses, lse_shape)):
        for index, part in enumerate(parts):
            if part.shape != expected_shape:
                raise ValueError(
                    f"{name}[{index}] has shape {tuple(part.shape)}, expected {expected_shape}, "
                    f"since outs[0] is {shape} in layout {layout!r}"
                )
            if part.device != device:
                raise ValueError(f"{name}[{index}] is on {part.device}, expected {device}, where outs[0] is")
