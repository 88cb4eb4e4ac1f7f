import copy

import pytest
import torch
from integrations.tiny_models import CONFIGS, HEADS, LENGTH, VOCABULARY


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def models(device):
    """Builds a transformers model under attnkit, and the same under eager attention."""
    transformers = pytest.importorskip("transformers")

    def build(kind, **changes):
        auto = getattr(transformers, f"AutoModelFor{HEADS.get(kind, 'CausalLM')}")
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]) | changes)
        eager, ours = (
            auto.from_config(copy.deepcopy(config), attn_implementation=name, experts_implementation="eager")
            for name in ("eager", "attnkit")
        )
        ours.load_state_dict(eager.state_dict())
        return ours.to(device).eval(), eager.to(device).eval()

    return build


@pytest.fixture
def tokens(device):
    return torch.randint(3, VOCABULARY, (3, LENGTH), device=device)


@pytest.fixture
def one_graph():
    yield {"fullgraph": True, "backend": "eager"}
    torch.compiler.reset()
