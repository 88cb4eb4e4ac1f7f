import pathlib
import re
import runpy

import pytest
import torch
from safetensors.torch import save_file

from attnkit.sparse import Pattern

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "sparse_error.py"))


def test_the_manuals_code_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "sparse.md").read_text(encoding="utf-8"), re.S):
        exec(code, names)
    assert names["sla"].proj_l.weight.grad.any()


def test_density_counts_causal_scores():
    diagonal = Pattern.from_block_map(torch.eye(2, dtype=torch.bool)[None], 64, 64)
    assert EXAMPLE["causal_density"](diagonal, 100) == pytest.approx((64 * 65 + 36 * 37) / (100 * 101))


def test_the_error_falls_as_the_density_rises(tmp_path, capsys):
    save_file({name: torch.randn(1, 700, 2, 64).bfloat16() for name in "qkv"}, tmp_path / "capture", {"scale": "0.125"})
    EXAMPLE["main"](tmp_path / "capture")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| `vertical")]
    (sparsest, most), (densest, least) = ([float(x.strip(" %")) for x in rows[at][3:5]] for at in (0, -1))
    assert sparsest < densest == 100 and most > 1 > least
