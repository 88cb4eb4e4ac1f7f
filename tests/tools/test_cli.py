"""demo, info, accuracy, and what `run` hands on."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import attnkit
from attnkit.tools import accuracy, cli, demo, system_info

CPU = torch.device("cpu")


def command(*args):
    return CliRunner().invoke(cli.app, list(map(str, args)))


def break_attention(monkeypatch):
    right = attnkit.attention
    monkeypatch.setattr(attnkit, "attention", lambda *args, **options: right(*args, **options) * 1.1)


def test_demo_names_the_back_end_and_fails_if_it_is_wrong(monkeypatch):
    monkeypatch.setattr(demo, "WORKLOADS", {name: replace(x, length=128) for name, x in demo.WORKLOADS.items()})
    monkeypatch.setattr(demo, "BUDGET", 1e-3)
    run = command("demo")
    assert run.exit_code == 0, run.output
    assert any(f"backend: {name}" in run.output for name in ("cpu", "triton", "hopper"))
    assert run.output.count("PyTorch SDPA") == 2
    break_attention(monkeypatch)
    run = command("demo")
    assert run.exit_code == 1 and "attnkit wrong" in run.output


def test_info_gives_versions_and_back_ends():
    run = command("info")
    lines = {name: value.strip() for name, value in (line.split(":", 1) for line in run.output.splitlines())}
    assert (lines["torch"], lines["backend cpu"]) == (torch.__version__, "available")
    assert torch.cuda.is_available() or lines["backend hopper"].startswith("unavailable: ")


def test_random_norm_rows_have_the_stated_norms():
    norms = accuracy.random_sample("random-norm", (2, 768, 2, 64), causal=False).q.norm(dim=-1)
    assert norms.square().mean().sqrt() == pytest.approx(10, rel=0.05)
    assert norms.std() == pytest.approx(6.03, rel=0.05)  # of a half-normal; plain normal rows would give 0.7


def test_errors_lie_just_above_the_rounding_floor_and_show_a_fault(monkeypatch):
    sample = accuracy.random_sample("normal", (1, 128, 2, 32), causal=True)
    rows = accuracy.measure(sample, CPU, torch.bfloat16)
    assert [row.tensor for row in rows] == ["out", "dq", "dk", "dv", "all"]
    for row in rows:
        assert 0 < row.rounded[0] <= row.ours[0] < 4 * row.rounded[0]
        assert row.ratio == row.ours[0] / row.theirs[0]
    assert rows[-1].ours[0] == pytest.approx(sum(row.ours[0] for row in rows[:-1]) / 4)
    break_attention(monkeypatch)
    assert all(row.ratio > 5 for row in accuracy.measure(sample, CPU, torch.bfloat16))


def capture(tmp_path, metadata=None, **changes):
    tensors = {"q": torch.randn(1, 40, 4, 16), "k": torch.randn(1, 40, 2, 16), "v": torch.randn(1, 40, 2, 16)} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, tmp_path / "x.safetensors", metadata)
    return tmp_path / "x.safetensors"


def test_a_file_is_read_as_its_metadata_says(tmp_path):
    q = torch.randn(1, 2, 40, 16)
    path = capture(tmp_path, {"layout": "bhsd", "causal": "true", "scale": "0.5"}, q=q, k=q + 1, v=q + 2)
    sample = accuracy.load_sample(path)
    assert torch.equal(sample.k, (q + 1).transpose(1, 2))
    assert (sample.causal, sample.scale, accuracy.load_sample(path, causal=False).causal) == (True, 0.5, False)


def test_accuracy_takes_prefixes_of_a_file_through_the_chosen_back_end(tmp_path):
    run = command("accuracy", "--file", capture(tmp_path), "--backend", "cpu", "--dtype", "fp16")
    assert run.exit_code == 0, run.output
    assert "4 heads over 2, D 16, full, torch.float16" in run.output
    assert [line.split()[:2] for line in run.output.splitlines() if line[0].isdigit()] == [
        [length, "cpu"] for length in ("10", "20", "40")
    ]


@pytest.mark.parametrize(
    "changes, args, message",
    [
        ({"v": None}, [], "no tensor named v"),
        ({"k": torch.zeros(40, 2, 16)}, [], "four axes"),
        ({"k": torch.zeros(1, 39, 2, 16)}, [], "not self-attention"),
        ({"k": torch.zeros(1, 40, 2, 16, dtype=torch.int32)}, [], "torch.int32"),
        ({"k": torch.full((1, 40, 2, 16), torch.nan)}, [], "NaN"),
        ({"metadata": {"layout": "sbhd"}}, [], "layout 'sbhd'"),
        ({"metadata": {"causal": "yes"}}, [], "causal as 'yes'"),
        ({"metadata": {"scale": "big"}}, [], "scale 'big'"),
        ({"metadata": {"scale": "nan"}}, [], "scale 'nan'"),
        ({"metadata": {"scale": "1e300"}}, [], "scale '1e300'"),
        ({}, ["--file", __file__], "as safetensors"),
        ({}, ["--lengths", "41"], "holds 40 tokens"),
        ({}, ["--lengths", "8,0"], "positive integers"),
        ({}, ["--inputs", "normal"], "cannot go with --file"),
        ({}, ["--backend", "fast"], "no back end 'fast'"),
    ],
)
def test_accuracy_refuses_bad_input(tmp_path, changes, args, message):
    run = command("accuracy", "--file", capture(tmp_path, **changes), *args)
    assert run.exit_code == 2 and message in run.output


@pytest.mark.parametrize("rest", [[], ["--help"], ["-m", "x", "--", "--a=1", "", "-h"], ["--", "y"]], ids=str)
@pytest.mark.parametrize("module", [False, True])
def test_run_hands_on_every_later_argument(monkeypatch, module, rest):
    calls = []
    recorder = SimpleNamespace(run_program=lambda *args, module, quiet: calls.append((*args, module)))
    monkeypatch.setitem(sys.modules, "attnkit.tools.run", recorder)
    assert command("run", *(["-m"] if module else []), "target", *rest).exit_code == 0
    assert calls == [("target", rest, module)]


def test_run_tells_a_missing_script_from_the_programs_own_error(monkeypatch, tmp_path):
    run = command("run", tmp_path / "absent.py")
    assert run.exit_code == 2 and "absent.py' does not exist" in run.output
    program = SimpleNamespace(run_program=lambda *args, module, quiet: (lambda: int("x"))())
    monkeypatch.setitem(sys.modules, "attnkit.tools.run", program)
    assert isinstance(command("run", "train.py").exception, ValueError)


@pytest.mark.parametrize(
    "args",
    [
        ["accuracy", "--lengths", "99999999999"],
        ["accuracy", "--lengths", "64," + "9" * 5000],
        ["accuracy", "--lengths", "-1"],
        ["accuracy", "--lengths", "1000000", "--head-size", "512"],
        ["accuracy", "--head-size", "99999999999999999999"],
        ["accuracy", "--head-size", "0.5"],
        ["accuracy", "--file", "x" * 5000],
        ["bench", "cpu", "--jobs", "99999999999"],
        ["bench", "cpu", "--jobs", "-1"],
        ["bench", "cpu", "--time-scale", "1e5"],
        ["bench", "cpu", "--timeout", "1e999"],
        ["bench", "cpu", "--timeout", "soon"],
        ["bench", "cpu", "--output", "x" * 5000],
        ["bench", "--load", "two\nlines.json"],
    ],
    ids=lambda args: " ".join(args)[:50],
)
def test_an_absurd_value_gets_one_line(monkeypatch, tmp_path, args):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(system_info, "memory_bytes", lambda device: 2**34)
    run = command(*args)
    assert run.exit_code == 2 and run.output.startswith("attnkit: ") and run.output.count("\n") == 1, run.output
    assert not list(tmp_path.iterdir())


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_the_command_needs_no_triton():
    run = python(
        "import sys; sys.modules['triton'] = None; from attnkit.tools.cli import app; app(['bench', '--list'])"
    )
    assert run.returncode == 0 and "forward" in run.stdout, run.stderr


def test_tritons_version_is_found_under_any_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.6.0+rocm"))
    assert system_info.libraries()["triton"] == "3.6.0+rocm"


@pytest.mark.gpu
def test_the_first_backward_of_a_process_finds_a_cuda_context():
    run = python(
        "import torch; from attnkit.tools.exact import exact_attention;"
        "exact_attention(*torch.randn(4, 1, 64, 1, 16, device='cuda'))"
    )
    assert run.returncode == 0 and "cuBLAS" not in run.stderr, run.stderr
