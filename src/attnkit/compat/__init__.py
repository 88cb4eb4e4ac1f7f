"""Drop-ins for the libraries that attnkit replaces: see docs/migration.md."""

import importlib
import importlib.util
from types import ModuleType

from attnkit.compat._imports import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    """Each drop-in loads on first use."""
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
