"""Makes the upstream libraries' module names import the drop-ins."""

import contextlib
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
from attnkit.compat._switch import Handle, Switch

SOURCES = {
    "flash_attn": "attnkit.compat.flash_attn",
    "flash_attn.bert_padding": "attnkit.compat.flash_attn.bert_padding",
    "flash_attn.flash_attn_interface": "attnkit.compat.flash_attn.flash_attn_interface",
    "flash_attn.utils": None,
    "flash_attn.utils.sparse_utils": "attnkit.compat.flash_attn.utils.sparse_utils",
    "flag_gems": "attnkit.compat.flag_gems",
    "flag_gems.ops": "attnkit.compat.flag_gems.ops",
    "unicore": None,
    "unicore.modules": "attnkit.compat.unicore",
}
"""Each upstream module, and ours that fills it."""

PATCHES = {
    "flag_gems": (),
    "flag_gems.ops": ("flash_attention_forward", "flash_attention_backward"),
    "unicore": (),
    "unicore.modules": ("softmax_dropout",),
}
"""These libraries hold much besides attention. Where one is installed it stays, and only these functions change."""


def install() -> Handle:
    """Makes `import flash_attn`, `flag_gems` and `unicore.modules` give the drop-ins, until the handle's `remove()`.

    Call it before importing code that uses them: a function that was already imported by name is not replaced.
    """
    return _installed.hold()


class _Finder(importlib.metadata.DistributionFinder):
    """Stands first on `sys.meta_path`. It answers `import`, `find_spec` and `importlib.metadata` alike."""

    def __init__(self) -> None:
        self.hidden: dict[str, ModuleType] = {}
        self.patched: list[tuple[ModuleType, str, Any, Any]] = []

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            self.start()
            yield
        finally:
            self.stop()

    def start(self) -> None:
        self.hidden = {name: sys.modules.pop(name) for name in _loaded("flash_attn")}
        sys.meta_path.insert(0, self)
        for name in PATCHES:
            if (module := sys.modules.get(name)) is not None:
                self.patch(module, name)

    def stop(self) -> None:
        sys.meta_path.remove(self)
        while self.patched:
            module, name, theirs, ours = self.patched.pop()
            _rebind(module, name, ours, theirs)
        for root in _children(""):
            if isinstance(getattr(sys.modules.get(root), "__loader__", None), _StandIn):
                for name in _loaded(root):
                    del sys.modules[name]
        sys.modules.update(self.hidden)
        self.hidden = {}

    def patch(self, module: ModuleType, name: str) -> None:
        """Swaps our functions into the real module that is imported as `name`."""
        for function in PATCHES[name]:
            ours = getattr(importlib.import_module(SOURCES[name] or ""), function)
            theirs = vars(module).get(function)
            if theirs is not ours:
                _rebind(module, function, theirs, ours)
                self.patched.append((module, function, theirs, ours))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in SOURCES:
            return None
        real = self.real_spec(name, path)
        if name in PATCHES and real and real.has_location:  # a mere folder of that name has no location
            if PATCHES[name]:
                real.loader = _Patching(real.loader)
            return real
        spec = ModuleSpec(name, _StandIn(), origin="attnkit.compat")
        if _children(name):
            # The parts of a real flash-attn that are not attention (rotary, norms, losses) can still be imported.
            spec.submodule_search_locations = list(getattr(real, "submodule_search_locations", None) or [])
        return spec

    def real_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = context and context.name and re.sub(r"[-_.]+", "_", context.name).lower()
        for root in _children(""):
            if wanted in (None, root) and (spec := self.find_spec(root, None)) and isinstance(spec.loader, _StandIn):
                yield _Distribution(root)


class _StandIn(importlib.abc.Loader):
    """Builds a module of its own, since the import system would rename ours if it were handed that."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if source := SOURCES[name]:
            contents = vars(importlib.import_module(source))
            vars(module).update({key: x for key, x in contents.items() if not key.startswith("__")})
            vars(module).update({key: contents[key] for key in ("__all__", "__doc__", "__file__") if key in contents})
        if "." not in name:
            vars(module)["__version__"] = _version(name)
        for child in _children(name):
            importlib.import_module(child)


class _Patching(importlib.abc.Loader):
    """Runs a real module, then patches it. So a library that the program never uses is never imported."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self.real.exec_module(module)
        if _installed.holders:
            _finder.patch(module, module.__name__)


class _Distribution(importlib.metadata.Distribution):
    """Libraries that find a module go on to ask for its version here, and transformers for its distribution's name."""

    def __init__(self, root: str) -> None:
        self.root = root

    def read_text(self, filename: str) -> str | None:
        metadata = (
            f"Metadata-Version: 2.1\nName: {self.root.replace('_', '-')}\nVersion: {_version(self.root)}\n"
            "Summary: A drop-in from attnkit.compat\n"
        )
        return {"METADATA": metadata, "top_level.txt": f"{self.root}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _version(root: str) -> str:
    return (
        importlib.import_module("attnkit.compat.flash_attn").__version__
        if root == "flash_attn"
        else attnkit.__version__
    )


def _children(parent: str) -> list[str]:
    return [name for name in SOURCES if name.rpartition(".")[0] == parent]


def _loaded(root: str) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == root]


def _rebind(module: ModuleType, name: str, old: Any, new: Any) -> None:
    """Replaces a function all through its library, whose modules import it from each other. None means absent."""
    holders = [module]
    if old is not None:
        library = (sys.modules[key] for key in _loaded(module.__name__.partition(".")[0]))
        holders = [holder for holder in library if getattr(holder, "__dict__", {}).get(name) is old]
    for holder in holders:
        if new is None:
            delattr(holder, name)
        else:
            setattr(holder, name, new)


_finder = _Finder()
_installed = Switch(_finder.in_place)
