"""A case to measure, a suite of them, and the result of one entrant in a case."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from attnkit.tools.bench.entrants import CannotRun, Entrant
from attnkit.tools.bench.workloads import Workload

if TYPE_CHECKING:
    from attnkit.tools.bench.goals import Goal

Phase = Literal["forward", "backward", "both"]

APART: tuple[Phase, ...] = ("forward", "backward")
TOGETHER: tuple[Phase, ...] = ("forward", "both")
MICROSECONDS = "us"


@dataclass(frozen=True)
class Case:
    workload: Workload
    phase: Phase
    entrants: tuple[Entrant, ...]
    plain: Workload | None = None  # for the entrant "plain": the tidy workload of like size, raced alongside
    topic: str = ""  # words, beside the label's, by which a goal or `--case` picks its cases
    model: str = ""  # the network that the shape comes from

    @property
    def label(self) -> str:
        phase = {"forward": "fwd", "backward": "bwd", "both": "fwd+bwd"}[self.phase]
        return f"{self.workload.label} {phase} {self.model}".rstrip()

    def matches(self, pattern: str) -> bool:
        """Whole words, so that "4k" does not find 64k, nor "fwd" fwd+bwd. The "4k" of "16x4k" counts as a word."""
        words = f"{self.label} {self.topic}".lower().split()
        return set(pattern.lower().split()) <= {*words, words[0].rpartition("x")[2]}

    def among(self, entrants: Iterable[Entrant]) -> "Case":
        return replace(self, entrants=tuple(entrants))

    def workload_of(self, entrant: Entrant) -> Workload:
        return self.plain if entrant.plain and self.plain else self.workload


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    cases: tuple[Case, ...]
    goals: tuple["Goal", ...]
    kind: Literal["speed", "wall time", "slowdown", "memory", "first call"] = "speed"
    device: str = "cuda"
    budget: float = 0.05  # seconds of timing for each entrant in each case
    as_time: bool = False  # shows the time of a call, where the entrants' work differs or the host matters

    @property
    def unit(self) -> str:
        speed = MICROSECONDS if self.as_time else self.cases[0].workload.unit
        return {"slowdown": "x", "memory": "GiB", "first call": "s"}.get(self.kind, speed)


@dataclass
class Result:
    """`status` is "cannot run" when a peer raises, and "failed" when attnkit does, or when a process is lost."""

    case: str
    entrant: str
    ours: bool
    status: Literal["ok", "wrong", "cannot run", "failed"] = "ok"
    note: str | None = None
    backend: str | None = None
    check: Literal["fp64", "statistical"] | None = None
    error: float | None = None  # relative, against fp64
    seconds: float | None = None
    eager_seconds: float | None = None  # given when `seconds` comes from graph replay
    rate: float | None = None  # TFLOP/s, or TB/s for the softmax and for decoding
    peak_bytes: int | None = None  # inputs included
    added_bytes: int | None = None  # the peak less the inputs
    backward_seconds: float | None = None  # of a first call; `seconds` is then the forward's
    new_cache_entries: int | None = None  # made by other lengths after a first call
    slowdown: float | None = None  # the time while some SMs are held, over `seconds`

    @classmethod
    def of(cls, case: Case, entrant: Entrant) -> "Result":
        return cls(case.label, entrant.name, entrant.ours)

    def raised(self, error: Exception) -> "Result":
        first_line = next(iter(str(error).strip().splitlines()), "")
        self.status = "failed" if self.ours else "cannot run"
        self.note = first_line if type(error) is CannotRun else f"{type(error).__name__}: {first_line}"
        return self
