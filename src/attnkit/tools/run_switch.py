"""Switches a process over to attnkit for the rest of its life, and arranges the same for its children."""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from attnkit import compat
from attnkit.compat import _hooks, _imports, aten, flex_attention, sdpa
from attnkit.tools import run_report

VARIABLE = "ATTNKIT_RUN"
"""Holds what `run_site/sitecustomize.py` needs to know."""

SITE = str(Path(__file__).parent / "run_site")

_until_exit = contextlib.ExitStack()
_switched = False


def switch(*, quiet: bool, child: bool) -> None:
    """It holds until after the program's own exit handlers."""
    global _switched
    run_report.at_exit(quiet=quiet, child=child)
    if _switched:  # `attnkit run` inside `attnkit run`
        return
    _switched = True
    atexit.register(_until_exit.close)
    for name, module in (("FA3", "flash_attn_interface"), ("FA4", "flash_attn.cute")):
        if not _imports.is_installed(module):  # PyTorch's own adapters need the real library's internals
            aten.register(name)
    for change in (compat.install(), sdpa.patch(), flex_attention.patch(), aten.patch()):
        _until_exit.enter_context(change)
    _until_exit.enter_context(_hooks.when_imported("transformers.modeling_utils", _offer_to_transformers))


def reach_children(*, quiet: bool) -> None:
    """Any Python that inherits this environment loads our `sitecustomize`, whoever starts it."""
    # transformers and diffusers look for flash-attn before they import torch.
    probes = sorted({name.partition(".")[0] for name in _imports.SOURCES} | {"transformers", "diffusers", "kernels"})
    os.environ[VARIABLE] = json.dumps({"prefix": sys.prefix, "quiet": quiet, "probes": probes})
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *others])


@contextlib.contextmanager
def _offer_to_transformers(_: ModuleType) -> Iterator[None]:
    try:
        from attnkit.integrations.transformers import register

        register()
    except ImportError as error:  # The program may never ask for the name.
        run_report.notes.append(f'transformers was not given attn_implementation="attnkit": {error}')
    yield
