"""Rotary embedding in plain PyTorch."""

import torch
from torch import Tensor


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: Tensor | int, edges: Tensor | None, interleaved: bool, conjugate: bool
) -> Tensor:
    """A rotated copy of x. Rows of a packed batch that lie past its last sequence stay as they are."""
    out = x.clone(memory_format=torch.contiguous_format)
    places = positions(x, offsets, edges, cos.shape[0])
    rows, pairs, wide = (
        out if edges is None else out[: len(places)],
        cos.shape[1],
        torch.promote_types(x.dtype, torch.float32),
    )
    turned = rows[..., : 2 * pairs]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    a, b = first.to(wide, copy=True), second.to(wide, copy=True)
    cos, sin = (table[places].unsqueeze(-2).to(wide) for table in (cos, -sin if conjugate else sin))
    first.copy_(a * cos - b * sin)
    second.copy_(a * sin + b * cos)
    return out


def positions(x: Tensor, offsets: Tensor | int, edges: Tensor | None, length: int) -> Tensor:
    """Each token's row of the tables. It reads the device, and raises ValueError for what the kernel would report."""
    if edges is None:
        places = torch.arange(x.shape[1], device=x.device) + torch.as_tensor(offsets, device=x.device).view(-1, 1)
    else:
        counts = edges.diff().long()
        if edges[0] != 0 or (counts < 0).any() or edges[-1] > len(x):
            raise ValueError(f"cu_seqlens is {edges.tolist()}; expected it to rise from 0 to at most {len(x)}")
        places = (offsets - edges[:-1]).repeat_interleave(counts)
        places = places + torch.arange(len(places), device=x.device)
    if places.numel() and (places.min() < 0 or places.max() >= length):
        low, high = int(places.min()), int(places.max())
        raise ValueError(f"the tokens stand at {low} to {high}, but the rotary tables have {length} positions")
    return places
