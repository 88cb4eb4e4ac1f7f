"""Entrants that misbehave. They live in a module of their own so that a worker process can import them."""

import os
import time

from attnkit.tools.bench.entrants import SDPA, Entrant


def _scaled(workload, inputs):
    forward = SDPA.bind(workload, inputs)
    return lambda: forward() * 1.05


def _raises(workload, inputs):
    raise RuntimeError("no kernel\nand a long explanation")


def _dies(workload, inputs):
    os._exit(7)


WRONG = Entrant("wrong", _scaled)
RAISES = Entrant("raises", _raises)
DIES = Entrant("dies", _dies)


def hang(announce):
    announce("sleeper")
    time.sleep(600)


def process_id(announce):
    return os.getpid()
