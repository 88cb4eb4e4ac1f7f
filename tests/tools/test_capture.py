import runpy
from pathlib import Path

import pytest
import torch


def test_captured_q_and_k_give_the_models_own_attention_weights():
    transformers = pytest.importorskip("transformers")
    capture = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "capture_activations.py"))["capture"]
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    token_ids = torch.randint(50, (1, 12))
    weights = model(token_ids, output_attentions=True).attentions[1]

    tensors, scale = capture(model, token_ids, layer=1)
    scores = torch.einsum("bihd,bjhd->bhij", tensors["q"], tensors["k"].repeat_interleave(2, dim=2)) * scale
    later = torch.ones(12, 12, dtype=torch.bool).triu(1)
    torch.testing.assert_close(scores.masked_fill(later, -torch.inf).softmax(-1), weights, atol=1e-4, rtol=1e-4)
