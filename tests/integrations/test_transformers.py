"""Small random models under `attnkit`, against the same weights under eager attention."""

import warnings

import pytest
import torch
from integrations.tiny_models import (
    DECODERS,
    DOCUMENTS,
    LENGTH,
    SIZES,
    VOCABULARY,
    assert_agree,
    assert_generate_alike,
    assert_same,
    attentions,
    one_by_one,
    padding,
    positions_of,
    with_gradients,
)
from torch.overrides import TorchFunctionMode

from attnkit.integrations.transformers import register

transformers = pytest.importorskip("transformers")
register()

# A dense mask where ranges would do fails a test, unless it expects the warning.
pytestmark = pytest.mark.filterwarnings("error:this model computes with its attention mask")


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "modernbert"])
def test_padded_batches(models, tokens, device, calls, kind, side):
    mask = padding(side, device)
    assert_agree(models(kind), mask.bool(), input_ids=tokens, attention_mask=mask)
    assert len(calls) == 2
    for inputs, _ in calls:
        assert (inputs.key_start is None) == (side == "none")
        assert inputs.mask.shape == (3, 1, 1, LENGTH) if side == "holes" else inputs.mask is None


def test_a_row_of_nothing_but_padding(models, tokens, device, calls):
    mask = padding("right", device)
    mask[0] = 0
    assert_agree(models("llama"), mask.bool(), input_ids=tokens, attention_mask=mask)
    assert calls[0][0].mask is None


def test_t5_trains_its_position_bias(models, tokens, device, calls):
    pair = models("t5")
    assert_agree(pair, input_ids=tokens, attention_mask=padding("right", device), decoder_input_ids=tokens[:, :9])
    assert pair[0].encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad.any()
    assert len(calls) == 6
    assert all(inputs.mask is None and inputs.bias.shape[0] == 1 for inputs, _ in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "t5"])
def test_generation(models, tokens, device, calls, kind, side, cache):
    assert_generate_alike(models(kind), tokens, padding(side, device), cache_implementation=cache, disable_compile=True)
    assert calls
    assert side == "holes" or all(inputs.mask is None for inputs, _ in calls)


@pytest.mark.parametrize("side", ["none", "left", "holes"])
@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt2", {"scale_attn_by_inverse_layer_idx": True}), ("gpt_oss", {"num_hidden_layers": 4})]
)
def test_layers_that_share_a_mask_keep_their_own_scales_and_sinks(models, tokens, device, kind, changes, side):
    assert_generate_alike(models(kind, **changes), tokens, padding(side, device))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_that_outgrows_the_window(models, tokens, cache):
    prompt = tokens[:, :3]
    mask = torch.ones_like(prompt)
    mask[1, 0] = 0
    assert_generate_alike(models("gemma2"), prompt, mask, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.inference_mode()
def test_a_prompt_fed_in_pieces_without_a_mask(models, tokens, kind, static):
    ours, eager = models(kind)
    cache = transformers.StaticCache(ours.config, 40) if static else transformers.DynamicCache(config=ours.config)
    pieces = [ours(piece, past_key_values=cache).logits for piece in tokens.split([4, 9, 1, 10], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), eager(tokens).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("given", ["no cache", "cache", "mask of ones", "cu_seq_lens"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2", "gpt_bigcode", "roberta", "modernbert"])
def test_packed_documents_do_not_see_each_other(models, tokens, device, calls, kind, given):
    ours, eager = models(kind)
    edges = torch.tensor([0, *DOCUMENTS[0], *DOCUMENTS[1]], device=device).cumsum(0)
    extra = {
        "no cache": {"use_cache": False},
        "cache": {"use_cache": True},
        "mask of ones": {"attention_mask": torch.ones_like(tokens[:2])},
        "cu_seq_lens": {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 14, "max_length_k": 14},
    }[given]
    logits = ours(tokens[:2], position_ids=positions_of(DOCUMENTS, device), **extra).logits
    assert_same(with_gradients(ours, logits.flatten(0, 1)), one_by_one(eager, tokens, DOCUMENTS))
    assert len(calls) == 2
    assert all(inputs.mask is None and torch.equal(inputs.cu_seqlens_q, edges) for inputs, _ in calls)


@pytest.mark.parametrize("given", ["no cache", "cache", "cu_seq_lens"])
def test_chunks_start_anew_in_each_document(models, tokens, device, calls, given):
    ours, eager = models("llama4_text")
    edges = torch.tensor([0, *DOCUMENTS[0], *DOCUMENTS[1]], device=device).cumsum(0)
    extra = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges} if given == "cu_seq_lens" else {}
    logits = ours(tokens[:2], position_ids=positions_of(DOCUMENTS, device), use_cache=given == "cache", **extra).logits
    assert_same(with_gradients(ours, logits.flatten(0, 1)), one_by_one(eager, tokens, DOCUMENTS))
    assert [inputs.mask for inputs, _ in calls] == [None] * 2


@pytest.mark.parametrize("kind", ["doge", "falcon", "gptj"])
def test_models_that_stray_from_the_interface(models, tokens, device, kind):
    warnings.filterwarnings("ignore", "this model computes")  # which of them do depends on the release
    pair = ours, eager = models(kind)
    mask = padding("left", device)
    assert_agree(pair, mask.bool(), input_ids=tokens, attention_mask=mask)
    torch.testing.assert_close(*(attentions(x(tokens, output_attentions=True)) for x in pair), atol=1e-4, rtol=0)
    logits = ours(tokens[:2], position_ids=positions_of(DOCUMENTS, device)).logits
    torch.testing.assert_close(logits.flatten(0, 1), one_by_one(eager, tokens, DOCUMENTS)[0], atol=2e-4, rtol=0)


@torch.no_grad()
def test_packed_documents_in_a_static_cache(models, tokens, device):
    ours, eager = models("llama")
    positions, cache = positions_of(DOCUMENTS, device), transformers.StaticCache(ours.config, 40)
    expected = eager(tokens[:2], position_ids=positions, use_cache=False).logits
    for _ in range(2):
        logits = ours(tokens[:2], position_ids=positions, past_key_values=cache).logits
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        cache.reset()


@pytest.mark.parametrize("overlay", [None, lambda batch, head, query, key: key == query + 1], ids=["plain", "overlay"])
def test_packed_documents_under_a_mask_made_beforehand(models, tokens, device, overlay):
    def logits(model, tokens, positions):
        embeddings = model.get_input_embeddings()(tokens)
        mask = transformers.masking_utils.create_causal_mask(model.config, embeddings, None, None, None, overlay)
        return model(tokens, attention_mask=mask, position_ids=positions).logits

    ours, eager = models("llama")
    apart = torch.cat([logits(eager, part, None) for part in tokens[:1].split(DOCUMENTS[0], 1)], 1)
    torch.testing.assert_close(logits(ours, tokens[:1], positions_of(DOCUMENTS[:1], device)), apart, atol=2e-4, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_without_a_mask_follow_positions_that_change_in_place(device, mode):
    attend, layers = transformers.AttentionInterface()["attnkit"], [torch.nn.Module(), torch.nn.Module()]
    with mode():
        x, positions = torch.randn(1, 2, LENGTH, 16, device=device), positions_of([[LENGTH]], device)
        for lengths in ([LENGTH], *DOCUMENTS):
            positions.copy_(positions_of([lengths], device))
            apart = [torch.nn.functional.scaled_dot_product_attention(y, y, y) for y in x.split(lengths, 2)]
            for layer in layers:
                out, _ = attend(layer, x, x, x, None, position_ids=positions)
                torch.testing.assert_close(out.transpose(1, 2), torch.cat(apart, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("padded", [False, True])
def test_a_decoders_documents_do_not_part_the_encoders_keys(models, tokens, device, padded):
    ours, eager = (model.base_model for model in models("bert", is_decoder=True, add_cross_attention=True))
    source = {"encoder_hidden_states": torch.randn(1, LENGTH, 64, device=device)}
    if padded:
        source["encoder_attention_mask"] = padding("right", device)[1:2]
    packed = ours(tokens[:1], position_ids=positions_of(DOCUMENTS[:1], device), **source)[0]
    apart = torch.cat([eager(part, **source)[0] for part in tokens[:1].split(DOCUMENTS[0], 1)], 1)
    torch.testing.assert_close(packed, apart, atol=2e-4, rtol=0)


def test_positions_that_a_model_gives_its_padding_are_no_documents(tokens, device):
    config = transformers.LiltConfig(**SIZES | {"hidden_size": 96}, intermediate_size=64)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device).eval()
    tokens[:, -3:] = config.pad_token_id
    expected = model(tokens)[0]
    model.config._attn_implementation = "attnkit"
    torch.testing.assert_close(model(tokens)[0], expected)


def test_bridgetower_is_not_causal_for_all_that_its_layers_say(tokens, device, calls):
    text = dict(SIZES, intermediate_size=64)
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
    config = transformers.BridgeTowerConfig(
        text_config=text, vision_config=vision, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device).eval()
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(3, 3, 32, 32, device=device)}
    expected = model(**inputs)
    model.set_attn_implementation("attnkit")
    result = model(**inputs)
    assert calls
    for name in ("text_features", "image_features"):
        torch.testing.assert_close(result[name], expected[name], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "gpt2", "t5"])
def test_output_attentions_and_a_loss_on_them(models, device, kind):
    tokens = torch.randint(3, VOCABULARY, (2, 140), device=device)  # more keys than the backward takes at once
    inputs = {"attention_mask": (torch.arange(140) < torch.tensor([[140], [135]])).long().to(device)}
    if kind == "t5":
        inputs["decoder_input_ids"] = tokens[:, :1]
    results = []
    for model in models(kind):
        weights = attentions(model(tokens, output_attentions=True, **inputs))
        assert len(weights) == (6 if kind == "t5" else 2)
        results.append(with_gradients(model, torch.cat([x.flatten() for x in weights])))
    assert_same(*results)


def test_output_attentions_of_packed_documents(models, tokens, device):
    inputs = {"input_ids": tokens[:2], "position_ids": positions_of(DOCUMENTS, device), "output_attentions": True}
    ours, eager = models("mistral")
    torch.testing.assert_close(
        attentions(ours(**inputs)), attentions(eager(**inputs, use_cache=False)), atol=1e-4, rtol=0
    )


def test_output_attentions_are_those_that_dropout_left(device):
    q, k, v = (torch.randn(2, 2, 9, 16, device=device, requires_grad=True) for _ in range(3))
    attend = transformers.AttentionInterface()["attnkit"]
    out, weights = attend(torch.nn.Module(), q, k, v, None, dropout=0.4, output_attentions=True)
    assert 0.25 < (weights == 0).float().mean() < 0.55
    results = [(x, *torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (out.transpose(1, 2), weights @ v)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gap", [0, 10, LENGTH - 4], ids=["left", "hole", "right"])
def test_packed_documents_with_padding(models, tokens, device, gap):
    ours, eager = models("llama")
    documents = [[10, 10], [9, 15]]
    kept = torch.ones(2, LENGTH, dtype=torch.bool, device=device)
    kept[0, gap : gap + 4] = False
    positions = torch.zeros_like(tokens[:2])
    positions[kept] = torch.cat([torch.arange(length, device=device) for row in documents for length in row])
    logits = ours(tokens[:2], attention_mask=kept, position_ids=positions).logits[kept]
    assert_same(with_gradients(ours, logits), one_by_one(eager, [tokens[0, kept[0]], tokens[1]], documents))


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_an_encoder_packs_by_cu_seq_lens(models, tokens, device, kind):
    ours, eager = (model.get_encoder() if kind == "t5" else model.base_model for model in models(kind))
    edges = torch.tensor([0, *DOCUMENTS[0]], device=device).cumsum(0)
    extra = {} if kind == "t5" else {"position_ids": positions_of(DOCUMENTS[:1], device)}
    packed = ours(tokens[:1], cu_seq_lens_q=edges, cu_seq_lens_k=edges, **extra)[0]
    apart = torch.cat([eager(part)[0] for part in tokens[:1].split(DOCUMENTS[0], 1)], 1)
    torch.testing.assert_close(packed, apart, atol=2e-4, rtol=0)


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("queries", [1, 9])
def test_a_sink_for_each_query(device, queries, weights):
    shapes = (2, 3, queries, 16), (2, 3, 9, 16), (2, 3, 9, 16), (2, 3, queries, 1)
    q, k, v, sinks = inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    attend = transformers.AttentionInterface()["attnkit"]
    out, probabilities = attend(torch.nn.Module(), q, k, v, None, sinks=sinks, output_attentions=weights)
    expected = torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1]
    results = [(x, *torch.autograd.grad(x.square().sum(), inputs)) for x in (out.transpose(1, 2), expected @ v)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(probabilities, expected if weights else None, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["bool", "float", "learned"])
def test_a_users_own_mask(models, tokens, device, form):
    ours, eager = models("llama")
    keep = (torch.rand(3, 1, LENGTH, LENGTH) < 0.4).to(device) | torch.eye(LENGTH, dtype=torch.bool, device=device)
    masks = [torch.where(keep, 0.0, torch.finfo().min).requires_grad_(form == "learned") for _ in range(2)]
    assert_same(
        with_gradients(ours, ours(tokens, attention_mask=keep if form == "bool" else masks[0]).logits),
        with_gradients(eager, eager(tokens, attention_mask=masks[1]).logits),
    )
    if form == "learned":
        torch.testing.assert_close(masks[0].grad, masks[1].grad, atol=1e-3, rtol=1e-3)


def test_an_overlay(models, tokens, device):
    results = []
    for model in models("llama"):
        mask = transformers.masking_utils.create_causal_mask(
            model.config,
            model.get_input_embeddings()(tokens),
            padding("right", device),
            None,
            or_mask_function=lambda batch, head, query, key: key < 6,
        )
        results.append(with_gradients(model, model(tokens, attention_mask=mask).logits))
    assert_same(*results)


def test_chunks_are_not_taken_for_a_window(models, tokens, device):
    mask = padding("left", device)
    assert_agree(models("llama4_text"), mask.bool(), input_ids=tokens, attention_mask=mask)


def test_a_decoder_used_as_an_encoder(models, tokens, device):
    for mask in (None, padding("right", device)):
        assert_agree(models("llama"), input_ids=tokens, attention_mask=mask, is_causal=False)


@pytest.mark.parametrize("kind", ["doge", "bloom"])
def test_a_model_that_computes_with_its_mask_gets_the_eager_one(models, tokens, device, kind):
    mask = padding("left", device)
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert_agree(models(kind), mask.bool(), input_ids=tokens, attention_mask=mask)


def test_a_mask_stays_lazy_until_it_is_written(models, tokens, device):
    ours, eager = models("llama")
    embeddings = ours.get_input_embeddings()(tokens)
    lazy, dense = (
        transformers.masking_utils.create_causal_mask(model.config, embeddings, padding("right", device), None)
        for model in (ours, eager)
    )
    assert lazy.to(device).detach().contiguous() is lazy
    assert lazy.to("meta").attnkit_ranges.options["key_range"][1].is_meta
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        lazy[..., 3] = dense[..., 3] = torch.finfo().min
    torch.testing.assert_close(
        ours(tokens, attention_mask=lazy).logits, eager(tokens, attention_mask=dense).logits, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask_and_dropout(models, tokens, device, calls, reentrant):
    model, _ = models("gpt2", attn_pdrop=0.3, resid_pdrop=0.0, embd_pdrop=0.0)

    def step():
        torch.manual_seed(2)
        return with_gradients(model, model(tokens, attention_mask=padding("right", device), use_cache=False).logits)

    without_dropout = step()
    model.train()
    plain = step()
    assert not torch.allclose(plain[0], without_dropout[0], atol=0.1)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(), plain)
    assert len(calls) == 8
    assert all(inputs.mask is None for inputs, _ in calls)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "roberta"])
def test_checkpointing_replays_the_documents(models, tokens, device, kind, reentrant):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    ours, eager = models(kind, **no_dropout)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    positions = positions_of(DOCUMENTS, device)
    logits = ours(tokens[:2], attention_mask=torch.ones_like(positions), position_ids=positions).logits
    assert_same(with_gradients(ours, logits.flatten(0, 1)), one_by_one(eager, tokens, DOCUMENTS))


def test_autocast(models, tokens, device, calls):
    ours, eager = models("llama")
    exact = eager(tokens).logits
    with torch.autocast(device.type, torch.bfloat16):
        our_error, eager_error = ((model(tokens).logits - exact).abs().mean() for model in (ours, eager))
    assert our_error <= 2 * eager_error
    assert calls[0][0].q.dtype == torch.bfloat16


class HostReads(TorchFunctionMode):
    NAMES = ("__bool__", "__int__", "__index__", "item", "tolist", "nonzero", "equal", "cpu")
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.NAMES
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_more_layers_cost_no_more_host_reads(models, tokens, device, monkeypatch, cache):
    # The CPU back end reads freely.
    monkeypatch.setattr("attnkit.integrations.transformers.layer.attention", lambda q, k, v, **options: q)
    counts = []
    for layers in (2, 6):
        model, _ = models("gemma2", num_hidden_layers=layers)
        options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
        with HostReads() as reads:
            model.generate(tokens, attention_mask=padding("left", device), **options)
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("kind", ["llama", "roberta"])
@pytest.mark.parametrize("documents", [[LENGTH], DOCUMENTS[0]], ids=["one", "packed"])
def test_positions_are_read_once_for_all_layers(models, tokens, device, monkeypatch, kind, documents):
    for module in ("layer", "packing"):
        monkeypatch.setattr(f"attnkit.integrations.transformers.{module}.attention", lambda q, k, v, **options: q)
    counts = []
    for layers in (2, 6):
        model, _ = models(kind, num_hidden_layers=layers)
        with HostReads() as reads:
            model(tokens[:1], position_ids=positions_of([documents], device))
        counts.append(reads.count)
    assert 0 < counts[0] == counts[1]


def test_blocks_picked_for_each_query_are_refused(models, tokens):
    with pytest.raises(ValueError, match="picks keys for each query"):
        models("llama")[0](tokens, block_indices=True)


@pytest.mark.parametrize("queries", [1, 5])
def test_a_layer_without_a_mask_follows_sdpa(device, queries):
    module = torch.nn.Module()
    module.is_causal = True
    q, k, v = (torch.randn(batch, 2, length, 16, device=device) for batch, length in ((1, queries), (3, 9), (3, 9)))
    interface = transformers.AttentionInterface()
    for is_causal in (None, False):
        ours, sdpa = (interface[name](module, q, k, v, None, is_causal=is_causal)[0] for name in ("attnkit", "sdpa"))
        torch.testing.assert_close(ours, sdpa)
        assert ours.is_contiguous()


def test_a_window_without_a_mask_counts_the_query(device):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=device)
    band = torch.ones(9, 9, dtype=torch.bool, device=device).triu(-2).tril(2)
    out, _ = transformers.AttentionInterface()["attnkit"](torch.nn.Module(), q, k, v, None, sliding_window=3)
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, band))


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled(models, tokens, device, one_graph, part):
    ours, eager = models("gemma2")
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(**one_graph)
    for side in ("left", "right"):
        mask = padding(side, device)
        assert_agree((ours, eager), mask.bool(), input_ids=tokens, attention_mask=mask, use_cache=False)


def test_a_compiled_decoding_step(models, tokens, device, one_graph):
    config = transformers.CompileConfig(**one_graph, mode=None)
    config._compile_all_devices = True
    pair = models("llama", num_hidden_layers=1)
    assert_generate_alike(pair, tokens, padding("left", device), cache_implementation="static", compile_config=config)


@pytest.mark.parametrize("kind", ["gpt2", "roberta"])
@torch.no_grad()
def test_output_attentions_in_a_graph(models, tokens, one_graph, kind):
    ours, eager = models(kind, num_hidden_layers=1)
    ours(tokens, output_attentions=True)  # transformers cannot install its hooks from inside a graph
    ours.compile(**one_graph)
    results = (attentions(model(tokens, output_attentions=True)) for model in (ours, eager))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_graph_parts_documents_under_a_window(models, tokens, device, one_graph):
    ours, eager = models("mistral", num_hidden_layers=1)
    ours.compile(**one_graph)
    logits = ours(tokens[:2], position_ids=positions_of(DOCUMENTS, device)).logits
    assert_same(with_gradients(ours, logits.flatten(0, 1)), one_by_one(eager, tokens, DOCUMENTS))


def test_a_graph_refuses_documents_that_it_cannot_part(models, tokens, one_graph):
    model = models("llama", num_hidden_layers=1)[0].cpu()  # on a GPU, a failed assertion would end the process
    model.compile(**one_graph)
    with pytest.raises(RuntimeError, match="needs cu_seq_lens_q"):
        model(tokens[:2].cpu(), position_ids=positions_of(DOCUMENTS, "cpu"))
