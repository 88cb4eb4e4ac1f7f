"""Choosing cases, surviving lost processes, summaries, and saved results."""

import json
from dataclasses import replace

import pytest
import torch
from tools import rogues
from typer.testing import CliRunner

from attnkit.tools import cli, files
from attnkit.tools.bench import entrants
from attnkit.tools.bench.cases import Case, Result, Suite
from attnkit.tools.bench.goals import Ceiling, Growth, Ratio
from attnkit.tools.bench.measure import race_case
from attnkit.tools.bench.report import Report
from attnkit.tools.bench.runner import Runner, compile_tasks
from attnkit.tools.bench.suites import SUITES, select
from attnkit.tools.bench.worker import Lost, Worker
from attnkit.tools.bench.workloads import Attention, Triangle

SMALL = Attention(1, 64, 2, 16, dtype=torch.float32)


def bench(*args):
    return CliRunner().invoke(cli.app, ["bench", *map(str, args)])


def test_a_run_outlives_its_entrants_and_can_be_shown_again(monkeypatch, tmp_path):
    racing = (rogues.DIES, entrants.ATTNKIT, entrants.SDPA, rogues.RAISES, rogues.WRONG)
    cases = tuple(Case(replace(SMALL, length=length), "both", racing) for length in (64, 72, 80))
    suite = Suite("tiny", "Tiny", cases, (Ratio("ours / SDPA", ("sdpa",), 1e-6),), device="cpu", budget=1e-3)
    monkeypatch.setitem(SUITES, "tiny", suite)
    saved = tmp_path / "run.json"

    run = bench("tiny", "--output", saved)
    assert run.exit_code == 0, run.output  # only peers misbehaved
    assert "attnkit on cpu" in run.output and "target >= 1e-06 met" in run.output
    report = Report.load(saved)
    results = report.suites[0].results
    assert [result.status for result in results] == ["failed", "ok", "ok", "cannot run", "wrong"] * 3
    assert "exit code 7" in results[0].note and results[10].note.startswith("not run")
    assert report.libraries["torch"] == torch.__version__
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    shown = bench("--load", saved, "--plot", tmp_path / "again.svg")
    assert shown.output.splitlines()[:-1] == run.output.splitlines()[:-1]

    results[1].status = "wrong"
    report.save(saved)
    assert bench("--load", saved).exit_code == 1


@pytest.mark.parametrize(("timeout", "announced"), [(1, None), (120, 1)])
def test_a_hung_process_is_ended(timeout, announced):
    with Worker(timeout=120) as worker:
        worker.call(rogues.process_id)
        worker.timeout = timeout
        with pytest.raises(Lost, match="no answer in 1 s") as lost:
            worker.call(rogues.hang, announced)
    assert lost.value.during == "sleeper"


def test_a_crash_while_compiling_spares_the_worker_and_the_other_sizes():
    cases = tuple(Case(replace(SMALL, length=n), "forward", (rogues.DIES_AT_64, entrants.SDPA)) for n in (64, 80))
    suite = Suite("tiny", "Tiny", cases, (), device="cpu", budget=1e-3)
    with Worker(timeout=120) as worker:
        runner, before = Runner(worker), worker.call(rogues.process_id)
        runner.compile_ahead([suite], jobs=1)
        *_, report = runner.run(suite)
        assert worker.call(rogues.process_id) == before
    assert [result.status for result in report.results] == ["failed", "ok", "ok", "ok"]
    assert "exit code 7" in report.results[0].note


def test_an_interrupted_run_keeps_its_cases_and_claims_no_target(monkeypatch, tmp_path):
    def measure(self, worker, suite, case):
        if case.workload.length == 80:
            raise KeyboardInterrupt
        return race_case(case, torch.device("cpu"), 1e-3)

    cases = tuple(Case(replace(SMALL, length=n), "forward", (entrants.ATTNKIT, entrants.SDPA)) for n in (64, 80))
    goals = (Ratio("speed", ("sdpa",), 1e-6), Ceiling("error", "error", 1))
    monkeypatch.setitem(SUITES, "tiny", Suite("tiny", "Tiny", cases, goals, device="cpu", as_time=True))
    monkeypatch.setattr(Runner, "_measure", measure)
    assert bench("tiny", "--output", tmp_path / "run.json").exit_code != 0
    shown = bench("--load", tmp_path / "run.json")
    assert shown.exit_code == 0 and cases[0].label in shown.output and (tmp_path / "run.png").exists()
    assert "1 of 2 cases measured" in shown.output and shown.output.count("not shown") == 2


def measured(workload, field, **figures):
    case = Case(workload, "forward", tuple(replace(entrants.SDPA, name=name) for name in figures))
    status = {name: "ok" if value is not None else "failed" for name, value in figures.items()}
    return case, [Result(case.label, name, False, status[name], **{field: value}) for name, value in figures.items()]


def test_a_ratio_is_against_the_fastest_rival_that_ran():
    first = measured(SMALL, "rate", attnkit=8.0, a=1.0, b=2.0)
    second = measured(replace(SMALL, length=9), "rate", attnkit=1.0, a=1.0, b=None)
    finding = Ratio("x", ("a", "b"), 1.5).judge([first, second])
    assert (finding.value, finding.worst, finding.worst_case) == (pytest.approx(2), 1, second[0].label)
    assert finding.met is True
    assert Ratio("x", ("a", "b"), 2.5).judge([first, second]).met is False
    assert Ratio("x", ("absent",), 1).judge([first]) is None
    assert [Ratio("x", ("a", "b"), 1.5, floor=floor).judge([first, second]).met for floor in (1, 1.1)] == [True, False]
    assert Ratio("x", ("a", "b"), 1.5, all_rivals=True).judge([first, second]).met is None


def test_speed_can_be_judged_by_time_with_or_without_the_host():
    case, results = measured(SMALL, "seconds", attnkit=1.0, a=4.0)
    results[0].eager_seconds = 8.0  # the rival's graph could not be captured, so its one figure has the host's share
    found = [Ratio("x", ("a",), speed=speed).judge([(case, results)]).value for speed in ("seconds", "eager_seconds")]
    assert found == pytest.approx([4, 0.5])


def test_a_target_is_not_met_by_leaving_out_the_case_that_failed():
    cases = [measured(SMALL, "rate", attnkit=8.0, a=1.0), measured(replace(SMALL, length=9), "rate", attnkit=None, a=1)]
    finding = Ratio("x", ("a",), 1.0).judge(cases)
    assert (finding.cases, finding.of, finding.met) == (1, 2, None)


def test_memory_and_ceilings_hold_for_every_case():
    cases = [measured(replace(SMALL, length=n), "peak_bytes", attnkit=peak, a=100) for n, peak in ((8, 50), (9, 120))]
    finding = Ratio("x", ("a",), 1.1, cost="peak_bytes").judge(cases)
    assert (finding.worst, finding.met) == (1.2, False)
    assert [Ceiling("x", "peak_bytes", limit).judge(cases).met for limit in (119, 120)] == [False, True]


@pytest.mark.parametrize("power, met", [(2, True), (3, False)])
def test_growth_finds_the_power(power, met):
    finding = Growth("x", 2.1).judge([measured(Triangle(n), "peak_bytes", attnkit=5 * n**power) for n in (8, 16, 64)])
    assert (finding.value, finding.met) == (pytest.approx(power), met)


@pytest.mark.parametrize("suite", SUITES.values(), ids=list(SUITES))
def test_labels_are_distinct_and_every_goal_has_cases(suite):
    assert len({case.label for case in suite.cases}) == len(suite.cases)
    failed = [(case, [replace(Result.of(case, x), status="failed") for x in case.entrants]) for case in suite.cases]
    assert all(goal.judge(failed).of > 0 for goal in suite.goals)


def test_selection_by_entrant_and_whole_words():
    forward, backward = select(["forward", "backward"], ["cudnn"], ["d128 causal 4k"], any_machine=True)
    assert [case.label for case in forward.cases + backward.cases] == [
        "4x4k H16 D128 causal fwd",
        "4x4k H16 D128 causal bwd",
    ]
    assert forward.cases[0].entrants == (entrants.CUDNN,)


def test_all_leaves_out_what_this_gpu_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert SUITES.keys() - {suite.name for suite in select(["all"])} == {"contention"}
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        select(["contention"])


def test_compiling_ahead_is_by_variant_or_by_shape():
    tasks = compile_tasks(select(["forward"], ["attnkit", "flex", "fa2"], any_machine=True))
    sizes = sorted((task[0].entrants[0].name, len(task)) for task in tasks)
    assert sizes == [("attnkit", 3)] * 6 + [("flex", 1)]


def test_disk_caches_are_filled_elsewhere_and_the_others_in_the_worker(tmp_path):
    cases = (
        Case(replace(SMALL, length=8), "both", (rogues.signing(tmp_path, "variant"),)),
        Case(replace(SMALL, length=9), "both", (rogues.signing(tmp_path, "process"),)),
    )
    with Worker(timeout=120) as worker:
        Runner(worker).compile_ahead([Suite("tiny", "Tiny", cases, (), device="cpu")], jobs=1)
        own = str(worker.call(rogues.process_id))
    ran_in = dict(path.name.split("-") for path in tmp_path.iterdir())
    assert ran_in["9"] == own != ran_in["8"]


@pytest.mark.parametrize(
    "args, message",
    [
        (["cpus"], "no suite 'cpus'"),
        (["cpu", "--entrants", "attnkit,fa5"], "no entrant 'fa5'"),
        (["cpu", "--case", "D999"], "no case matches 'D999'"),
        (["cpu", "--time-scale", "0"], "--time-scale must be above 0"),
        (["cpu", "--timeout", "nan"], "--timeout must be above 0"),
        (["cpu", "--output", "absent/run.json"], "does not exist"),
        (["cpu", "--output", "."], "is a folder"),
        (["cpu", "--output", "run.png"], "would overwrite"),
        (["cpu", "--plot", "run.doc"], "must end in"),
        (["cpu", "--load", "run.json"], "takes no suites"),
        (["--load", "run.json"], "cannot read run.json"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_any_work(monkeypatch, tmp_path, args, message):
    monkeypatch.chdir(tmp_path)
    run = bench(*args)
    assert run.exit_code == 2 and message in run.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "content, message",
    [
        ([], "not written by attnkit bench"),
        ({"format": "attnkit-bench", "version": 99}, "format version 99"),
        ({"format": "attnkit-bench", "version": 1, "suites": [{}]}, "damaged"),
    ],
    ids=str,
)
def test_a_foreign_file_is_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "run.json")


def test_a_failed_write_keeps_the_old_file(monkeypatch, tmp_path):
    def full_disk(path, content):
        path.write_text("half")
        raise OSError("no space left")

    (tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(type(tmp_path), "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space"):
        files.write_json(tmp_path / "run.json", {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_ceiling_can_be_for_one_entrant_in_some_cases():
    cases = [measured(Triangle(n), "seconds", attnkit=seconds, a=9.0) for n, seconds in ((8, 0.002), (16, 0.5))]
    finding = Ceiling("x", "seconds", 2.2, "attnkit", "N8 fwd", scale=1000).judge(cases)
    assert (finding.worst, finding.of, finding.met) == (2, 1, True)
    assert Ceiling("x", "seconds", 1, "absent").judge(cases) is None


def test_the_best_peer_is_found_case_by_case():
    cases = [measured(SMALL, "rate", attnkit=8.0, a=1.0, b=2.0), measured(Triangle(8), "rate", attnkit=9.0, c=1.0)]
    cases = [(case.among([entrants.ATTNKIT, *case.entrants[1:]]), results) for case, results in cases]
    finding = Ratio("x", ()).judge(cases)
    assert (finding.value, finding.worst) == (pytest.approx(6), 4)
