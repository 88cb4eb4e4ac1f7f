"""The one call behind FlashAttention-3's and -4's functions, in which queries and keys each lie in their own way.

Nothing here reads a length on the host.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._hand_back import Unserved
from attnkit.compat._shared import Keywords
from attnkit.functional.attention import AttentionGradients, attention
from attnkit.functional.kvcache import attend_paged, attend_split
from attnkit.ops.attention.validate import MAX_KEY_SIZE
from attnkit.ops.checks import integer, require_tensors
from attnkit.problem import E4M3

Descale = tuple[Tensor | None, Tensor | None, Tensor | None]


class Sequences(NamedTuple):
    """A tensor with edges is (total, H, D), and one without is (B, S, H, D). The fields have upstream's names."""

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    leftpad_k: Any = None
    page_table: Any = None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    where: Sequences,
    options: Keywords,
    *,
    qv: Tensor | None = None,
    descale: Descale = (None, None, None),
    chunk: int = 0,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    """(out, lse). Rows past `seqused_q` give 0 and -inf, whatever they hold."""
    check(q, k, v, where)
    if (chunk := integer(chunk, "attention_chunk")) < 0:
        raise ValueError(f"attention_chunk is {chunk}; expected a length, or 0 for none")
    if qv is not None:
        q, k = _with_qv(q, k, v, qv)
    if k.dtype == E4M3:
        options = options | {"descale": factors(q, k, descale)}
    if where.seqused_q is None:
        return _attend(q, k, v, where, options, chunk, num_splits)
    used = _used_rows(q, where)
    if q.dtype != E4M3:  # which has no gradient for a NaN to reach
        q = q.where(used[..., None, None], 0)
    out, lse = _attend(q, k, v, where, options, chunk, num_splits)
    return out.where(used[..., None, None], 0), lse.where(used[..., None, :], -torch.inf)


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, where: Sequences, options: Keywords
) -> AttentionGradients:
    """`attend`'s gradients without autograd, where queries and keys are both packed or both dense."""
    check(q, k, v, where)
    cu_q, cu_k, used_q, used_k, *_ = where
    options = options | _shared.dense_or_packed(q, cu_q, cu_k, None, None)
    options |= _shared.used_keys(q, options, used_k)
    if used_q is not None:
        used = _used_rows(q, where)
        dout, q, out = (x.where(used[..., None, None], 0) for x in (dout, q, out))
        lse = lse.where(used[..., None, :], torch.inf)
        options["q_offset"] = (used_k if used_k is not None else k.shape[1] if cu_k is None else cu_k.diff()) - used_q
    return _shared.backward(dout, q, k, v, out, lse, None, options)


def check(q: Tensor, k: Tensor, v: Tensor, where: Sequences) -> None:
    require_tensors(q=q, k=k, v=v)
    for name, x, edges in (("q", q, "cu_seqlens_q"), ("k", k, "cu_seqlens_k"), ("v", v, "cu_seqlens_k")):
        if x.dim() != (rank := 4 if getattr(where, edges) is None else 3):
            how = "without" if rank == 4 else "with"
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {rank} dimensions {how} {edges}")
    if where.page_table is not None and where.cu_seqlens_k is not None:
        raise ValueError("page_table is given with cu_seqlens_k; expected seqused_k for the lengths")
    batch = count(q, where.cu_seqlens_q)
    for name, x in zip(Sequences._fields, where, strict=True):
        if x is not None:
            check_indices(name, x, q, batch + name.startswith("cu_"), 2 if name == "page_table" else 1)
    if where.page_table is None and where.cu_seqlens_k is None and k.shape[0] != batch:
        raise ValueError(f"k has shape {tuple(k.shape)}; expected q's {batch} sequences")


def count(x: Tensor, edges: Any) -> int:
    """The sequences of a packed or dense tensor."""
    return edges.numel() - 1 if isinstance(edges, Tensor) else x.shape[0]


def check_indices(name: str, x: Tensor, q: Tensor, rows: int, rank: int = 1) -> None:
    require_tensors(**{name: x})
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; expected torch.int32 or torch.int64")
    if x.dim() != rank or x.shape[0] != rows or x.device != q.device:
        expected = f"({rows},{' any' * (rank - 1)}) on {q.device}"
        raise ValueError(f"{name} has shape {tuple(x.shape)} on {x.device}; expected {expected}")


def factors(q: Tensor, k: Tensor, descale: Descale) -> Descale:
    """Upstream gives all three by key head, and reads none for a tensor that is not e4m3."""
    for_q = descale[0] if q.dtype == E4M3 else None
    if isinstance(for_q, Tensor) and for_q.dim() == 2 and for_q.shape[1] == k.shape[-2]:
        for_q = for_q.repeat_interleave(int(q.shape[-2] // k.shape[-2]), 1)
    return for_q, descale[1], descale[2]


def owners(edges: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each packed row's sequence, and its index there. Rows past the last edge continue the last sequence."""
    rows = torch.arange(total, device=edges.device)
    owner = torch.searchsorted(edges[1:-1].long().contiguous(), rows, right=True)
    return owner, rows - edges[owner]


def _used_rows(q: Tensor, where: Sequences) -> Tensor:
    if where.cu_seqlens_q is None:
        return torch.arange(q.shape[1], device=q.device) < where.seqused_q[:, None]
    owner, index = owners(where.cu_seqlens_q, q.shape[0])
    return index < where.seqused_q[owner]


def check_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> None:
    require_tensors(qv=qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv has shape {tuple(qv.shape)}; expected {(*q.shape[:-1], v.shape[-1])}")
    if v.dtype == E4M3:
        raise Unserved("qv in FP8", "qv is given with e4m3 values, which attnkit does not take")
    if (size := k.shape[-1] + v.shape[-1]) > MAX_KEY_SIZE:
        raise Unserved("wide qv", f"qv makes heads of {size} channels; attnkit takes up to {MAX_KEY_SIZE}")


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
    """q . k + qv . v is one product over wider heads, whose default scale is upstream's too."""
    check_qv(q, k, v, qv)
    return torch.cat([qv, q], -1), _side_by_side(v, k)


def _side_by_side(v: Tensor, k: Tensor) -> Tensor:
    """Servers keep both in one latent cache, which then needs no copy."""
    if not (torch.compiler.is_compiling() or k.requires_grad or v.requires_grad):
        one_buffer = v._base is not None and v._base is k._base and v.stride() == k.stride() and v.stride(-1) == 1
        if one_buffer and v.shape[:-1] == k.shape[:-1] and k.storage_offset() == v.storage_offset() + v.shape[-1]:
            return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, where: Sequences, options: Keywords, chunk: int, num_splits: int
) -> tuple[Tensor, Tensor]:
    """Brings queries and keys to one layout: packed if either is, or if chunks will cut them up."""
    cu_q, cu_k, used_q, used_k, start, table = where
    dense_shape = None
    if chunk or cu_q is not None or cu_k is not None:
        if cu_q is None:
            dense_shape, cu_q, q = q.shape[:2], _even_edges(q), q.flatten(0, 1)
        if cu_k is None and table is None:
            cu_k, k, v = _even_edges(k), k.flatten(0, 1), v.flatten(0, 1)
        options = options | {"layout": "thd", "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    if used_k is None and (table is not None or chunk or used_q is not None):
        keys = k.shape[1] if table is None else _shared.capacity(k, table)
        used_k = q.new_full((count(q, cu_q),), keys, dtype=torch.int32) if cu_k is None else cu_k.diff()
    if used_k is not None or start is not None:
        options = options | {"key_range": (start, used_k)}
    if used_k is not None and (table is None or chunk or used_q is not None):
        used_q = used_q if used_q is not None else q.shape[1] if cu_q is None else cu_q.diff()
        options["q_offset"] = used_k - used_q
    if chunk and cu_q.numel() > 1:
        options, table = _in_chunks(options, table, used_q, q.shape[0], chunk)
    out, lse = _run(q, k, v, table, options, num_splits if num_splits > 0 else None)
    if dense_shape is None:
        return out, lse
    return out.unflatten(0, dense_shape), lse.unflatten(1, dense_shape).transpose(0, 1).contiguous()


def _even_edges(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _run(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, options: Keywords, num_splits: int | None
) -> tuple[Tensor, Tensor]:
    if table is not None:
        with torch.no_grad():
            out, lse = attend_paged(q, k, v, table, options["key_range"][1], num_splits, **options)
        return _shared.without_backward(out, q, k, v, options.get("sinks")), lse
    if num_splits is None:
        return attention(q, k, v, return_lse=True, **options)
    return attend_split(q, k, v, num_splits, **options)


def _in_chunks(
    options: Keywords, table: Tensor | None, queries: Tensor, total: int, chunk: int
) -> tuple[Keywords, Tensor | None]:
    """Makes each chunk's queries a packed sequence of their own, which sees only that chunk's keys.

    n queries touch at most n // chunk + 2 chunks. That bounds the pieces, and those left over are empty.
    """
    cu_q, cu_k, (start, end) = options["cu_seqlens_q"], options["cu_seqlens_k"], options["key_range"]
    start = torch.zeros_like(end) if start is None else start
    first = (options["q_offset"] - start).long()  # the first query's position; chunks count from the first key
    pieces = (first + (queries - 1).clamp(min=0)) // chunk - first // chunk + 1
    edges = torch.nn.functional.pad(pieces.cumsum(0), (1, 0))
    owner, index = owners(edges, 2 * pieces.shape[0] + total // chunk)
    spare, first, start = index >= pieces[owner], first[owner], start[owner]

    position = (first // chunk + index) * chunk
    q_begin = torch.where(spare, cu_q.diff()[owner], (position - first).clamp(min=0))
    low, high = (start + x.clamp(min=0).minimum(end[owner] - start) for x in (position, position + chunk))
    k_begin: Any = 0
    if table is None:
        k_begin = torch.where(spare, cu_k.diff()[owner], low * (index > 0))
        cu_k = torch.cat([cu_k[owner] + k_begin, cu_k[-1:]])
    cut = {
        "cu_seqlens_q": torch.cat([cu_q[owner] + q_begin, cu_q[-1:]]),
        "cu_seqlens_k": cu_k,
        "key_range": ((low - k_begin) * ~spare, (high - k_begin) * ~spare),
        "q_offset": start + first + q_begin - k_begin,
    }
    if "descale" in options:
        cut["descale"] = rows_of(options["descale"], owner)
    return options | cut, None if table is None else table[owner]


def rows_of(descale: Descale, owner: Tensor) -> Any:
    return tuple(x[owner] if isinstance(x, Tensor) and x.dim() == 2 else x for x in descale)
