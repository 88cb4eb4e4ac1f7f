"""Triangle attention, as the Evoformer and Pairformer use it."""

import torch
from torch import Tensor

from attnkit.functional.arguments import parse
from attnkit.ops.attention import operators
from attnkit.ops.checks import require_tensors


def triangle_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None, *, scale: float | None = None
) -> Tensor:
    """Attention along each of N rows that share one pair bias. Nothing of size N * S * S is ever held.

    Args:
        q, k, v: (B, N, H, S, D). B is optional, here and below.
        bias: (B, 1, H, S, S), with a gradient.
        mask: (B, N, 1, 1, S). True, or any number but 0, keeps. A hidden score is replaced by -1e9, so a wholly hidden
            row gives the mean of v and adds nothing to the gradients of q, k and the bias.
        scale: D ** -0.5 by default.
    """
    require_tensors(bias=bias)
    tensors, settings = parse(q, k, v, {"layout": "bhsd", "scale": scale, "mask": mask, "bias": bias})
    if q.ndim < 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected (B, N, H, S, D) or (N, H, S, D)")
    if mask is not None:
        tensors["mask"], settings["fill_masked"] = mask.to(torch.bool), True
    return operators.forward(tensors, settings, only_first=True)[0]
