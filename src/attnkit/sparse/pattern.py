"""Which keys each block of queries visits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnkit.backends.cpu.patterns import times_listed
from attnkit.ops.checks import INDICES, require_tensors
from attnkit.ops.selection.operators import block_lists
from attnkit.problem import RUN, Sparsity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLOCK_SIZES = (64, 128)
LIST_FIELDS = ("run_count", "run_offset", "column_count", "column_index")


class Pattern(Sparsity):
    """The `sparsity` of an attention call. Building one reads nothing on the host, and any number of calls may use it.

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

    @property
    def block_map(self) -> Tensor | None:
        """A bool (..., H, NQ, NK), or None for a pattern of lists. It is a copy, as a pattern never changes."""
        return self._tensors["block_map"].clone() if "block_map" in self._tensors else None

    @property
    def lists(self) -> tuple[Any, ...] | None:
        """The four tensors that `from_lists` took, or None for a block map."""
        runs, offsets, columns, index = map(self._tensors.get, LIST_FIELDS)
        return None if runs is None else (runs[..., 0], offsets, None if columns is None else columns[..., 0], index)

    def counts(self, keys: int) -> Tensor:
        """How often each block of queries visits each of `keys` keys: an int32 (..., H, NQ, keys)."""
        if (block_map := self._tensors.get("block_map")) is None:
            return times_listed([*map(self._tensors.get, LIST_FIELDS)], 0, keys)
        if block_map.shape[-1] != -(-keys // self.block_k):
            raise ValueError(f"keys is {keys}; expected {block_map.shape[-1]} blocks of {self.block_k}")
        return block_map.repeat_interleave(self.block_k, -1)[..., :keys].int()

    def density(self, keys: int | None = None) -> float:
        """The share of the blocks, or given their number of the keys, that are visited. It reads the device."""
        visited = self._visited(keys)
        return int(visited.count_nonzero()) / max(visited.numel(), 1)

    def plot(self, keys: int | None = None, index: int = 0) -> "Figure":
        """A picture of one head. `index` counts through the leading axes."""
        from matplotlib.figure import Figure

        heads = self._with(lambda x: x.reshape(-1, *x.shape[-2:])[index])
        visited = heads._visited(keys).bool().cpu()
        extent = (0, keys or visited.shape[1] * self.block_k, len(visited) * self.block_q, 0)
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.imshow(visited, cmap="Greys", vmin=0, vmax=1, extent=extent)
        axes.set(xlabel="key", ylabel="query", title=f"{heads.density(keys):.1%} kept")
        return figure

    def __repr__(self) -> str:
        model = next(iter(self._tensors.values()))
        kind, shape = ("lists", model.shape[:-1]) if self.block_map is None else ("block map", model.shape)
        return f"Pattern({kind} {tuple(shape)}, block_q={self.block_q}, block_k={self.block_k})"

    def _with(self, change: Any) -> "Pattern":
        return Pattern(self.block_q, self.block_k, {name: change(x) for name, x in self._tensors.items()})

    def _visited(self, keys: int | None) -> Tensor:
        if keys is not None:
            return self.counts(keys)
        if self.block_map is None:
            raise ValueError("keys is None; a pattern of lists does not know how many there are")
        return self.block_map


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
