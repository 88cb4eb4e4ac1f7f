"""PyTorch's `flex_attention`, and a patch that puts it in PyTorch's place."""

import contextlib
from collections.abc import Iterator

from attnkit.compat._switch import Switch
from attnkit.compat.flex_attention import _patch
from attnkit.compat.flex_attention._function import flex_attention

__all__ = ["flex_attention", "patch"]

_patched = Switch(_patch.in_place)


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Replaces `torch.nn.attention.flex_attention.flex_attention`, in every thread, until the block ends.

    Calls that attnkit cannot serve go on to PyTorch. A module that has already imported the function by name keeps
    PyTorch's.
    """
    with _patched.hold():
        yield
