"""FlexAttention's arguments and results, in attnkit's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnkit.compat._shared import laid_out_like
from attnkit.compat.flex_attention._block_masks import sparsity_of
from attnkit.functional.attention import attend_with_maxima, attention
from attnkit.ops.checks import require_tensors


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
    """PyTorch's function, with its `BlockMask` and `AuxRequest`. It needs no torch.compile.

    Args:
        query, key, value: (B, H, Sq, D), (B or 1, Hk, Sk, D) and (B or 1, Hk, Sk, Dv).
        kernel_options: Ignored, since they tune PyTorch's kernels.
    """
    require_tensors(query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (B, H, S, D)")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"key has {key.shape[1]} heads; expected query's {query.shape[1]}, or enable_gqa=True")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse is given with return_aux; expected one of them")
    tensors = [query, *(x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value))]
    options: dict[str, Any] = {"scale": scale, "score_mod": score_mod, "layout": "bhsd"}
    if block_mask is not None:
        options["sparsity"] = sparsity_of(block_mask, query, key.shape[2])
    if heads_inside := 0 < query.stride(1) < query.stride(2):  # As in PyTorch, the output is laid out like the query.
        tensors, options["layout"] = [x.transpose(1, 2) for x in tensors], "bshd"

    if return_aux is not None and return_aux.max_scores:
        out, lse, max_scores = attend_with_maxima(*tensors, **options)
    else:
        (out, lse), max_scores = attention(tensors[0], tensors[1], tensors[2], return_lse=True, **options), None
    out = laid_out_like(query, out.transpose(1, 2) if heads_inside else out)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # Its caller has loaded that module, which takes a while.

    return out, AuxOutput(lse if return_aux.lse else None, max_scores)
