"""A saved run is never replaced unasked, and a damaged one is refused in one line."""

import copy
import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from attnkit.tools import cli, files
from attnkit.tools.bench import entrants
from attnkit.tools.bench.cases import Case, Result, Suite
from attnkit.tools.bench.goals import Finding
from attnkit.tools.bench.measure import race_case
from attnkit.tools.bench.report import Report, SuiteReport, show_suite
from attnkit.tools.bench.runner import Runner
from attnkit.tools.bench.suites import SUITES
from attnkit.tools.bench.workloads import Attention


def bench(*args):
    return CliRunner().invoke(cli.app, ["bench", *args])


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(autouse=True)
def _tiny_suite_in_an_empty_folder(monkeypatch, tmp_path):
    case = Case(Attention(1, 16, 1, 16, dtype=torch.float32), "forward", (entrants.SDPA,))
    monkeypatch.setitem(SUITES, "tiny", Suite("tiny", "Tiny", (case,), (), device="cpu"))
    monkeypatch.setattr(Runner, "_measure", lambda *args: race_case(case, torch.device("cpu"), 1e-4))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved():
    result = Result("case", "attnkit", True, note="note", backend="cpu", seconds=1e-3, eager_seconds=2e-3, rate=1.0)
    finding = Finding("what", 1.0, 1.0, "case", 1, 1, ">= 1", True)
    suite = SuiteReport("suite", "title", "speed", "us", 1.0, [result], [finding])
    Report(hardware={"cpu": "x", "threads": "1"}, libraries={"torch": "2"}, suites=[suite]).save(Path("run.json"))
    return json.loads(Path("run.json").read_text())


@pytest.mark.parametrize(
    "there, args, written",
    [
        ([], ["tiny"], ["attnkit-bench.json", "attnkit-bench.png"]),
        (["attnkit-bench.json", "attnkit-bench.2.png"], ["tiny"], ["attnkit-bench.3.json", "attnkit-bench.3.png"]),
        (["a.json", "a.png"], ["tiny", "--output", "a.json"], ["a.json", "a.2.png"]),
        (["attnkit-bench.json", "a.svg"], ["tiny", "--plot", "a.svg"], ["attnkit-bench.2.json", "a.svg"]),
        (["run.png"], ["--load", "run.json"], ["run.2.png"]),
        (["run.png"], ["--load", "run.json", "--plot", "run.png"], ["run.png"]),
    ],
    ids=str,
)
def test_only_a_named_file_is_replaced(saved, there, args, written):
    for name in there:
        Path(name).write_text("old")
    before = folder()
    run = bench(*args)
    assert f"Wrote {' and '.join(written)}." in run.output
    after = folder()
    assert {name for name in before | after if before.get(name) != after.get(name)} == set(written)


def test_runs_side_by_side_get_a_name_each_and_leave_no_empty_file():
    with files.unused(Path("a.json")) as first, files.unused(Path("a.json")) as second:
        assert first != second
    assert not folder()


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def damaged(saved, path, value):
    node = changed = copy.deepcopy(saved)
    for key in path[:-1]:
        node = node[key]
    if value is ...:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    Path("run.json").write_text(json.dumps(changed))


@pytest.mark.parametrize(
    "value", [..., None, True, "", "a\nb", "\ud800", -1, 0, 10**400, 1e308, float("nan"), [], [[]], {}], ids=ascii
)
def test_any_value_in_any_place_is_shown_or_refused_in_one_line(saved, value):
    refused = 0
    for path in places(saved):
        damaged(saved, path, value)
        try:
            report = Report.load(Path("run.json"))
        except ValueError as error:
            assert "run.json" in str(error) and str(error).isprintable()
            refused += 1
            continue
        assert report.headline.encode()
        for suite in report.suites:
            show_suite(suite)
    assert refused


@pytest.mark.filterwarnings("ignore:Data has no positive values")
@pytest.mark.parametrize("key, value", [("case", r"$\frac$"), ("seconds", 10**99), ("seconds", 1e-320), ("seconds", 0)])
def test_odd_values_are_plotted(saved, key, value):
    damaged(saved, ("suites", 0, "results", 0, key), value)
    run = bench("--load", "run.json")
    assert run.exit_code == 0, run.exception


@pytest.mark.parametrize(
    "text", [b"", b'{"format": "attnk', b"\xff\xfe\xfd", b"[" * 200_000, b"9" * 9000], ids=lambda text: str(text[:8])
)
def test_what_is_not_json_gets_one_line(text):
    Path("run.json").write_bytes(text)
    run = bench("--load", "run.json")
    assert run.exit_code == 2 and run.output.count("\n") == 1 and list(folder()) == ["run.json"]


def test_the_published_run_opens_whole():
    path = Path(__file__).parents[2] / "docs/performance/h100.json"
    Report.load(path).save(Path("again.json"))
    before, after = (json.loads(x.read_text())["suites"] for x in (path, Path("again.json")))
    for old, new in zip(before, after, strict=True):
        assert old["summary"] == new["summary"]
        assert all(x.items() <= y.items() for x, y in zip(old["results"], new["results"], strict=True))
