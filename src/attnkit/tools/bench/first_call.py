"""What compiling costs a new user: the first call with an empty cache, and then calls of other sizes."""

import os
import tempfile
import time
from dataclasses import replace

import torch

from attnkit.tools.bench.cases import Case, Result
from attnkit.tools.bench.measure import gradients, record_check, recording_backend
from attnkit.tools.bench.worker import Announce
from attnkit.tools.bench.workloads import Attention, Draw
from attnkit.tools.timing import synchronize

# (batch, length). Triton specialises on integers that are 1 or a multiple of 16, so these cover each kind.
OTHER_SIZES = ((1, 3000), (3, 4097), (16, 2048), (1, 8192))


def first_call(case: Case, device: torch.device, budget: float, announce: Announce) -> list[Result]:
    """Needs a process in which no kernel has run yet, so the case has one entrant."""
    (entrant,) = case.entrants
    workload, result = case.workload, Result.of(case, entrant)
    assert isinstance(workload, Attention)
    announce(entrant.name)
    inputs = workload.inputs(Draw(device, gradients=True))
    expected = workload.expected(inputs, gradients=True)  # also starts CUDA and autograd, which are not our cost
    synchronize(device)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        try:
            start = time.perf_counter()
            with entrant.context(), recording_backend(result):
                forward = entrant.bind(workload, inputs)
                out = forward()
                synchronize(device)
                middle = time.perf_counter()
                found = gradients(out, inputs)
                synchronize(device)
                result.seconds, result.backward_seconds = middle - start, time.perf_counter() - middle

                entries = len(os.listdir(cache))
                for batch, length in OTHER_SIZES:
                    other = replace(workload, batch=batch, length=length)
                    tensors = other.inputs(Draw(device, gradients=True))
                    gradients(entrant.bind(other, tensors)(), tensors)
                result.new_cache_entries = len(os.listdir(cache)) - entries
            record_check(result, workload, {"out": out} | found, expected)
        except Exception as error:
            result.raised(error)
    return [result]
