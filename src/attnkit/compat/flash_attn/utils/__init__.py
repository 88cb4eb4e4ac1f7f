"""Stands in for `flash_attn.utils`."""

from attnkit.compat.flash_attn.utils import sparse_utils as sparse_utils
