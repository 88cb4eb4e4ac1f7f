"""Attention over a KV cache. docs/decoding.md and docs/serving.md have the details."""

from typing import Any, Unpack

from torch import Tensor

from attnkit.functional.arguments import AttentionOptions, Descale, ScoreMod, Window, autocast, parse
from attnkit.ops.attention import operators
from attnkit.ops.checks import flag, integer, refuse_gradients, tensor
from attnkit.problem import Sparsity
from attnkit.runtime.plan_cache import Settings, Tensors

MAX_SPLITS = 1024


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor | int,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    sparsity: Sparsity | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Tensor | None = None,
    descale: Descale | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Any:
    """Appends k and v to the cache in place, and attends over it. There is no gradient. Returns out, or (out, lse).

    Args:
        q: (B, Sq, H, D). The last query stands at the last key.
        k_cache, v_cache: (B, capacity, Hk, D) and (B, capacity, Hk, Dv), of q's dtype or e4m3.
        cache_seqlens: (B,), or an int: the slots in use before this call. It is not updated.
        k, v: (B, new, Hk, D) and (B, new, Hk, Dv), written from `cache_seqlens` on. Where v_cache is a view of
            k_cache's first channels, k alone is given.
        cu_seqlens_q: (B + 1,) edges. q, k and v are then packed, (total, heads, ...), and the LSE is (H, total).
        block_table: (B, pages of a sequence). The caches are then (pages, page size, Hk, ...).
        cache_batch_idx: (B,): each sequence's row of the caches, which may then have any number.
        cache_leftpad: (B,): the slots before this hold padding.
        rotary_cos, rotary_sin: (positions, pairs): rotate q and k, from position `cache_seqlens`.
        rotary_interleaved: Pair channel 2m with 2m + 1. Otherwise, m with m + pairs.
        mask: Bool, (B, Sq, Sq) or broadcast to it: which of the last Sq keys each query sees, beside all earlier ones.
            With `cu_seqlens_q` it is square, and each sequence takes its top left corner.
        sparsity: A pattern over this call's queries and the slots of the cache.
        descale: (q, k, v), each None, a number or (B, heads): the factors of those that are e4m3.
        score_mod: Its i counts this call's queries from 0, and its j the slots of the cache.
        num_splits: Into how many parts each sequence's keys are cut. If it is given, a sequence's result does not
            depend on the rest of its batch.

    The other arguments are `attention`'s.
    """
    return_lse = flag(return_lse, "return_lse")
    options: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "alibi_slopes": alibi_slopes,
        "softcap": softcap,
        "score_mod": score_mod,
        "sinks": sinks,
        "descale": descale,
    }
    if sparsity is not None:
        options["sparsity"] = sparsity
    if batch_invariant is not False:
        options["batch_invariant"] = batch_invariant
    tensors, settings = _over_cache(q, k_cache, v_cache, block_table, num_splits, options)
    if cu_seqlens_q is not None:
        if q.ndim != 3:
            raise ValueError(f"q has shape {tuple(q.shape)}; expected (total, H, D) with cu_seqlens_q")
        tensors["cu_seqlens_q"], settings["layout"] = tensor(cu_seqlens_q, "cu_seqlens_q"), "thd"
    elif q.ndim != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected (B, Sq, H, D), or cu_seqlens_q")
    if mask is not None:
        tensors["tree_mask"] = tensor(mask, "mask")
    if k is not None or v is not None:
        tensors["new_k"] = tensor(k, "k")
        if v is not None:
            tensors["new_v"] = tensor(v, "v")
        if tensors["q"] is not q:
            tensors |= {name: autocast(tensors[name]) for name in ("new_k", "new_v") if name in tensors}
    if rotary_cos is not None or rotary_sin is not None:
        tensors["rotary_cos"], tensors["rotary_sin"] = (
            tensor(rotary_cos, "rotary_cos"),
            tensor(rotary_sin, "rotary_sin"),
        )
    settings["interleaved"] = flag(rotary_interleaved, "rotary_interleaved")
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx is given with block_table; expected one of them")
        tensors["cache_batch_idx"] = tensor(cache_batch_idx, "cache_batch_idx")
    if cache_leftpad is not None:
        tensors["key_start"] = tensor(cache_leftpad, "cache_leftpad")
    if isinstance(cache_seqlens, Tensor):
        tensors["key_end"] = tensor(cache_seqlens, "cache_seqlens")
    else:
        settings["cache_length"] = integer(cache_seqlens, "cache_seqlens")
    refuse_gradients("attention_with_kvcache", tensors.values())
    out, lse = operators.kvcache(tensors, settings, not return_lse)
    return (out, lse) if return_lse else out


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
    options["key_range"] = ((options.get("key_range") or (None,))[0], key_lengths)
    tensors, settings = _over_cache(q, k_pages, v_pages, block_table, num_splits, options)
    tensors.pop("cu_seqlens_k", None)
    if settings.get("dropout_p") or "fp8" in settings or "block_q" in settings:
        raise ValueError("block_table is given with dropout_p, precision or sparsity; pages take none of them")
    refuse_gradients("attention with a block_table", tensors.values())
    out, lse, *_ = operators.forward(tensors, settings)
    return out, lse


def attend_split(
    q: Tensor, k: Tensor, v: Tensor, num_splits: int, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """`attention` with a given number of KV splits, for the drop-ins."""
    tensors, settings = parse(q, k, v, options)
    out, lse, *_ = operators.forward(tensors, settings | {"num_splits": _splits(num_splits)})
    return out, lse


def _splits(count: Any) -> int:
    if not 1 <= (count := integer(count, "num_splits")) <= MAX_SPLITS:
        raise ValueError(f"num_splits is {count}; expected 1 to {MAX_SPLITS}, or None to have it chosen")
    return count


def _over_cache(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, num_splits: int | None, options: Any
) -> tuple[Tensors, Settings]:
    """The caches go round `parse`, whose autocast would copy them."""
    tensors, settings = parse(q, q, q, options)
    tensors["k"], tensors["v"], settings["appended"] = tensor(k, "k_cache"), tensor(v, "v_cache"), 0
    if table is not None:
        tensors["block_table"] = tensor(table, "block_table")
    if num_splits is not None:
        settings["num_splits"] = _splits(num_splits)
    return tensors, settings
