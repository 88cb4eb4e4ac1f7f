"""Released models in fp32 on padded batches, against eager attention. `pytest -s` prints the differences."""

import functools
import os

import pytest
import torch

from attnkit.integrations.transformers import register

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
httpx = pytest.importorskip("httpx")
register()

pytestmark = [pytest.mark.weights, pytest.mark.filterwarnings("error:this model computes with its attention mask")]

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "distilbert/distilgpt2": "CausalLM",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google-t5/t5-small": "Seq2SeqLM",
}
PROMPTS = [
    "translate English to German: The house at the end of the street has a red door and a small garden.",
    "The capital of France is",
    "summarize: Rain fell all night, and by morning the river had risen.",
]


@functools.cache
def hub_answers():
    """Asked once and briefly: the hub's own client would retry for minutes."""
    if hub.constants.HF_HUB_OFFLINE:
        return False
    try:
        hub.get_session().head(hub.hf_hub_url(next(iter(MODELS)), "config.json"), timeout=5)
    except httpx.TransportError:
        return False
    return True


@pytest.fixture(scope="module", params=MODELS, ids=os.path.basename)
def released(request):
    name = request.param
    auto = getattr(transformers, f"AutoModelFor{MODELS[name]}")
    local = isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str)
    if not local and not hub_answers():
        pytest.skip(f"{name} is not cached, and the hub cannot be reached")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pair = [
        auto.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation, local_files_only=local)
        for implementation in ("attnkit", "eager")
    ]
    return tokenizer, pair


def test_logits_and_gradients(released, device, calls):
    tokenizer, pair = released
    for side in ("left", "right"):
        batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt").to(device)
        kept = batch.attention_mask.bool()
        if pair[0].config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch.input_ids
        results = []
        for model in pair:
            logits = model.to(device)(**batch).logits[kept]
            loss = torch.nn.functional.cross_entropy(logits, batch.input_ids[kept].roll(-1))
            results.append((logits.detach(), torch.autograd.grad(loss, list(model.parameters()))))
        (logits, gradients), (eager_logits, eager_gradients) = results
        logit_error = (logits - eager_logits).abs().max()
        # The floor is for gradients that are zero but for rounding, such as that of the keys' bias.
        floor = 1e-3 * max(x.norm() for x in eager_gradients)
        gradient_error = max(
            (x - y).norm() / (y.norm() + floor) for x, y in zip(gradients, eager_gradients, strict=True)
        )
        print(f"\n{pair[0].name_or_path}, {side} padding: logits {logit_error:.1e}, gradients {gradient_error:.1e}")
        assert logit_error < 1e-3
        assert gradient_error < 1e-3
    assert calls
    assert all(inputs.mask is None for inputs, _ in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_text(released, device, cache):
    tokenizer, pair = released
    if not pair[0].can_generate():
        pytest.skip("an encoder has no cache")
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(device)
    options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, eager = (tokenizer.batch_decode(model.to(device).generate(**batch, **options)) for model in pair)
    assert ours == eager
