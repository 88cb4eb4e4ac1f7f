"""Runs a program that was written for the libraries that attnkit replaces."""

import importlib.util
import os
import runpy
import sys
from importlib.machinery import PathFinder
from typing import NoReturn

from attnkit.tools import run_switch


def run_program(target: str, args: list[str], *, module: bool, quiet: bool = False) -> None:
    """Does what `python target args` or `python -m target args` does, with the drop-ins and the patches in place.

    The process becomes the program's. Its exceptions, SystemExit included, pass through.
    """
    if module:
        # Only the top package is looked up, since finding a submodule would import it before the drop-ins are there.
        top, folders = target.partition(".")[0], [os.getcwd()]
        if not top or not (PathFinder.find_spec(top, folders) or importlib.util.find_spec(top)):
            _refuse(f"there is no module named {target!r}")
    elif os.path.exists(target):
        folders = [os.path.dirname(os.path.realpath(target))] if os.path.isfile(target) else []  # runpy adds a folder
    else:
        _refuse(f"the script {target!r} does not exist")
    run_switch.switch(quiet=quiet, child=False)
    run_switch.reach_children(quiet=quiet)
    sys.argv, sys.path[:0] = [target, *args], folders
    if module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(target), run_name="__main__")


def _refuse(reason: str) -> NoReturn:
    """Exits as Python does. An exception here could not be told from one of the program's own."""
    print(f"attnkit: {reason}", file=sys.stderr)
    raise SystemExit(2)
