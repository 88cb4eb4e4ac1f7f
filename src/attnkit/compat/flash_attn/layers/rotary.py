"""Rotary position embedding for queries, keys and their packed forms."""

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import split_qkv
from attnkit.compat.flash_attn.ops.triton.rotary import apply_rotary, overwrite
from attnkit.ops.checks import require_tensors

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k inside qkv, which is (B, S, 3, H, D), or (B, S, H + 2 * Hk, D) with `num_heads_q`."""
    q, k, _ = split_qkv(qkv, num_heads_q)
    heads, key_heads = q.shape[2], k.shape[2]
    if cos_k is None and sin_k is None:
        return _rotate_heads(qkv, [(heads + key_heads, cos, sin)], interleaved, seqlen_offsets)
    for_k = (key_heads, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    return _rotate_heads(qkv, [(heads, cos, sin), for_k], interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k inside kv, which is (B, S, 2, H, D)."""
    require_tensors(kv=kv)
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; expected (B, S, 2, H, D)")
    return _rotate_heads(kv, [(kv.shape[3], cos, sin)], interleaved, seqlen_offsets)


def _rotate_heads(
    packed: Tensor, runs: list[tuple[int, Tensor, Tensor]], interleaved: bool, offsets: int | Tensor
) -> Tensor:
    """Rotates the first heads of `packed`, in runs that each have their count and their tables."""
    tracked = packed.requires_grad and torch.is_grad_enabled()
    in_place = not tracked and (packed.dim() == 4 or packed.stride(2) == packed.shape[3] * packed.stride(3))
    counts = [count for count, _, _ in runs]
    heads = packed.flatten(2, -2)
    *parts, rest = heads.split([*counts, heads.shape[2] - sum(counts)], 2)
    parts = [
        apply_rotary(x, cos, sin, offsets, interleaved=interleaved, inplace=in_place)
        for x, (_, cos, sin) in zip(parts, runs, strict=True)
    ]
    return packed if in_place else overwrite(packed, torch.cat([*parts, rest], 2).view(packed.shape))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) of channels becomes (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The unfused form, in x's own precision. The tables are (S, pairs) or (B, S, pairs), and have gradients."""
    turned, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2)[..., None, :] for t in (cos, sin))
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], -1)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` channels, and rotates in place. `scale_base` adds xPos's decay.

    Subclasses in other libraries use the private names, so they are upstream's.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates a packed qkv; or, with `kv`, takes the first argument as q and returns both.

        Offsets in a tensor are not read, so `max_seqlen` must then say how long the tables have to be.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor and max_seqlen is None; expected it, to size the tables")
        for_q = (self._cos_cached, self._sin_cached)
        for_k: tuple[Any, Any] = (None, None) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        cos, sin = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            if torch.compiler.is_compiling() or not (self.training and kept.is_inference()):
                return
        self._seq_len_cached = seqlen
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        # A model that was cast to half precision has rounded the buffer, and the angles need every digit.
        angles = positions * (self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device))
        tables, decay = (angles.cos(), angles.sin()), torch.ones((), device=device)
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device, torch.float32) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((table / decay).to(dtype) for table in tables)
        self._cos_cached, self._sin_cached = ((table * decay).to(dtype) for table in tables)
