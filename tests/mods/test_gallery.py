import pathlib
import re
import runpy

import pytest
import torch

from attnkit.mods import evaluate, trace_mask_mod

ROOT = pathlib.Path(__file__).parents[2]
GALLERY = runpy.run_path(str(ROOT / "examples" / "mask_gallery.py"))


@pytest.mark.parametrize("name", GALLERY["MASKS"])
def test_each_rule_can_be_lowered_and_keeps_the_diagonal(name):
    rule, at = GALLERY["MASKS"][name](200, "cpu"), torch.arange(200)
    indices = (at[0], at[0], at[:, None], at)
    kept = evaluate.evaluate(trace_mask_mod(rule, at.device), *indices)
    assert torch.equal(kept, rule(*indices)) and kept.diagonal().all() and not kept.all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would compile FlexAttention seven times")
def test_it_draws_and_times_each_mask(tmp_path, capsys):
    GALLERY["main"](160, 1, tmp_path / "gallery.png")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1].strip() for row in rows] == [*GALLERY["MASKS"]] and all(float(row[3]) > 0 for row in rows)
    assert (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")


def test_the_manuals_code_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "programmable.md").read_text("utf-8"), re.S):
        exec(code, names)
    assert names["table"].grad.any()
