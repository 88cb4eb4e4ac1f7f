"""The same values, stored in other ways. Memory around and between the elements holds NaN."""

import torch


def _filled(x, *shape):
    return x.new_full(shape, torch.nan if x.is_floating_point() else 1)


def _padded(x, last):
    buffer = _filled(x, *(size + 2 for size in x.shape[:-1]), x.shape[-1] + last)
    return buffer[(*(slice(1, -1) for _ in x.shape[:-1]), slice(x.shape[-1]))].copy_(x)


def padded(x):
    """A slice of a buffer that is larger on every axis, with 16-byte alignment kept."""
    return _padded(x, 16)


def aligned_pitch(x):
    """Rows of any length that start 16 elements apart, or a multiple of that."""
    return _padded(x, 16 - x.shape[-1] % 16)


def odd_pitch(x):
    return _padded(x, 1)


def outer_axes_reversed(x):
    order = (*reversed(range(x.dim() - 1)), x.dim() - 1)
    return x.permute(order).contiguous().permute(order)


def last_axis_outermost(x):
    return x.movedim(-1, 0).contiguous().movedim(0, -1)


def unaligned(x):
    return _filled(x, x.numel() + 2)[1:-1].view(x.shape).copy_(x)


def every_other(x):
    return _filled(x, *x.shape, 2)[..., 1].copy_(x)


ALIGNED = [padded, outer_axes_reversed]
UNALIGNED = [odd_pitch, last_axis_outermost, unaligned, every_other]
