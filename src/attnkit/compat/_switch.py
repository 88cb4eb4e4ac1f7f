"""A change to the whole process, which any number of threads may want at overlapping times."""

import atexit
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
        self._holders = 0
        atexit.register(self._undo.close)  # or it would be undone by the collector, once `sys` is half gone

    def hold(self) -> Handle:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._change())
            self._holders += 1
        handle = Handle()
        handle.callback(self._release)
        return handle

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()
