"""attnkit inside other libraries' models. Each submodule needs the extra of its name: see docs/integrations.md."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("diffusers", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
