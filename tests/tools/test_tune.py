import json
import shutil

import pytest
import torch

from attnkit.runtime.machine import Machine

pytest.importorskip("triton")

from attnkit.backends.triton import tuning
from attnkit.tools import tune

ADA = Machine("cuda", 89, 128, 99 * 1024)


def test_saving_adds_one_row_and_keeps_the_rest(tmp_path):
    path = tmp_path / "tables.json"
    shutil.copy(tuning.TABLES, path)
    row = dict.fromkeys(tune.RESULTS, tuning.Tiles(32, 64, 4, 2))
    tune.save(path, ADA, {256: row})
    after = json.loads(path.read_text())
    assert after.pop("89") == {"256": {kernel: [32, 64, 4, 2] for kernel in row}}
    assert after == json.loads(tuning.TABLES.read_text())


def test_a_card_without_a_table_gets_the_general_one():
    general = json.loads(tuning.TABLES.read_text())["any"]
    assert tuning.table_of(ADA)[256]["dq"] == tuple(general["256"]["dq"])
    assert tuning.table_of(ADA._replace(arch=90)).keys() == tuning.table_of(ADA).keys()


@pytest.mark.parametrize("kernel", ["forward", "dq", "dkdv"])
def test_trials_that_outgrow_the_card_are_left_out(kernel):
    q = torch.empty(4, 4096, 16, 128, dtype=torch.bfloat16, device="meta")
    tensors = dict.fromkeys(("q", "k", "v", "out", "dout"), q) | {"lse": q.new_empty(4, 16, 4096, dtype=torch.float32)}
    fits = {trial.tiles: tune.plan_of(trial, ADA, tensors) is not None for trial in tune.trials(kernel, 128)}
    assert fits[tuning.Tiles(64, 32, 4, 2)]
    assert not any(fit for tiles, fit in fits.items() if tiles.streamed == 128)
    assert not all(fits.values())
