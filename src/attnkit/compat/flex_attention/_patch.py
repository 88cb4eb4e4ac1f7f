"""What `patch()` puts in PyTorch's place: the drop-in where it can serve, and PyTorch's function elsewhere."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attnkit.compat import _hand_back
from attnkit.compat._hooks import swapped, when_imported
from attnkit.compat._sdpa_patch import obstacle
from attnkit.compat.flex_attention import _function
from attnkit.mods import trace_score_mod
from attnkit.mods.symbols import Unsupported

_theirs: Any = None


def in_place() -> contextlib.AbstractContextManager[None]:
    return when_imported("torch.nn.attention.flex_attention", _swap)


@contextlib.contextmanager
def _swap(module: Any) -> Iterator[None]:
    global _theirs
    if module.flex_attention is not flex_attention:
        _theirs = module.flex_attention
    with swapped(module, "flex_attention", flex_attention):
        yield


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function, with the same results in the same layout."""
    tensors, rest = (query, key, value), (block_mask, scale, enable_gqa, return_lse, kernel_options)
    reason, traced = _obstacle(tensors, block_mask), None
    if reason is None and score_mod is not None:
        try:
            traced = trace_score_mod(score_mod, query.device)
        except (Unsupported, TypeError, ValueError):
            reason = "a score_mod that attnkit cannot lower"
    if reason is None:
        return _function.flex_attention(*tensors, traced, *rest, return_aux=return_aux)  # type: ignore[arg-type]
    _hand_back.count("PyTorch", "flex_attention", reason)
    return _theirs(*tensors, score_mod, *rest, return_aux=return_aux)


def _obstacle(tensors: tuple[Tensor, ...], block_mask: Any) -> str | None:
    """What PyTorch may take and attnkit does not. Arguments that both refuse raise attnkit's error."""
    if not all(isinstance(x, Tensor) for x in tensors):
        return "symbolic tracing"
    if any(x.is_nested for x in tensors):
        return "nested tensors"
    if reason := obstacle(tensors):
        return reason
    q, k, v = tensors
    if not (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type)):
        return "mixed dtypes"
    if q.ndim != 4 or k.ndim != 4 or k.shape[0] not in (1, q.shape[0]):
        return "such shapes"
    if (counts := getattr(block_mask, "kv_num_blocks", None)) is not None:
        rows = -(-q.shape[2] // block_mask.BLOCK_SIZE[0])
        if counts.ndim != 3 or counts.shape[0] not in (1, q.shape[0]) or counts.shape[1] not in (1, q.shape[1]):
            return "a BlockMask for another batch size or other heads"
        if counts.shape[2] != rows:
            return "a BlockMask with other rows"
    return None
