"""Which tokens each rank holds.

N ranks cut a sequence into N chunks, or with zigzag into 2N, of which rank r holds r and 2N - 1 - r. An early chunk
sees few keys under a causal mask and a late one many, so each such pair has the same work.
"""

import torch
from torch import Tensor

from attnkit.ops.checks import flag, integer, require_tensors
from attnkit.parallel.groups import Group, process_group, together
from attnkit.parallel.transfers import exchange


def shard(x: Tensor, dim: int = 1, *, group: Group = None, zigzag: bool = False) -> Tensor:
    """A copy of this rank's part of `x`, which holds the whole sequence along `dim`. Nothing is sent."""
    group = process_group(group)
    dim, count = _axis(x, dim), group.size() * (2 if flag(zigzag, "zigzag") else 1)
    if x.shape[dim] % count:
        raise ValueError(
            f"x has length {x.shape[dim]} on dim {dim % x.dim()}; expected a multiple of {count}, for even "
            f"{'zigzag ' if zigzag else ''}shards on {group.size()} ranks"
        )
    chunks = x.tensor_split(count, dim)
    return torch.cat([chunks[index] for index in chunks_of(group.rank(), group.size(), zigzag)], dim)


@torch.compiler.disable
def gather(x: Tensor, dim: int = 1, *, group: Group = None, zigzag: bool = False) -> Tensor:
    """The inverse of `shard`: the whole sequence, on every rank. The backward adds up the ranks' gradients."""
    group = process_group(group)
    with together(group, {"the function": "gather", "x": x, "dim": dim, "zigzag": zigzag}):
        dim = _axis(x, dim)
        check_shard(x, "x", dim, zigzag)
    (shards,) = exchange(group, [x.expand(group.size(), *x.shape)])
    return join(shards, dim, zigzag)


def chunks_of(rank: int, size: int, zigzag: bool) -> tuple[int, ...]:
    return (rank, 2 * size - 1 - rank) if zigzag else (rank,)


def split(x: Tensor, size: int, dim: int, zigzag: bool = False) -> Tensor:
    """All `size` shards of `x`, stacked on a new first axis. `dim` is negative."""
    count = 2 * size if zigzag else size
    chunks = x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim - 1, 0)
    if not zigzag:
        return chunks
    early, late = chunks.chunk(2)
    return torch.cat((early, late.flip(0)), dim)


def join(shards: Tensor, dim: int, zigzag: bool = False) -> Tensor:
    """The inverse of `split`."""
    if zigzag:
        early, late = shards.chunk(2, dim)
        shards = torch.cat((early, late.flip(0)))
    return shards.movedim(0, dim - 1).flatten(dim - 1, dim)


def check_shard(x: Tensor, name: str, dim: int, zigzag: bool) -> None:
    if hasattr(x, "to_local"):
        raise TypeError(f"{name} is a DTensor; expected this rank's shard, {name}.to_local()")
    if flag(zigzag, "zigzag") and x.shape[dim] % 2:
        raise ValueError(f"{name} has {x.shape[dim]} tokens; expected an even number, since a zigzag shard is 2 chunks")


def _axis(x: Tensor, dim: int) -> int:
    """`dim`, counted from the back."""
    require_tensors(x=x)
    if not -x.dim() <= (dim := integer(dim, "dim")) < x.dim():
        raise ValueError(f"dim is {dim}; expected an axis of x, which has shape {tuple(x.shape)}")
    return dim % x.dim() - x.dim()
