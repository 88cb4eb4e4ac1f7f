"""Drop-ins for the libraries that attnkit replaces: see docs/migration.md."""

from attnkit.compat._imports import install
from attnkit.compat._submodules import on_first_use

__all__ = ["install"]

__getattr__ = on_first_use(__name__)
