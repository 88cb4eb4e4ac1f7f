"""What `attnkit run` says at exit: which back ends served the program's calls, and which calls went back."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys

from attnkit.backends import dispatch
from attnkit.compat._hand_back import handed_back

notes: list[str] = []

_settings: dict[str, bool] = {}


def at_exit(*, quiet: bool, child: bool) -> None:
    """Each process reports its own calls. A child that made none says nothing."""
    if not _settings:
        atexit.register(_print)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forked)
        # A process that multiprocessing forks skips `atexit`.
        multiprocessing.util.register_after_fork(
            _print, lambda f: multiprocessing.util.Finalize(None, f, exitpriority=0)
        )
    _settings.update(quiet=quiet, child=child)


def lines() -> list[str]:
    served = [f"the {name} back end served {_calls(count)}" for name, count in dispatch.served.most_common() if count]
    given_up = [
        f"{_calls(count)} of {function} went back to {library}: {reason}"
        for (library, function, reason), count in handed_back.most_common()
    ]
    return served + given_up


def _print() -> None:
    found, child = lines(), _settings["child"]
    if not _settings["quiet"] and (found or not child) and sys.stderr is not None:
        name = f"attnkit (process {os.getpid()})" if child else "attnkit"
        text = "".join(f"{name}: {line}\n" for line in [*(found or ["no attention call was seen"]), *notes])
        with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
            print(text, end="", file=sys.stderr, flush=True)
    _forked()


def _forked() -> None:
    dispatch.served.clear()
    handed_back.clear()
    _settings["child"] = True


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"
