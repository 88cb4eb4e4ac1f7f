import sys

import pytest
import torch

from attnkit import integrations


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("transformers", lambda: integrations.transformers.register()),
        ("diffusers", lambda: integrations.diffusers.patch(torch.nn.Module())),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, extra, use):
    monkeypatch.setitem(sys.modules, extra, None)  # None makes an import fail
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'attnkit\[{extra}\]'"):
        use()
