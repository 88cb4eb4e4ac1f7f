"""Cuts attention over the whole sequence into the blocks that one rank of a ring computes, each an ordinary call."""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.parallel.calls import axes, rng_state_of_part
from attnkit.parallel.shards import chunks_of
from attnkit.problem import Inputs, Options


class Chunk(NamedTuple):
    """A run of consecutive tokens."""

    number: int  # among the chunks of the whole sequence
    slot: int  # among those of its shard
    length: int

    @property
    def start(self) -> int:
        return self.number * self.length

    def of(self, shard: Tensor, dim: int) -> Tensor:
        return shard.narrow(dim, self.slot * self.length, self.length)


class Block(NamedTuple):
    queries: Chunk
    keys: Chunk

    @property
    def diagonal(self) -> bool:
        """A chunk of queries has exactly one such block. It is never skipped, and it counts the sinks."""
        return self.queries.number == self.keys.number

    def of(self, term: Tensor) -> Tensor:
        """This block's part of a tensor that broadcasts to the whole sequence's scores."""
        for dim, chunk in zip((-2, -1), self, strict=True):
            if term.dim() >= -dim and term.shape[dim] != 1:
                term = term.narrow(dim, chunk.start, chunk.length)
        return term


Schedule = tuple[tuple[Block, ...], ...]
"""The blocks of each step. At step s, rank r holds the keys of rank r - s."""


def schedule(inputs: Inputs[Tensor], options: Options, rank: int, size: int, zigzag: bool) -> Schedule:
    """Leaves out the blocks that the window hides, and the last steps if no rank has a block in them."""
    queries, keys = (x.shape[axes(options.layout)[0]] for x in (inputs.q, inputs.k))
    low, high = -math.inf, math.inf
    # Offsets that live on the device cannot be read here. The kernels then skip the hidden tiles for themselves.
    if inputs.q_offset is None and inputs.cu_seqlens_k is inputs.cu_seqlens_q:
        default = 0 if options.layout == "thd" else size * (keys - queries)
        offset = default if options.q_offset is None else options.q_offset
        low = low if options.left is None else offset - options.left
        high = high if options.right is None else offset + options.right
    # Where no option reads a position, a shard's two chunks may as well be neighbours, and make one call.
    placed = (inputs.mask, inputs.bias, inputs.alibi_slopes, inputs.key_start, inputs.key_end, inputs.cu_seqlens_q)
    zigzag = zigzag and any(x is not None for x in (*placed, options.left, options.right))
    return _schedule(rank, size, zigzag, queries, keys, low, high)


@functools.lru_cache(maxsize=256)
def _schedule(rank: int, size: int, zigzag: bool, queries: int, keys: int, low: float, high: float) -> Schedule:
    """Query i sees key j only if `low <= j - i <= high`, both counted in the whole sequence."""

    def chunks(owner: int, tokens: int) -> list[Chunk]:
        numbers = chunks_of(owner % size, size, zigzag)
        return [Chunk(number, slot, tokens // len(numbers)) for slot, number in enumerate(numbers)]

    def visible(q: Chunk, k: Chunk) -> bool:
        return low < k.start - q.start + k.length and k.start - q.start - q.length < high

    def blocks(rank: int, step: int) -> tuple[Block, ...]:
        every = (Block(q, k) for q in chunks(rank, queries) for k in chunks(rank - step, keys))
        return tuple(block for block in every if block.diagonal or visible(*block))

    last = next(step for step in reversed(range(size)) if any(blocks(other, step) for other in range(size)))
    return tuple(blocks(rank, step) for step in range(last + 1))


def block_options(inputs: Inputs[Tensor], options: Options, size: int, block: Block) -> dict[str, Any]:
    """The keywords under which a call on the block's tokens gives its scores what they have in the whole sequence."""
    return _positions(inputs, options, size, block) | {
        "layout": options.layout,
        "scale": options.scale,
        "softcap": options.softcap,
        "window": (options.left, options.right),
        "alibi_slopes": inputs.alibi_slopes,
        "mask": None if inputs.mask is None else block.of(inputs.mask),
        "bias": None if inputs.bias is None else block.of(inputs.bias),
        "sinks": inputs.sinks if block.diagonal else None,
        "dropout_p": options.dropout_p,
        "rng_state": rng_state_of_part(inputs.rng_state, block.queries.number * 2 * size + block.keys.number),
        "deterministic": options.deterministic,
    }


def _positions(inputs: Inputs[Tensor], options: Options, size: int, block: Block) -> dict[str, Any]:
    """The options that count tokens, moved so that they count from the block's corner."""
    first_query: int | Tensor
    first_key: int | Tensor
    offset: int | Tensor
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        tokens = axes(options.layout)[0]
        first_query, first_key, cu_q, cu_k = block.queries.start, block.keys.start, None, None
        offset = size * (inputs.k.shape[tokens] - inputs.q.shape[tokens])
    else:
        cu_q, first_query = _clip(inputs.cu_seqlens_q, block.queries)
        cu_k, first_key = _clip(inputs.cu_seqlens_k, block.keys)
        offset = inputs.cu_seqlens_k.diff().long() - inputs.cu_seqlens_q.diff()
    if inputs.q_offset is not None:
        offset = inputs.q_offset.long()
    elif options.q_offset is not None:
        offset = options.q_offset
    bounds = (inputs.key_start, inputs.key_end)
    return {
        "q_offset": offset + first_query - first_key,
        "key_range": tuple(None if x is None else (x.long() - first_key).clamp(0, block.keys.length) for x in bounds),
        "cu_seqlens_q": cu_q,
        "cu_seqlens_k": cu_k,
    }


def _clip(edges: Tensor, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """The edges of the packed sequences within a chunk, and how many tokens of each come before the chunk."""
    edges = edges - chunk.start
    return edges.clamp(0, chunk.length), (-edges[:-1]).clamp(min=0).long()
