"""Turns transformers' description of a mask into `attention`'s options, once for all the layers of a forward pass."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils.import_utils import is_tracing

from attnkit.integrations.transformers import patterns
from attnkit.integrations.transformers.memo import Memo
from attnkit.integrations.transformers.packing import edges_of
from attnkit.integrations.transformers.rules import Band, Rule, bands_of


@dataclass
class Ranges:
    shape: tuple[int, int, int]
    """(B, Sq, Sk) of the mask that these stand for."""
    options: dict[str, Any]
    present: Tensor | None = None
    """(B, Sk): False at padding."""
    edges: Tensor | None = None
    """Where packed documents start and end, with the batch's rows laid end to end."""
    chunked: bool = False
    """The edges also cut each document into chunks."""
    may_be_packed: bool = False
    """Nobody has looked at the position ids yet, so the first layer that gets them does."""
    edges_read: Memo = field(default_factory=lambda: Memo())
    """What that layer found."""
    parted: Memo = field(default_factory=lambda: Memo())
    """The options that part documents, where they cannot run as a packed batch."""

    def to(self, device: torch.device) -> "Ranges":
        options, present, edges = tree_map_only(
            Tensor, lambda x: x.to(device), (self.options, self.present, self.edges)
        )
        if "sparsity" in options:
            options["sparsity"] = patterns.moved(options["sparsity"], device)
        return replace(self, options=options, present=present, edges=edges, edges_read=Memo(), parted=Memo())


def describe(
    rule: Rule,
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    present: Tensor | None,
    device: torch.device | str,
) -> Ranges | None:
    """None if the kernels are to read the rule's elements: for a single query, or where a graph can make no pattern.

    The offsets count tokens before the first query and the first key.
    """
    _, queries, keys = shape
    # The difference is a new tensor, which matters: a static cache advances its own in place before attention runs.
    offset = q_offset - kv_offset
    ranges = Ranges(shape, {}, present)
    if rule is causal_mask_function:
        ranges.options["causal"] = True
    elif rule is not bidirectional_mask_function:
        bands = None if torch.compiler.is_compiling() else bands_of(rule)  # the compiler does not follow symbols
        if bands is None or not _add_bands(ranges, bands, q_offset, kv_offset):
            if queries == 1:
                return None
            if bands is not None and all(band.table is None for band in bands):
                ranges.options = {"sparsity": patterns.pattern_of_bands(bands, shape, q_offset, kv_offset, device)}
            elif (pattern := patterns.pattern_of(rule, shape, q_offset, kv_offset, device)) is not None:
                ranges.options = {"sparsity": pattern}
            else:
                return None
    if ranges.options and ranges.edges is None and (isinstance(offset, Tensor) or offset != keys - queries):
        ranges.options["q_offset"] = offset
    if present is not None:
        _add_padding(ranges, present)
    return ranges


def present_keys(padding: Tensor | None, batch: int, keys: int, kv_offset: int) -> Tensor | None:
    """(B, Sk), or None if no key is padding. `padding` stops short of the keys if a static cache has slots to spare."""
    if padding is None:
        return None
    present = padding[:, kv_offset : kv_offset + keys].expand(batch, -1).bool()
    if present.shape[1] != keys:
        return torch.nn.functional.pad(present, (0, keys - present.shape[1]))
    return None if not is_tracing(present) and present.all() else present


def _is_grouping(band: Band) -> bool:
    """Whether the band keeps the tokens of one document, or of one chunk."""
    return band.low == band.high == 0 and (band.table is not None or band.chunk is not None)


def _add_bands(ranges: Ranges, bands: tuple[Band, ...], q_offset: int | Tensor, kv_offset: int) -> bool:
    """False unless they come to a window, within packed documents or not."""
    if not _add_window(ranges, [band for band in bands if not _is_grouping(band)]):
        return False
    if all(band.table is None and not band.chunk for band in bands):
        return True
    _, queries, keys = ranges.shape
    if queries != keys or kv_offset or is_tracing(ranges.present) or q_offset:
        return False
    return _add_documents(ranges, bands)


def _add_window(ranges: Ranges, bands: list[Band]) -> bool:
    """False if the query itself lies outside the bands, which a window cannot say."""
    behind = min((band.high for band in bands), default=math.inf)
    ahead = -max((band.low for band in bands), default=-math.inf)
    if behind < 0 or ahead < 0:
        return False
    if ahead == 0:
        ranges.options["causal"], ahead = True, math.inf
    if min(behind, ahead) < math.inf:
        ranges.options["window"] = tuple(None if side == math.inf else math.floor(side) for side in (behind, ahead))
    return True


def _add_documents(ranges: Ranges, bands: tuple[Band, ...]) -> bool:
    """False unless there are documents, each in one piece, within which all the other places rise by one."""
    batch, length, _ = ranges.shape
    if any(x is not None and (x.shape != (batch, length) or is_tracing(x)) for x in (band.table for band in bands)):
        return False
    steps = [(band, band.table.long().diff()) for band in bands if band.table is not None]
    documents = [step for band, step in steps if _is_grouping(band) and not band.chunk]
    if not documents:
        return False
    breaks = torch.stack(documents).any(0)
    sound = [step >= 0 if _is_grouping(band) and not band.chunk else (step == 1) | breaks for band, step in steps]
    if not torch.stack(sound).all():
        return False
    for band in bands:
        if band.chunk:
            places = _places(breaks, ranges.present) if band.table is None else band.table
            breaks, ranges.chunked = breaks | (places // band.chunk).diff().bool(), True
    ranges.edges = edges_of(breaks)
    return True


def _places(breaks: Tensor, present: Tensor | None) -> Tensor:
    """How many tokens of its own document come before each token."""
    starts = torch.nn.functional.pad(breaks, (1, 0))
    counted = torch.ones_like(starts) if present is None else present
    before = counted.cumsum(1) - counted.long()
    return before - (before * starts).cummax(1).values


def _add_padding(ranges: Ranges, present: Tensor) -> None:
    so_far = present.cumsum(1)
    count = so_far[:, -1]
    start = (so_far == 0).sum(1)
    end = torch.maximum((so_far < count[:, None]).sum(1) + 1, start)
    ranges.options["key_range"] = (start, end)
    if is_tracing(present) or not torch.equal(end - start, count):  # there are holes, or there may be
        ranges.options["mask"] = present[:, None, None]
