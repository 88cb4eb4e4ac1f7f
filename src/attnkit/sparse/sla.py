"""The conventions of Sparse-Linear Attention, which the module and its drop-in share."""

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS
from attnkit.ops.selection.cpu import block_total, blocks_kept


def in_compute_dtype(q: Tensor, k: Tensor, v: Tensor, use_bf16: bool) -> tuple[Tensor, Tensor, Tensor]:
    """All three in q's dtype, or in 16 bits if that is fp32. A cast between the 16-bit types would only lose."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dtype not in FLOATS:
            raise TypeError(f"{name} has dtype {x.dtype}; expected {' or '.join(map(str, FLOATS))}")
    dtype = q.dtype if q.dtype != torch.float32 else torch.bfloat16 if use_bf16 else torch.float16
    return q.to(dtype), k.to(dtype), v.to(dtype)


def share_kept(topk: float, keys: int, block_k: int) -> float:
    return blocks_kept(topk, keys, block_k) / max(block_total(keys, block_k), 1)


def checked_feature_map(name: str) -> str:
    if name not in ("softmax", "elu", "relu"):
        raise ValueError(f"feature_map is {name!r}; expected 'softmax', 'elu' or 'relu'")
    return name
