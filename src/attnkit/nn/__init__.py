"""Attention with weights of its own."""

from attnkit.nn.sparse_linear import SparseLinearAttention

__all__ = ["SparseLinearAttention"]
