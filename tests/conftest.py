import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before anything imports triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    # The interpreter computes in NumPy, which warns of the infinities that kernels use on purpose.
    config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def no_shortcut(monkeypatch):
    """Sends every call through `ops.attention`, for tests that watch or replace it."""
    monkeypatch.setattr("attnkit.functional.call_cache._find", lambda *_: None)


@pytest.fixture
def calls(monkeypatch, no_shortcut):
    """The (inputs, options) of each call that reaches the kernels."""
    from attnkit.ops.attention import autograd as ops

    seen, run = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *call: seen.append(call) or run(*call))
    return seen


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # parallel workers share one card
