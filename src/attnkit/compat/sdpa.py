"""PyTorch's `scaled_dot_product_attention`, and a patch that puts it in PyTorch's place."""

import contextlib
from collections.abc import Iterator

from attnkit.compat import _sdpa_patch
from attnkit.compat._sdpa import scaled_dot_product_attention
from attnkit.compat._switch import Switch

__all__ = ["patch", "scaled_dot_product_attention"]

_patched = Switch(_sdpa_patch.in_place)


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Replaces `torch.nn.functional.scaled_dot_product_attention`, in every thread, until the block ends.

    Calls that attnkit cannot serve go on to PyTorch. A module that has already imported the function by name keeps
    PyTorch's.
    """
    with _patched.hold():
        yield
