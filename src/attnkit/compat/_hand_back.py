"""How a process-wide patch gives up a call to the function that it replaced, and the count of such calls."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from attnkit.runtime import internals

handed_back: collections.Counter[tuple[str, str, str]] = collections.Counter()
"""By (library, function, reason). A call in compiled code counts once, when it is traced."""


class Unserved(ValueError):
    """A call that upstream takes and attnkit cannot serve. `reason` says why in a few fixed words."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def refuse(why: str, **arguments: Any) -> None:
    """Raises Unserved for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise Unserved(name, f"{name} is given, which attnkit does not take: {why}")


@internals.while_compiling  # or the graph would be guarded on the count, and compiled again at each call
def count(library: str, function: str, reason: str) -> None:
    handed_back[library, function, reason] += 1


def or_theirs(ours: Callable[..., Any], theirs: Callable[..., Any], library: str) -> Callable[..., Any]:
    """`ours`, but for the calls that it refuses as Unserved."""
    name = ours.__name__

    @functools.wraps(ours)
    def either(*args: Any, **keywords: Any) -> Any:
        try:
            return ours(*args, **keywords)
        except Unserved as refusal:
            count(library, name, refusal.reason)
        return theirs(*args, **keywords)

    return either
