"""Time rival calls against each other. This module needs only PyTorch.

    timings = race({"small tiles": run_small, "large tiles": run_large})
    print(timings["small tiles"].seconds)

A GPU's clock moves by 5-10% with heat and with what ran just before, so only timings from one race compare.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch

Call = Callable[[], object]
Context = Callable[[], AbstractContextManager[object]]

ROUNDS = 6
FEWEST_ROUNDS = 3  # for a call so long that six would overrun the budget
# A backward through autograd can cost a slow host a millisecond or two, which would show in a shorter call's time.
GRAPH_BELOW = 5e-3


@dataclass(frozen=True)
class Timing:
    """Median seconds for one call."""

    seconds: float
    eager_seconds: float | None = None  # with the host's share; given when `seconds` comes from graph replay
    capture_error: str | None = None  # why a short call could not be replayed; `seconds` then includes the host


@dataclass(frozen=True)
class _Runner:
    step: Call
    context: Context
    step_seconds: float  # a rough figure, to size the samples
    calls_per_step: int = 1


def race(
    calls: Mapping[str, Call | Sequence[Call]],
    *,
    device: torch.device | str = "cuda",
    budget: float = 0.08,
    contexts: Mapping[str, Context] | None = None,
    graph_below: float = GRAPH_BELOW,
) -> dict[str, Timing]:
    """Time each call for about `budget` seconds, in interleaved rounds whose order rotates.

    A sequence of calls is the same work on different inputs, taken in turn: see `copies_past_l2`.
    `contexts[name]()` is held around that name's calls, and entering it is not timed.
    If any call takes less than `graph_below` seconds, all are timed by CUDA graph replay, and eagerly beside it.
    """
    device = torch.device(device)
    copies = _copies(calls)
    with side_stream(device):
        eager = {name: _eager(each, (contexts or {}).get(name, nullcontext), device) for name, each in copies.items()}
        if device.type != "cuda" or all(runner.step_seconds >= graph_below for runner in eager.values()):
            return {name: Timing(seconds) for name, seconds in _medians(eager, device, budget).items()}

        # An idle GPU at the start of each sample keeps the host from getting ahead behind a rival's kernels.
        with_host = _medians(eager, device, budget / 4, start_idle=True)
        with _graphs(eager, copies, device) as (graphs, errors):
            replayed = _medians(graphs, device, budget * 3 / 4)
    return {
        name: Timing(replayed[name], seconds) if name in replayed else Timing(seconds, capture_error=errors[name])
        for name, seconds in with_host.items()
    }


def race_disturbed(
    calls: Mapping[str, Call | Sequence[Call]],
    disturbance: Context,
    *,
    device: torch.device | str = "cuda",
    budget: float = 0.08,
    contexts: Mapping[str, Context] | None = None,
) -> tuple[dict[str, tuple[float, float]], dict[str, str]]:
    """Each call's seconds without and within `disturbance()`, from one race; and why any could not be captured.

    On a GPU the calls are replayed from graphs, and nothing inside the disturbance waits for the device.
    """
    device = torch.device(device)
    copies = _copies(calls)
    with side_stream(device):
        eager = {name: _eager(each, (contexts or {}).get(name, nullcontext), device) for name, each in copies.items()}
        with _graphs(eager, copies, device) as (runners, errors):
            names = list(runners)
            runners |= {f"{name}, disturbed": _within(disturbance, runners[name]) for name in names}
            seconds = _medians(runners, device, budget, start_idle=True)
    return {name: (seconds[name], seconds[f"{name}, disturbed"]) for name in names}, errors


def turns(names: list[str]) -> Iterator[tuple[int, str]]:
    """Each round's number with each name, in an order that rotates and reverses."""
    for number in range(ROUNDS):
        shift = number * len(names) // ROUNDS
        order = names[shift:] + names[:shift]
        # Rotation alone would leave each call behind the same rival, in the heat that this rival made.
        yield from ((number, name) for name in (order[::-1] if number % 2 else order))


def copies_past_l2(input_bytes: int, device: torch.device | str = "cuda") -> int:
    """How many sets of inputs to take in turn, so that each has left the L2 cache before it is read again."""
    if torch.device(device).type != "cuda":
        return 1
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return max(1, min(256, math.ceil(2 * cache_bytes / max(input_bytes, 1))))


@contextmanager
def side_stream(device: torch.device | str = "cuda") -> Iterator[None]:
    """Run on the stream that `race` uses, since the default stream cannot be captured.

    Autograd runs a backward on its forward's stream. To time a backward alone, run its forward in here.
    """
    if torch.device(device).type != "cuda":
        yield
        return
    outer = torch.cuda.current_stream(device)
    stream = _stream(outer.device)
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
    outer.wait_stream(stream)


def wall_seconds(call: Call, device: torch.device) -> float:
    """Seconds from an idle device until `call`'s work is done."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copies(calls: Mapping[str, Call | Sequence[Call]]) -> dict[str, list[Call]]:
    return {name: [call] if callable(call) else list(call) for name, call in calls.items()}


def _within(outer: Context, runner: _Runner) -> _Runner:
    @contextmanager
    def both() -> Iterator[None]:
        with outer(), runner.context():
            yield

    return replace(runner, context=both)


@contextmanager
def _graphs(
    eager: Mapping[str, _Runner], copies: Mapping[str, list[Call]], device: torch.device
) -> Iterator[tuple[dict[str, _Runner], dict[str, str]]]:
    """The runners that could be captured, and why the others could not. The CPU's stay eager."""
    torch.cuda.empty_cache()  # a capture cannot free cached memory to make room for its own
    graphs, errors = {}, {}
    for name, runner in eager.items():
        try:
            graphs[name] = _replayed(runner, len(copies[name]), device) if device.type == "cuda" else runner
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    yield graphs, errors
    graphs.clear()
    torch.cuda.empty_cache()  # a dead graph's memory pool is not reused until it is handed back


def _eager(copies: list[Call], context: Context, device: torch.device) -> _Runner:
    turns = itertools.cycle(copies)

    def step() -> None:
        next(turns)()

    with context():
        for call in copies:  # compiles, and fills the allocator's cache
            call()
        return _Runner(step, context, wall_seconds(step, device))


def _replayed(eager: _Runner, copies: int, device: torch.device) -> _Runner:
    """One graph of whole turns through the inputs, long enough that launching it costs next to nothing."""
    calls = copies * math.ceil(min(20, 2e-3 / eager.step_seconds) / copies)
    graph = torch.cuda.CUDAGraph()
    synchronize(device)
    with eager.context():
        graph.capture_begin()
        try:
            for _ in range(calls):
                eager.step()
        finally:
            graph.capture_end()
    graph.replay()  # the first replay uploads the graph
    return _Runner(graph.replay, nullcontext, wall_seconds(graph.replay, device), calls)


def _medians(
    runners: Mapping[str, _Runner], device: torch.device, budget: float, start_idle: bool = False
) -> dict[str, float]:
    samples: dict[str, list[Callable[[], float]]] = {name: [] for name in runners}
    for number, name in turns(list(runners)):
        runner = runners[name]
        if number >= max(FEWEST_ROUNDS, budget / runner.step_seconds):
            continue
        if start_idle:
            synchronize(device)
        with runner.context():
            samples[name].append(_sample(runner, max(1, round(budget / ROUNDS / runner.step_seconds)), device))
    synchronize(device)
    return {name: statistics.median(read() for read in reads) for name, reads in samples.items()}


def _sample(runner: _Runner, steps: int, device: torch.device) -> Callable[[], float]:
    """Queue `steps` steps. What comes back gives seconds a call, once the device has finished."""
    calls = steps * runner.calls_per_step
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(steps):
            runner.step()
        seconds = (time.perf_counter() - began) / calls
        return lambda: seconds
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(steps):
        runner.step()
    end.record()
    return lambda: start.elapsed_time(end) / 1e3 / calls
