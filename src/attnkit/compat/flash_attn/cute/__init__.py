"""Stands in for FlashAttention-4."""

from attnkit.compat.flash_attn.cute.interface import TensorwiseScales, flash_attn_func, flash_attn_varlen_func

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
