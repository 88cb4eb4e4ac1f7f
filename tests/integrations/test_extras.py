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


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0", "5.16.1"])
def test_an_old_transformers_is_told_which_release_it_needs(monkeypatch, version):
    pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=f"transformers is {version}; attnkit needs 5.17 or later"):
        integrations.transformers.register()
