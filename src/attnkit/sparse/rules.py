"""Evaluates a rule, `mask_mod(b, h, i, j)`, block by block, to the slots and bits of a pattern.

On a GPU, a rule that `attnkit.mods` can lower runs inside the kernel that sorts and packs. PyTorch runs all others.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkit.mods import Traced, callers, trace_mask_mod
from attnkit.mods.graph import LIMIT
from attnkit.mods.symbols import AS_NUMBER, BRANCH, Unsupported, name_of
from attnkit.ops.checks import INDICES
from attnkit.ops.define import PLAIN
from attnkit.ops.patterns.operators import evaluate_rule, has_kernels, pack_blocks, pack_ranges
from attnkit.ops.selection.cpu import block_total
from attnkit.problem import EMPTY, FULL, MIXED, SIDE
from attnkit.runtime import internals

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
BlockList = tuple[Tensor, Tensor]
"""How many blocks each row lists, (B, H, rows), and their columns, (B, H, rows, any)."""

CPU_CHUNK, GPU_CHUNK = 2**7, 2**11
"""The blocks that PyTorch evaluates at a time. An int64 for each of their scores takes 16 MiB, or 256 MiB."""
FEW_SPANS = 2
"""Each costs a partial block about an eighth of its time."""
LOWERED = (torch.bool, torch.uint8, *INDICES, torch.bfloat16, torch.float16, torch.float32)
"""The dtypes that a lowered rule may capture. It has no fp64."""


class Rule(NamedTuple):
    """Its blocks are numbered in the order of `shape`."""

    mask_mod: MaskMod
    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device
    lowered: Traced | None = None

    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, block_total(self.queries, SIDE), block_total(self.keys, SIDE)


def evaluate(rule: Rule, kinds: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The slots, (B, H, NQ, NK), and the bits. Where `kinds` is given, the rule decides only its MIXED blocks.

    It reads one count from the device. Where that cannot be done, every block gets a slot.
    """
    blocks = torch.arange(math.prod(rule.shape()), device=rule.device)
    if _is_plain(blocks):
        rule = rule._replace(lowered=_lowered(rule))
    if not _is_readable(blocks):
        slots, bits = _pack(rule, blocks)
        slots = slots.view(rule.shape())
        return slots if kinds is None else slots.where(kinds == MIXED, kinds), bits
    kinds = _sort(rule, blocks) if kinds is None else kinds.flatten()
    blocks = (kinds == MIXED).nonzero()[:, 0]
    slots, bits = _pack(rule, blocks)
    return kinds.index_put((blocks,), slots).view(rule.shape()), bits


def bits_of_ranges(starts: Tensor, ends: Tensor, keys: int, kinds: Tensor) -> tuple[Tensor, Tensor] | None:
    """Slots and bits, where the kernels would otherwise go through many spans in each partial block."""
    if starts.shape[-1] <= FEW_SPANS or not (_is_readable(kinds) and has_kernels(kinds.device)):
        return None
    blocks = (kinds.flatten() == MIXED).nonzero()[:, 0]
    if not len(blocks):
        return None
    slots, bits = pack_ranges(starts, ends, keys, blocks)
    return kinds.flatten().index_put((blocks,), slots).view(kinds.shape), bits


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


def _is_plain(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or internals.is_watched()) and _has_memory(x)


def _is_readable(x: Tensor) -> bool:
    return _is_plain(x) and not (x.is_cuda and internals.is_capturing())


def _has_memory(x: Tensor) -> bool:
    try:
        return type(x) in PLAIN and not x.is_neg() and x.data_ptr() != 0
    except RuntimeError:  # It has no storage.
        return False


def _lowered(rule: Rule) -> Traced | None:
    if not has_kernels(rule.device) or max(rule.batch, rule.heads, rule.queries, rule.keys) >= LIMIT:
        return None
    try:
        traced = trace_mask_mod(rule.mask_mod, rule.device)
    except Exception:  # PyTorch can run more than we can lower, and it will raise if the rule is at fault.
        return None
    return traced if all(x.dtype in LOWERED and _has_memory(x) for x in traced.tensors) else None


def _chunks(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.split(GPU_CHUNK if blocks.is_cuda else CPU_CHUNK)


def _sort(rule: Rule, blocks: Tensor) -> Tensor:
    """FULL, EMPTY or MIXED for each."""
    if rule.lowered:
        return evaluate_rule(rule.lowered, blocks, rule.heads, rule.queries, rule.keys, packs=False)[0]
    kinds = torch.empty_like(blocks, dtype=torch.int32)
    for chunk, own in zip(_chunks(blocks), _chunks(kinds), strict=True):
        kept = _kept(rule, chunk).flatten(1).view(torch.uint8)
        own.copy_(torch.where(kept.amax(1) == 0, EMPTY, torch.where(kept.amin(1) == 0, MIXED, FULL)))
    return kinds


def _pack(rule: Rule, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """As `pack_blocks` would, if given them all."""
    if rule.lowered and blocks.shape[0]:
        found = evaluate_rule(rule.lowered, blocks, rule.heads, rule.queries, rule.keys, packs=True)
        return found[0], found[1]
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
    _, heads, down, across = rule.shape()
    planes, offsets = blocks // (down * across), torch.arange(SIDE, device=blocks.device)
    i = ((blocks // across % down * SIDE)[:, None] + offsets).clamp(max=rule.queries - 1)
    j = ((blocks % across * SIDE)[:, None] + offsets).clamp(max=rule.keys - 1)

    def one(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _checked(rule.mask_mod(b, h, i, j), b)

    block = torch.vmap(torch.vmap(one, (None, None, None, 0)), (None, None, 0, None))
    with torch.no_grad(), _Gathering():
        try:
            return torch.vmap(block)(planes // heads, planes % heads, i, j)
        except RuntimeError as error:
            if not str(error).startswith("vmap:"):
                raise
            said = str(error).split(". ")[0]
            what = BRANCH if "control flow" in said else AS_NUMBER if ".item()" in said else f"what fails in {said}"
            raise Unsupported(f"mask_mod cannot be evaluated: it uses {what}{callers.users_line(error)}") from error


class _Gathering(TorchFunctionMode):
    """`torch.export` and older PyTorch would read a scalar index on the host, which under vmap has no one value."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if name_of(function) in ("__getitem__", "getitem"):
            x, index = arguments[0], arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            tensors = [at for at in index if type(at) is not int]
            if tensors and all(isinstance(at, Tensor) and at.ndim == 0 and at.dtype in INDICES for at in tensors):
                return x[tuple([at if type(at) is int else at[None] for at in index])][0]
        return function(*arguments, **(keywords or {}))


def _checked(kept: Any, like: Tensor) -> Tensor:
    if isinstance(kept, bool):
        return torch.full((), kept, device=like.device)
    if not isinstance(kept, Tensor) or kept.dtype != torch.bool:
        found = kept.dtype if isinstance(kept, Tensor) else type(kept).__name__
        raise TypeError(f"mask_mod returns {found}; expected a tensor of torch.bool")
    if kept.numel() != 1:
        raise ValueError(f"mask_mod returns shape {tuple(kept.shape)} for one score; expected ()")
    return kept.reshape(()).to(like.device)
