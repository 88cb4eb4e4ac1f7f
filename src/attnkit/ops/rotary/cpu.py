"""Rotary embedding in plain PyTorch."""

import torch
from torch import Tensor

from attnkit.ops.rotary.problem import Rotation


def rotate(rotation: Rotation[Tensor]) -> None:
    x, out, cos, sin, *_ = rotation
    places, pairs, wide = positions(rotation), cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    if out.data_ptr() != x.data_ptr():
        out.copy_(x)
    turned = out[:, : places.shape[1], :, : 2 * pairs]
    first, second = (turned[..., ::2], turned[..., 1::2]) if rotation.interleaved else turned.chunk(2, -1)
    a, b = first.to(wide, copy=True), second.to(wide, copy=True)
    cos, sin = (table[places, None].to(wide) for table in (cos, sin))
    sin = -sin if rotation.conjugate else sin
    first.copy_(a * cos - b * sin)
    second.copy_(a * sin + b * cos)


def positions(rotation: Rotation[Tensor]) -> Tensor:
    """(B or 1, tokens): each one's row of the tables. It raises ValueError for what the kernel would report."""
    x, edges, length = rotation.x, rotation.cu_seqlens, rotation.cos.shape[0]
    starts = x.new_full((1,), rotation.offset, dtype=torch.int64) if rotation.offsets is None else rotation.offsets
    if edges is None:
        places = starts[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        counts = edges.diff().long()
        if edges[0] != 0 or (counts < 0).any() or edges[-1] > x.shape[1]:
            raise ValueError(f"cu_seqlens is out of order; expected it to start at 0 and rise to at most {x.shape[1]}")
        places = (starts - edges[:-1]).repeat_interleave(counts)[None] + torch.arange(int(edges[-1]), device=x.device)
    if places.numel() and (places.min() < 0 or places.max() >= length):
        low, high = int(places.min()), int(places.max())
        raise ValueError(f"tokens stand at positions {low} to {high}; expected 0 to {length - 1}, as cos has")
    return places
