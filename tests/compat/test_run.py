"""`attnkit run` takes over its process, so each test starts one."""

import json
import os
import subprocess
import sys

import pytest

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


@pytest.mark.parametrize("module", [False, True])
def test_a_missing_program_is_named_and_changes_nothing(capsys, module):
    before = list(sys.argv), list(sys.path), list(sys.meta_path)
    with pytest.raises(SystemExit, match="2"):
        run_program("no_such_program", [], module=module)
    assert "'no_such_program'" in capsys.readouterr().err
    assert (sys.argv, sys.path, sys.meta_path) == before
