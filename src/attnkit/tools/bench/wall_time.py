"""Time eager calls by the wall clock, the host's share included: at one shape, or at a new length each call."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from attnkit.tools import timing
from attnkit.tools.bench.cases import Case, Result
from attnkit.tools.bench.entrants import Entrant
from attnkit.tools.bench.measure import admit, attempt, timed_call
from attnkit.tools.bench.worker import Announce
from attnkit.tools.bench.workloads import Attention, Draw, Workload

NOMINAL_CALL = 1e-3  # seconds; turns a budget into a number of new lengths, before any has been timed
WARM_UPS = 16  # spans of the range, in each of which kernels are compiled beforehand


@dataclass(frozen=True)
class ManyLengths(Attention):
    """Each call has its own length, from `shortest` to `length`. It needs a process that has met none of them."""

    shortest: int = 1
    repeated: bool = False  # each call is made once beforehand, untimed

    @property
    def label(self) -> str:
        return f"{self.batch}x{self.shortest}-{self.length} H{self.heads} {self.variant} new-lengths"

    def at(self, length: int) -> Attention:
        return replace(self, length=length)

    def work(self, phase: str) -> float:
        """Of the mean call."""
        return statistics.fmean(Attention.work(self.at(n), phase) for n in range(self.shortest, self.length + 1))


class Lengths(NamedTuple):
    """No length is in two places."""

    warm_up: list[int]
    checked: int
    timed: list[list[list[int]]]  # by round, then by entrant


def deal(workload: ManyLengths, entrants: int, calls: int) -> Lengths:
    """Up to `calls` lengths for each entrant in each round, evenly over the range. Rivals get neighbouring ones."""
    lengths = range(workload.length, workload.shortest - 1, -1)  # the longest first, to fill the allocator's cache
    marks = [*lengths[:: max(16, len(lengths) // WARM_UPS)], workload.shortest]
    # A compiler may specialise on a length that fills its tiles, on a multiple of 16, and on neither.
    near = {n for mark in marks for n in (mark, mark | 1, mark - mark % 16, mark - mark % 256)}
    unmet = [n for n in lengths if n not in near]
    checked = unmet.pop(len(unmet) // 2)

    neighbours = list(zip(*[iter(unmet)] * entrants, strict=False))
    count = timing.ROUNDS * min(calls, len(neighbours) // timing.ROUNDS)
    chosen, chance = [neighbours[n * len(neighbours) // count] for n in range(count)], random.Random(0)
    timed = []
    for number in range(timing.ROUNDS):
        groups = [chance.sample(group, entrants) for group in chosen[number :: timing.ROUNDS]]
        chance.shuffle(groups)
        timed.append([list(own) for own in zip(*groups, strict=True)])
    return Lengths([n for n in lengths if n in near], checked, timed)


def wall_case(case: Case, device: torch.device, budget: float, announce: Announce = lambda *_: None) -> list[Result]:
    """Each sample runs from an idle device until the last of a run of calls is done. The figure is a call's share."""
    if isinstance(case.workload, ManyLengths):
        lengths = deal(case.workload, len(case.entrants), max(1, round(budget / timing.ROUNDS / NOMINAL_CALL)))
        _warm_up(case, lengths.warm_up, device, announce)
        # Checked at a new length too, where a plan that was kept from another would show.
        results, right = admit(_at(case, lengths.checked), device, announce, rotate=False)
        runs = partial(_new_lengths, case, lengths, device)
    else:
        results, right = admit(case, device, announce, rotate=False)
        runs = partial(_one_shape, case, budget, device)

    samples = defaultdict(list)
    racing = {x.name: (x, runs(x)) for x in case.entrants if x.name in right}
    for _, name in timing.turns(list(racing)):
        entrant, rounds = racing[name]
        announce(name)
        with entrant.context():
            calls = next(rounds)
            samples[name].append(timing.wall_seconds(partial(_run, calls), device) / len(calls))

    for entrant, result in zip(case.entrants, results, strict=True):
        result.case = case.label
        if entrant.name in samples:
            result.seconds = statistics.median(samples[entrant.name])
            result.rate = case.workload_of(entrant).work(case.phase) / result.seconds
    return results


def _at(case: Case, length: int) -> Case:
    assert isinstance(case.workload, ManyLengths)
    return replace(case, workload=case.workload.at(length), plain=None)


def _warm_up(case: Case, lengths: Sequence[int], device: torch.device, announce: Announce) -> None:
    """An error is left for the check to meet and report."""
    for entrant in case.entrants:
        with attempt(entrant, Result.of(case, entrant), device, announce):
            for length in lengths:
                announce(entrant.name)  # the timeout is for one compilation
                _bound(case, entrant, _at(case, length).workload, device)()


def _new_lengths(case: Case, lengths: Lengths, device: torch.device, entrant: Entrant) -> Iterator[list[timing.Call]]:
    workload = case.workload_of(entrant)
    assert isinstance(workload, ManyLengths)
    for by_entrant in lengths.timed:
        calls = [_bound(case, entrant, workload.at(n), device) for n in by_entrant[case.entrants.index(entrant)]]
        if workload.repeated:
            _run(calls)
        yield calls


def _one_shape(case: Case, budget: float, device: torch.device, entrant: Entrant) -> Iterator[list[timing.Call]]:
    call = _bound(case, entrant, case.workload_of(entrant), device)
    seconds = min(timing.wall_seconds(call, device) for _ in range(3))
    calls = [call] * max(1, round(budget / timing.ROUNDS / seconds))
    while True:
        yield calls


def _bound(case: Case, entrant: Entrant, workload: Workload, device: torch.device) -> timing.Call:
    """With inputs in the entrant's own layout: a transpose would cost it a node in autograd's graph."""
    inputs = workload.inputs(Draw(device, gradients=case.phase != "forward"))
    if entrant.heads_first is None:
        return timed_call(case.phase, entrant.bind(workload, inputs), inputs)
    for name in ("q", "k", "v", "dout"):
        inputs[name] = inputs[name].detach().transpose(1, 2).requires_grad_(inputs[name].requires_grad)
    return timed_call(case.phase, entrant.heads_first(workload, inputs), inputs)


def _run(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()
