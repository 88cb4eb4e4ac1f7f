"""The messages for an optional library that is missing or too old."""

import importlib
import importlib.util

from torch.torch_version import TorchVersion


def require(extra: str, oldest: str | None = None) -> None:
    """Each extra is named after its library."""
    advice = f"pip install 'attnkit[{extra}]'"
    if importlib.util.find_spec(extra) is None:
        raise ModuleNotFoundError(f"{extra} is not installed; get it with: {advice}", name=extra)
    if oldest is not None and TorchVersion(found := importlib.import_module(extra).__version__) < oldest:
        raise ImportError(f"{extra} is {found}; attnkit needs {oldest} or later: {advice}", name=extra)
