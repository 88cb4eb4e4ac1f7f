"""What a suite is meant to show, worked out from its results."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from attnkit.tools.bench.cases import Case, Phase, Result
from attnkit.tools.bench.workloads import Attention, Triangle, Workload

Measured = Sequence[tuple[Case, Sequence[Result]]]


@dataclass(frozen=True)
class Finding:
    """One line of a suite's summary."""

    what: str
    value: float | None  # a ratio's geometric mean; None if no case gave a figure
    worst: float | None
    worst_case: str | None
    cases: int  # that gave a figure
    of: int
    target: str | None = None
    met: bool | None = None  # None without a target, or if a case gave no figure


class Goal(Protocol):
    def judge(self, measured: Measured) -> Finding | None:
        """None if what it needs was not entered."""


def _figures(results: Sequence[Result], field: str) -> dict[str, float]:
    figures = {result.entrant: getattr(result, field) for result in results if result.status == "ok"}
    if field == "eager_seconds":  # without graph replay, `seconds` has the host's share
        return {name: figures[name] or seconds for name, seconds in _figures(results, "seconds").items()}
    return figures


def _entered(case: Case, *names: str) -> bool:
    return set(names) <= {entrant.name for entrant in case.entrants}


@dataclass(frozen=True)
class Ratio:
    """One entrant's speed over the fastest of `against` that ran. A target applies to the geometric mean.

    An empty `against` stands for every peer in the case.

    With `cost` naming a field of the result, the ratio is of that, and a target is a ceiling for every case.
    """

    what: str
    against: tuple[str, ...]
    target: float | None = None
    entrant: str = "attnkit"
    topic: str = ""  # the words that a case must have
    phase: Phase | None = None
    floor: float | None = None  # for every case
    speed: Literal["rate", "seconds", "eager_seconds"] = "rate"
    cost: str | None = None
    all_rivals: bool = False  # the target is not shown if one of `against` gave no figure

    def judge(self, measured: Measured) -> Finding | None:
        ratios, wanted, complete = {}, 0, True
        for case, results in measured:
            chosen = case.matches(self.topic) and self.phase in (None, case.phase)
            if chosen and _entered(case, self.entrant, *self.against):
                wanted += 1
                figures = _figures(results, self.cost or self.speed)
                if self.speed != "rate":
                    figures = {name: 1 / seconds for name, seconds in figures.items()}
                against = self.against or [entrant.name for entrant in case.entrants if not entrant.ours]
                rivals = [figures[name] for name in against if name in figures]
                complete &= len(rivals) == len(against) or not self.all_rivals
                if rivals and self.entrant in figures:
                    ratios[case.label] = figures[self.entrant] / (min if self.cost else max)(rivals)
        if not wanted:
            return None
        parts = [] if self.target is None else [f"{'<=' if self.cost else '>='} {self.target:g}"]
        target = ", ".join(parts + ([] if self.floor is None else [f"none under {self.floor:g}"])) or None
        if not ratios:
            return Finding(self.what, None, None, None, 0, wanted, target)
        mean = statistics.geometric_mean(ratios.values())
        worst = (max if self.cost else min)(ratios, key=ratios.__getitem__)
        met = self._met(mean, ratios[worst]) if target and complete and len(ratios) == wanted else None
        return Finding(self.what, mean, ratios[worst], worst, len(ratios), wanted, target, met)

    def _met(self, mean: float, worst: float) -> bool:
        if self.cost:
            return worst <= (self.target or math.inf)
        return mean >= (self.target or 0) and worst >= (self.floor or 0)


def against_fastest(what: str, target: float, floor: float | None = None, **which: Any) -> Ratio:
    return Ratio(f"{what} / best of cuDNN, FA4", ("cudnn", "fa4"), target, floor=floor, all_rivals=True, **which)


def by_phase(topic: str, against: str, target: float, phases: Sequence[Phase]) -> Iterator[Ratio]:
    """A ratio for each phase, so that a fast backward cannot hide a slow forward."""
    for phase in phases:
        words = "with backward" if phase == "both" else phase
        yield Ratio(f"{topic}, {words} / {against}", (against,), target, topic=topic, phase=phase)


@dataclass(frozen=True)
class Ceiling:
    """No result has a `field` over `limit`."""

    what: str
    field: str
    limit: float
    entrant: str | None = None  # only this one's results
    topic: str = ""  # the words that a case must have
    scale: int = 1  # from the field's unit to the limit's

    def judge(self, measured: Measured) -> Finding | None:
        chosen = [(case, each) for case, each in measured if case.matches(self.topic)]
        results = [r for _, each in chosen for r in each if self.entrant in (None, r.entrant) and r.status == "ok"]
        wanted = sum(self.entrant in (None, x.name) for case, _ in chosen for x in case.entrants)
        if not wanted:
            return None
        values = {f"{r.case}, {r.entrant}": getattr(r, self.field) * self.scale for r in results}
        target = f"<= {self.limit:g}"
        if not values:
            return Finding(self.what, None, None, None, 0, wanted, target)
        worst = max(values, key=values.__getitem__)
        met = values[worst] <= self.limit if len(values) == wanted else None
        return Finding(self.what, None, values[worst], worst, len(values), wanted, target, met)


@dataclass(frozen=True)
class Rate:
    """attnkit's own, where no peer can be entered. The target applies to the geometric mean."""

    what: str
    target: float
    topic: str  # the words that a case must have

    def judge(self, measured: Measured) -> Finding | None:
        chosen = [(case, each) for case, each in measured if case.matches(self.topic) and _entered(case, "attnkit")]
        rates = {case.label: rate for case, each in chosen if (rate := _figures(each, "rate").get("attnkit"))}
        if not rates:
            return Finding(self.what, None, None, None, 0, len(chosen), f">= {self.target:g}") if chosen else None
        mean, worst = statistics.geometric_mean(rates.values()), min(rates, key=rates.__getitem__)
        met = mean >= self.target if len(rates) == len(chosen) else None
        return Finding(self.what, mean, rates[worst], worst, len(rates), len(chosen), f">= {self.target:g}", met)


@dataclass(frozen=True)
class Growth:
    """The power of the length by which attnkit's peak memory grows: the slope of a log-log fit."""

    what: str
    limit: float
    topic: str = ""

    def judge(self, measured: Measured) -> Finding | None:
        peaks = {
            _length(case.workload): _figures(results, "peak_bytes").get("attnkit")
            for case, results in measured
            if case.matches(self.topic) and _entered(case, "attnkit")
        }
        if len(peaks) < 2:
            return None
        points = {math.log(size): math.log(peak) for size, peak in peaks.items() if peak}
        power = statistics.linear_regression(list(points), list(points.values())).slope if len(points) > 1 else None
        met = power <= self.limit if power is not None and len(points) == len(peaks) else None
        return Finding(self.what, power, None, None, len(points), len(peaks), f"<= {self.limit:g}", met)


def _length(workload: Workload) -> int:
    assert isinstance(workload, Triangle | Attention)
    return workload.size if isinstance(workload, Triangle) else workload.length
