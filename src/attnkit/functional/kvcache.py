"""Attention over a KV cache. docs/decoding.md has the details."""

from typing import Any, Unpack

import torch
from torch import Tensor

from attnkit.functional import call_cache as shortcut
from attnkit.functional.arguments import (
    AttentionOptions,
    Descale,
    Window,
    autocast,
    flag,
    integer,
    parse,
    refuse_gradients,
    require_tensors,
)
from attnkit.ops.attention import autograd as ops
from attnkit.ops.attention import planner
from attnkit.problem import Appendix, Inputs, Options
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import signature

MAX_SPLITS = 1024


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor | int,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    descale: Descale | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Appends k and v to the cache in place, and attends over it. There is no gradient. Returns out, or (out, lse).

    Args:
        q: (B, Sq, H, D). The last query stands at the last key.
        k_cache, v_cache: (B, capacity, Hk, D) and (B, capacity, Hk, Dv), of q's dtype or e4m3.
        cache_seqlens: (B,), or an int: the slots in use before this call. It is not updated.
        k, v: (B, new, Hk, D) and (B, new, Hk, Dv), written from `cache_seqlens` on.
        block_table: (B, pages of a sequence). The caches are then (pages, page size, Hk, ...).
        cache_batch_idx: (B,): each sequence's row of the caches, which may then have any number.
        cache_leftpad: (B,): the slots before this hold padding.
        rotary_cos, rotary_sin: (positions, pairs): rotate q and k, from position `cache_seqlens`.
        rotary_interleaved: Pair channel 2m with 2m + 1. Otherwise, m with m + pairs.
        descale: (q, k, v), each None, a number or (B, heads): the factors of those that are e4m3.
        num_splits: Into how many parts each sequence's keys are cut. If it is given, a sequence's result does not
            depend on the rest of its batch.

    The other arguments are `attention`'s.
    """
    return_lse = flag(return_lse, "return_lse")
    if not isinstance(cache_seqlens, Tensor):
        require_tensors(q=q)
        cache_seqlens = q.new_full((), integer(cache_seqlens, "cache_seqlens"), dtype=torch.int64)
    options = {
        "new": (k, v, rotary_cos, rotary_sin, rotary_interleaved),
        "where": (block_table, cache_batch_idx, num_splits),
        "key_range": (cache_leftpad, cache_seqlens),
        "scale": scale,
        "causal": causal,
        "window": window,
        "alibi_slopes": alibi_slopes,
        "softcap": softcap,
        "sinks": sinks,
        "descale": descale,
    }
    results = shortcut.run(_prepare, q, k_cache, v_cache, options) or ops.kvcache(
        *_parse(q, k_cache, v_cache, **options)
    )
    return (results[0], results[1]) if return_lse else results[0]


def _parse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, *, new: Any, where: Any, **options: Any
) -> tuple[Inputs[Tensor], Appendix[Tensor], Options, bool]:
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if q.ndim != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected (B, Sq, H, D)")
    (k, v, cos, sin, interleaved), (table, rows, splits) = new, where
    appendix = _appendix(k, v, cos, sin)
    if rows is not None:
        require_tensors(cache_batch_idx=rows)
        if table is not None:
            raise ValueError("cache_batch_idx is given with block_table; expected one of them")
    inputs, settled = parse(q, q, q, **options)
    if inputs.q is not q and k is not None:
        appendix = appendix._replace(new_k=autocast(k), new_v=autocast(v))
    refuse_gradients("attention_with_kvcache", (q, k_cache, v_cache, k, v, inputs.sinks))
    settled = settled._replace(appended=0 if k is None else k.shape[1], num_splits=_splits(splits))
    return (
        _with_cache(inputs, k_cache, v_cache, table, rows),
        appendix,
        settled,
        flag(interleaved, "rotary_interleaved"),
    )


def _prepare(*tensors: Tensor, **options: Any) -> tuple[Plan, tuple[Tensor | None, ...]]:
    inputs, appendix, settled, interleaved = _parse(*tensors, **options)
    return planner.kvcache(settled, signature((*inputs, *appendix)), interleaved).plan, (*inputs, *appendix)


def attend_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    num_splits: int | None = None,
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]:
    """`attention` over pages, in any layout of q, for the drop-ins. `key_range` may give a start."""
    require_tensors(k=k_pages, v=v_pages)
    options["key_range"] = ((options.get("key_range") or (None,))[0], key_lengths)
    inputs, settled = parse(q, q, q, **options)
    inputs = _with_cache(inputs._replace(cu_seqlens_k=None), k_pages, v_pages, block_table, None)
    if settled.dropout_p or settled.fp8 or settled.block_q:
        raise ValueError("block_table is given with dropout_p, precision or sparsity; pages take none of them")
    refuse_gradients("attention with a block_table", inputs[:5])
    return ops.attention(inputs, settled._replace(appended=0, num_splits=_splits(num_splits)))


def attend_split(
    q: Tensor, k: Tensor, v: Tensor, num_splits: int, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """`attention` with a given number of KV splits, for the drop-ins."""
    inputs, settled = parse(q, k, v, **options)
    return ops.attention(inputs, settled._replace(num_splits=_splits(num_splits)))


def _splits(count: Any) -> int | None:
    if count is not None and not 1 <= (count := integer(count, "num_splits")) <= MAX_SPLITS:
        raise ValueError(f"num_splits is {count}; expected 1 to {MAX_SPLITS}, or None to have it chosen")
    return count


def _with_cache(
    inputs: Inputs[Tensor], k: Tensor, v: Tensor, table: Tensor | None, rows: Tensor | None
) -> Inputs[Tensor]:
    """The caches go round `parse`, whose autocast would copy them."""
    if table is not None:
        require_tensors(block_table=table)
    return inputs._replace(k=k, v=v, block_table=table, cache_batch_idx=rows)


def _appendix(k: Any, v: Any, cos: Any, sin: Any) -> Appendix[Tensor]:
    if k is not None or v is not None:
        require_tensors(k=k, v=v)
        if k.ndim != 4:
            raise ValueError(f"k has shape {tuple(k.shape)}; expected (B, new, Hk, D)")
    if cos is not None or sin is not None:
        require_tensors(rotary_cos=cos, rotary_sin=sin)
        if k is None or k.shape[1] == 0:
            raise ValueError("rotary_cos is given without new keys; expected k and v")
    return Appendix(k, v, cos, sin)
