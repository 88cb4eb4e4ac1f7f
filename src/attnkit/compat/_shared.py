"""What FlashAttention's descendants have in common: their options, and a forward and backward as separate calls."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkit.functional.attention import AttentionGradients, attention, attention_backward, attention_probs
from attnkit.functional.kvcache import MAX_SPLITS, attend_paged, attend_split
from attnkit.ops.checks import require_tensors
from attnkit.ops.rng import draw_rng_state

Keywords = dict[str, Any]
"""Keyword arguments for `attention`."""


class Forward(NamedTuple):
    out: Tensor
    lse: Tensor
    probs: Tensor | None
    rng_state: Tensor | None
    """None without dropout."""


def dense(q: Tensor, layout: str = "bshd") -> Keywords:
    """`attention` takes any rank, and would read packed tokens that came here by mistake as one long sequence."""
    require_tensors(q=q)
    if q.dim() != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected 4 dimensions, in the order {layout!r}")
    return {"layout": layout}


def packed(cu_q: Tensor | None, cu_k: Tensor | None, max_q: int | None, max_k: int | None) -> Keywords:
    return {"layout": "thd", "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": max_q, "max_seqlen_k": max_k}


def dense_or_packed(
    q: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, max_q: int | None, max_k: int | None
) -> Keywords:
    return dense(q) if cu_q is None and cu_k is None else packed(cu_q, cu_k, max_q, max_k)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Views of (B, S, 3, H, D), or of (B, S, H + 2 * Hk, D)."""
    require_tensors(qkv=qkv)
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        return qkv.unbind(2)
    if qkv.dim() != 4 or num_heads_q is None or (rest := qkv.shape[2] - num_heads_q) <= 0 or rest % 2:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "expected (B, S, 3, H, D), or (B, S, num_heads_q + 2 * Hk, D)"
        )
    return qkv.split([num_heads_q, rest // 2, rest // 2], 2)


def number(value: Any) -> Any:
    """Compiled extensions take a constant tensor of one element wherever they take a number."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad else value


def sides(window: Any) -> Any:
    """Upstream takes any pair of integers, in a tensor or an array too, and leaves a negative side open."""
    if not isinstance(window, tuple | list):
        if not hasattr(window, "tolist"):
            return window
        window = window.tolist()
    if not isinstance(window, tuple | list) or len(window) != 2:
        return window
    left, right = _side(window[0]), _side(window[1])
    return None if left is None and right is None else (left, right)


def _side(side: Any) -> Any:
    side = number(side)
    return None if isinstance(side, int | numbers.Integral) and side < 0 else side


def cap(softcap: Any) -> Any:
    """Upstream has no cap unless this is positive."""
    softcap = number(softcap)
    return None if isinstance(softcap, float | numbers.Real) and softcap <= 0 else softcap


def constant(x: Any) -> Any:
    """Upstream gives slopes and rotary tables no gradient, even if they are parameters."""
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def scores(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Any = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
) -> Keywords:
    """The options that act on the scores, in flash-attn's order."""
    return {
        "dropout_p": number(dropout_p),
        "scale": number(scale),
        "causal": number(causal) or False,
        "window": sides(window),
        "softcap": cap(softcap),
        "alibi_slopes": constant(alibi_slopes),
        "deterministic": deterministic or None,  # False is only upstream's default, so PyTorch's switch still counts
    }


def used_keys(q: Tensor, where: Keywords, seqused_k: Tensor | None, leftpad_k: Tensor | None = None) -> Keywords:
    """Keys [leftpad_k, seqused_k) of each sequence. The last query stands at the last key used, not the last stored."""
    if seqused_k is None and leftpad_k is None:
        return {}
    cu_q = where.get("cu_seqlens_q")
    if where["layout"] == "thd":
        require_tensors(cu_seqlens_q=cu_q)
    batch = len(q) if cu_q is None else cu_q.numel() - 1
    for name, bound in (("seqused_k", seqused_k), ("leftpad_k", leftpad_k)):
        if bound is not None:
            require_tensors(**{name: bound})
            if bound.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} has dtype {bound.dtype}; expected torch.int32 or torch.int64")
            if bound.shape != (batch,) or bound.device != q.device:
                raise ValueError(
                    f"{name} has shape {tuple(bound.shape)} on {bound.device}; expected {(batch,)} on {q.device}"
                )
    q_offset = None if seqused_k is None else seqused_k - (q.shape[1] if cu_q is None else cu_q.diff())
    return {"key_range": (leftpad_k, seqused_k), "q_offset": q_offset}


def paged_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Keywords,
    block_table: Tensor,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    num_splits: int | None = None,
) -> Forward:
    """k and v are pages (pages, page size, Hk, D). Without `seqused_k`, `cu_seqlens_k` gives the keys' lengths."""
    if seqused_k is None:
        edges = options.get("cu_seqlens_k")
        if not isinstance(edges, Tensor):
            raise ValueError("block_table is given without the keys' lengths; expected seqused_k or cu_seqlens_k")
        seqused_k = edges.diff()
    options = options | {"cu_seqlens_k": None, "key_range": (leftpad_k, None)}
    with torch.no_grad():
        out, lse = attend_paged(q, k, v, block_table, seqused_k, num_splits or None, **options)
    return Forward(without_backward(out, q, k, v), lse, None, None)


def without_backward(out: Tensor, *inputs: Any) -> Tensor:
    """Ties the output of attention over pages to its inputs, so that a backward fails and is not silently cut short."""
    tracked = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad] if torch.is_grad_enabled() else []
    return _NoBackward.apply(out, *tracked) if tracked else out


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func needs this to be apart from the forward."""

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        raise NotImplementedError("attention with a block_table or page_table has no backward")


def refuse_with_pages(**given: Any) -> None:
    for name, value in given.items():
        if value:
            raise ValueError(f"{name} is {value}, which is not offered with a block_table")


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Keywords,
    probs_dtype: torch.dtype | None = None,
    num_splits: int | None = None,
) -> Forward:
    """Only `out` has a gradient. A `probs_dtype` asks for the signed probabilities, under the same dropout mask."""
    if options["dropout_p"] and "rng_state" not in options:
        options = options | {"rng_state": draw_rng_state(q.device)}
    if not num_splits:
        out, lse = attention(q, k, v, return_lse=True, **options)
    elif 1 <= num_splits <= MAX_SPLITS:
        out, lse = attend_split(q, k, v, num_splits, **options)
    else:
        raise ValueError(f"num_splits is {num_splits}; expected 1 to {MAX_SPLITS}, or None or 0 to have it chosen")
    probs = None if probs_dtype is None else attention_probs(q, k, out_dtype=probs_dtype, **options)
    return Forward(out, lse.detach() if lse.requires_grad else lse, probs, options.get("rng_state"))


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor | None, options: Keywords
) -> AttentionGradients:
    """Without dropout, callers hand over any placeholder as `rng_state`."""
    if not options["dropout_p"]:
        rng_state = None
    elif isinstance(rng_state, Tensor) and rng_state.dtype == torch.uint64:
        rng_state = rng_state.view(torch.int64)
    with as_kernel(q):
        return attention_backward(dout, q, k, v, out, lse, rng_state=rng_state, **options)


def as_kernel(q: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Turns off autograd and autocast, neither of which reaches inside the kernels that we stand in for."""
    require_tensors(q=q)
    return _uncast(q.device.type) if torch.is_autocast_enabled(q.device.type) else torch.no_grad()


@contextlib.contextmanager
def _uncast(device_type: str) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device_type, enabled=False):
        yield


def state_or_blank(result: Forward) -> Tensor:
    """Without dropout the state is left uninitialised, as upstream's is: filling it would cost a launch."""
    return result.out.new_empty(2, dtype=torch.int64) if result.rng_state is None else result.rng_state


def probs_or_blank(result: Forward) -> Tensor:
    return result.out.new_empty(0) if result.probs is None else result.probs


def mark_empty_rows(lse: Tensor, value: float) -> None:
    """Replaces the LSE of each row that sees no key, in one launch. NaN stays NaN."""
    lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=value)


def fill(**pairs: tuple[Tensor | None, Tensor]) -> None:
    """Copies each result into the caller's buffer, if there is one. One bad buffer leaves them all unwritten."""
    given = {name: (buffer, result) for name, (buffer, result) in pairs.items() if buffer is not None}
    for name, (buffer, result) in given.items():
        check_buffer(name, buffer, result)
    with torch.no_grad():
        for buffer, result in given.values():
            buffer.copy_(result)


def capacity(k_cache: Tensor, block_table: Tensor | None) -> Any:
    """A sequence's slots. A wrong rank gives some number, so that the call goes on to name it."""
    require_tensors(k_cache=k_cache)
    pages = math.prod(block_table.shape[1:]) if isinstance(block_table, Tensor) else 1
    slots: Any = pages * math.prod(k_cache.shape[1:2])
    return slots.to(k_cache.device) if isinstance(slots, Tensor) else slots  # as it is under `jit.trace`


def fill_gradients(
    found: AttentionGradients, dq: Tensor | None, dk: Tensor | None, dv: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(dq, dk, dv, delta), for flash-attn's private backwards, whose callers count on buffers of half precision.

    Rings start their sums with `buffer.to(torch.float32)`. For an fp32 buffer that is no copy, so the next step would
    overwrite the sum.
    """
    for name, buffer in (("dq", dq), ("dk", dk), ("dv", dv)):
        if isinstance(buffer, Tensor) and buffer.dtype not in (torch.float16, torch.bfloat16):
            raise TypeError(
                f"{name} has dtype {buffer.dtype}; expected torch.float16 or torch.bfloat16, as flash-attn does. "
                "attnkit.attention_backward and attnkit.parallel take other dtypes"
            )
    fill(dq=(dq, found.dq), dk=(dk, found.dk), dv=(dv, found.dv))
    return found.dq if dq is None else dq, found.dk if dk is None else dk, found.dv if dv is None else dv, found.delta


def into(out: Tensor | None, result: Tensor) -> Tensor:
    """The caller's buffer, filled; or the result, if there is none."""
    if out is None:
        return result
    fill(out=(out, result))
    return out


def check_buffer(name: str, buffer: Tensor, result: Tensor) -> None:
    require_tensors(**{name: buffer})
    if not buffer.is_floating_point():
        raise TypeError(f"{name} has dtype {buffer.dtype}; expected {result.dtype}")
    if buffer.shape != result.shape or buffer.device != result.device:
        raise ValueError(
            f"{name} has shape {tuple(buffer.shape)} on {buffer.device}; "
            f"expected {tuple(result.shape)} on {result.device}"
        )


def laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """PyTorch promises the strides of `empty_like(model)`. Only an unusual order of axes needs the copy."""
    if x.stride() == model.stride() or x.shape[:-1] != model.shape[:-1]:
        return x
    blank = torch.empty_like(model)
    if x.shape != model.shape:  # Values of another size get the same order of axes, with the channels last.
        if torch.compiler.is_compiling():
            return x
        order = sorted(range(x.ndim - 1), key=blank.stride, reverse=True)
        blank = torch.empty_permuted(x.shape, [*order, x.ndim - 1], dtype=x.dtype, device=x.device)
    same = all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), blank.stride(), strict=True))
    return x if same else blank.copy_(x)
