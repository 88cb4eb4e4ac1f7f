"""What each attention layer of a transformers model calls. When decoding, the host's time here is the model's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from attnkit import attention
from attnkit.integrations.transformers import families, positions
from attnkit.integrations.transformers.masks import LazyMask
from attnkit.integrations.transformers.packing import attend_packed, documents_of, documents_within
from attnkit.integrations.transformers.patterns import kept_apart
from attnkit.integrations.transformers.ranges import Ranges
from attnkit.integrations.transformers.weights import attend_with_weights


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
) -> tuple[Tensor, Tensor | None]:
    """The function for `AttentionInterface`: from (B, H, S, D) to (B, Sq, H, Dv).

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count only without one.
    """
    if indices is not None or block_indices is not None:
        if indices is None or block_indices is not None or attention_mask is None or cu_seq_lens_q is not None:
            raise ValueError(
                f"{type(module).__name__} picks keys for each query, which attnkit takes only as indices, with a mask "
                "and without cu_seq_lens_q; use attn_implementation='sdpa'"
            )
        attention_mask = _only_picked(attention_mask, indices, key.shape[2])
    batch, queries, keys = key.shape[0], query.shape[2], key.shape[2]
    if query.shape[0] == 1 and batch != 1:  # learned queries that the batch shares
        query = query.expand(batch, -1, -1, -1)

    ranges: Ranges | None = getattr(attention_mask, "attnkit_ranges", None)
    hint = position_ids if queries == keys and queries > 1 and cu_seq_lens_q is None else None
    edges = None
    if ranges is not None and ranges.shape == (batch, queries, keys):
        options, edges = ranges.options.copy(), ranges.edges
        if hint is not None and ranges.may_be_packed and positions.number_tokens(hint, batch, queries):
            edges = _read_positions(ranges, hint, module, options)
    elif attention_mask is not None:
        mask = attention_mask.elements() if isinstance(attention_mask, LazyMask) else attention_mask
        options = {"bias" if mask.requires_grad else "mask": mask}
    else:
        causal = families.is_causal(module) if is_causal is None else is_causal
        options = _without_mask(causal, sliding_window, top_left=1 < queries != keys and cu_seq_lens_q is None)
        if hint is not None and positions.number_tokens(hint, batch, queries):
            if not families.is_cross_attention(module, causal):
                edges = positions.remembered_edges_in(hint, batch, module)

    options["scale"] = scaling
    if dropout:
        options["dropout_p"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        sinks = s_aux
    if sinks is not None and sinks.dim() == 1:
        options["sinks"], sinks = sinks, None
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if deterministic:
        options["deterministic"] = True

    weights = output_attentions or families.weights_are_wanted()
    plain = not weights and sinks is None
    if queries == 1 and plain and cu_seq_lens_q is None:
        # Both layouts of the output are the same memory here, which saves two views.
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    k_edges, sources = edges, (edges, cu_seq_lens_q, cu_seq_lens_k)
    if cu_seq_lens_q is not None:
        if "q_offset" in options:
            raise ValueError("cu_seq_lens_q is given with a static cache; expected packed documents with no cache")
        if ranges is not None and ranges.chunked and edges is not None:
            edges = k_edges = torch.cat((edges, cu_seq_lens_q.to(edges))).sort().values
        else:
            edges = cu_seq_lens_q.to(q.device)
            k_edges = edges if cu_seq_lens_k is None else cu_seq_lens_k.to(k.device)
    if edges is not None and k_edges is not None:
        # Whatever is indexed by row needs whole rows.
        if plain and "mask" not in options and "bias" not in options and "sparsity" not in options:
            return attend_packed(q, k, v, edges, k_edges, options), None
        part = functools.partial(_part, options, edges, k_edges, (batch, queries, keys))
        if ranges is not None and ranges.shape == (batch, queries, keys):
            options.update(ranges.parted.get([x for x in sources if x is not None], module, part))
        else:
            options.update(part())
    if sinks is not None:
        return _attend_with_row_sinks(q, k, v, sinks, options, weights)
    return attend_with_weights(q, k, v, options) if weights else (attention(q, k, v, **options), None)


def _only_picked(mask: Tensor, indices: Tensor, keys: int) -> Tensor:
    """The mask by which a model chose its `indices`, (B, Sq, K), with the other keys hidden too.

    These models give each head keys of its own, so `Pattern.from_indices` would fill one row of each tile.
    """
    mask = mask.elements() if isinstance(mask, LazyMask) else mask
    picked = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
    picked = picked.scatter_(-1, indices.long().where(indices >= 0, keys), True)[:, None, :, :keys]
    return mask & picked if mask.dtype == torch.bool else mask.where(picked, -torch.inf)


def _attend_with_row_sinks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, options: dict[str, Any], weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Each query has its own sink, (B, H, Sq, 1), and the keys keep the share that it leaves."""
    out, lse = attention(q, k, v, return_lse=True, **options)
    share = (lse[..., None] - sinks).sigmoid().to(out.dtype)
    if not weights:
        return out * share.transpose(1, 2), None
    out, probabilities = attend_with_weights(q, k, v, options)
    return out * share.transpose(1, 2), probabilities * share


def _part(options: dict[str, Any], q_edges: Tensor, k_edges: Tensor, shape: tuple[int, int, int]) -> dict[str, Any]:
    batch, queries, keys = shape
    return kept_apart(options, documents_within(q_edges, batch, queries), documents_within(k_edges, batch, keys))


def _read_positions(ranges: Ranges, position_ids: Tensor, module: nn.Module, options: dict[str, Any]) -> Tensor | None:
    """The documents' edges, for a mask that was made without them: ahead of the forward pass, or in a graph.

    A graph cannot count edges. There it parts the documents in `options`, if those have a pattern or a dense mask.
    """
    batch, queries, _ = ranges.shape
    by_row = "sparsity" in options or ("mask" in options and options["mask"].shape[2] == queries)
    if families.is_cross_attention(module, by_row or "causal" in options):
        return None
    if by_row and is_tracing(position_ids):
        documents = documents_of(positions.breaks_in(position_ids, ranges.present, batch))
        options.update(kept_apart(options, documents, documents))
        return None
    return ranges.edges_read.get(
        [position_ids], module, lambda: positions.edges_in(position_ids, ranges.present, batch)
    )


def _without_mask(causal: bool, window: int | tuple[int, int] | None, top_left: bool) -> dict[str, Any]:
    """Several queries line up with the first keys, as in `sdpa`: the later keys may be a cache's empty slots."""
    options: dict[str, Any] = {"causal": causal}
    if window is not None:
        options["window"] = (window - 1, window - 1) if isinstance(window, int) else window
    if causal and top_left:
        options["q_offset"] = 0
    return options
