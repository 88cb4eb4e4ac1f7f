"""The kernel that holds SMs, and the slowdown that is reported."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tools import rogues

from attnkit.tools import timing
from attnkit.tools.bench import entrants
from attnkit.tools.bench.cases import Case
from attnkit.tools.bench.contention import slowdown_case
from attnkit.tools.bench.report import show_suite
from attnkit.tools.bench.runner import Runner
from attnkit.tools.bench.suites import SUITES
from attnkit.tools.bench.workloads import Attention

COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource
from attnkit.tools.bench.sm_holder import hold_sms

types = dict(zip(hold_sms.arg_names, ["*i64", "*i64", "*i64", "*i32", "i32", "constexpr"]))
source = GluonASTSource(hold_sms, types, {"KIB": 227})
kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1})
print(kernel.metadata.shared, kernel.asm["ptx"])
"""


def test_the_holder_takes_a_whole_sms_shared_memory_and_reads_the_clock_as_it_waits():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}  # the interpreter takes over a whole process
    run = subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    shared, ptx = run.stdout.split(maxsplit=1)
    assert int(shared) == 227 * 1024
    assert ptx.count("%globaltimer") >= 2 and ptx.count("ld.volatile") >= 2


def test_each_entrants_slowdown_is_shown_and_only_ours_is_judged(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0, held=False)

    @contextmanager
    def hold():
        clock.held = True
        yield
        clock.held = False

    def slowed(name, factor):
        def bind(workload, inputs):
            forward = entrants.SDPA.bind(workload, inputs)
            return lambda: setattr(clock, "now", clock.now + 0.01 * (factor if clock.held else 1)) or forward()

        return entrants.Entrant(name, bind)

    holder = SimpleNamespace(Holder=lambda *args, **options: SimpleNamespace(hold=hold))
    monkeypatch.setitem(sys.modules, "attnkit.tools.bench.sm_holder", holder)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    case = Case(Attention(1, 16, 1, 16), "forward", (slowed("attnkit", 1.2), slowed("peer", 2), rogues.WRONG))
    in_process = SimpleNamespace(call=lambda function, *args: function(*args, lambda *_: None))
    (report,) = Runner(in_process).run(replace(SUITES["contention"], cases=(case,), device="cpu"))
    show_suite(report)
    text = " ".join(capsys.readouterr().out.split())
    assert "1.20 2.00 WRONG us, free/held 10000/12000 10000/20000" in text and "target <= 1.25 met" in text


def holder(count, limit):
    from attnkit.tools.bench.sm_holder import Holder

    if torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    return Holder(count, torch.device("cuda"), limit)


@pytest.mark.gpu
def test_a_hold_that_nobody_ends_ends_itself_and_says_so():
    holding, start = holder(4, limit=0.2), time.monotonic()
    with pytest.raises(RuntimeError, match="given up"), holding.hold():
        torch.cuda.synchronize()
    assert 0.2 <= time.monotonic() - start < 5


@pytest.mark.gpu
def test_half_the_sms_held_slows_work_that_needs_no_shared_memory():
    holding = holder(torch.cuda.get_device_properties().multi_processor_count // 2, limit=2)
    x = torch.rand(2**22, dtype=torch.float64, device="cuda")
    pairs, _ = timing.race_disturbed({"arithmetic": x.lgamma}, holding.hold)
    free, held = pairs["arithmetic"]
    assert held > 1.5 * free


@pytest.mark.gpu
def test_attnkit_runs_beside_the_holder():
    holder(1, limit=1)
    case = SUITES["contention"].cases[0].among([entrants.ATTNKIT])
    (result,) = slowdown_case(case, torch.device("cuda"), 0.02, lambda *_: None)
    assert result.status == "ok" and result.slowdown > 0.9, result.note
