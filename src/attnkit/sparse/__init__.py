"""Sparse attention: patterns, and the selectors that make them."""

from attnkit.sparse.pattern import Pattern
from attnkit.sparse.selectors import similarity_blocks, topk_blocks, vertical_slash

__all__ = ["Pattern", "similarity_blocks", "topk_blocks", "vertical_slash"]
