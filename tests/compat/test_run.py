"""`attnkit run` takes over its process, so each test starts one."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from attnkit.ops.attention.validate import MAX_HEAD_SIZE
from attnkit.tools.run import run_program

PROGRAM = """
import atexit, json, sys
import torch.nn.functional as F
import neighbour

@atexit.register
def report():
    import flash_attn
    owners = [f.__module__.split(".")[0] for f in (flash_attn.flash_attn_func, F.scaled_dot_product_attention)]
    print(json.dumps([*seen, owners]))

seen = __name__, __file__, sys.argv[1:], sys.modules["__main__"].report is report
sys.exit(7)
"""


def start(folder, *args):
    command = [sys.executable, "-P", "-m", "attnkit", "run", *args]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # relative entries would be lost
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("module", [False, True])
def test_a_program_runs_as_under_python_with_the_drop_ins_to_the_end(tmp_path, module):
    folder = tmp_path / "code"
    folder.mkdir()
    (folder / "program.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    args = ["--help", "a b"]
    run = start(folder, "-m", "program", *args) if module else start(tmp_path, "code/program.py", *args)
    assert run.returncode == 7, run.stderr
    assert json.loads(run.stdout) == ["__main__", str(folder / "program.py"), args, True, ["attnkit", "attnkit"]]
    assert run.stderr.endswith("attnkit: no attention call was seen\n")


@pytest.mark.parametrize("module", [False, True])
def test_a_missing_program_is_named_and_changes_nothing(capsys, module):
    before = list(sys.argv), list(sys.path), list(sys.meta_path)
    with pytest.raises(SystemExit, match="2"):
        run_program("no_such_program", [], module=module)
    assert "'no_such_program'" in capsys.readouterr().err
    assert (sys.argv, sys.path, sys.meta_path) == before


FAMILY = """
import multiprocessing, subprocess, sys

def attend(times, size=8):
    import torch
    for _ in range(times):
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 5, size))

if __name__ == "__main__":
    attend(2), attend(1, 1024)
    for method, times in (("fork", 3), ("spawn", 4)):
        child = multiprocessing.get_context(method).Process(target=attend, args=(times,))
        child.start(), child.join()
        assert child.exitcode == 0
    for program in (
        "import sys; assert 'torch' not in sys.modules and sys.their_own",
        "import importlib.util; assert importlib.util.find_spec('flash_attn'); import program; program.attend(5)",
        "import attnkit, program; program.attend(6)",
    ):
        subprocess.run([sys.executable, "-c", program], check=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_process_reports_its_own_calls(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(FAMILY)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.their_own = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's threads do not survive a fork
    run = start(tmp_path, "program.py")
    assert run.returncode == 0, run.stderr
    assert [
        re.sub(r"process \d+", "child", line) for line in run.stderr.splitlines() if line.startswith("attnkit")
    ] == [
        *(f"attnkit (child): the cpu back end served {count} calls" for count in (3, 4, 5, 6)),
        "attnkit: the cpu back end served 2 calls",
        f"attnkit: 1 call of scaled_dot_product_attention went back to PyTorch: head sizes over {MAX_HEAD_SIZE}",
    ]


REGISTRIES = """
import sys, torch
from torch.nn import attention

assert "transformers" not in sys.modules
q = torch.randn(1, 5, 2, 8)
attention.activate_flash_attention_impl("FA4") if sys.argv[1:] else None
torch.ops.aten._flash_attention_forward(q, q, q, None, None, 5, 5, 0.0, True, False)  # PyTorch has no CPU kernel
if not sys.argv[1:]:
    from transformers import AttentionInterface, AttentionMaskInterface
    assert "attnkit" in AttentionInterface() and "attnkit" in AttentionMaskInterface()
"""


@pytest.mark.parametrize("asks_for_fa4", [False, True])
def test_the_operators_and_transformers_are_served_and_quiet_says_nothing(tmp_path, asks_for_fa4):
    if not asks_for_fa4 and not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    (tmp_path / "program.py").write_text(REGISTRIES)
    run = start(tmp_path, "--quiet", "program.py", *["FA4"][:asks_for_fa4])
    assert run.returncode == 0 and "attnkit" not in run.stderr, run.stderr
