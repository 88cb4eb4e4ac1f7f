import runpy
from pathlib import Path

import pytest

from attnkit import attention

pytest.importorskip("transformers")

main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llama_speed.py"))["main"]


def test_the_tiny_run_times_every_case(capsys, calls):
    main(["--tiny", "--rounds", "1"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 5
    assert all(float(row.split()[-1]) > 0 for row in rows)
    assert calls


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ({"causal": False}, "training step, 1 x"),
        ({"key_range": None}, "new tokens after 4 x"),
    ],
    ids=["not causal", "left padding lost"],
)
def test_a_wrong_result_is_not_timed(monkeypatch, fault, case):
    monkeypatch.setattr(
        "attnkit.integrations.transformers.layer.attention", lambda *qkv, **options: attention(*qkv, **options | fault)
    )
    with pytest.raises(SystemExit, match=f"{case}.*the results differ"):
        main(["--tiny", "--rounds", "1"])
