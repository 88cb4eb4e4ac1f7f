"""Runs a program that was written for the libraries that attnkit replaces."""

import contextlib
import importlib.util
import os
import runpy
import sys

from attnkit import compat
from attnkit.compat import sdpa

_until_exit = contextlib.ExitStack()


def run_program(target: str, args: list[str], *, module: bool) -> None:
    """Does what `python target args` or `python -m target args` does, with the drop-ins and the SDPA patch in place.

    The process becomes the program's. Nothing is undone on return, since its threads and exit handlers may still run.
    Its exceptions, SystemExit included, pass through.
    """
    if not module and not os.path.exists(target):
        raise ValueError(f"the script {target!r} does not exist")
    compat.install()
    _until_exit.enter_context(sdpa.patch())
    sys.argv = [target, *args]
    if module:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(target.partition(".")[0] or target) is None:
            raise ValueError(f"there is no module named {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        if os.path.isfile(target):  # runpy adds a folder by itself
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        runpy.run_path(os.path.abspath(target), run_name="__main__")
