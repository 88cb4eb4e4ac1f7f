"""What `sdpa.patch()` puts in PyTorch's place: the drop-in where it can serve, and PyTorch's function elsewhere."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from attnkit.compat import _hand_back, _sdpa, _shared
from attnkit.compat._hooks import swapped
from attnkit.functional.arguments import autocast
from attnkit.ops.attention.validate import MAX_HEAD_SIZE
from attnkit.ops.checks import FLOATS
from attnkit.runtime import internals

Tensors = Any
"""The query, key and value, and then the mask if there is one."""

PLAIN = (Tensor, torch.nn.Parameter)

_theirs: Callable[..., Tensor] = F.scaled_dot_product_attention


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    global _theirs
    if F.scaled_dot_product_attention is not scaled_dot_product_attention:
        _theirs = F.scaled_dot_product_attention
    # TorchScript then compiles a call of ours to PyTorch's operator.
    torch.jit._builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    with swapped(F, "scaled_dot_product_attention", scaled_dot_product_attention):
        yield


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, with the same results in the same layout."""
    tensors: Tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    compiling = torch.compiler.is_compiling()
    if not all(isinstance(x, Tensor) for x in tensors):
        return _give_up("symbolic tracing", tensors, options)
    if query.is_nested or key.is_nested:
        return _give_up("nested tensors", tensors, options)
    if attn_mask is not None and _sdpa.is_causal_bias(attn_mask):
        if not (reason := "forward mode" if internals.in_forward_mode() else _obstacle(tensors[:3])):
            return _sdpa.scaled_dot_product_attention(*tensors, **options)
        if query.is_cuda:  # There the mask's override picks a kernel itself, and does not call this function again.
            _hand_back.count("PyTorch", "scaled_dot_product_attention", reason)
    if not compiling and torch.overrides.has_torch_function(tensors):
        # Overrides know this function as `F.scaled_dot_product_attention`, and would not know PyTorch's.
        return torch.overrides.handle_torch_function(scaled_dot_product_attention, tensors, *tensors, **options)
    if reason := _obstacle(tensors):
        return _give_up(reason, tensors, options)
    if compiling:
        return _sdpa.scaled_dot_product_attention(*tensors, **options)
    try:
        return _as_pytorch(tensors, options)
    except (TypeError, ValueError):
        if _was_no_refusal(tensors, options):
            raise
    return _give_up("arguments that attnkit refuses", tensors, options)


def _was_no_refusal(tensors: Tensors, options: dict[str, Any]) -> bool:
    """A fault that the device found in an earlier call is raised just once, and must reach the program."""
    try:
        _as_pytorch(tensors, options)
    except (TypeError, ValueError):
        return False
    return True


def _obstacle(tensors: Tensors) -> str | None:
    return obstacle(tensors) or ("sdpa_kernel(MATH)" if _math_is_asked_for() else None)


def obstacle(tensors: Tensors) -> str | None:
    """Why a patch leaves a call on (q, k, v, ...) to PyTorch, whatever its options."""
    q, v = tensors[0], tensors[2]
    if torch.jit.is_tracing() or internals.is_exporting():
        return "tracing for export"
    if not all(type(x) in PLAIN for x in tensors):
        return "tensor subclasses"
    if not (q.is_cuda or q.is_cpu):
        return f"the device {q.device.type}"
    if q.dtype not in FLOATS or (q.is_cuda and q.dtype == torch.float64):
        return f"{q.dtype} on the {'GPU' if q.is_cuda else 'CPU'}"
    if q.dim() and v.dim() and max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        return f"head sizes over {MAX_HEAD_SIZE}"
    if internals.is_transformed() and (torch.compiler.is_compiling() or not internals.in_forward_mode()):
        return "a torch.func transform"  # In forward mode PyTorch's fused kernels would raise, so attnkit serves.
    return None


@internals.while_compiling
def _math_is_asked_for() -> bool:
    """cuDNN's flag is left out, since the older `torch.backends.cuda.sdp_kernel` leaves it on."""
    flags = torch.backends.cuda
    return not (flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled()) and flags.math_sdp_enabled()


def _give_up(reason: str, tensors: Tensors, options: dict[str, Any]) -> Tensor:
    _hand_back.count("PyTorch", "scaled_dot_product_attention", reason)
    return _theirs(*tensors, **options)


def _as_pytorch(tensors: Tensors, options: dict[str, Any]) -> Tensor:
    """Programs depend on which kernel PyTorch would pick: they `view` its output, and only one has every derivative."""
    if torch.is_autocast_enabled(tensors[0].device.type):
        tensors = (*map(autocast, tensors[:3]), *tensors[3:])
    try:
        choice = internals.fused_sdp_choice(*tensors, **options)
    except RuntimeError:  # `sdpa_kernel` has left it none
        return _sdpa.scaled_dot_product_attention(*tensors, **options)
    if choice == SDPBackend.MATH.value or tensors[0].dim() != 4:  # for other ranks the answer can be wrong
        return _as_math(tensors, options)
    if choice == SDPBackend.EFFICIENT_ATTENTION.value:
        return _sdpa.attend(*tensors, **options, heads_inside=True)
    return _shared.laid_out_like(tensors[0], _sdpa.scaled_dot_product_attention(*tensors, **options))


def _as_math(tensors: Tensors, options: dict[str, Any]) -> Tensor:
    """A contiguous output that may be written to, and that can be differentiated any number of times."""
    if internals.in_forward_mode():
        return _give_up("forward mode, where it may use its math kernel", tensors, options)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return _sdpa.attend(*tensors, **options, heads_inside=False)
    if options["dropout_p"]:
        return _give_up("training with dropout, where it may use its math kernel", tensors, options)
    douts: list[Tensor] = []
    out = _sdpa.attend(*_HigherOrder.apply(options, douts, *tensors), **options, heads_inside=False)
    out.register_hook(douts.append)
    return out.clone()


class _HigherOrder(torch.autograd.Function):
    """Passes the inputs on, and their gradients back. Under `create_graph` it takes PyTorch's gradients instead."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], douts: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.options, ctx.douts = options, douts
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        aliases = tuple(x.detach() for x in tensors)
        ctx.mark_non_differentiable(*(alias for alias, x in zip(aliases, tensors, strict=True) if not x.requires_grad))
        return aliases

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        dout = ctx.douts.pop()
        if dout is None or not torch.is_grad_enabled():
            return None, None, *gradients
        tensors = [x.view_as(x) for x in ctx.saved_tensors]  # q, k and v may be one tensor
        if len(tensors) == 4 and tensors[3].dtype not in (torch.bool, torch.float32):
            tensors[3] = tensors[3].to(dout.dtype)
        out = _give_up("a second derivative", tuple(tensors), ctx.options)
        found = iter(torch.autograd.grad(out, [x for x in tensors if x.requires_grad], dout, create_graph=True))
        return None, None, *(next(found) if x.requires_grad else None for x in tensors)
