"""Fused attention kernels for PyTorch."""

import importlib
from types import ModuleType

from attnkit import sparse
from attnkit.backends.dispatch import use_backend
from attnkit.functional.attention import attention, attention_backward, attention_probs, explain
from attnkit.functional.kvcache import attention_with_kvcache
from attnkit.functional.merge import merge
from attnkit.functional.softmax import softmax_dropout
from attnkit.functional.triangle import triangle_attention
from attnkit.ops.linear import operators as _linear  # noqa: F401, so that an exported program finds them

__version__ = "0.1.0"

__all__ = [
    "attention",
    "attention_backward",
    "attention_probs",
    "attention_with_kvcache",
    "explain",
    "merge",
    "softmax_dropout",
    "sparse",
    "triangle_attention",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    """These load on first use, as some are slow to import."""
    if name in ("compat", "integrations", "nn", "parallel", "reference"):
        return importlib.import_module(f"attnkit.{name}")
    raise AttributeError(f"module 'attnkit' has no attribute {name!r}")
