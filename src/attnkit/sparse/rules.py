"""Evaluates a rule, `mask_mod(b, h, i, j)`, block by block, to the slots and bits of a pattern."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.ops.patterns.operators import pack_blocks
from attnkit.ops.selection.cpu import block_total
from attnkit.problem import EMPTY, FULL, MIXED, SIDE
from attnkit.runtime import internals

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
BlockList = tuple[Tensor, Tensor]
"""How many blocks each row lists, (B, H, rows), and their columns, (B, H, rows, any)."""

CPU_CHUNK, GPU_CHUNK = 2**7, 2**11
"""The blocks that PyTorch evaluates at a time. An int64 for each of their scores takes 16 MiB, or 256 MiB."""


class Rule(NamedTuple):
    """Its blocks are numbered in the order of `shape`."""

    mask_mod: MaskMod
    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, block_total(self.queries, SIDE), block_total(self.keys, SIDE)


def evaluate(rule: Rule, kinds: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The slots, (B, H, NQ, NK), and the bits. Where `kinds` is given, the rule decides only its MIXED blocks.

    It reads one count from the device. Where that cannot be done, every block gets a slot.
    """
    blocks = torch.arange(math.prod(rule.shape), device=rule.device)
    if not _can_read(blocks):
        slots, bits = _pack(rule, blocks)
        slots = slots.view(rule.shape)
        return slots if kinds is None else slots.where(kinds == MIXED, kinds), bits
    kinds = _sort(rule, blocks) if kinds is None else kinds.flatten()
    blocks = (kinds == MIXED).nonzero()[:, 0]
    slots, bits = _pack(rule, blocks)
    return kinds.index_put((blocks,), slots).view(rule.shape), bits


def evaluate_listed(
    rule: Rule, candidates: BlockList, full: BlockList | None, block_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The same for lists of blocks of any size. A `full` block is kept, and the rule decides within `candidates`."""
    height, width = block_size
    shape = (rule.batch, rule.heads, block_total(rule.queries, height), block_total(rule.keys, width))
    kinds = torch.where(as_map(candidates, shape), MIXED, EMPTY).int()
    if full is not None:
        kinds = kinds.masked_fill(as_map(full, shape), FULL)
    if height == width == SIDE:
        return evaluate(rule, kinds)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        kind = kinds[b, h, i // height, j // width]
        return (kind == FULL) | ((kind == MIXED) & rule.mask_mod(b, h, i, j))

    return evaluate(rule._replace(mask_mod=mask_mod))


def as_map(listed: BlockList, shape: tuple[int, ...]) -> Tensor:
    """An entry out of range lists nothing."""
    count, columns = listed
    if count.shape != shape[:-1] or columns.shape[:-1] != shape[:-1]:
        raise ValueError(f"a list of blocks has rows {tuple(columns.shape[:-1])}; expected {shape[:-1]}")
    live = torch.arange(columns.shape[-1], device=count.device) < count[..., None]
    columns = columns.long().where(live & (columns >= 0) & (columns < shape[-1]), shape[-1])
    return count.new_zeros((*shape[:-1], shape[-1] + 1), dtype=torch.bool).scatter(-1, columns, True)[..., :-1]


def _can_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or internals.is_watched() or type(x) is not Tensor or x.is_meta:
        return False
    return not (x.is_cuda and internals.is_capturing())


def _chunks(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.split(GPU_CHUNK if blocks.is_cuda else CPU_CHUNK)


def _sort(rule: Rule, blocks: Tensor) -> Tensor:
    """FULL, EMPTY or MIXED for each."""
    kinds = torch.empty_like(blocks, dtype=torch.int32)
    for chunk, own in zip(_chunks(blocks), _chunks(kinds), strict=True):
        kept = _kept(rule, chunk).flatten(1).view(torch.uint8)
        own.copy_(torch.where(kept.amax(1) == 0, EMPTY, torch.where(kept.amin(1) == 0, MIXED, FULL)))
    return kinds


def _pack(rule: Rule, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """As `pack_blocks` would, if given them all."""
    slots: list[Tensor] = []
    bits, done = [], 0
    for chunk in _chunks(blocks):
        own_slots, own_bits = pack_blocks(_kept(rule, chunk))
        bits.append(own_bits[MIXED:] if slots else own_bits)
        slots.append(own_slots.where(own_slots < MIXED, own_slots + done))
        done += chunk.shape[0]
    return torch.cat(slots), torch.cat(bits)


def _kept(rule: Rule, blocks: Tensor) -> Tensor:
    """(n, SIDE, SIDE). The last query and key stand in for those past the end, so the rule sees no such index."""
    if blocks.shape[0] == 0:
        return blocks.new_empty((0, SIDE, SIDE), dtype=torch.bool)
    _, heads, down, across = rule.shape
    planes, offsets = blocks // (down * across), torch.arange(SIDE, device=blocks.device)
    i = ((blocks // across % down * SIDE)[:, None] + offsets).clamp(max=rule.queries - 1)
    j = ((blocks % across * SIDE)[:, None] + offsets).clamp(max=rule.keys - 1)

    def one(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _checked(rule.mask_mod(b, h, i, j), b)

    block = torch.vmap(torch.vmap(one, (None, None, None, 0)), (None, None, 0, None))
    with torch.no_grad():
        return torch.vmap(block)(planes // heads, planes % heads, i, j)


def _checked(kept: Any, like: Tensor) -> Tensor:
    if isinstance(kept, bool):
        return torch.full((), kept, device=like.device)
    if not isinstance(kept, Tensor) or kept.dtype != torch.bool:
        found = kept.dtype if isinstance(kept, Tensor) else type(kept).__name__
        raise TypeError(f"mask_mod returns {found}; expected a tensor of torch.bool")
    if kept.numel() != 1:
        raise ValueError(f"mask_mod returns shape {tuple(kept.shape)} for one score; expected ()")
    return kept.reshape(()).to(like.device)
