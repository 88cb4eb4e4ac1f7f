"""The suite of calls so small that the host's work decides their time."""

from dataclasses import replace

from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import Case, Suite
from attnkit.tools.bench.goals import Ratio
from attnkit.tools.bench.serving_suites import short_calls
from attnkit.tools.bench.wall_time import ManyLengths
from attnkit.tools.bench.workloads import Attention

CHANGING = ManyLengths(1, 2000, 8, 64, shortest=300)

SUITE = Suite(
    "host",
    "Wall time of small eager calls",
    (
        Case(CHANGING, "both", (e.ATTNKIT, e.FA2)),
        Case(CHANGING, "forward", (e.ATTNKIT, replace(e.PLAIN, name="repeated")), replace(CHANGING, repeated=True)),
        Case(Attention(4, 256, 8, 64), "both", (e.ATTNKIT, e.SDPA), topic="step"),
        Case(Attention(128, 128, 12, 64), "both", (e.ATTNKIT, e.SDPA), topic="bert"),
        *(Case(call, "forward", (e.ATTNKIT, e.ATEN)) for call in short_calls() if call.dropout_p),
    ),
    (
        Ratio("new lengths, with backward / FA2", ("fa2",), 0.75, speed="seconds"),
        Ratio("a small step, with backward / SDPA", ("sdpa",), 0.9, topic="step", speed="seconds"),
        Ratio("new lengths, forward / repeated", ("repeated",), 0.7, speed="seconds"),
        Ratio("short calls with dropout / aten", ("aten",), floor=0.95, speed="seconds"),
        Ratio("BERT, with backward / SDPA", ("sdpa",), topic="bert", speed="seconds"),
    ),
    kind="wall time",
    budget=0.3,
    as_time=True,
)
