"""A change to the whole process, which any number of threads may want at overlapping times."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


class Handle(contextlib.ExitStack):
    """One holder's share of a change. It is also a context manager."""

    def remove(self) -> None:
        """Gives the share up. A second call does nothing."""
        self.close()


class Switch:
    """Enters `change()` for the first holder and leaves it after the last, whatever their order."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._change = change
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self.holders = 0

    def hold(self) -> Handle:
        with self._lock:
            if not self.holders:
                self._undo.enter_context(self._change())
            self.holders += 1
        handle = Handle()
        handle.callback(self._release)
        return handle

    def _release(self) -> None:
        with self._lock:
            self.holders -= 1
            if not self.holders:
                self._undo.close()
