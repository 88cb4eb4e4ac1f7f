"""What a suite is meant to show, worked out from its results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from attnkit.tools.bench.cases import Case, Phase, Result
from attnkit.tools.bench.workloads import Triangle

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
    return {result.entrant: getattr(result, field) for result in results if result.status == "ok"}


def _entered(case: Case, *names: str) -> bool:
    return set(names) <= {entrant.name for entrant in case.entrants}


@dataclass(frozen=True)
class Ratio:
    """One entrant's speed over the fastest of `against` that ran. A target applies to the geometric mean.

    With `memory` naming a field of the result, the ratio is of that, and a target is a ceiling for every case.
    """

    what: str
    against: tuple[str, ...]
    target: float | None = None
    entrant: str = "attnkit"
    topic: str | None = None
    phase: Phase | None = None
    memory: str | None = None

    def judge(self, measured: Measured) -> Finding | None:
        ratios, wanted = {}, 0
        for case, results in measured:
            chosen = self.topic in (None, case.topic) and self.phase in (None, case.phase)
            if chosen and _entered(case, self.entrant, *self.against):
                wanted += 1
                figures = _figures(results, self.memory or "rate")
                rivals = [figures[name] for name in self.against if name in figures]
                if rivals and self.entrant in figures:
                    ratios[case.label] = figures[self.entrant] / (min if self.memory else max)(rivals)
        if not wanted:
            return None
        target = None if self.target is None else f"{'<=' if self.memory else '>='} {self.target:g}"
        if not ratios:
            return Finding(self.what, None, None, None, 0, wanted, target)
        mean = statistics.geometric_mean(ratios.values())
        worst = (max if self.memory else min)(ratios, key=ratios.__getitem__)
        met = None
        if self.target is not None and len(ratios) == wanted:
            met = ratios[worst] <= self.target if self.memory else mean >= self.target
        return Finding(self.what, mean, ratios[worst], worst, len(ratios), wanted, target, met)


@dataclass(frozen=True)
class Ceiling:
    """No result has a `field` over `limit`."""

    what: str
    field: str
    limit: float

    def judge(self, measured: Measured) -> Finding | None:
        results = [result for _, each in measured for result in each]
        values = {f"{r.case}, {r.entrant}": getattr(r, self.field) for r in results if r.status == "ok"}
        target = f"<= {self.limit:g}"
        if not values:
            return Finding(self.what, None, None, None, 0, len(results), target)
        worst = max(values, key=values.__getitem__)
        met = values[worst] <= self.limit if len(values) == len(results) else None
        return Finding(self.what, None, values[worst], worst, len(values), len(results), target, met)


@dataclass(frozen=True)
class Growth:
    """The power of N by which attnkit's peak memory in triangle attention grows: the slope of a log-log fit."""

    what: str
    limit: float

    def judge(self, measured: Measured) -> Finding | None:
        peaks = {
            case.workload.size: _figures(results, "peak_bytes").get("attnkit")
            for case, results in measured
            if isinstance(case.workload, Triangle) and _entered(case, "attnkit")
        }
        if len(peaks) < 2:
            return None
        points = {math.log(size): math.log(peak) for size, peak in peaks.items() if peak}
        power = statistics.linear_regression(list(points), list(points.values())).slope if len(points) > 1 else None
        met = power <= self.limit if power is not None and len(points) == len(peaks) else None
        return Finding(self.what, power, None, None, len(points), len(peaks), f"<= {self.limit:g}", met)
