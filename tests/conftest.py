import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before anything imports triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

if card := os.environ.get("ATTNKIT_CARD"):
    from compile.cards import stand_in_for

    stand_in_for(card)


def pytest_configure(config):
    # The interpreter computes in NumPy, which warns of the infinities that kernels use on purpose.
    config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out slow tests, and every second interpreted one")


def _is_interpreted(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(getattr(x, "interpreted", False) for x in values)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        left_out = {x for x in items if x.get_closest_marker("slow")} | {*[*filter(_is_interpreted, items)][1::2]}
        config.hook.pytest_deselected(items=[*left_out])
        items[:] = [x for x in items if x not in left_out]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def calls(monkeypatch):
    """The (inputs, options) of each forward that reaches a plan."""
    from attnkit.ops.attention.operators import forward
    from attnkit.problem import Inputs, Options

    def options(only_first=False, **settings):
        return Options(**settings)

    seen, run = [], forward.run
    monkeypatch.setattr(forward, "run", lambda x, y: seen.append((Inputs(**x), options(**y))) or run(x, y))
    return seen


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # parallel workers share one card
