import pathlib
import runpy

import pytest
import torch

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("loss", ["MeanFlow", "a gradient penalty"])
def test_the_transformer_trains_like_its_eager_form(loss, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ours, eager = runpy.run_path(str(EXAMPLES / "meanflow.py"))["compare"](loss, 96, 3, device)
    assert len(ours.losses) == 3 and ours.losses[-1] < 0.95 * ours.losses[0]
    assert ours.losses == pytest.approx(eager.losses, rel=1e-4)
