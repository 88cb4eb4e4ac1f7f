"""FlashAttention-3's cache call. It has more than `attention_with_kvcache`: keys packed their own way, chunks, `qv`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.compat import _ragged, _shared
from attnkit.compat._ragged import Descale, Sequences
from attnkit.compat._shared import Keywords
from attnkit.functional.kvcache import attention_with_kvcache
from attnkit.ops.checks import integer, require_tensors
from attnkit.ops.rotary.operators import rotate
from attnkit.problem import E4M3


class New(NamedTuple):
    """The keys and values to append, and how they and the queries are rotated."""

    k: Any = None
    v: Any = None
    cu_seqlens: Tensor | None = None
    cos: Any = None
    sin: Any = None
    positions: Tensor | None = None
    interleaved: bool = True


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: New,
    where: Sequences,
    rows: Tensor | None,
    options: Keywords,
    qv: Tensor | None,
    descale: Descale,
    chunk: int,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """`where.seqused_k` counts the slots in use before the append, and `rows` is each sequence's row."""
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    lengths, table = where.seqused_k, where.page_table
    if lengths is None:
        if new.k is not None:
            raise ValueError("k is given without cache_seqlens, which says where it is written")
        lengths = _shared.capacity(k_cache, table)
    scales = _ragged.factors(q, k_cache, descale) if k_cache.dtype == E4M3 else None
    is_packed_alike = new.cu_seqlens is (None if new.k is None else where.cu_seqlens_q)
    if (
        is_packed_alike
        and not chunk
        and all(x is None for x in (qv, new.positions, where.cu_seqlens_k, where.seqused_q))
    ):
        return attention_with_kvcache(
            q,
            k_cache,
            v_cache,
            cache_seqlens=lengths,
            k=new.k,
            v=new.v,
            cu_seqlens_q=where.cu_seqlens_q,
            block_table=table,
            cache_batch_idx=rows,
            cache_leftpad=where.leftpad_k,
            rotary_cos=new.cos,
            rotary_sin=new.sin,
            rotary_interleaved=new.interleaved,
            descale=scales,
            num_splits=num_splits if num_splits > 0 else None,
            return_lse=True,
            **{name: options[name] for name in ("scale", "causal", "window", "softcap")},
        )
    batch = _ragged.count(q, where.cu_seqlens_q)
    if not isinstance(lengths, Tensor):
        lengths = q.new_full((batch,), integer(lengths, "cache_seqlens"), dtype=torch.int32)
    elif lengths.dim() == 0:
        lengths = lengths.expand(batch)
    where = where._replace(seqused_k=lengths, page_table=_as_pages(q, batch, table, rows))
    _ragged.check(q, k_cache, v_cache, where)
    if new.k is None and new.v is None:
        if new.cos is not None or new.sin is not None:
            raise ValueError("rotary_cos is given without new keys; expected k and v")
    else:
        _check(new, q, batch)
        if qv is not None:
            _ragged.check_qv(q, k_cache, v_cache, qv)  # a refusal must leave the cache as it was
        if new.cos is not None or new.sin is not None:
            q, new = _rotated(q, new, where, bool(options["causal"] or options["window"] or chunk))
        where = where._replace(seqused_k=lengths + _append(q, k_cache, v_cache, new, where, scales))
    return _ragged.attend(
        q, k_cache, v_cache, where, options, qv=qv, descale=descale, chunk=chunk, num_splits=num_splits
    )


def _as_pages(q: Tensor, batch: int, table: Tensor | None, rows: Tensor | None) -> Tensor:
    """A cache without pages is one with a page for each sequence."""
    if rows is None:
        return torch.arange(batch, dtype=torch.int32, device=q.device)[:, None] if table is None else table
    if table is not None:
        raise ValueError("cache_batch_idx is given with page_table; expected one of them")
    _ragged.check_indices("cache_batch_idx", rows, q, batch)
    return rows[:, None]


def _check(new: New, q: Tensor, batch: int) -> None:
    require_tensors(k=new.k, v=new.v)
    if new.cu_seqlens is not None:
        _ragged.check_indices("cu_seqlens_k_new", new.cu_seqlens, q, batch + 1)
    if new.k.dim() != (4 if new.cu_seqlens is None else 3):
        expected = "(B, new, Hk, D)" if new.cu_seqlens is None else "(total, Hk, D) with cu_seqlens_k_new"
        raise ValueError(f"k has shape {tuple(new.k.shape)}; expected {expected}")
    if new.positions is not None:
        _ragged.check_indices("rotary_seqlens", new.positions, q, batch)


def _rotated(q: Tensor, new: New, where: Sequences, queries_advance: bool) -> tuple[Tensor, New]:
    positions, cu_q = where.seqused_k if new.positions is None else new.positions, where.cu_seqlens_q

    def turn(x: Tensor, offsets: Tensor, edges: Tensor | None) -> Tensor:
        return rotate(x, new.cos, new.sin, offsets, edges, new.interleaved)

    if queries_advance:
        q = turn(q, positions, cu_q)
    elif cu_q is None:
        q = turn(q.flatten(1, 2)[:, None], positions, None).reshape(q.shape)
    else:
        q = turn(q[:, None], positions[_ragged.owners(cu_q, q.shape[0])[0]], None)[:, 0]
    return q, new._replace(k=turn(new.k, positions, new.cu_seqlens))


def _append(q: Tensor, k_cache: Tensor, v_cache: Tensor, new: New, where: Sequences, scales: Any) -> Any:
    """Writes the new tokens through a cache call with no query heads, and returns how many each sequence got."""
    places = {"cache_seqlens": where.seqused_k, "block_table": where.page_table, "cu_seqlens_q": new.cu_seqlens}
    no_queries = q.new_empty(*new.k.shape[:-2], 0, q.shape[-1])
    attention_with_kvcache(
        no_queries, k_cache, v_cache, k=new.k, v=new.v, descale=scales and (None, *scales[1:]), **places
    )
    return new.k.shape[1] if new.cu_seqlens is None else new.cu_seqlens.diff()
