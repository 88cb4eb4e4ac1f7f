"""Rounding to e4m3, with the scales that `side_kernels/quantise.py` describes."""

import torch
from torch import Tensor

from attnkit.problem import E4M3

LARGEST = torch.finfo(E4M3).max


def to_e4m3(x: Tensor) -> Tensor:
    """Finite numbers saturate. e4m3 has no infinity, so that is NaN."""
    return (x.clamp(-LARGEST, LARGEST) + x * 0).to(E4M3)


def rounded(q: Tensor, k: Tensor, v: Tensor, keys: slice, centred: bool) -> tuple[Tensor, ...]:
    """The values that stand in for (..., heads, rows, columns) tensors, of whose keys only `keys` exist.

    The fourth result is what centring k has taken from each row of q . k.
    """
    if keys.start >= keys.stop:
        return q, k, v, torch.zeros_like(q[..., :1])
    centre = k[..., keys, :].nan_to_num(0, 0, 0).mean(-2, keepdim=True) * centred
    k, lost = k - centre, q @ centre.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT
    return _round(q, q, (-1,)), _round(k, k[..., keys, :], (-2, -1)), _round(v, v[..., keys, :], (-2,)), lost


def _round(x: Tensor, counted: Tensor, axes: tuple[int, ...]) -> Tensor:
    scale = (counted.nan_to_num(0, 0, 0).abs().amax(axes, keepdim=True) / LARGEST).clamp_min(2**-100)
    return to_e4m3(x / scale).to(x.dtype) * scale
