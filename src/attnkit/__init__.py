"""Fused attention kernels for PyTorch."""

from attnkit.dispatch import use_backend
from attnkit.functional.attention import attention, attention_backward, attention_probs, explain
from attnkit.functional.merge import merge
from attnkit.functional.softmax import softmax_dropout
from attnkit.functional.triangle import triangle_attention

__version__ = "0.1.0"

__all__ = [
    "attention",
    "attention_backward",
    "attention_probs",
    "explain",
    "merge",
    "softmax_dropout",
    "triangle_attention",
    "use_backend",
]
