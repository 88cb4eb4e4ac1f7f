"""Selectors: each estimates from q and k which keys matter, and gives a `Pattern`. docs/sparse.md compares them.

None reads the device from the host, and none has a gradient.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.functional.arguments import autocast
from attnkit.ops.attention.validate import MAX_HEAD_SIZE
from attnkit.ops.checks import FLOATS, MAX_LENGTH, flag, integer, real, require_tensors
from attnkit.ops.selection import cpu, operators
from attnkit.sparse.pattern import BLOCK_SIZES, Pattern


def topk_blocks(
    q: Tensor,
    k: Tensor,
    keep: float,
    *,
    layout: str = "bshd",
    causal: bool = False,
    block_q: int = 128,
    block_k: int = 64,
) -> Pattern:
    """Each query block keeps the key blocks whose mean has the largest product with its own, as in SLA.

    Args:
        q, k: As `attention` takes them, in the layout "bshd" or "bhsd".
        keep: A fraction: of NK key blocks, `int(keep * NK)` are kept, and at least one.
        causal: Choose among the blocks that causal attention sees. The first and the diagonal ones always stay.
        block_q, block_k: 64 or 128.
    """
    sizes = block_size(block_q, "block_q"), block_size(block_k, "block_k")
    kept = operators.best_blocks(*by_head(q, k, layout), fraction(keep, "keep"), flag(causal, "causal"), *sizes)
    return Pattern.from_block_map(kept, *sizes)


def similarity_blocks(
    q: Tensor,
    k: Tensor,
    *,
    mass: float | Tensor = 0.9,
    min_similarity: float | Tensor = 0.1,
    layout: str = "bshd",
    causal: bool = False,
    block_q: int = 128,
    block_k: int = 64,
) -> Pattern:
    """Skips only those blocks that their means describe well, and that the means give little weight, as in SpargeAttn.

    Args:
        mass: A number, or a tensor (H,). Key blocks are kept, best first, while their estimated probabilities sum to no
            more than this. The best is always kept, and with 1 all are.
        min_similarity: Likewise. A block of queries or keys is never skipped unless the mean cosine between its rows
            is above this.

    The other arguments are those of `topk_blocks`.
    """
    sizes = block_size(block_q, "block_q"), block_size(block_k, "block_k")
    q, k = by_head(q, k, layout)
    limit = per_head(mass if isinstance(mass, Tensor) else fraction(mass, "mass"), "mass", q)
    scores, unsure_q, unsure_k = score_blocks(q, k, per_head(min_similarity, "min_similarity", q), *sizes)
    if not flag(causal, "causal"):
        return Pattern.from_block_map(leading_blocks(scores, unsure_k, limit) | unsure_q | unsure_k, *sizes)
    visible, fixed = cpu.causal_blocks(scores, q.shape[-2], k.shape[-2], *sizes)
    kept = leading_blocks(scores, unsure_k | ~visible, limit) | unsure_q | unsure_k
    return Pattern.from_block_map(kept & visible | fixed, *sizes)


def vertical_slash(q: Tensor, k: Tensor, *, columns: int, diagonals: int, layout: str = "bshd") -> Pattern:
    """The keys and the distances that the last 64 queries attend to most, for every query, as in MInference.

    The pattern is for `attention(..., causal=True)`, and lists no key twice.

    Args:
        columns: How many single keys to keep for each head.
        diagonals: How many distances from query to key to keep, 0 among them. Each costs a run of 64 keys at most.
    """
    for name, count, least in (("columns", columns, 0), ("diagonals", diagonals, 1)):
        if integer(count, name) < least:
            raise ValueError(f"{name} is {count}; expected {least} or more")
    q, k = by_head(q, k, layout)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        q, k = autocast(q), autocast(k)
    return Pattern.from_lists(*operators.vertical_slash(q, k, columns, diagonals))


def score_blocks(
    q: Tensor, k: Tensor, min_similarity: Tensor | float, block_q: int, block_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The means' scaled scores (..., H, NQ, NK), and the rows and columns whose mean describes them badly."""
    (q_means, q_similarity), (k_means, k_similarity) = operators.pool(q, block_q), operators.pool(k, block_k)
    k_similarity = k_similarity.repeat_interleave(cpu.group_of(q, k), -2)
    scores = cpu.grouped_scores(q_means * q.shape[-1] ** -0.5, k_means)
    return scores, ~(q_similarity[..., None] > min_similarity), ~(k_similarity[..., None, :] > min_similarity)


def leading_blocks(scores: Tensor, unranked: Tensor, mass: Tensor | float) -> Tensor:
    """Each row's best blocks, at least one, while their softmax sums to at most `mass`."""
    ranked = scores.masked_fill(unranked, -math.inf).sort(dim=-1, descending=True, stable=True)
    running = ranked.values.softmax(-1).cumsum(-1).clamp(max=1)  # Rounding must not drop blocks from a mass of 1.
    return cpu.keep_leading(ranked.indices, (running <= mass).sum(-1, keepdim=True).clamp(min=1))


def by_head(q: Tensor, k: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """q and k as (..., H, S, D), without their gradients, if they make a call."""
    require_tensors(q=q, k=k)
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}; a selector expects 'bshd' or 'bhsd'")
    length, heads = (-3, -2) if layout == "bshd" else (-2, -3)
    for name, x in (("q", q), ("k", k)):
        if x.dtype not in FLOATS or (x.is_cuda and x.dtype == torch.float64):
            raise TypeError(f"{name} has dtype {x.dtype}; expected bfloat16, float16, float32 or, on the CPU, float64")
        if x.dim() < 3 or not 1 <= x.shape[-1] <= MAX_HEAD_SIZE or x.shape[length] > MAX_LENGTH:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected the layout {layout!r}, "
                f"with a head size from 1 to {MAX_HEAD_SIZE} and at most {MAX_LENGTH} tokens"
            )
    if k.device != q.device:
        raise ValueError(f"k is on device {k.device}; expected q's device, {q.device}")
    if k.dim() != q.dim() or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; expected the batch and head size of q, of shape {tuple(q.shape)}"
        )
    if q.shape[heads] != k.shape[heads] and (k.shape[heads] == 0 or q.shape[heads] % k.shape[heads]):
        raise ValueError(
            f"k has {k.shape[heads]} heads; expected a divisor of q's {q.shape[heads]}, in layout {layout!r}"
        )
    q, k = q.detach(), k.detach()
    return (q, k) if layout == "bhsd" else (q.transpose(-3, -2), k.transpose(-3, -2))


def per_head(value: Any, name: str, q: Tensor) -> Tensor | float:
    """A threshold that broadcasts to (H, NQ, NK)."""
    if not isinstance(value, Tensor):
        return real(value, name)
    if not value.is_floating_point():
        raise TypeError(f"{name} has dtype {value.dtype}; expected a floating-point one")
    if value.shape not in ((), (q.shape[-3],)) or value.device != q.device:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} on {value.device}; expected ({q.shape[-3]},) on {q.device}"
        )
    return value.detach()[..., None, None]


def fraction(value: Any, name: str) -> float:
    if not 0 <= (value := real(value, name)) <= 1:
        raise ValueError(f"{name} is {value}; expected a fraction, from 0 to 1")
    return value


def block_size(value: Any, name: str) -> int:
    for size in BLOCK_SIZES:
        if value == size:
            return size  # a plain int, even where torch.compile has made `value` a symbol
    raise ValueError(f"{name} is {value!r}; expected 64 or 128")
