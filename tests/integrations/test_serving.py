"""Continuous batching, by transformers and by the example, gives the tokens of `generate` under eager attention."""

import runpy
from pathlib import Path

import pytest
import torch

from attnkit.integrations.transformers import register

transformers = pytest.importorskip("transformers")
register()

from attnkit.integrations.transformers import continuous  # noqa: E402

# Large weights make attention peaked, so that a key too many or too few shows.
SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
EXTRAS = {
    "llama": {},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
}
NEW = 6


def model_and_answers(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **EXTRAS[kind], pad_token_id=0, bos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    prompts = [torch.randint(2, 97, (length,)).tolist() for length in (5, 41, 1, 14, 30)]
    whole = (model.generate(torch.tensor([x], device=device), max_new_tokens=NEW, do_sample=False) for x in prompts)
    return model, prompts, [x[0, -NEW:].tolist() for x in whole]


def generated_in_batches(model, prompts, **options):
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    sizes = {"page_size" if continuous.LAYER_UPDATES else "block_size": 16}
    batching = transformers.ContinuousBatchingConfig(**sizes, num_blocks=64, max_batch_tokens=32, **options)
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    got = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    return [got.get(tuple(x)) for x in prompts]


@pytest.mark.parametrize("kind", EXTRAS)
def test_generate_batch(kind, device, monkeypatch):
    model, prompts, want = model_and_answers(kind, device)
    model.set_attn_implementation("attnkit")
    monkeypatch.setattr(continuous.continuous_api, "is_flash_attn_3_available", lambda **_: True)
    if not continuous.LAYER_UPDATES:  # On the CPU, transformers would need psutil for this.
        handler = continuous.caches.PagedAttentionMemoryHandler
        monkeypatch.setattr(handler, "get_available_memory", lambda *_, **__: 2**28)
    served = set()
    for name in ("attention", "attention_with_kvcache"):
        function = getattr(continuous, name)
        monkeypatch.setattr(continuous, name, lambda *x, f=function, **y: served.add(f.__name__) or f(*x, **y))
    # The experts of gpt_oss wait for the device, so no graph can hold them.
    graphs = {"use_cuda_graph": False} if kind == "gpt_oss" else {}
    assert generated_in_batches(model, prompts, **graphs) == want
    # transformers has no table of pages for a model with a window.
    assert served == ({"attention", "attention_with_kvcache"} if kind == "llama" else {"attention"})
    assert model.config._attn_implementation == "attnkit"


@pytest.mark.gpu
def test_generate_batch_where_the_gpu_is_slow_to_clear_its_buffers(device, monkeypatch):
    model, prompts, want = model_and_answers("llama", device)
    model.set_attn_implementation("attnkit")
    processor = continuous.continuous_api.ContinuousBatchProcessor
    reset = processor.reset
    monkeypatch.setattr(processor, "reset", lambda self: torch.cuda._sleep(10**7) or reset(self))
    assert generated_in_batches(model, prompts) == want


@pytest.mark.skipif(continuous.LAYER_UPDATES, reason="transformers itself makes such a call")
def test_the_paged_name_is_refused_outside_continuous_batching(device):
    model, prompts, _ = model_and_answers("llama", device)
    model.set_attn_implementation(continuous.NAME)
    with pytest.raises(ValueError, match="only continuous batching"):
        model(torch.tensor(prompts[:1], device=device))


@pytest.mark.filterwarnings("ignore:this model computes with its attention mask")
def test_a_model_that_picks_keys_for_each_query(device):
    sizes = SIZES | {"num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    sizes |= {"v_head_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 16, "index_head_dim": 16, "index_topk": 5}
    config = transformers.AutoConfig.for_model("deepseek_v32", **sizes, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    tokens = torch.randint(2, 97, (2, 20), device=device)
    tokens[1, :6] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(tokens, attention_mask=tokens != 0, **options).logits
    model.set_attn_implementation("attnkit")
    got = model.generate(tokens, attention_mask=tokens != 0, **options).logits
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def test_the_example(device):
    """The cache is too small for all at once, so requests wait and pages are used again."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve.py"))
    model, prompts, want = model_and_answers("llama", device)
    server = example["Server"](model, rows=3, tokens=16, pages=5)
    server.caches.fill_(torch.nan)
    assert {x.number: x.answer for x in example["serve"](server, prompts, NEW, None)} == dict(enumerate(want))
