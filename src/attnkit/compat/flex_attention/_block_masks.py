"""From PyTorch's `BlockMask` to a pattern. Its full blocks are kept, and its `mask_mod` decides in the partial ones.

In eager code the rule becomes bits, once. A compiled program or a CUDA graph runs no Python that could notice a change
in what the rule captures, so there the kernels evaluate the rule itself.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkit.mods import Traced, guards, trace_mask_mod
from attnkit.mods.graph import BATCH, HEAD, reads
from attnkit.mods.symbols import Unsupported
from attnkit.ops.patterns.operators import list_slots
from attnkit.problem import EMPTY, FULL, MASK_MOD, MIXED, SIDE, Sparsity
from attnkit.runtime import internals
from attnkit.sparse import Pattern, rules

WHOLE = 2**30
"""The block size of PyTorch's mask for any lengths."""


class Converted(NamedTuple):
    key: Any
    tensors: list[Tensor]
    """Held, so that the identities in the key stay theirs."""
    pattern: Pattern


_converted: "weakref.WeakKeyDictionary[Any, Converted]" = weakref.WeakKeyDictionary()


def sparsity_of(mask: Any, query: Tensor, keys: int) -> Sparsity:
    _check(mask, query, keys)
    try:
        rule: Traced | None = trace_mask_mod(mask.mask_mod, query.device)
    except Unsupported:  # PyTorch can still evaluate it.
        rule = None
    if not (torch.compiler.is_compiling() or internals.is_watched() or (query.is_cuda and internals.is_capturing())):
        state = (rule._replace(tensors=()), list(rule.tensors)) if rule else guards.state_of(mask.mask_mod)
        tensors = [*(state[1] if state else ()), *(x for x in _lists(mask) if x is not None)]
        if state and not any(x.is_inference() for x in state[1]):
            call = (mask.BLOCK_SIZE, query.shape[:3], keys, torch.is_inference_mode_enabled())
            key = (state[0], call, [_stamp(x) for x in tensors])
            known = _converted.get(mask)
            if known is None or known.key != key:
                known = _converted[mask] = Converted(key, tensors, _with_bits(mask, rule, query, keys))
            return known.pattern
    if rule is None or len(rule.tensors) > len(MASK_MOD.tensors):
        return _with_bits(mask, rule, query, keys)
    return _with_rule(mask, rule, query, keys)


def _stamp(x: Tensor) -> tuple[Any, ...]:
    """A tensor made under `inference_mode` does not count its changes. A mask's own lists are taken to have none."""
    return id(x), x.data_ptr(), x.is_inference() or internals.version_of(x)


def _lists(mask: Any) -> tuple[Any, ...]:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def _check(mask: Any, query: Tensor, keys: int) -> None:
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(f"block_mask is a {type(mask).__name__}; expected a BlockMask of PyTorch's")
    counts, (batch, heads, queries, _) = mask.kv_num_blocks, query.shape
    if tuple(mask.BLOCK_SIZE) != (WHOLE, WHOLE) and tuple(mask.seq_lengths) != (queries, keys):
        made = " queries and ".join([str(length) for length in mask.seq_lengths])
        raise ValueError(f"block_mask was made for {made} keys; expected this call's {queries} and {keys}")
    if counts.ndim != 3 or counts.shape[0] not in (1, batch) or counts.shape[1] not in (1, heads):
        raise ValueError(f"block_mask is for a batch and heads of {tuple(counts.shape[:-1])}; expected {batch, heads}")
    if counts.device != query.device:
        raise ValueError(f"block_mask is on device {counts.device}; expected query's, {query.device}")


def _with_bits(mask: Any, rule: Traced | None, query: Tensor, keys: int) -> Pattern:
    """Where the lists broadcast, PyTorch's kernels still give the rule each b and h."""
    planes = [query.shape[at] if rule is None or reads(rule.text, x) else -1 for at, x in enumerate((BATCH, HEAD))]
    lists: list[Any] = [x if x is None else x.expand(*planes, *x.shape[2:]) for x in _lists(mask)]
    full = None if lists[2] is None else (lists[2], lists[3])
    return Pattern._from_candidates(mask.mask_mod, query.shape[2], keys, (lists[0], lists[1]), full, mask.BLOCK_SIZE)


def _with_rule(mask: Any, rule: Traced, query: Tensor, keys: int) -> Sparsity:
    (height, width), lengths, lists = mask.BLOCK_SIZE, (query.shape[2], keys), _lists(mask)
    shape = (*lists[0].shape[:2], -(-lengths[0] // height), -(-keys // width))
    partial = rules.as_map(lists[:2], shape)
    full = torch.zeros_like(partial) if lists[2] is None else rules.as_map(lists[2:], shape)
    some, every = partial | full, full
    if (height, width) != (SIDE, SIDE):
        kinds = some.int() + full

        def listed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            kind = kinds[b if shape[0] > 1 else 0, h if shape[1] > 1 else 0, i // height, j // width]
            return (kind == 2) | ((kind == 1) & mask.mask_mod(b, h, i, j))

        if len(rule.tensors) == len(MASK_MOD.tensors):
            return _with_bits(mask, rule, query, keys)
        rule = trace_mask_mod(listed, query.device)
        some, every = _any(some, mask.BLOCK_SIZE, lengths), ~_any(~full, mask.BLOCK_SIZE, lengths)
    slots = torch.where(every, FULL, torch.where(some, MIXED, EMPTY)).int()
    by_query, by_key = list_slots(slots)
    tensors = {"block_map": some.contiguous(), "by_query": by_query, "by_key": by_key, "tile_slots": slots}
    return Sparsity(SIDE, SIDE, tensors, lengths, rule._replace(tensors=tuple([x.detach() for x in rule.tensors])))


def _any(blocks: Tensor, sizes: tuple[int, int], lengths: tuple[int, int]) -> Tensor:
    """From a bool map of blocks of any size: whether each of our blocks overlaps one that is True."""
    for size, length in ((sizes[1], lengths[1]), (sizes[0], lengths[0])):
        starts = torch.arange(0, length, SIDE, device=blocks.device)
        before = F.pad(blocks.cumsum(-1), (1, 0))
        blocks = (before[..., ((starts + SIDE).clamp(max=length) - 1) // size + 1] > before[..., starts // size]).mT
    return blocks
