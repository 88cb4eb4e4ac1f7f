"""Which keys each query, or each block of queries, visits."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkit.backends.cpu.patterns import kept_by_bits, kept_by_ranges, times_indexed, times_listed
from attnkit.ops.checks import INDICES, MAX_LENGTH, integer, require_tensors
from attnkit.ops.patterns.operators import list_slots, sort_ranges
from attnkit.ops.selection.operators import block_lists
from attnkit.problem import EMPTY, RUN, SIDE, Sparsity
from attnkit.sparse import rules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLOCK_SIZES = (64, 128)
LIST_FIELDS = ("run_count", "run_offset", "column_count", "column_index")
MOST_PIXELS = 1024
"""On a side of a plot that shows single scores."""


class Pattern(Sparsity):
    """The `sparsity` of an attention call. Any number of calls may use one. Building one seldom reads the device.

    Its leading axes broadcast to (..., H), where H counts query heads. NQ and NK count blocks; the last may be short.
    """

    @classmethod
    def from_block_map(cls, block_map: Tensor, block_q: int = 128, block_k: int = 64) -> "Pattern":
        """From a map (..., H, NQ, NK) that is True, or not 0, at the blocks to keep. The map is copied."""
        require_tensors(block_map=block_map)
        _check_sizes(block_q=block_q, block_k=block_k)
        if block_map.is_floating_point() or block_map.is_complex():
            raise TypeError(f"block_map has dtype {block_map.dtype}; expected torch.bool or an integer")
        if block_map.ndim < 2:
            raise ValueError(f"block_map has shape {tuple(block_map.shape)}; expected (..., H, NQ, NK)")
        kept = block_map.to(torch.bool, memory_format=torch.contiguous_format, copy=True)
        by_query, by_key = block_lists(kept)
        return cls(block_q, block_k, {"block_map": kept, "by_query": by_query, "by_key": by_key})

    @classmethod
    def from_lists(
        cls,
        block_count: Tensor,
        block_offset: Tensor,
        column_count: Tensor | None = None,
        column_index: Tensor | None = None,
        block_q: int = 64,
    ) -> "Pattern":
        """From runs of 64 keys and single keys, in any order. A key that is listed twice counts twice.

        Args:
            block_count: (..., H, NQ): how many of each row's offsets are in use. The rest are not read.
            block_offset: (..., H, NQ, any): the position of each run's first key.
            column_count, column_index: The same for single keys.
            block_q: The queries that share a row.
        """
        _check_sizes(block_q=block_q)
        require_tensors(block_count=block_count, block_offset=block_offset)
        if block_count.ndim < 1:
            raise ValueError("block_count has shape (); expected (..., H, NQ)")
        _check_list(block_count.shape, block_count=block_count, block_offset=block_offset)
        tensors = {"run_count": block_count[..., None], "run_offset": block_offset}
        if column_count is not None or column_index is not None:
            require_tensors(column_count=column_count, column_index=column_index)
            _check_list(block_count.shape, column_count=column_count, column_index=column_index)
            tensors |= {"column_count": column_count[..., None], "column_index": column_index}  # type: ignore[index,dict-item]
        return cls(block_q, RUN, tensors)

    @classmethod
    def from_indices(cls, indices: Tensor) -> "Pattern":
        """From each query's own keys, in any order, as a top-k gives them. A key that is listed twice counts twice.

        Args:
            indices: (..., Hk or 1, Sq, K), shared by the heads of a key head. -1 is none. They are not copied.
        """
        require_tensors(indices=indices)
        if indices.dtype not in INDICES:
            raise TypeError(f"indices has dtype {indices.dtype}; expected torch.int32 or torch.int64")
        if indices.ndim < 2 or indices.shape[-1] == 0:
            raise ValueError(f"indices has shape {tuple(indices.shape)}; expected (..., Hk, Sq, K), with K at least 1")
        return cls(1, 1, {"key_indices": indices})

    @classmethod
    def from_ranges(cls, starts: Tensor, ends: Tensor, keys: int) -> "Pattern":
        """Query i keeps key j if start <= j < end for any of its R spans. These may overlap, be empty or stick out.

        On a GPU, more than two spans are turned into bits, for which one count is read from the device.

        Args:
            starts, ends: (..., H, Sq, R), or broadcast to each other. They are copied.
            keys: Sk.
        """
        require_tensors(starts=starts, ends=ends)
        keys = _length(keys, "keys")
        _check_spans(starts, ends)
        starts, ends = torch.broadcast_tensors(starts, ends)
        starts, ends = (x.clamp(0, keys).int().contiguous() for x in (starts, ends))
        slots, spans = sort_ranges(starts, ends, keys), {"range_starts": starts, "range_ends": ends}
        if packed := rules.bits_of_ranges(starts, ends, keys, slots):
            slots, spans["tile_slots"], spans["tile_bits"] = packed[0], *packed
        return cls._of_slots(slots, spans, _length(starts.shape[-2], "Sq"), keys)

    @classmethod
    def from_function(
        cls,
        mask_mod: rules.MaskMod,
        queries: int,
        keys: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> "Pattern":
        """From a rule as FlexAttention takes it, which is evaluated now, without an Sq x Sk buffer.

        Args:
            mask_mod: `mask_mod(b, h, i, j)` takes scalar tensors, and is True where query i keeps key j.
            queries, keys: Sq and Sk.
            batch, heads: None if the rule does not depend on b, or on h.
            device: PyTorch's default, unless given.
        """
        rule = _rule(mask_mod, queries, keys, batch, heads, device)
        slots, bits = rules.evaluate(rule)
        if batch is None:
            slots = slots[0, 0] if heads is None else slots[0]
        return cls._of_slots(slots, {"tile_slots": slots, "tile_bits": bits}, rule.queries, rule.keys)

    @classmethod
    def _from_candidates(
        cls,
        mask_mod: rules.MaskMod,
        queries: int,
        keys: int,
        candidates: rules.BlockList,
        full: rules.BlockList | None = None,
        block_size: tuple[int, int] = (SIDE, SIDE),
    ) -> "Pattern":
        """As a FlexAttention `BlockMask` has it: `full` blocks are kept, and the rule decides within `candidates`."""
        batch, heads, _ = candidates[0].shape
        rule = _rule(mask_mod, queries, keys, batch, heads, candidates[0].device)
        slots, bits = rules.evaluate_listed(rule, candidates, full, block_size)
        return cls._of_slots(slots, {"tile_slots": slots, "tile_bits": bits}, rule.queries, rule.keys)

    @classmethod
    def _of_slots(cls, slots: Tensor, tensors: dict[str, Tensor], queries: int, keys: int) -> "Pattern":
        by_query, by_key = list_slots(slots)
        blocks = {"block_map": slots != EMPTY, "by_query": by_query, "by_key": by_key}
        return cls(SIDE, SIDE, blocks | tensors, (queries, keys))

    @property
    def indices(self) -> Tensor | None:
        """The tensor that `from_indices` took, or None for any other pattern."""
        return self._tensors.get("key_indices")

    @property
    def ranges(self) -> tuple[Tensor, Tensor] | None:
        """Copies of the starts and ends, clamped to the keys, or None unless it is from ranges."""
        return self._copies("range_starts", "range_ends")

    @property
    def bits(self) -> tuple[Tensor, Tensor] | None:
        """Copies of each block's slot, (..., H, NQ, NK), and of the slots, or None unless it has bits.

        The slots are int32 (slots, 2, 128, 4): a row of 128 bits for each query, lowest first, then one for each key.
        """
        return self._copies("tile_slots", "tile_bits")

    @property
    def block_map(self) -> Tensor | None:
        """A bool (..., H, NQ, NK), or None for lists or indices. It is a copy, as a pattern never changes."""
        return self._tensors["block_map"].clone() if "block_map" in self._tensors else None

    @property
    def lists(self) -> tuple[Any, ...] | None:
        """The four tensors that `from_lists` took, or None for any other pattern."""
        runs, offsets, columns, index = map(self._tensors.get, LIST_FIELDS)
        return None if runs is None else (runs[..., 0], offsets, None if columns is None else columns[..., 0], index)

    def counts(self, keys: int) -> Tensor:
        """How often each block of queries visits each of `keys` keys: an int32 (..., H, NQ, keys).

        From a function or ranges, it is 1 where any of the block's queries keeps the key.
        """
        if self.lengths is not None:
            return torch.cat([x.any(-2, keepdim=True) if x.shape[-2] else x for x in self._kept(keys)], -2).int()
        if self.indices is not None:
            return times_indexed(self.indices, keys)
        if (block_map := self._tensors.get("block_map")) is None:
            return times_listed([*map(self._tensors.get, LIST_FIELDS)], 0, keys)
        if block_map.shape[-1] != -(-keys // self.block_k):
            raise ValueError(f"keys is {keys}; expected {block_map.shape[-1]} blocks of {self.block_k}")
        return block_map.repeat_interleave(self.block_k, -1)[..., :keys].int()

    def density(self, keys: int | None = None) -> float:
        """The share of the blocks, or given their number of keys the scores, that are kept. It reads the device."""
        if self.lengths is not None and keys is not None:
            scores = self._tensors["block_map"].shape[:-2].numel() * self.lengths[0] * keys
            return int(sum(kept.count_nonzero() for kept in self._kept(keys))) / max(scores, 1)
        visited = self._visited(keys)
        return int(visited.count_nonzero()) / max(visited.numel(), 1)

    def plot(self, keys: int | None = None, index: int = 0) -> "Figure":
        """A picture of one head. `index` counts through the leading axes."""
        from matplotlib.figure import Figure

        heads = self._with(lambda x: x.reshape(-1, *x.shape[-2:])[index])
        if self.lengths is None:
            visited = heads._visited(keys).bool().cpu()
            extent = (0, keys or visited.shape[1] * self.block_k, len(visited) * self.block_q, 0)
        else:
            keys = self.lengths[1] if keys is None else keys
            visited, extent = heads._shares(keys).cpu(), (0, keys, self.lengths[0], 0)
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.imshow(visited.tolist(), cmap="Greys", vmin=0, vmax=1, extent=extent)
        axes.set(xlabel="key", ylabel="query", title=f"{heads.density(keys):.1%} kept")
        return figure

    def __repr__(self) -> str:
        model = next(iter(self._tensors.values()))
        if self.indices is not None:
            return f"Pattern(indices {tuple(model.shape)})"
        if self.lengths is not None:
            kind = "ranges" if "range_starts" in self._tensors else "function"
            return f"Pattern({kind} {(*model.shape[:-2], *self.lengths)})"
        kind, shape = ("lists", model.shape[:-1]) if self.block_map is None else ("block map", model.shape)
        return f"Pattern({kind} {tuple(shape)}, block_q={self.block_q}, block_k={self.block_k})"

    def _with(self, change: Any) -> "Pattern":
        tensors = {name: x if name == "tile_bits" else change(x) for name, x in self._tensors.items()}
        return Pattern(self.block_q, self.block_k, tensors, self.lengths)

    def _copies(self, first: str, second: str) -> tuple[Tensor, Tensor] | None:
        return (self._tensors[first].clone(), self._tensors[second].clone()) if first in self._tensors else None

    def _kept(self, keys: int) -> Iterator[Tensor]:
        """The scores that bits or ranges keep, as a bool (..., H, up to 128, keys) for each block of queries."""
        assert self.lengths is not None
        (queries, own_keys), x, columns = self.lengths, self._tensors, slice(0, keys)
        if keys != own_keys:
            raise ValueError(f"keys is {keys}; expected the {own_keys} that the pattern was built for")
        if queries == 0:
            yield x["block_map"].new_empty((*x["block_map"].shape[:-1], keys))
        for block, row in enumerate(range(0, queries, SIDE)):
            if "tile_bits" in x:
                yield kept_by_bits(x["tile_slots"].narrow(-2, block, 1), x["tile_bits"], queries - row, columns)
            else:
                rows = slice(row, row + SIDE)
                yield kept_by_ranges(x["range_starts"][..., rows, :], x["range_ends"][..., rows, :], columns)

    def _shares(self, keys: int) -> Tensor:
        """Of one head: the share that is kept in each square of scores. They are as small as a picture has room for."""
        assert self.lengths is not None
        side = min(1 << ((max(self.lengths) - 1) // MOST_PIXELS).bit_length(), SIDE)
        return torch.cat([F.avg_pool2d(kept[None].float(), side, ceil_mode=True)[0] for kept in self._kept(keys)])

    def _visited(self, keys: int | None) -> Tensor:
        if keys is not None:
            return self.counts(keys)
        if self.block_map is None:
            raise ValueError("keys is None; a pattern of lists or indices does not know how many there are")
        return self.block_map


def _length(value: Any, name: str) -> int:
    if not 0 <= (value := integer(value, name)) <= MAX_LENGTH:
        raise ValueError(f"{name} is {value}; expected 0 to {MAX_LENGTH}")
    return value


def _rule(mask_mod: Any, queries: Any, keys: Any, batch: Any, heads: Any, device: Any) -> rules.Rule:
    if not callable(mask_mod):
        raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; expected a function of (b, h, i, j)")
    planes = _length(1 if batch is None else batch, "batch"), _length(1 if heads is None else heads, "heads")
    lengths = _length(queries, "queries"), _length(keys, "keys")
    return rules.Rule(mask_mod, *planes, *lengths, torch.empty(0, device=device).device)


def _check_spans(starts: Tensor, ends: Tensor) -> None:
    for name, x in (("starts", starts), ("ends", ends)):
        if x.dtype not in INDICES:
            raise TypeError(f"{name} has dtype {x.dtype}; expected torch.int32 or torch.int64")
        if x.ndim < 2 or x.shape[-1] == 0:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (..., H, Sq, R), with R at least 1")
    if ends.device != starts.device:
        raise ValueError(f"ends is on device {ends.device}; expected that of starts, {starts.device}")
    if any(a != b and a != 1 and b != 1 for a, b in zip(starts.shape[::-1], ends.shape[::-1], strict=False)):
        raise ValueError(f"ends has shape {tuple(ends.shape)}; expected that of starts, {tuple(starts.shape)}")


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size not in BLOCK_SIZES:
            raise ValueError(f"{name} is {size!r}; expected 64 or 128")


def _check_list(rows: torch.Size, **pair: Any) -> None:
    for extra, (name, x) in enumerate(pair.items()):
        if x.dtype not in INDICES:
            raise TypeError(f"{name} has dtype {x.dtype}; expected torch.int32 or torch.int64")
        if x.ndim != len(rows) + extra or x.shape[: len(rows)] != rows:
            more = " and one more axis" * extra
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected block_count's, {tuple(rows)}{more}")
