"""Stands in for the attention operators of FlagGems."""

import torch

from attnkit.compat.flag_gems import ops
from attnkit.compat.flag_gems.ops import flash_attention_backward, flash_attention_forward

device = "cuda" if torch.cuda.is_available() else "cpu"

__all__ = ["device", "flash_attention_backward", "flash_attention_forward", "ops"]
