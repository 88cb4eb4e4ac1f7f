"""The configs of small random transformers models, their inputs, and comparisons of two of them."""

import torch

VOCABULARY, LENGTH, WINDOW = 97, 24, 7
# Large weights make attention peaked, so that a key too many or too few shows.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = dict(SIZES, **TOKENS, intermediate_size=64, num_key_value_heads=2, head_dim=16)
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 8,
}
WINDOW_AND_FULL = dict(DECODER, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
CONFIGS = {
    "llama": DECODER,
    "mistral": dict(DECODER, sliding_window=WINDOW),
    "gemma2": dict(DECODER, sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gpt_oss": dict(DECODER, sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=2),
    "gpt2": dict(SIZES, **TOKENS),
    "llama4_text": dict(DECODER, attention_chunk_size=WINDOW, moe_layers=[], intermediate_size_mlp=64),
    "gemma3": {
        "text_config": WINDOW_AND_FULL,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
        "initializer_range": 0.2,
    },
    "paligemma": {"text_config": dict(DECODER, model_type="gemma"), "vision_config": VISION, "projection_dim": 64},
    "doge": DECODER,
    "bloom": dict(SIZES, **TOKENS),
    "gpt_bigcode": dict(SIZES, **TOKENS),
    "falcon": dict(SIZES, **TOKENS),
    "gptj": dict(SIZES, **TOKENS, rotary_dim=8),
    "bert": dict(SIZES, intermediate_size=64),
    "roberta": dict(SIZES, intermediate_size=64),
    "modernbert": dict(SIZES, **TOKENS, intermediate_size=64, local_attention=8, cls_token_id=1, sep_token_id=2),
    "t5": {
        "vocab_size": VOCABULARY,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
}
HEADS = {
    "bert": "MaskedLM",
    "roberta": "MaskedLM",
    "modernbert": "MaskedLM",
    "t5": "Seq2SeqLM",
    "paligemma": "ImageTextToText",
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]
DOCUMENTS = [[5, 1, 11, 7], [14, 10]]


def padding(side, device):
    mask = torch.ones(3, LENGTH, dtype=torch.long, device=device)
    if side in ("left", "holes"):
        mask[1, :5] = mask[2, :17] = 0
    if side == "right":
        mask[1, -5:] = mask[2, -17:] = 0
    if side == "holes":
        mask[0, 9:12] = mask[1, 20] = 0
    return mask


def positions_of(documents, device):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents]).to(device)


def with_gradients(model, logits):
    """The logits, and the weights' gradients for a fixed random gradient of them."""
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    model.zero_grad()
    logits.backward(direction)
    return logits.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same(ours, eager):
    torch.testing.assert_close(ours[0], eager[0], atol=2e-4, rtol=0)
    assert ours[1].keys() == eager[1].keys()
    largest = max(gradient.abs().max() for gradient in eager[1].values())
    for name, expected in eager[1].items():  # the floor is for gradients that are zero but for rounding
        assert (ours[1][name] - expected).abs().max() <= 2e-4 * expected.abs().max() + 1e-6 * largest, name


def assert_agree(pair, kept=..., **inputs):
    assert_same(*(with_gradients(model, model(**inputs).logits[kept]) for model in pair))


def one_by_one(model, tokens, documents):
    parts = [
        part for row, lengths in zip(tokens, documents, strict=False) for part in row[: sum(lengths)].split(lengths)
    ]
    logits = [model(part[None], position_ids=positions_of([[len(part)]], part.device)).logits[0] for part in parts]
    return with_gradients(model, torch.cat(logits))


def assert_generate_alike(pair, tokens, mask, **options):
    options |= {"max_new_tokens": 10, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (model.generate(tokens, attention_mask=mask, **options) for model in pair)
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, atol=2e-4, rtol=0)


def attentions(result):
    return [x for name in result if name.endswith("attentions") for x in result[name]]
