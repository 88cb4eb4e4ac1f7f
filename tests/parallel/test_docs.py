"""The example and the page's model of scaling."""

import os
import pathlib
import re
import socket
import subprocess
import sys

import pytest
from parallel.ranks import LOOPBACK

ROOT = pathlib.Path(__file__).parents[2]


def test_the_example_trains_under_torchrun_as_in_one_process():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    result = subprocess.run(
        [sys.executable, *torchrun, ROOT / "examples" / "long_context.py", "--tokens", "128", "--check"],
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"^(?:ring on 2 ranks|one process): (.*)", result.stdout, re.MULTILINE)
    sharded, alone = ([float(loss) for loss in line.split()] for line in lines)
    assert sharded == pytest.approx(alone, abs=1e-4)
    assert sharded[-1] < 0.8 * sharded[0]


def test_the_table_is_what_the_model_prints(capsys):
    page = (ROOT / "docs" / "parallel.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], {})
    rows = capsys.readouterr().out
    assert rows and f"---|\n{rows}\n" in page, f"the table in docs/parallel.md should be:\n{rows}"
