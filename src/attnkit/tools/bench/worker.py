"""A process to measure in. A kernel that hangs or faults ruins its process, and must not end the whole run."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

T = TypeVar("T")


class Announce(Protocol):
    def __call__(self, name: str | None, seconds: float | None = None, /) -> None:
        """Says who runs next, so that a crash or a hang can be laid at its door. `seconds` shortens the timeout."""


class Lost(Exception):
    """The process died, hung or raised. `during` is what it had last announced."""

    def __init__(self, reason: str, during: str | None) -> None:
        super().__init__(reason)
        self.during = during


class Worker:
    """Calls functions in a child process, which starts at the first call and is replaced when it is lost."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args, announce)`, which has `timeout` seconds from each announcement to the next."""
        process, pipe = self._running or self._start()
        during, patience = None, self.timeout
        try:
            pipe.send((function, args))
            while pipe.poll(patience):
                kind, value = pipe.recv()
                if kind == "returned":
                    return value
                if kind == "raised":
                    reason = value
                    break
                during, patience = value[0], min(self.timeout, value[1] or self.timeout)
            else:
                reason = f"no answer in {patience:g} s"
        except (EOFError, ConnectionError):
            process.join()
            reason = f"the process died with exit code {process.exitcode}"
        self.close()
        raise Lost(reason, during)

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self._running = (process, ours)
        return self._running


def _serve(pipe: Connection) -> None:
    # Inductor's own pool of compilers would start up in the background while we time.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # And it would move Triton's cache, so that one process could not find what another had compiled.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(os.environ.get("TRITON_HOME", Path.home()), ".triton", "cache")))

    def announce(name: str | None, seconds: float | None = None) -> None:
        pipe.send(("announced", (name, seconds)))

    try:
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(("returned", function(*args, announce)))
            except Exception as error:
                pipe.send(("raised", f"{type(error).__name__}: {error}".splitlines()[0]))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # the parent has gone, or is reporting the interrupt itself
