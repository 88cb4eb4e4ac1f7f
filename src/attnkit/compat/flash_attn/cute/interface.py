"""FlashAttention-4's functions. Both return `(out, lse)`, and gradients flow from both.

The arguments that only steer upstream's scheduling or tiles change no result, and are not read.
"""

from typing import Any, NamedTuple

from torch import Tensor

from attnkit.compat import _ragged
from attnkit.compat._hand_back import Unserved, refuse
from attnkit.compat._shared import scores

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]


class TensorwiseScales(NamedTuple):
    """The factors (B, Hk) of e4m3 inputs."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor]:
    """q is (B, Sq, H, D). The LSE is (B, H, Sq), or (B, Sq, H) with `qv`."""
    refuse(_NO_LISTS, block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    _refuse(score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, gather_kv_indices)
    options = scores(0.0, softmax_scale, causal, window_size, softcap, None, deterministic) | {"sinks": learnable_sink}
    return _attend(q, k, v, qv, _ragged.Sequences(), options, scales, num_splits)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: Any = None,
) -> tuple[Tensor, Tensor]:
    """Queries and keys are each packed if their edges are given, and dense if not. Keys may also be in pages."""
    _refuse(score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, gather_kv_indices)
    options = scores(0.0, softmax_scale, causal, window_size, softcap, None, deterministic) | {"sinks": learnable_sink}
    where = _ragged.Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, page_table)
    # A fixed split is asked for to make results independent of the batch, which they also are with no split.
    return _attend(q, k, v, qv, where, options, scales, num_splits if seqlen_k_per_split is None else 1)


_NO_LISTS = "see attnkit.sparse.Pattern"


def _refuse(score_mod: Any, score_mod_bwd: Any, mask_mod: Any, blocks: Any, indices: Any) -> None:
    refuse("it is written in the CuTe DSL", score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(_NO_LISTS, block_sparse_tensors=blocks, gather_kv_indices=indices)


def _attend(
    q: Any, k: Any, v: Tensor, qv: Tensor | None, where: _ragged.Sequences, options: Any, scales: Any, num_splits: int
) -> tuple[Tensor, Tensor]:
    if scales is not None and type(scales).__name__ != "TensorwiseScales":  # upstream's own class, or ours
        raise Unserved("block scales", f"scales is a {type(scales).__name__}; attnkit takes only TensorwiseScales")
    latent = qv is not None
    if q is None and k is None and latent:
        q, k, qv = qv, v, None
    descale = TensorwiseScales() if scales is None else scales
    out, lse = _ragged.attend(q, k, v, where, options, qv=qv, descale=descale, num_splits=num_splits)
    return out, lse.mT.contiguous() if latent else lse
