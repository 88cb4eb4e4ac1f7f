"""attnkit behind PyTorch's own flash operators, which serve SDPA's flash back end and `varlen_attn`.

Use `with patch():`, or call `register()` and then `torch.nn.attention.activate_flash_attention_impl("attnkit")`.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.attention
from torch import Tensor

from attnkit.compat import _shared
from attnkit.compat._hooks import swapped, when_imported
from attnkit.compat._switch import Switch
from attnkit.runtime import internals

__all__ = ["patch", "register"]

Gradients = tuple[Tensor | None, ...]


def register(name: str = "attnkit") -> None:
    """Offers attnkit to PyTorch under that name. Nothing changes until the name is activated."""
    torch.nn.attention.register_flash_attention_impl(name, register_fn=_overridden.hold)


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Activates attnkit, in every thread, until the block ends. Then whatever was active before is so again."""
    with _activated.hold():
        yield


@contextlib.contextmanager
def _activate() -> Iterator[None]:
    registry = torch.nn.attention
    if not hasattr(registry, "restore_flash_attention_impl"):  # torch 2.10 cannot undo an activation
        with _overridden.hold():
            yield
        return
    before = registry.current_flash_attention_impl()
    register()
    registry.activate_flash_attention_impl("attnkit")
    try:
        yield
    finally:
        if registry.current_flash_attention_impl() == "attnkit":
            registry.restore_flash_attention_impl()
            if before is not None:
                registry.activate_flash_attention_impl(before)


@contextlib.contextmanager
def _override() -> Iterator[None]:
    kernels: dict[str, Any] = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_flash_attention": _sdpa_forward,
        "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
    }
    if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):  # not in torch 2.11
        kernels["_flash_attention_forward_no_dropout_inplace"] = _flash_forward_into
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in kernels.items():
                # PyTorch has no CPU kernel for these, so the second key takes nothing away.
                for device in ("CUDA", "CPU"):
                    library.impl(name, kernel, device)
        with when_imported("torch.nn.attention.varlen", _steer_varlen):
            yield
    finally:
        library._destroy()


@contextlib.contextmanager
def _steer_varlen(varlen: Any) -> Iterator[None]:
    """torch 2.16's `varlen_attn` tries cuDNN first, and passes on the LSE's gradient only to a back end named FA4."""
    if not hasattr(varlen, "_get_sdp_priority_order"):
        yield
        return
    their_order = varlen._get_sdp_priority_order

    @internals.while_compiling
    def flash_first() -> list[int]:
        asked_for = varlen._is_sdp_priority_order_active()
        return their_order() if asked_for else [torch.nn.attention.SDPBackend.FLASH_ATTENTION.value, *their_order()]

    with contextlib.ExitStack() as undo:
        undo.enter_context(swapped(varlen, "_get_sdp_priority_order", flash_first))
        if hasattr(varlen, "current_flash_attention_impl"):
            undo.enter_context(swapped(varlen, "current_flash_attention_impl", lambda: "FA4"))
        yield


_activated, _overridden = Switch(_activate), Switch(_override)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,  # this and the next are not in torch 2.11, which never passes them
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """(out, lse, rng_state, unused, debug mask) of tensors (B, S, H, D) or (total, H, D)."""
    for name, given in (("alibi_slopes", alibi_slopes), ("seqused_k", seqused_k), ("block_table", block_table)):
        if given is not None and torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
            raise ValueError(
                f"{name} is given and an input requires a gradient, which would be wrong: "
                "PyTorch does not pass it to the backward operator. Call attnkit.attention instead"
            )
    where = _shared.dense_or_packed(query, cum_seq_q, cum_seq_k, max_q, max_k)
    options = _shared.scores(dropout_p, scale, is_causal, (window_size_left, window_size_right), None, alibi_slopes)
    if block_table is None:
        options |= where | _shared.used_keys(query, where, seqused_k)
        return _forward(query, key, value, options, return_debug_mask, num_splits)
    _shared.refuse_with_pages(return_debug_mask=return_debug_mask)
    with _shared.as_kernel(query):
        result = _shared.paged_forward(query, key, value, options | where, block_table, seqused_k, None, num_splits)
    return _results(_shared.laid_out_like(query, result.out), result, may_be_empty=True)


def _flash_forward_into(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    **keywords: Any,
) -> Tensor:
    """Fills `out`, and returns the LSE."""
    for name, given in (("dropout_p", dropout_p), ("return_debug_mask", return_debug_mask)):
        if given:
            raise ValueError(f"{name} is {given}, but this operator returns neither a random state nor a mask")
    result = _flash_forward(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, 0.0, is_causal, False, **keywords)
    _shared.fill(out=(out, result[0]))
    return result[1]


def _flash_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,  # from torch 2.16
) -> Gradients:
    options = _shared.scores(dropout_p, scale, is_causal, (window_size_left, window_size_right))
    options |= _shared.dense_or_packed(query, cum_seq_q, cum_seq_k, max_q, max_k)
    options["dlse"] = grad_logsumexp
    return _backward(grad_out, (query, key, value), out, logsumexp, rng_state, unused, options)


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Tensors are (B, H, S, D). Unlike the public function's, this operator's `is_causal` is anchored bottom right."""
    options = _shared.scores(dropout_p, scale, is_causal) | _shared.dense(query, "bhsd")
    out, lse, *rest = _forward(query, key, value, options, return_debug_mask)
    return out, lse, None, None, query.shape[2], key.shape[2], *rest


def _sdpa_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    philox_offset: Tensor,
    *,
    scale: float | None = None,
) -> Gradients:
    """The edges and lengths are what the forward returned. Only nested tensors have edges, and their own kernel."""
    if any(edges is not None and edges.numel() for edges in (cum_seq_q, cum_seq_k)):
        raise ValueError("cum_seq_q or cum_seq_k is given with dense tensors; expected None, as the forward returned")
    options = _shared.scores(dropout_p, scale, is_causal) | _shared.dense(query, "bhsd")
    return _backward(grad_out, (query, key, value), out, logsumexp, philox_seed, philox_offset, options)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: _shared.Keywords, debug: bool, num_splits: int | None = None
) -> tuple[Tensor, ...]:
    length = 2 if options["layout"] == "bhsd" else 1
    # Otherwise each query sees at least the key at its own position, and the LSE needs no second launch.
    may_be_empty = options["layout"] == "thd" or "key_range" in options or q.shape[length] > k.shape[length]
    turned = _turn_to_memory_order(q, options)
    with _shared.as_kernel(q):
        result = _shared.forward(
            _turn(q, turned), _turn(k, turned), _turn(v, turned), options, q.dtype if debug else None, num_splits
        )
        out = _shared.laid_out_like(q, _turn(result.out, turned))
    return _results(out, result, may_be_empty)


def _results(out: Tensor, result: _shared.Forward, may_be_empty: bool) -> tuple[Tensor, ...]:
    if may_be_empty:
        _shared.mark_empty_rows(result.lse, torch.inf)
    state = _shared.state_or_blank(result)
    if torch.version.hip:  # there the operators carry the seed and the offset as two scalars
        seed, offset = state[0].clone(), state[1].clone()
    else:
        seed, offset = state.view(torch.uint64), state.new_empty((), dtype=torch.uint64)
    return out, result.lse, seed, offset, _shared.probs_or_blank(result)


def _backward(
    dout: Tensor | None,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    options: _shared.Keywords,
) -> Gradients:
    if dout is None:  # how autograd says that no gradient reached the output
        return None, None, None
    state = torch.stack([seed, offset]) if options["dropout_p"] and seed.dim() == 0 else seed
    turned = _turn_to_memory_order(inputs[0], options)
    dout, q, k, v, out = (_turn(x, turned) for x in (dout, *inputs, out))
    found = _shared.backward(dout, q, k, v, out, lse, state, options)
    return tuple(_shared.laid_out_like(x, _turn(dx, turned)) for x, dx in zip(inputs, found[:3], strict=True))


def _turn_to_memory_order(q: Tensor, options: _shared.Keywords) -> bool:
    """Whether q is a transposed view of the other dense layout. If so `options` now asks for that one."""
    turned = q.dim() == 4 and q.stride(1) < q.stride(2)
    if turned:
        options["layout"] = "bshd" if options["layout"] == "bhsd" else "bhsd"
    return turned


def _turn(x: Tensor, turned: bool) -> Tensor:
    return x.transpose(1, 2) if turned else x
