import pathlib
import runpy

import pytest
import torch

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "triangle_block.py"


def test_the_block_trains_like_its_eager_form_in_less_memory():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    (ours, our_peak), (eager, eager_peak) = runpy.run_path(str(EXAMPLE))["compare"](96, 3, device).values()
    assert len(ours) == 3 and ours[-1] < 0.95 * ours[0]
    assert ours == pytest.approx(eager, rel=1e-4)
    assert 0 < our_peak < 0.75 * eager_peak
