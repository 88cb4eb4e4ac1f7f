"""Measure one case in this process: check every entrant against fp64, then race those that are right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from attnkit.backends.dispatch import served
from attnkit.tools import timing
from attnkit.tools.bench.cases import Case, Phase, Result
from attnkit.tools.bench.check import check
from attnkit.tools.bench.entrants import Entrant
from attnkit.tools.bench.worker import Announce
from attnkit.tools.bench.workloads import Draw, Expected, Forward, Inputs, Workload

# Seconds for a GPU to finish what is queued. The longest call takes about one, and a compiler may take a minute.
GPU_PATIENCE = 15


def race_case(case: Case, device: torch.device, budget: float, announce: Announce = lambda *_: None) -> list[Result]:
    """Time a case, for about `budget` seconds an entrant."""
    with timing.side_stream(device):
        results, calls = admit(case, device, announce)
        announce(None, GPU_PATIENCE + 20 * budget * len(calls) if device.type == "cuda" else None)
        contexts = {entrant.name: entrant.context for entrant in case.entrants}
        timings = timing.race(calls, device=device, budget=budget, contexts=contexts)

    for entrant, result in zip(case.entrants, results, strict=True):
        if measured := timings.get(entrant.name):
            result.seconds, result.eager_seconds = measured.seconds, measured.eager_seconds
            result.rate = case.workload_of(entrant).work(case.phase) / measured.seconds
            if measured.capture_error:
                result.note = f"timed with the host's share, as no graph could be captured: {measured.capture_error}"
    return results


def admit(
    case: Case, device: torch.device, announce: Announce, rotate: bool = True
) -> tuple[list[Result], dict[str, list[timing.Call]]]:
    """A result for each entrant, as yet untimed; and for each that is right, its call on each set of inputs."""
    try:
        inputs, expected = _prepare(case, device, rotate)
    except Exception as error:  # an exact result may need one of attnkit's selectors, or more memory than there is
        timing.synchronize(device)
        return [Result.of(case, entrant).raised(error) for entrant in case.entrants], {}
    results, calls = [], {}
    for entrant in case.entrants:
        workload = case.workload_of(entrant)
        results.append(result := Result.of(case, entrant))
        with attempt(entrant, result, device, announce) as finish:
            forwards = [entrant.bind(workload, each) for each in inputs[workload]]
            first = inputs[workload][0]
            if entrant.checked:
                record_check(result, workload, _outputs(forwards[0], first, finish), expected[workload])
            if result.status == "ok":
                pairs = zip(forwards, inputs[workload], strict=True)
                ready = [timed_call(case.phase, forward, each) for forward, each in pairs]
                ready[0]()  # what works once may fail when repeated, and must not stop the race
                calls[entrant.name] = ready
    return results, calls


def weigh_case(case: Case, device: torch.device, budget: float, announce: Announce) -> list[Result]:
    """The peak GPU memory of one call, with whatever the entrant has to build for it."""
    inputs, expected = _prepare(case, device, rotate=False)

    def weigh(entrant: Entrant) -> Result:  # a function, so that nothing of one entrant's outlives its turn
        workload, result = case.workload_of(entrant), Result.of(case, entrant)
        (tensors,) = inputs[workload]
        with attempt(entrant, result, device, announce) as finish:
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            forward = entrant.bind(workload, tensors)
            outputs = _outputs(forward, tensors, finish)
            result.added_bytes = torch.cuda.max_memory_allocated(device) - before
            result.peak_bytes = result.added_bytes + _bytes(tensors)
            record_check(result, workload, outputs, expected[workload])
        torch.cuda.empty_cache()  # the allocator counts a whole cached block, even one larger than was asked for
        return result

    return [weigh(entrant) for entrant in case.entrants]


def warm(case: Case, device: torch.device, announce: Announce) -> None:
    """Run the case's one entrant once, only to compile it. An error is left for the measurement to meet and report."""
    (entrant,) = case.entrants
    with attempt(entrant, Result.of(case, entrant), device, announce) as finish:
        inputs = case.workload.inputs(Draw(device, gradients=case.phase != "forward"))
        _outputs(entrant.bind(case.workload, inputs), inputs, finish)
        del inputs
    torch.cuda.empty_cache()


@contextmanager
def recording_backend(result: Result) -> Iterator[None]:
    before = served.copy()
    yield
    result.backend = " and ".join(sorted(served - before)) or None


def record_check(result: Result, workload: Workload, outputs: dict[str, Tensor], expected: dict[str, Expected]) -> None:
    result.check = "statistical" if workload.dropout_p else "fp64"
    result.error, result.note = check(outputs, expected, workload.dropout_p)
    if result.note:
        result.status = "wrong"


def gradients(out: Tensor, inputs: Inputs) -> dict[str, Tensor]:
    leaves = {f"d{name}": x for name, x in inputs.items() if x.requires_grad}
    found = torch.autograd.grad(out, list(leaves.values()), inputs["dout"]) if leaves else ()
    return dict(zip(leaves, found, strict=True))


def _prepare(
    case: Case, device: torch.device, rotate: bool
) -> tuple[dict[Workload, list[Inputs]], dict[Workload, dict[str, Expected]]]:
    """For each of the case's workloads: sets of inputs, and the exact result for the first set."""
    backward = case.phase != "forward"
    inputs, expected = {}, {}
    for workload in {case.workload_of(entrant) for entrant in case.entrants}:
        first = workload.inputs(Draw(device, backward))
        read = _bytes(first) - (0 if backward else first["dout"].nbytes)
        copies = timing.copies_past_l2(read, device) if rotate else 1
        inputs[workload] = [first, *(workload.inputs(Draw(device, backward, seed)) for seed in range(1, copies))]
        expected[workload] = workload.expected(first, backward)
    return inputs, expected


@contextmanager
def attempt(entrant: Entrant, result: Result, device: torch.device, announce: Announce) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for the device, under a short deadline: a hang should not cost the whole timeout."""

    def finish() -> None:
        announce(entrant.name, GPU_PATIENCE)
        timing.synchronize(device)
        announce(entrant.name)

    announce(entrant.name)
    try:
        with entrant.context(), recording_backend(result):
            yield finish
    except Exception as error:
        result.raised(error)
    finish()  # outside the guard: after an illegal access nothing can run in this process again


def _outputs(forward: Forward, inputs: Inputs, finish: Callable[[], None]) -> dict[str, Tensor]:
    out = forward()
    finish()
    found = gradients(out, inputs)
    finish()
    return {"out": out.detach()} | found


def timed_call(phase: Phase, forward: Forward, inputs: Inputs) -> timing.Call:
    if phase == "forward":
        return forward
    leaves, dout = [x for x in inputs.values() if x.requires_grad], inputs["dout"]
    if phase == "both":
        return lambda: torch.autograd.grad(forward(), leaves, dout)
    return partial(torch.autograd.grad, forward(), leaves, dout, retain_graph=True)


def _bytes(inputs: Inputs) -> int:
    return sum(x.nbytes for x in inputs.values())
