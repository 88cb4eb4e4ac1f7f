"""Entrants that misbehave. They live in a module of their own so that a worker process can import them."""

import os
import time
from functools import partial

from attnkit.tools.bench.entrants import SDPA, Entrant


def _scaled(workload, inputs):
    forward = SDPA.bind(workload, inputs)
    return lambda: forward() * 1.05


def _raises(workload, inputs):
    raise RuntimeError("no kernel\nand a long explanation")


def _dies(workload, inputs):
    os._exit(7)


def _dies_at_64(workload, inputs):
    return (_dies if workload.length == 64 else SDPA.bind)(workload, inputs)


WRONG = Entrant("wrong", _scaled)
RAISES = Entrant("raises", _raises)
DIES = Entrant("dies", _dies)
DIES_AT_64 = Entrant("dies", _dies_at_64, compiles="variant")


def hang(seconds, announce):
    announce("sleeper", seconds)
    time.sleep(600)


def process_id(announce):
    return os.getpid()


def _signs(folder, workload, inputs):
    (folder / f"{workload.length}-{os.getpid()}").touch()
    return SDPA.bind(workload, inputs)


def signing(folder, compiles):
    """Leaves a file named after the length and the process, whenever it is bound."""
    return Entrant(compiles, partial(_signs, folder), compiles=compiles)
