"""Stands in for `flash_attn.layers`."""

from attnkit.compat._submodules import on_first_use

__getattr__ = on_first_use(__name__)
