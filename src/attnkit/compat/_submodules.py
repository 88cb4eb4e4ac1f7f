"""Lets a package's modules be reached as its attributes, with no import of their own."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType


def on_first_use(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for the package."""

    def load(name: str) -> ModuleType:
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
