"""Moves tokens between a padded batch (B, S, ...) and a packed one (total, ...). All of it is differentiable."""

import torch
from torch import Tensor

from attnkit.ops.checks import require_tensors

try:
    from einops import rearrange  # type: ignore[import-not-found,unused-ignore]
except ImportError:  # flash-attn brings einops along, and attnkit does not
    from functorch.einops import rearrange  # type: ignore[import-untyped,unused-ignore]

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and the input for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    if indices.shape != values.shape[:1]:
        raise ValueError(f"indices has shape {tuple(indices.shape)}; expected one for each of {len(values)} rows")
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """(tokens, their indices in the flat B * S axis, cu_seqlens, the longest length, seqused).

    A token is packed if it is nonzero in either (B, S) mask. `seqused` counts `attention_mask` alone.
    """
    _check_mask(hidden_states, attention_mask, "attention_mask")
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask(hidden_states, unused_mask, "unused_mask")
        kept = used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each row of the mask lists its sequences' lengths, then zeros."""
    lengths = attention_mask_in_length
    _check_mask(hidden_states, lengths, "attention_mask_in_length")
    filled, room = lengths.sum(1, keepdim=True), lengths.shape[1]
    if (lengths < 0).any() or (filled > room).any():
        raise ValueError(f"attention_mask_in_length has a negative length, or a row that adds up to over {room} tokens")
    return _pack(hidden_states, torch.arange(room, device=lengths.device) < filled, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _check_mask(hidden_states: Tensor, mask: Tensor, name: str) -> None:
    require_tensors(hidden_states=hidden_states, **{name: mask})
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}; "
            f"expected (B, S) of hidden_states, which has shape {tuple(hidden_states.shape)}"
        )
