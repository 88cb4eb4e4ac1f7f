"""Measure one case in this process: check every entrant against fp64, then race those that are right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from attnkit.tools import timing
from attnkit.tools.bench.cases import Case, Phase, Result
from attnkit.tools.bench.check import check
from attnkit.tools.bench.entrants import Entrant, Forward, backend_of
from attnkit.tools.bench.workloads import Draw, Expected, Inputs, Workload

# Told which entrant is about to run, or None for all at once, so that a crash or a hang can be laid at its door.
Announce = Callable[[str | None], None]


def race_case(case: Case, device: torch.device, budget: float, announce: Announce = lambda name: None) -> list[Result]:
    """Time a case, for about `budget` seconds an entrant."""
    with timing.side_stream(device):
        inputs, expected = _prepare(case, device, rotate=True)
        results, calls = [], {}
        for entrant in case.entrants:
            workload = case.workload_of(entrant)
            results.append(result := Result.of(case, entrant))
            with _attempt(entrant, result, device, announce):
                forwards = [entrant.bind(workload, each) for each in inputs[workload]]
                first = inputs[workload][0]
                record_backend(result, workload, first, forwards[0])
                if entrant.checked:
                    record_check(result, workload, _outputs(forwards[0], first), expected[workload])
                if result.status == "ok":
                    pairs = zip(forwards, inputs[workload], strict=True)
                    ready = [_call(case.phase, forward, each) for forward, each in pairs]
                    ready[0]()  # what works once may fail when repeated, and must not stop the race
                    calls[entrant.name] = ready

        announce(None)
        contexts = {entrant.name: entrant.context for entrant in case.entrants}
        timings = timing.race(calls, device=device, budget=budget, contexts=contexts)

    for entrant, result in zip(case.entrants, results, strict=True):
        if measured := timings.get(entrant.name):
            result.seconds, result.eager_seconds = measured.seconds, measured.eager_seconds
            result.rate = case.workload_of(entrant).work(case.phase) / measured.seconds
            if measured.capture_error:
                result.note = f"timed with the host's share, as no graph could be captured: {measured.capture_error}"
    return results


def weigh_case(case: Case, device: torch.device, budget: float, announce: Announce) -> list[Result]:
    """The peak GPU memory of one call, with whatever the entrant has to build for it."""
    inputs, expected = _prepare(case, device, rotate=False)

    def weigh(entrant: Entrant) -> Result:  # a function, so that nothing of one entrant's outlives its turn
        workload, result = case.workload_of(entrant), Result.of(case, entrant)
        (tensors,) = inputs[workload]
        with _attempt(entrant, result, device, announce):
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            forward = entrant.bind(workload, tensors)
            outputs = _outputs(forward, tensors)
            result.added_bytes = torch.cuda.max_memory_allocated(device) - before
            result.peak_bytes = result.added_bytes + _bytes(tensors)
            record_backend(result, workload, tensors, forward)
            record_check(result, workload, outputs, expected[workload])
        torch.cuda.empty_cache()  # the allocator counts a whole cached block, even one larger than was asked for
        return result

    return [weigh(entrant) for entrant in case.entrants]


def warm(cases: Sequence[Case], device: torch.device, announce: Announce) -> None:
    """Run each entrant once, only to compile it. Errors are left for the measurement to meet and report."""
    for case in cases:
        for entrant in case.entrants:
            announce(entrant.name)
            workload = case.workload_of(entrant)
            with suppress(Exception), entrant.context():
                inputs = workload.inputs(Draw(device, gradients=case.phase != "forward"))
                _call(case.phase, entrant.bind(workload, inputs), inputs)()
                del inputs
            timing.synchronize(device)
    torch.cuda.empty_cache()


def record_backend(result: Result, workload: Workload, inputs: Inputs, forward: Forward) -> None:
    if result.ours:
        result.backend = backend_of(workload, inputs, forward)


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
def _attempt(entrant: Entrant, result: Result, device: torch.device, announce: Announce) -> Iterator[None]:
    announce(entrant.name)
    try:
        with entrant.context():
            yield
    except Exception as error:
        result.raised(error)
    timing.synchronize(device)  # outside the guard: after an illegal access nothing can run in this process again


def _outputs(forward: Forward, inputs: Inputs) -> dict[str, Tensor]:
    out = forward()
    return {"out": out.detach()} | gradients(out, inputs)


def _call(phase: Phase, forward: Forward, inputs: Inputs) -> timing.Call:
    if phase == "forward":
        return forward
    leaves, dout = [x for x in inputs.values() if x.requires_grad], inputs["dout"]
    if phase == "both":
        return lambda: torch.autograd.grad(forward(), leaves, dout)
    return partial(torch.autograd.grad, forward(), leaves, dout, retain_graph=True)


def _bytes(inputs: Inputs) -> int:
    return sum(x.nbytes for x in inputs.values())
