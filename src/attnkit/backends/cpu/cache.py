"""Appends to a KV cache. The indices have been checked by then."""

import torch
from torch import Tensor

from attnkit.backends.cpu.e4m3 import LARGEST, to_e4m3
from attnkit.backends.cpu.parts import is_padding
from attnkit.problem import Inputs, NewKV, Problem


def append(problem: Problem, inputs: Inputs[Tensor], new: NewKV[Tensor], interleaved: bool, q: Tensor | None) -> None:
    """Writes the rotated queries to `q`."""
    k, v, cos, sin = new.new_k, new.new_v, new.rotary_cos, new.rotary_sin
    assert k is not None and v is not None and inputs.key_end is not None
    lengths = inputs.key_end.reshape(-1, 1).expand(problem.batch, 1).long()
    at = lengths + torch.arange(k.shape[-2], device="cpu")
    if q is not None and cos is not None and sin is not None:
        query_at = lengths + torch.arange(problem.queries, device="cpu") * problem.windowed
        q.copy_(_rotated(inputs.q.to(problem.lse_dtype), cos[query_at], sin[query_at], interleaved))
        k = _rotated(k.to(problem.lse_dtype), cos[at], sin[at], interleaved)

    rows = torch.arange(problem.batch, device="cpu")[:, None]
    if inputs.block_table is not None:
        page = inputs.k.shape[-2]
        rows, at = inputs.block_table[:, 0, 0].gather(1, at // page), at % page
    elif inputs.cache_batch_idx is not None:
        rows = inputs.cache_batch_idx.reshape(-1, 1)
    rows, written = rows.expand(at.shape), ~is_padding(problem, inputs)
    for cache, x, descale in ((inputs.k, k, inputs.k_descale), (inputs.v, v, inputs.v_descale)):
        if cache.dtype.itemsize == 1:
            if x.dtype != cache.dtype:  # Only an infinity that was there before becomes NaN.
                x = to_e4m3((x.float() / (1 if descale is None else descale)).clamp(-LARGEST, LARGEST) + x * 0)
            cache, x = cache.view(torch.uint8), x.view(torch.uint8)
        cache[rows[written], :, at[written]] = x.transpose(1, 2)[written].to(cache.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is (B, H, S, D), and the others (B, S, pairs)."""
    pairs, cos, sin = cos.shape[-1], cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    one, other = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    result = x.clone()
    result[..., one] = x[..., one] * cos - x[..., other] * sin
    result[..., other] = x[..., one] * sin + x[..., other] * cos
    return result
