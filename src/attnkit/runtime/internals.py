"""Every private call into PyTorch. Those that only save time fall back on the public function that they shortcut."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import CppFunctionalizeAPI
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_C: Any = torch._C


def _quick(path: str, public: Callable[..., Any]) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), _C)
    except AttributeError:
        return public


empty_cuda: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = _quick(
    "_dynamo.guards._empty_strided_cuda",  # As torch.compile's own code allocates, in a third of the time.
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_device: Callable[[], int] = _quick("_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _quick(
    "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_capturing: Callable[[], bool] = _quick("_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
mark_written: Callable[[Sequence[Tensor]], None] = _quick("_increment_version", torch.autograd.graph.increment_version)

sdpa = _C._nn.scaled_dot_product_attention
fused_sdp_choice = torch._fused_sdp_choice
assert_async = torch._assert_async
autograd_nodes_made = torch.autograd._get_sequence_nr
as_plain_tensors = _C.DisableTorchFunctionSubclass
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

outside_dynamo = torch._disable_dynamo
"""`torch.compiler.disable`, without importing the compiler until the function is first called."""


def while_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@while_compiling
def is_exporting() -> bool:
    """Traced, PyTorch's own is True under `torch.compile` too, in 2.10 and 2.11."""
    return torch.compiler.is_exporting()


def with_passing_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """While compiling: a call whose side effects end with it. Inside a checkpoint they would otherwise be refused."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def followed_code() -> list[CodeType]:
    """For a function marked `while_compiling`: the code of each call that torch.compile has followed so far."""
    return torch._guards.TracingContext.get().traced_code


def environment_flag(name: str) -> Callable[[], bool]:
    """Tells whether a variable is 1. `os.environ` takes a microsecond to say that one is not set."""
    raw, key, one = getattr(os.environ, "_data", os.environ), os.environ.encodekey(name), os.environ.encodevalue("1")
    return (lambda: os.environ.get(name) == "1") if raw is os.environ else lambda: raw.get(key) == one


def is_watched() -> bool:
    """Whether a mode, a transform, a tracer or forward-mode AD wants to see the operators that run now."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or (_C._is_torch_function_mode_enabled() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """`torch.set_default_device` installs one too, which only looks at factory functions."""
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def is_transformed() -> bool:
    """By `torch.func`, or by forward-mode AD."""
    return in_forward_mode() or bool(_C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    """Also within `torch.func.jvp`."""
    return bool(forward_ad._current_level >= 0)


def may_have_tangents(tensors: Iterable[Tensor]) -> bool:
    """A compiled graph enters forward mode without telling Python, so the tensors are asked, where nothing sees it."""
    if is_watched():
        return True
    plain = (Tensor, torch.nn.Parameter)
    return any(type(x) not in plain or (x.is_floating_point() and _unpacked(x).tangent is not None) for x in tensors)


def unpacked_duals(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Their primals, and the tangents that they have. None if they have none, or if more than forward mode is at work.

    A tracer would record the unpacking, and `vmap` over the tangents would map the primal results too.
    """
    if forward_ad._current_level < 0 or _C._len_torch_dispatch_stack() or _C._is_tracing():
        return None
    kinds = _C._functorch.TransformType
    transforms = [x.key() for x in _C._functorch.get_interpreter_stack() or ()]
    if any(kind not in (kinds.Jvp, kinds.Grad) for kind in transforms):
        return None
    if transforms and any(x.requires_grad for x in tensors.values()):  # Dual tensors inside `torch.func.grad`.
        return None
    duals = {name: _unpacked(x) for name, x in tensors.items() if x.is_floating_point()}
    tangents = {name: x.tangent for name, x in duals.items() if x.tangent is not None}
    return (tensors | {name: duals[name].primal for name in tangents}, tangents) if tangents else None


_unpacked = functools.partial(forward_ad.unpack_dual, level=0)
"""PyTorch has only the one level."""


@contextlib.contextmanager
def in_tangent_rule(saved: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """PyTorch turns forward mode off in a Function's `jvp`, so a `jvp` further out would see a derivative of zero.

    This turns it on again, and gives the saved tensors without their tangents of this level.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [_unpacked(x).primal if x.is_floating_point() else x for x in saved]


KernelFunction: Any = _SingleLevelFunction
"""An `autograd.Function` that stands where a built-in operator's autograd kernel does, so that each of `torch.func`'s
transforms passes through it on its own. Its `apply` also skips a Python wrapper."""

in_autograd_kernel = enable_single_level_autograd_function


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any], keywords: dict[str, Any], modes: Any) -> Any:
    """Hands a call on from its autograd kernel. `modes`, from `grad_modes`, are for the transforms further out."""
    with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]), _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments, **keywords)


def grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()


def is_functionalizing() -> bool:
    functorch = _C._functorch
    return any(x.key() == functorch.TransformType.Functionalize for x in functorch.get_interpreter_stack() or ())


def call_functionalized(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Gives an operator that writes a kernel for `torch.func.functionalize`, for one call: the compiler refuses one."""
    with torch.library._scoped_library(operator.namespace, "FRAGMENT") as library:
        library.impl(operator, functools.partial(_on_copies, operator), "Functionalize")
        return operator(*arguments, **keywords)


def _on_copies(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    api, written = CppFunctionalizeAPI(), [at for at, x in enumerate(operator._schema.arguments) if x.alias_info]
    inner = list(api.unwrap_tensors(arguments))
    with api.redispatch_to_next():
        for at in written:
            inner[at] = inner[at].clone()
        results = operator(*inner, **keywords)
    for at in written:
        arguments[at].copy_(api.wrap_tensors((inner[at],))[0])
    return api.wrap_tensors(results)


def schema_of(operator: Any) -> Any:
    return operator._schema


def teach_flop_counter(formulas: dict[Any, Callable[..., int]]) -> None:
    """Importing PyTorch's counter takes a while and loads Triton, so this waits until the program has done that.

    A counter copies the formulas when it is made, so those that are counting now are told as well.
    """
    if module := sys.modules.get("torch.utils.flop_counter"):
        modes: list[Any] = _get_current_dispatch_mode_stack()
        counters = [mode.counter for mode in modes if type(mode) is module._FlopCounterMode]
        for registry in (module.flop_registry, *(counter.flop_registry for counter in counters)):
            for operator, formula in formulas.items():
                formula._get_raw = True  # type: ignore[attr-defined]
                registry.setdefault(operator, formula)


def version_of(x: Tensor) -> int:
    """It grows with each change in place."""
    return x._version


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(_C._has_storage(a) and _C._has_storage(b) and _C._is_alias_of(a, b))
