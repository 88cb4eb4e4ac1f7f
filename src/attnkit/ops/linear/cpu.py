"""The linear branch's two passes in PyTorch, in fp32 or wider. Autograd differentiates them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkit.ops.selection.cpu import block_total


def _features(x: Tensor, feature_map: str) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if feature_map == "softmax":
        return x.softmax(-1)
    # elu(x) + 1 would round exp(x) away where x is far below 0.
    return x.relu() if feature_map == "relu" else torch.where(x > 0, x + 1, x.clamp(max=0).exp())


def _chunked(x: Tensor, chunk: int) -> Tensor:
    chunks = block_total(x.shape[2], chunk)
    return F.pad(x, (0, 0, 0, chunks * chunk - x.shape[2])).unflatten(2, (chunks, chunk))


def summarise(k: Tensor, v: Tensor, feature_map: str, chunk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    features = _chunked(_features(k, feature_map), chunk)
    return (features.mT @ _chunked(v.to(features.dtype), chunk)).to(dtype), features.sum(3, keepdim=True)


def consult(
    q: Tensor, products: Tensor, totals: Tensor, base: Tensor, bias: Tensor, feature_map: str, chunk: int, eps: float
) -> Tensor:
    features = _chunked(_features(q, feature_map), chunk)
    normaliser = features @ totals.mT + eps
    linear = features @ products / normaliser.masked_fill(normaliser == 0, torch.inf)
    return (linear.flatten(2, 3)[:, :, : q.shape[2]] + bias + base).to(q.dtype)
