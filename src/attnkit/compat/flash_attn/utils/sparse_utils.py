"""The block selection and the converters of SpargeAttn and SLA, as Hygon's fork of flash-attn has them.

A block map is (B, H, NQ, NK), bool or integer. Lists are int32, of that shape, with counts (B, H, NQ).
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.compat._shared import dense
from attnkit.ops.checks import flag, real, require_tensors
from attnkit.ops.selection import cpu
from attnkit.ops.selection import operators as ops
from attnkit.sparse import selectors

__all__ = [
    "block_map_lut",
    "block_map_lut_triton",
    "block_map_to_block_offset",
    "block_map_to_block_offset_triton",
    "get_block_map",
    "get_block_map_fast",
    "get_block_map_meansim",
    "hyperparameter_check",
]

PADDING = 10_000_000


def block_map_to_block_offset(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """(block indices, counts). The indices ascend; `sparse_attn_func` takes them times 64."""
    require_tensors(block_map=block_map)
    if block_map.is_floating_point() or block_map.is_complex():
        raise TypeError(f"block_map has dtype {block_map.dtype}; expected torch.bool or an integer")
    if block_map.dim() != 4:
        raise ValueError(f"block_map has shape {tuple(block_map.shape)}; expected (B, H, NQ, NK)")
    kept = block_map.bool()
    blocks = torch.arange(kept.shape[-1], dtype=torch.int32, device=kept.device)
    return blocks.where(kept, PADDING).sort().values, kept.sum(-1, dtype=torch.int32)


block_map_to_block_offset_triton = block_map_to_block_offset


def _steps(indices: Tensor) -> Tensor:
    return indices.diff(prepend=torch.zeros_like(indices[..., :1]))


def block_map_lut(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """(the first kept block and then the gaps, counts). One more gap leads to 9,999,999, and zeros follow."""
    indices, counts = block_map_to_block_offset(block_map)
    return _steps(indices.clamp(max=PADDING - 1)), counts


def block_map_lut_triton(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """The same, padded with zeros alone."""
    indices, counts = block_map_to_block_offset(block_map)
    return _steps(indices).masked_fill(indices == PADDING, 0), counts


def hyperparameter_check(hyper: float | Tensor, H: int, device: torch.device | str) -> Tensor:
    """A value for each of H heads."""
    return _per_head(hyper, "hyper", H, device)


def _per_head(value: Any, name: str, heads: int, device: torch.device | str) -> Tensor:
    if not isinstance(value, Tensor):
        if not isinstance(value, int | float):
            raise ValueError(f"{name} is {value!r}; expected a number or a tensor")
        return torch.full((heads,), real(value, name), device=device)
    if value.shape not in ((), (heads,)):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected () or ({heads},)")
    return value.to(device).expand(heads).contiguous()


def get_block_map(
    q: Tensor, k: Tensor, topk_ratio: float, BLKQ: int = 64, BLKK: int = 64
) -> tuple[Tensor, Tensor, int]:
    """SLA's selection on (B, H, L, D): an int8 map, its n blocks in each row as int64 (B, H, NQ, n), and n."""
    return _best(*_by_head(q, k, "bhsd"), topk_ratio, BLKQ, BLKK)


def get_block_map_fast(
    q: Tensor, k: Tensor, topk_ratio: float, BLKQ: int = 128, BLKK: int = 64
) -> tuple[Tensor, Tensor, int]:
    """The same on (B, L, H, D)."""
    return _best(*_by_head(q, k, "bshd"), topk_ratio, BLKQ, BLKK)


def _by_head(q: Tensor, k: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    return selectors.by_head(q, k, **dense(q, layout))


def _best(q: Tensor, k: Tensor, ratio: float, block_q: int, block_k: int) -> tuple[Tensor, Tensor, int]:
    ratio = selectors.fraction(ratio, "topk_ratio")
    block_q, block_k = selectors.block_size(block_q, "BLKQ"), selectors.block_size(block_k, "BLKK")
    kept, count = ops.best_blocks(q, k, ratio, False, block_q, block_k), cpu.blocks_kept(ratio, k.shape[2], block_k)
    return kept.to(torch.int8), block_map_to_block_offset(kept)[0][..., :count].long(), count


def get_block_map_meansim(
    q: Tensor,
    k: Tensor,
    is_causal: bool = False,
    BLKQ: int = 128,
    BLKK: int = 64,
    simthreshd1: float | Tensor = 0.1,
    cdfthreshd: float | Tensor | None = 0.9,
    topk: float | Tensor | None = None,
    is_sparse: bool = True,
    return_lut: bool = False,
    return_block_offset: bool = False,
    attention_sink: bool = False,
) -> Any:
    """SpargeAttn's selection on (B, H, L, D): a bool map, or its conversion. `is_sparse` does nothing, as upstream."""
    if (cdfthreshd is None) == (topk is None):
        raise ValueError("cdfthreshd and topk are both given or both None; expected one, so topk needs cdfthreshd=None")
    if return_lut and return_block_offset:
        raise ValueError("return_lut and return_block_offset are both True; expected one at most")
    block_q, block_k = selectors.block_size(BLKQ, "BLKQ"), selectors.block_size(BLKK, "BLKK")
    q, k = _by_head(q, k, "bhsd")

    def threshold(value: Any, name: str) -> Tensor:
        return _per_head(value, name, q.shape[1], q.device)[:, None, None]

    scores, unsure_q, unsure_k = selectors.score_blocks(q, k, threshold(simthreshd1, "simthreshd1"), block_q, block_k)
    rows, columns = (torch.arange(1, size + 1, device=q.device) for size in scores.shape[2:])
    # Upstream never skips a short last block.
    unsure_q, unsure_k = unsure_q | (rows[:, None] * block_q > q.shape[2]), unsure_k | (columns * block_k > k.shape[2])
    hidden = ((columns - 1) * block_k >= rows[:, None] * block_q) & flag(is_causal, "is_causal")
    if topk is None:
        kept = selectors.leading_blocks(scores, unsure_k | hidden, threshold(cdfthreshd, "cdfthreshd"))
    else:
        order = scores.masked_fill(unsure_k | hidden, -math.inf).argsort(dim=-1, descending=True, stable=True)
        kept = cpu.keep_leading(order, (threshold(topk, "topk") * scores.shape[-1]).long().clamp(min=1))
    kept = (kept | unsure_q | unsure_k) & ~hidden
    if attention_sink:
        kept[..., :1] = True
    return (
        block_map_lut_triton(kept) if return_lut else block_map_to_block_offset(kept) if return_block_offset else kept
    )
