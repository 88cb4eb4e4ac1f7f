"""Results as JSON and as tables."""

import json
import reprlib
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from attnkit.tools import records, system_info
from attnkit.tools.bench.cases import MICROSECONDS, Result
from attnkit.tools.bench.goals import Finding
from attnkit.tools.files import write_json
from attnkit.tools.tables import figure, show, show_table

FORMAT = "attnkit-bench"
VERSION = 1


@dataclass
class SuiteReport:
    name: str
    title: str
    kind: str
    unit: str
    wall_seconds: float
    results: list[Result]
    summary: list[Finding]

    @property
    def entrants(self) -> list[str]:
        return list(dict.fromkeys(result.entrant for result in self.results))

    @property
    def cases(self) -> dict[str, dict[str, Result]]:
        cases: dict[str, dict[str, Result]] = defaultdict(dict)
        for result in self.results:
            cases[result.case][result.entrant] = result
        return dict(cases)

    def value(self, result: Result | None) -> float | None:
        """The result's headline figure, in `unit`."""
        if result is None or result.status != "ok":
            return None
        if result.slowdown is not None:
            return result.slowdown
        if result.peak_bytes is not None:
            return result.peak_bytes / 2**30
        if result.seconds is not None and result.backward_seconds is not None:
            return result.seconds + result.backward_seconds
        return result.seconds * 1e6 if self.unit == MICROSECONDS and result.seconds else result.rate


@dataclass
class Report:
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    hardware: dict[str, str] = field(default_factory=system_info.hardware)
    libraries: dict[str, str] = field(default_factory=system_info.libraries)
    suites: list[SuiteReport] = field(default_factory=list)

    @property
    def headline(self) -> str:
        return system_info.headline(self.hardware, self.libraries)

    @property
    def faults(self) -> list[Result]:
        """Where attnkit was wrong or did not run."""
        return [result for suite in self.suites for result in suite.results if result.ours and result.status != "ok"]

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, "version": VERSION} | vars(self))

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            saved = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(saved, dict) or saved.pop("format", None) != FORMAT:
            raise ValueError(f"{path} was not written by attnkit bench")
        if (version := saved.pop("version", None)) != VERSION:
            raise ValueError(f"{path} has format version {reprlib.repr(version)}, and this attnkit reads {VERSION}")
        try:
            report: Report = records.parse(cls, saved, "run")
            report._check()
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        return report

    def _check(self) -> None:
        """What the fields' types cannot say."""
        if not self.hardware.get("gpu") and not self.hardware.keys() >= {"cpu", "threads"}:
            raise ValueError("run.hardware names no processor")
        for number, suite in enumerate(self.suites):
            if not suite.results:
                raise ValueError(f"run.suites[{number}] has no results")
            for place, result in enumerate(suite.results):
                if any(isinstance(x, int | float) and x < 0 for x in vars(result).values()):
                    raise ValueError(f"run.suites[{number}].results[{place}] has a negative figure")


def show_suite(suite: SuiteReport) -> None:
    show()
    show(f"{suite.name}: {suite.title} ({suite.unit}; took {suite.wall_seconds:.0f} s)", "bold")
    rows = []
    for label, results in suite.cases.items():
        row = [results.get(name) for name in suite.entrants]
        rows.append([label, *(_cell(suite, result) for result in row)])
        if suite.unit != MICROSECONDS and any(result and result.eager_seconds for result in row):
            rows.append(["  us, graph/eager", *map(_times, row)])
        if any(result and result.slowdown for result in row):
            rows.append(["  us, free/held", *map(_held_times, row)])
    show_table(["case", *suite.entrants], rows)
    for note in _notes(suite):
        show(note)
    for finding in suite.summary:
        show(_sentence(finding), {True: "green", False: "red", None: None}[finding.met])


def _cell(suite: SuiteReport, result: Result | None) -> str:
    value = suite.value(result)
    if result is None:
        return ""
    if value is None:
        return {"cannot run": "n/a", "wrong": "WRONG"}.get(result.status, "FAILED")
    if result.seconds is not None and result.backward_seconds is not None:
        return f"{result.seconds:.1f}, {result.backward_seconds:.1f}"
    return _times(result) if suite.unit == MICROSECONDS and result.eager_seconds else figure(value)


def _times(result: Result | None) -> str:
    if result is None or result.seconds is None:
        return ""
    if result.eager_seconds is None:
        return f"-/{figure(result.seconds * 1e6)}"
    return f"{figure(result.seconds * 1e6)}/{figure(result.eager_seconds * 1e6)}"


def _held_times(result: Result | None) -> str:
    if result is None or result.seconds is None or result.slowdown is None:
        return ""
    return f"{figure(result.seconds * 1e6)}/{figure(result.seconds * result.slowdown * 1e6)}"


def _notes(suite: SuiteReport) -> list[str]:
    """Who served attnkit's entrants, how they were checked, and why a cell has no figure. Each is said once."""
    served: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    troubles: dict[str, list[str]] = defaultdict(list)
    for result in suite.results:
        if result.backend:
            served[result.entrant][result.backend].append(result.case)
        if result.note:
            status = "" if result.status == "ok" else f" {result.status}"
            troubles[f"{result.entrant}{status}: {result.note.splitlines()[0][:200]}"].append(result.case)

    notes, backends = [], []
    for entrant, cases in served.items():
        usual, *others = sorted(cases, key=lambda name: -len(cases[name]))
        backends.append(f"{entrant} on {usual}" + "".join(f", but {x} for {'; '.join(cases[x])}" for x in others))
    if backends:
        notes.append("back ends: " + ". ".join(backends))
    if any(result.check == "statistical" for result in suite.results):
        notes.append("dropout is checked by its mean and noise against fp64 without dropout, not element by element")
    for trouble, labels in troubles.items():
        notes.append(f"{trouble} [{labels[0]}{f' and {len(labels) - 1} more' if len(labels) > 1 else ''}]")
    return notes


def _sentence(finding: Finding) -> str:
    parts = []
    if finding.value is not None:
        parts.append(f"{'' if finding.worst is None else 'geomean '}{finding.value:.3f}")
    if finding.worst is not None:
        worst = finding.worst if isinstance(finding.worst, int) else f"{finding.worst:.3f}"
        parts.append(f"worst {worst} ({finding.worst_case})")
    if finding.cases < finding.of:
        parts.append(f"{finding.cases} of {finding.of} cases measured")
    if finding.target:
        parts.append(f"target {finding.target} " + {True: "met", False: "MISSED", None: "not shown"}[finding.met])
    return f"=> {finding.what}: {', '.join(parts)}"
