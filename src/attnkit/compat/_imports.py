"""Makes the upstream libraries' module names import the drop-ins."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import attnkit
from attnkit.compat import _installed
from attnkit.compat._hooks import Finder, real_spec
from attnkit.compat._switch import Handle, Switch

REPLACED = {
    "flash_attn": "flash_attn",
    "flash_attn.bert_padding": "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface": "flash_attn.flash_attn_interface",
    "flash_attn.utils": None,
    "flash_attn.utils.sparse_utils": "flash_attn.utils.sparse_utils",
}
"""Upstream modules that always give a drop-in, each with the module of `attnkit.compat` that fills it."""

FILLED = {
    "flash_attn.cute": "flash_attn.cute",
    "flash_attn.cute.interface": "flash_attn.cute.interface",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "flash_attn.layers.rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": "flash_attn.ops.triton.rotary",
    "flash_attn.utils.distributed": "flash_attn.utils.distributed",
    "flash_attn_2_cuda": "flash_attn.extension",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "flash_attn_interface",
    "flash_attn_interface": "flash_attn_interface",
    "flag_gems": "flag_gems",
    "flag_gems.ops": "flag_gems.ops",
    "unicore": None,
    "unicore.modules": "unicore",
    "cuequivariance_torch": "cuequivariance_torch",
    "cuequivariance_torch.primitives": None,
    "cuequivariance_torch.primitives.triangle": "cuequivariance_torch",
    "cuequivariance_ops_torch": "cuequivariance_torch",
    "cuequivariance_ops_torch.triangle_attention": "cuequivariance_torch",
}
"""Those that give one only where the real module is absent. `_installed` says what changes in a real one."""

SOURCES = REPLACED | FILLED

DISTRIBUTIONS = {
    "flash-attn": ("2.8.3", ["flash_attn"]),
    "flash-attn-3": ("3.0.0", ["flash_attn_3", "flash_attn_interface"]),
    "flag-gems": (attnkit.__version__, ["flag_gems"]),
    "unicore": (attnkit.__version__, ["unicore"]),
    "cuequivariance-torch": ("0.14.0", ["cuequivariance_torch"]),
}
"""The version and modules of each. flash-attn-4 is not claimed, as that makes libraries reach for its internals."""


def install() -> Handle:
    """Makes imports of flash-attn, FlagGems, Uni-Core and cuEquivariance give the drop-ins, until `remove()`.

    Call it before importing code that uses them: a function that was already imported by name is not replaced.
    The drop-ins stay until every handle has been removed.
    """
    return _switch.hold()


def is_installed(name: str) -> bool:
    """Whether the real module is there. Nothing is imported."""
    spec, parts = None, name.split(".")
    for end in range(1, len(parts) + 1):
        spec = real_spec(".".join(parts[:end]), None if spec is None else spec.submodule_search_locations or [])
        if spec is None:
            return False
    return spec is not None and spec.has_location


@contextlib.contextmanager
def _install() -> Iterator[None]:
    with _installed.changed(), _stand_ins():
        yield


@contextlib.contextmanager
def _stand_ins() -> Iterator[None]:
    hidden = {name: sys.modules.pop(name) for name in _installed.loaded("flash_attn")}
    try:
        with _StandInFinder().in_place():
            yield
    finally:
        for root in _children(""):
            if isinstance(getattr(sys.modules.get(root), "__loader__", None), _StandIn):
                for name in _installed.loaded(root):
                    del sys.modules[name]
        sys.modules.update(hidden)


class _StandInFinder(Finder, importlib.metadata.DistributionFinder):
    """Answers `import`, `find_spec` and `importlib.metadata` alike."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in SOURCES or (name.partition(".")[0] == "flash_attn" and _is_the_programs_own()):
            return None
        real = real_spec(name, path)
        if name in FILLED and real and real.has_location:  # a mere folder of that name has no location
            return None
        spec = ModuleSpec(name, _StandIn(), origin="attnkit.compat")
        if _children(name):
            # The other parts of a real flash-attn (norms, losses, models) can still be imported.
            spec.submodule_search_locations = list(getattr(real, "submodule_search_locations", None) or [])
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = context and context.name and re.sub(r"[-_.]+", "-", context.name).lower()
        for name, (_, modules) in DISTRIBUTIONS.items():
            if wanted in (None, name) and all(self.find_spec(module, None) for module in modules):
                yield _Distribution(name)


class _StandIn(importlib.abc.Loader):
    """Builds a module of its own, since the import system would rename ours if it were handed that."""

    def exec_module(self, module: ModuleType) -> None:
        name, names = module.__name__, vars(module)
        if source := SOURCES[name]:
            for key, x in vars(importlib.import_module(f"attnkit.compat.{source}")).items():
                is_child = isinstance(x, ModuleType) and x.__name__ == f"attnkit.compat.{source}.{key}"
                if key in ("__all__", "__doc__", "__file__") or not (key.startswith("__") or is_child):
                    names[key] = x
        for version, modules in DISTRIBUTIONS.values():
            if name in modules:
                names["__version__"] = version
        names["__getattr__"] = functools.partial(_child, name)


def _child(parent: str, name: str) -> ModuleType:
    """A stand-in's submodules load on first use."""
    if f"{parent}.{name}" not in SOURCES:
        raise AttributeError(f"module {parent!r} has no attribute {name!r}: it is attnkit's stand-in")
    return importlib.import_module(f"{parent}.{name}")


class _Distribution(importlib.metadata.Distribution):
    """Libraries that find a module go on to ask for its version here, and transformers for its distribution's name."""

    def __init__(self, title: str) -> None:
        self.title = title

    def read_text(self, filename: str) -> str | None:
        version, modules = DISTRIBUTIONS[self.title]
        metadata = f"Metadata-Version: 2.1\nName: {self.title}\nVersion: {version}\nSummary: From attnkit.compat\n"
        return {"METADATA": metadata, "top_level.txt": "\n".join(modules)}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _is_the_programs_own() -> bool:
    """Whether `flash_attn` names a module that has nothing to do with the library."""
    spec = real_spec("flash_attn", None)
    if spec is None or not spec.has_location:
        return False
    folders = spec.submodule_search_locations or []
    return not any(Path(folder, part).exists() for folder in folders for part in ("flash_attn_interface.py", "cute"))


def _children(parent: str) -> list[str]:
    return [name for name in SOURCES if name.rpartition(".")[0] == parent]


_switch = Switch(_install)
