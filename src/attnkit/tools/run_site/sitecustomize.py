"""Python loads this as a child of `attnkit run` starts. It switches the child over once that imports PyTorch.

Most children never do, so this imports nothing of attnkit's until then. It must also load in any Python 3.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any


class Trigger:
    """A finder that waits for the first sign of attention."""

    def __init__(self, probes: Sequence[str], quiet: bool) -> None:
        self.probes, self.quiet, self.depth = probes, quiet, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.probes and not self.depth:
            self.fire()
        elif name not in ("torch", "attnkit"):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None and spec.loader is not None and name not in self.probes:
            spec.loader = Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def fire(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            if importlib.util.find_spec("attnkit"):
                from attnkit.tools.run_switch import switch

                switch(quiet=self.quiet, child=True)


class Loader:
    """Fires after the outer one of torch and attnkit, as neither can be used half imported."""

    def __init__(self, real: Any, trigger: Trigger) -> None:
        self.real, self.trigger = real, trigger

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.real
        self.trigger.depth += 1
        try:
            self.real.exec_module(module)
        finally:
            self.trigger.depth -= 1
        if not self.trigger.depth:
            self.trigger.fire()


def start() -> None:
    import json

    settings = json.loads(os.environ.get("ATTNKIT_RUN", "{}"))
    if settings.get("prefix") == sys.prefix:  # Another environment has another PyTorch, or no attnkit.
        sys.meta_path.insert(0, Trigger(settings["probes"], settings["quiet"]))
    # Make way for the `sitecustomize` that this one hides.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    start()
