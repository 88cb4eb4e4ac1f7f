"""The patterns for what `causal`, `window` and `cu_seqlens` cannot say."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnkit.integrations.transformers.graphs import lowered, sparsity_in_graph
from attnkit.integrations.transformers.rules import Band, Rule
from attnkit.integrations.transformers.strips import pattern_by_strips
from attnkit.mods import Traced, trace_score_mod
from attnkit.problem import SIDE, Sparsity
from attnkit.runtime import internals
from attnkit.sparse import Pattern


def _trace_same_document() -> Traced:
    q_documents, k_documents = torch.zeros(2, 1, 1, dtype=torch.int64, device="cpu")

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(q_documents[b, i] == k_documents[b, j], score, -math.inf)

    return trace_score_mod(score_mod, q_documents.device)


_SAME_DOCUMENT = _trace_same_document()
"""Traced once, since torch.compile cannot follow a trace inside a checkpointed layer."""


def pattern_of(
    rule: Rule, shape: tuple[int, int, int], q_offset: int | Tensor, kv_offset: int, device: torch.device | str
) -> Sparsity | None:
    """None in a program that is being stored, and in a graph if the kernels cannot evaluate the rule."""
    batch, queries, keys = shape

    # transformers' rules count from the first token, and a pattern from the first query and the first key.
    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return rule(b, h, i + q_offset, j + kv_offset)

    blank = torch.empty(0, device=device)
    if _is_stored():
        return None
    if is_tracing(blank) or blank.is_meta:
        return sparsity_in_graph(mask_mod, shape, blank.device)
    if 0 in shape or lowered(mask_mod, blank.device) is not None:
        return Pattern.from_function(mask_mod, queries, keys, batch=batch, device=device)
    return pattern_by_strips(mask_mod, shape, blank.device)


def pattern_of_bands(
    bands: tuple[Band, ...],
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    device: torch.device | str,
) -> Pattern:
    """One span of keys for each query. No band may have a table."""
    batch, queries, keys = shape
    places = (torch.arange(queries, device=device) + q_offset).expand(batch, -1)
    starts, ends = torch.full_like(places, kv_offset), torch.full_like(places, kv_offset + keys)
    for band in bands:
        if band.chunk and band.origin is not None:
            first = places - (places - band.origin[:batch, None].to(places)) % band.chunk
            starts, ends = starts.maximum(first), ends.minimum(first + band.chunk)
            continue
        if band.high < math.inf:
            starts = starts.maximum(places - math.floor(band.high))
        if band.low > -math.inf:
            ends = ends.minimum(places - math.ceil(band.low) + 1)
    return _of_spans(starts - kv_offset, ends - kv_offset, keys)


def _of_spans(starts: Tensor, ends: Tensor, keys: int) -> Pattern:
    return Pattern.from_ranges(starts[:, None, :, None], ends[:, None, :, None], keys)


def _is_stored() -> bool:
    """A stored program must serve every length, and a pattern's lists would tie it to a number of blocks."""
    return torch.jit.is_tracing() or internals.is_exporting()


def kept_apart(options: dict[str, Any], q_documents: Tensor, k_documents: Tensor) -> dict[str, Any]:
    """The changes to `options` that keep attention within each document. The documents, (B, S), never fall in a row."""
    if _is_stored():
        same = q_documents[:, None, :, None] == k_documents[:, None, None]
        mask = options.get("mask", same)
        return {"mask": mask & same if mask.dtype == torch.bool else torch.where(same, mask, -math.inf)}
    pattern = options.get("sparsity")
    (batch, queries), keys = q_documents.shape, k_documents.shape[1]
    spans = pattern.ranges if isinstance(pattern, Pattern) else None
    if pattern is None or spans is not None:
        starts, ends = (torch.searchsorted(k_documents, q_documents, right=right) for right in (False, True))
        if spans is not None:
            starts, ends = starts.maximum(spans[0][:, 0, :, 0]), ends.minimum(spans[1][:, 0, :, 0])
        return {"sparsity": _of_spans(starts, ends, keys)}

    if is_tracing(q_documents) or not isinstance(pattern, Pattern):  # a layer in a graph cannot hand on a new pattern
        return {"score_mod": _SAME_DOCUMENT._replace(tensors=(q_documents, k_documents))}

    held = pattern.bits
    assert held is not None
    slots, bits = held

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        word = bits[slots[b, 0, i // SIDE, j // SIDE], 0, i % SIDE, j % SIDE // 32]
        return ((word >> j % 32) & 1 == 1) & (q_documents[b, i] == k_documents[b, j])

    return {"sparsity": Pattern.from_function(mask_mod, queries, keys, batch=batch, device=slots.device)}


def moved(pattern: Sparsity, device: torch.device) -> Sparsity:
    rule = pattern.rule and pattern.rule._replace(tensors=tuple(x.to(device) for x in pattern.rule.tensors))
    return replace(pattern, _tensors={name: x.to(device) for name, x in pattern._tensors.items()}, rule=rule)
