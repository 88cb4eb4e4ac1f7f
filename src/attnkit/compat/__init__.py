"""Drop-ins for the libraries that attnkit replaces. They rename arguments and do no maths: see docs/migration.md."""

from attnkit.compat._imports import install

__all__ = ["install"]
