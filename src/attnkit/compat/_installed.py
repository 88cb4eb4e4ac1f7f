"""What `install` changes in libraries that are really there."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from attnkit.compat._hand_back import or_theirs
from attnkit.compat._hooks import swapped, when_imported

FUNCTIONS = {
    "flag_gems.ops": ("flag_gems.ops", ["flash_attention_forward", "flash_attention_backward"]),
    "unicore.modules": ("unicore", ["softmax_dropout"]),
    "cuequivariance_torch.primitives.triangle": ("cuequivariance_torch", ["triangle_attention"]),
}
"""These libraries hold much besides attention, and only the functions named change. Ours are in the module given."""

_FA3 = ("flash_attn_interface", [f"flash_attn_{x}" for x in ("func", "qkvpacked_func", "varlen_func", "with_kvcache")])
SHARED = {
    "flash_attn_interface": _FA3,
    "flash_attn_3.flash_attn_interface": _FA3,
    "flash_attn.cute.interface": ("flash_attn.cute.interface", ["flash_attn_func", "flash_attn_varlen_func"]),
}
"""The same, where upstream takes calls that we refuse. Those go on to the real function."""

HUB_REPOSITORIES = ("kernels-community/flash-attn3", "varunneal/flash-attention-3")
"""The builds of FlashAttention-3, with upstream's own signatures, that programs ask the `kernels` package for."""


@contextlib.contextmanager
def changed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in FUNCTIONS | SHARED:
            undo.enter_context(when_imported(name, _our_functions))
        undo.enter_context(when_imported("kernels", _our_hub_kernels))
        undo.enter_context(when_imported("wan.modules.attention", _wan_without_fa3, vendored=True))
        yield


def loaded(root: str) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == root]


@contextlib.contextmanager
def _our_functions(module: ModuleType) -> Iterator[None]:
    source, names = (FUNCTIONS | SHARED)[module.__name__]
    with contextlib.ExitStack() as undo:
        for name in names:
            ours, theirs = getattr(importlib.import_module(f"attnkit.compat.{source}"), name), vars(module).get(name)
            if module.__name__ in SHARED:
                if theirs is None or not _same_release(ours, theirs):
                    continue
                ours = or_theirs(ours, theirs, module.__name__)
            undo.enter_context(_rebound(module, name, ours))
        yield


def _same_release(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """Releases of FA3 and FA4 differ in the order of their arguments and in what they return."""
    known, taken = (list(inspect.signature(function).parameters) for function in (ours, theirs))
    return taken == known[: len(taken)]


@contextlib.contextmanager
def _our_hub_kernels(kernels: ModuleType) -> Iterator[None]:
    def or_ours(theirs: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)
        def ask(repo_id: str, *args: Any, **keywords: Any) -> Any:
            return answer() if repo_id in HUB_REPOSITORIES else theirs(repo_id, *args, **keywords)

        return ask

    with contextlib.ExitStack() as undo:
        for name, answer in (("get_kernel", _hub_package), ("has_kernel", lambda: True)):
            if hasattr(kernels, name):  # many projects have a module of their own called kernels
                undo.enter_context(swapped(kernels, name, or_ours(getattr(kernels, name), answer)))
        yield


@functools.cache
def _hub_package() -> ModuleType:
    from attnkit.compat import flash_attn_interface

    package = ModuleType("flash_attn3")
    vars(package).update({name: getattr(flash_attn_interface, name) for name in flash_attn_interface.__all__})
    vars(package).update(flash_attn_interface=flash_attn_interface)
    return package


@contextlib.contextmanager
def _wan_without_fa3(wan: ModuleType) -> Iterator[None]:
    """Wan takes `[0]` of FA3's result, which was once a pair. Its path for FA2 reaches the same kernels."""
    with contextlib.ExitStack() as undo:
        for flag, value in (("FLASH_ATTN_3_AVAILABLE", False), ("FLASH_ATTN_2_AVAILABLE", torch.cuda.is_available())):
            if getattr(wan, flag, False):
                undo.enter_context(swapped(wan, flag, value))
        yield


@contextlib.contextmanager
def _rebound(module: ModuleType, name: str, ours: Any) -> Iterator[None]:
    """Replaces a function all through its library, whose modules import it from each other."""

    def rebind(old: Any, new: Any) -> None:
        library = [sys.modules[key] for key in loaded(module.__name__.partition(".")[0])]
        for holder in [module] if old is None else [module, *library]:
            if getattr(holder, "__dict__", {}).get(name) is old:
                setattr(holder, name, new) if new is not None else delattr(holder, name)

    theirs = vars(module).get(name)
    rebind(theirs, ours)
    try:
        yield
    finally:
        rebind(ours, theirs)
