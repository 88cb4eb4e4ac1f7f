"""Appends to a KV cache. The indices have been checked by then."""

import torch
from torch import Tensor

from attnkit.backends.cpu.e4m3 import LARGEST, to_e4m3
from attnkit.backends.cpu.parts import is_padding
from attnkit.problem import Inputs, NewKV, Problem


def append(problem: Problem, inputs: Inputs[Tensor], new: NewKV[Tensor], interleaved: bool, q: Tensor | None) -> None:
    """Writes the rotated queries to `q`."""
    k, v, cos, sin = new.new_k, new.new_v, new.rotary_cos, new.rotary_sin
    assert k is not None and inputs.key_end is not None
    lengths = inputs.key_end.flatten().expand(problem.batch).long()
    if q is not None and cos is not None and sin is not None:
        owner, index, place = _tokens(problem, inputs, problem.queries)
        at = lengths[owner] + index * problem.windowed
        q[place] = _rotated(inputs.q[place].to(problem.lse_dtype), cos[at], sin[at], interleaved).to(q.dtype)

    owner, index, place = _tokens(problem, inputs, k.shape[-2])
    k, rows, at = k[place], owner, lengths[owner] + index
    if cos is not None and sin is not None:
        k = _rotated(k.to(problem.lse_dtype), cos[at], sin[at], interleaved)
    if inputs.block_table is not None:
        page = inputs.k.shape[-2]
        rows, at = inputs.block_table[owner, 0, 0, at // page], at % page
    elif inputs.cache_batch_idx is not None:
        rows = inputs.cache_batch_idx.flatten().expand(problem.batch)[owner]
    written = ~is_padding(problem, inputs)[owner]
    values = [] if v is None else [(inputs.v, v[place], inputs.v_descale)]
    for cache, x, descale in ((inputs.k, k, inputs.k_descale), *values):
        if cache.dtype.itemsize == 1:
            if x.dtype != cache.dtype:  # Only an infinity that was there before becomes NaN.
                factors = 1 if descale is None else descale.expand(problem.batch, -1, -1, -1)[owner, :, 0]
                x = to_e4m3((x.float() / factors).clamp(-LARGEST, LARGEST) + x * 0)
            cache, x = cache.view(torch.uint8), x.view(torch.uint8)
        cache[rows[written], :, at[written]] = x[written].to(cache.dtype)


def _tokens(problem: Problem, inputs: Inputs[Tensor], rows: int) -> tuple[Tensor, Tensor, tuple[Tensor | slice, ...]]:
    """Of a tensor with `rows` rows: each token's sequence, its index there, and what gathers (tokens, heads, D)."""
    if (edges := inputs.cu_seqlens_q) is None:
        at = torch.arange(problem.batch * rows, device="cpu")
        return at // rows, at % rows, (at // rows, slice(None), at % rows)
    owner = torch.repeat_interleave(edges.diff().long())
    at = torch.arange(len(owner), device="cpu")
    return owner, at - edges[owner], (torch.zeros_like(at), slice(None), at)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is (tokens, H, D), and the others (tokens, pairs)."""
    pairs, cos, sin = cos.shape[-1], cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    one, other = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    result = x.clone()
    result[..., one] = x[..., one] * cos - x[..., other] * sin
    result[..., other] = x[..., one] * sin + x[..., other] * cos
    return result
