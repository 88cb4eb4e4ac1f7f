"""Turns transformers' description of a mask into `attention`'s options, once for all the layers of a forward pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as rules
from transformers.utils.import_utils import is_tracing

from attnkit.integrations.transformers.packing import edges_of

Rule = Callable[..., Tensor]
"""Says whether (batch, head, query, key) is visible."""

# All the closures that one factory returns share their code, which therefore tells what made a rule.
_ALL_OF = rules.and_masks().__code__
_WINDOW_BEHIND = rules.sliding_window_overlay(1).__code__
_WINDOW_AROUND = rules.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = rules.packed_sequence_mask_function(None).__code__


@dataclass
class Ranges:
    shape: tuple[int, int, int]
    """(B, Sq, Sk) of the mask that these stand for."""
    options: dict[str, Any]
    present: Tensor | None = None
    """(B, Sk): False at padding."""
    edges: Tensor | None = None
    """Where packed documents start and end, with the batch's rows laid end to end."""
    may_be_packed: bool = False
    """Nobody has looked at the position ids yet. Only the layers get them."""

    def to(self, device: torch.device) -> "Ranges":
        moved = tree_map_only(Tensor, lambda x: x.to(device), (self.options, self.present, self.edges))
        return replace(self, options=moved[0], present=moved[1], edges=moved[2])


def describe(
    rule: Rule, shape: tuple[int, int, int], q_offset: int | Tensor, kv_offset: int, padding: Tensor | None
) -> Ranges | None:
    """None if the rule needs a dense mask. The offsets count tokens before the first query and the first key."""
    batch, queries, keys = shape
    found = _terms(rule)
    if found is None:
        return None
    options, documents = found
    # The difference is a new tensor, which matters: a static cache advances its own in place before attention runs.
    offset = q_offset - kv_offset
    if options and (isinstance(offset, Tensor) or offset != keys - queries):
        options["q_offset"] = offset
    ranges = Ranges(shape, options)
    if padding is not None:
        _add_padding(ranges, padding[:, kv_offset : kv_offset + keys].expand(batch, -1))
    if documents is not None:
        ranges.edges = edges_of(documents.diff() != 0)
    else:
        ranges.may_be_packed = "causal" in options and "q_offset" not in options and queries == keys and queries > 1
    return ranges


def _terms(rule: Rule) -> tuple[dict[str, Any], Tensor | None] | None:
    """The options that say the same as `rule`, and each token's document if it packs several."""
    options: dict[str, Any] = {}
    documents, pending = None, [rule]
    while pending:
        term = pending.pop()
        if term is rules.causal_mask_function:
            options["causal"] = True
        elif term is rules.bidirectional_mask_function:
            continue
        elif torch.compiler.is_compiling() or not inspect.isfunction(term):  # the compiler cannot open a closure
            return None
        elif term.__code__ is _ALL_OF:
            pending += _captured(term)
        elif term.__code__ is _WINDOW_BEHIND and "window" not in options and _captured(term) > 0:
            options["window"] = (_captured(term) - 1, None)  # this size counts the query itself
        elif term.__code__ is _WINDOW_AROUND and "window" not in options and _captured(term) >= 0:
            options["window"] = (_captured(term), _captured(term))
        elif term.__code__ is _SAME_DOCUMENT and documents is None and not is_tracing(_captured(term)):
            documents = _captured(term)
        else:
            return None
    return options, documents


def _captured(closure: Any) -> Any:
    (cell,) = closure.__closure__
    return cell.cell_contents


def _add_padding(ranges: Ranges, present: Tensor) -> None:
    """`present` stops short of the keys if a static cache has slots to spare."""
    keys, covered = ranges.shape[2], present.shape[1]
    readable = not is_tracing(present)
    if readable and covered == keys and present.all():
        return
    present = present.bool()
    ranges.present = present if covered == keys else torch.nn.functional.pad(present, (0, keys - covered))
    so_far = ranges.present.cumsum(1)
    count = so_far[:, -1]
    start = (so_far == 0).sum(1)
    end = torch.maximum((so_far < count[:, None]).sum(1) + 1, start)
    ranges.options["key_range"] = (start, end)
    if not (readable and torch.equal(end - start, count)):  # there are holes, or there may be
        ranges.options["mask"] = ranges.present[:, None, None]
