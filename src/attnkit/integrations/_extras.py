"""The message for an optional library that is missing."""

import importlib.util


def require(extra: str) -> None:
    """Each extra is named after its library."""
    if importlib.util.find_spec(extra) is None:
        raise ModuleNotFoundError(f"{extra} is not installed; get it with: pip install 'attnkit[{extra}]'", name=extra)
