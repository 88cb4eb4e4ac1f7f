"""The host suite: that a new length is new, and that only the calls are timed."""

import statistics
from collections import Counter
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from tools import rogues

from attnkit.tools import timing
from attnkit.tools.bench import entrants
from attnkit.tools.bench.cases import Case, Suite
from attnkit.tools.bench.host_suite import CHANGING, SUITE
from attnkit.tools.bench.runner import Runner
from attnkit.tools.bench.wall_time import ManyLengths, deal, wall_case
from attnkit.tools.bench.worker import Worker
from attnkit.tools.bench.workloads import Attention

CPU = torch.device("cpu")
SMALL = ManyLengths(1, 100, 2, 16, dtype=torch.float32, shortest=20)


@pytest.mark.parametrize("calls", [1, 50, 10**6])
def test_no_length_is_dealt_twice_and_rivals_get_like_work(calls):
    warm_up, checked, timed = deal(CHANGING, 2, calls)
    every = [*warm_up, checked, *chain.from_iterable(chain.from_iterable(timed))]
    assert len(set(every)) == len(every) and (min(every), max(every)) == (300, 2000)
    assert {n % 16 == 0 for n in warm_up} == {True, False}
    for ours, theirs in timed:
        assert min(calls, 130) <= len(ours) == len(theirs) <= calls
        assert statistics.mean(ours) == pytest.approx(statistics.mean(theirs), abs=3)
        assert calls == 1 or statistics.mean(ours) == pytest.approx(1150, rel=0.03)


@pytest.mark.parametrize("phase", ["forward", "both"])
def test_the_cost_of_a_new_length_is_timed_and_nothing_else_is(monkeypatch, phase):
    clock, met = SimpleNamespace(now=0.0), Counter()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def bind(workload, inputs):
        clock.now += 1000
        forward, length = entrants.SDPA.bind(workload, inputs), inputs["q"].shape[1]

        def call():
            clock.now += 1 if met[length] else 7  # whichever entrant met it
            met[length] += 1
            return forward()

        return call

    racing = (entrants.Entrant("a", bind), entrants.Entrant("b", bind), entrants.Entrant("again", bind, plain=True))
    results = wall_case(Case(SMALL, phase, racing, replace(SMALL, repeated=True)), CPU, budget=0.012)
    assert [result.seconds for result in results] == [7, 7, 1]


def test_a_wrong_entrant_is_not_timed():
    wrong, raises, right = wall_case(Case(SMALL, "both", (rogues.WRONG, rogues.RAISES, entrants.SDPA)), CPU, 1e-3)
    assert [(x.status, x.seconds) for x in (wrong, raises)] == [("wrong", None), ("cannot run", None)]
    assert right.seconds > 0


def test_sdpa_is_timed_without_transposes(monkeypatch):
    sdpa, leaves = torch.nn.functional.scaled_dot_product_attention, []
    spy = lambda q, *args, **options: leaves.append((q.is_leaf, q.shape)) or sdpa(q, *args, **options)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    wall_case(Case(Attention(1, 24, 2, 16, dtype=torch.float32), "both", (entrants.SDPA,)), CPU, 1e-4)
    assert set(leaves[-timing.ROUNDS :]) == {(True, (1, 2, 24, 16))}


@pytest.mark.parametrize("case", SUITE.cases, ids=lambda case: case.label)
def test_each_case_runs_small_on_the_cpu(case):
    def small(x):
        return replace(x, length=100, shortest=20) if isinstance(x, ManyLengths) else replace(x, batch=min(x.batch, 2))

    racing = tuple(x for x in case.entrants if x is not entrants.ATEN)  # that op is for GPUs only
    case = Case(small(case.workload), case.phase, racing, case.plain and small(case.plain))
    for result in wall_case(case, CPU, 1e-3):
        assert (result.status, result.case) == ("ok", case.label) and result.rate > 0, result.note


def test_new_lengths_get_a_new_process(tmp_path):
    case = Case(SMALL, "forward", (rogues.signing(tmp_path, "variant"),))
    with Worker(timeout=120) as worker:
        (report,) = Runner(worker).run(Suite("tiny", "Tiny", (case,), (), "wall time", "cpu", 1e-3))
        own = str(worker.call(rogues.process_id))
    assert report.results[0].status == "ok"
    (used,) = {path.name.split("-")[1] for path in tmp_path.iterdir()}
    assert used != own
