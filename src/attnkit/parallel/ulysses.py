"""Ulysses attention: the ranks trade their tokens of every head for every token of some heads, and trade back."""

import math
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from attnkit import attention
from attnkit.functional.arguments import AttentionOptions
from attnkit.parallel.calls import axes, check_call, rng_state_of_part
from attnkit.parallel.groups import Group, process_group, together
from attnkit.parallel.shards import join, split
from attnkit.parallel.transfers import exchange

_HEAD_AXES = {"mask": -3, "bias": -3, "alibi_slopes": -1, "sinks": -1}


@overload
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Tensor: ...
@overload
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...
@torch.compiler.disable
def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    zigzag: bool = False,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's shard of `attention` over the whole sequence. Every rank calls it, and runs its backward.

    The arguments are those of `ring_attention`. The number of ranks must divide the number of query heads.
    """
    group = process_group(group)
    rank, size = group.rank(), group.size()
    call = {"the function": "ulysses_attention", "q": q, "k": k, "v": v, "zigzag": zigzag, "return_lse": return_lse}
    with together(group, {**call, **options}):
        inputs, settled = check_call(q, k, v, size, zigzag, return_lse, options, ("score_mod",))
        tokens, heads = axes(settled.layout)
        if q.shape[heads] % size:
            raise ValueError(f"q has {q.shape[heads]} heads; expected a multiple of the group's {size} ranks")

    q, k, v = inputs.q, inputs.k, inputs.v
    # A key head goes to each rank that has one of its query heads. lcm(Hk, ranks) divides H, since both of them do.
    if (copies := size // math.gcd(k.shape[heads], size)) > 1:
        k, v = (x.repeat_interleave(copies, heads) for x in (k, v))
    q, k, v = (join(x, tokens, zigzag) for x in exchange(group, [split(x, size, heads) for x in (q, k, v)]))

    mine: dict[str, Any] = {**options, "rng_state": rng_state_of_part(inputs.rng_state, rank)}
    for name, dim in _HEAD_AXES.items():
        if (x := mine.get(name)) is not None and x.dim() >= -dim and x.shape[dim] != 1:
            mine[name] = x.narrow(dim, rank * q.shape[heads], q.shape[heads])
    if score_mod := options.get("score_mod"):
        first = rank * q.shape[heads]
        mine["score_mod"] = lambda score, b, h, i, j: score_mod(score, b, h + first, i, j)
    out, lse = attention(q, k, v, **mine, return_lse=True)

    if not return_lse:
        return join(exchange(group, [split(out, size, tokens, zigzag)])[0], heads)
    out, lse = exchange(group, [split(out, size, tokens, zigzag), split(lse, size, -1, zigzag)])
    return join(out, heads), join(lse, -2)
