"""Stands in for the `flash_attn` package."""

from attnkit.compat._submodules import on_first_use
from attnkit.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    sparse_attn_func,
    sparse_attn_varlen_func,
    sparse_attn_with_sla,
)

__version__ = "2.8.3"
"""The release whose interface this follows. Callers compare it to learn which arguments they may pass."""

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "sparse_attn_func",
    "sparse_attn_varlen_func",
    "sparse_attn_with_sla",
]

__getattr__ = on_first_use(__name__)
