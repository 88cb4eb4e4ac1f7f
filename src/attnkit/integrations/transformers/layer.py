"""What each attention layer of a transformers model calls. When decoding, the host's time here is the model's."""

from typing import Any

import torch
from torch import Tensor, nn

from attnkit import attention
from attnkit.integrations.transformers.masks import LazyMask
from attnkit.integrations.transformers.packing import attend_packed, edges_from_positions
from attnkit.integrations.transformers.ranges import Ranges


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **_: Any,  # a model passes on whatever keywords it was called with
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`: from (B, H, S, D) to (B, Sq, H, Dv).

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count only without one.
    """
    if output_attentions:
        raise ValueError("output_attentions is True, and attnkit stores no weights; use attn_implementation='eager'")
    if indices is not None or block_indices is not None:
        raise ValueError(
            f"{type(module).__name__} picks keys for each query (indices or block_indices), which attnkit does not "
            "offer; use attn_implementation='sdpa'"
        )
    batch, queries, keys = key.shape[0], query.shape[2], key.shape[2]
    if query.shape[0] == 1 and batch != 1:  # learned queries that the batch shares
        query = query.expand(batch, -1, -1, -1)

    ranges: Ranges | None = getattr(attention_mask, "attnkit_ranges", None)
    edges = None
    if ranges is not None and ranges.shape == (batch, queries, keys):
        if ranges.may_be_packed and cu_seq_lens_q is None and position_ids is not None:
            _read_positions(ranges, position_ids)
        options, edges = ranges.options.copy(), ranges.edges
    elif attention_mask is not None:
        mask = attention_mask.elements() if isinstance(attention_mask, LazyMask) else attention_mask
        options = {"bias" if mask.requires_grad else "mask": mask}
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _without_mask(causal, sliding_window, top_left=queries > 1 and cu_seq_lens_q is None)

    options["scale"] = scaling
    if dropout:
        options["dropout_p"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None or sinks is not None:
        options["sinks"] = sinks if s_aux is None else s_aux
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if deterministic:
        options["deterministic"] = True

    edges = edges if cu_seq_lens_q is None else cu_seq_lens_q.to(query.device)
    if queries == 1 and edges is None:  # both layouts of the output are then the same memory, which saves two views
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if edges is None:
        return attention(q, k, v, **options), None
    return attend_packed(q, k, v, edges, edges if cu_seq_lens_k is None else cu_seq_lens_k.to(k.device), options), None


def _read_positions(ranges: Ranges, positions: Tensor) -> None:
    """transformers looks for packed documents only if there is no cache and no padding mask. This covers the rest."""
    batch, queries, _ = ranges.shape
    if positions.dim() != 2 or positions.shape[1] != queries:  # coordinates in an image or a video
        return
    edges = edges_from_positions(positions, ranges.present, batch)
    if not torch.compiler.is_compiling():  # in a graph there are none, and a checkpointed layer may change no input
        ranges.edges, ranges.may_be_packed = edges, False


def _without_mask(causal: bool, window: int | tuple[int, int] | None, top_left: bool) -> dict[str, Any]:
    """Several queries line up with the first keys, as in `sdpa`: the later keys may be a cache's empty slots."""
    options: dict[str, Any] = {"causal": causal}
    if window is not None:
        options["window"] = (window - 1, window - 1) if isinstance(window, int) else window
    if causal and top_left:
        options["q_offset"] = 0
    return options
