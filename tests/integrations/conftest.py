import pytest
import torch

from attnkit import ops


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def calls(monkeypatch, no_shortcut):
    """The (inputs, options) of each call that reaches the kernels."""
    seen, run = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *call: seen.append(call) or run(*call))
    return seen
