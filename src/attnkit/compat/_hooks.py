"""Changes another library once the program imports it, so that one which it never uses is never loaded."""

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Change = Callable[[ModuleType], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def when_imported(name: str, change: Change, *, vendored: bool = False) -> Iterator[None]:
    """Enters `change(module)` now if the module is loaded, or else when it has been, and leaves it with the block.

    `vendored` also matches copies of the module inside other packages.
    """
    with contextlib.ExitStack() as undo:
        watcher = _Watcher(name, vendored, lambda module: undo.enter_context(change(module)))
        undo.enter_context(watcher.in_place())
        for key, module in list(sys.modules.items()):
            if watcher.matches(key) and module is not None:
                watcher.loaded(module)
        yield


@contextlib.contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Finder(importlib.abc.MetaPathFinder):
    """One of ours on `sys.meta_path`."""

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        sys.meta_path = [self, *sys.meta_path]  # a new list, as an import may be walking the old one
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def real_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would find without our finders."""
    others = (finder for finder in sys.meta_path if not isinstance(finder, Finder) and hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


class _Watcher(Finder):
    def __init__(self, name: str, vendored: bool, loaded: Callable[[ModuleType], Any]) -> None:
        self.name, self.vendored, self.loaded = name, vendored, loaded

    def matches(self, name: str) -> bool:
        return name == self.name or (self.vendored and name.endswith(f".{self.name}"))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = real_spec(name, path) if self.matches(name) else None
        if spec is None or not spec.has_location:  # a mere folder of that name has no location
            return None
        spec.loader = _Watched(spec.loader, self)
        return spec


class _Watched(importlib.abc.Loader):
    """Runs a module with its own loader, then tells the watcher."""

    def __init__(self, real: Any, watcher: _Watcher) -> None:
        self.real, self.watcher = real, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.real.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.real
        self.real.exec_module(module)
        if self.watcher in sys.meta_path:
            self.watcher.loaded(module)
