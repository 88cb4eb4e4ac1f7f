"""Overlays and chunks run as patterns, and agree with eager attention."""

import warnings

import pytest
import torch
from integrations.tiny_models import (
    DOCUMENTS,
    LENGTH,
    assert_agree,
    assert_generate_alike,
    assert_same,
    attentions,
    padding,
    positions_of,
    with_gradients,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from attnkit.integrations.transformers import register

transformers = pytest.importorskip("transformers")
masking_utils = pytest.importorskip("transformers.masking_utils")
register()

pytestmark = pytest.mark.filterwarnings("error:this model computes with its attention mask")

KINDS = ["gemma3", "paligemma", "llama4_text"]


def overlay(kind, device):
    """The inputs that mark two images in each row, one longer than the window, or a prefix."""
    if kind == "llama4_text":
        return {}
    types = torch.zeros(3, LENGTH, dtype=torch.long, device=device)
    if kind == "paligemma":
        types[0, 9:] = types[1, 12:] = types[2, 20:] = 1
    else:
        types[0, 6:16] = types[1, 7:11] = types[2, 2:5] = types[:, 19:22] = 1
    return {"token_type_ids": types}


def assert_patterns(calls):
    assert calls
    for inputs, _ in calls:
        assert inputs.block_map is not None
        assert inputs.mask is None or inputs.mask.shape[2] == 1


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", KINDS)
def test_training(models, tokens, device, calls, kind, side):
    mask = padding(side, device)
    assert_agree(models(kind), mask.bool(), input_ids=tokens, attention_mask=mask, **overlay(kind, device))
    assert_patterns(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", KINDS)
def test_generation(models, tokens, device, calls, kind, cache):
    if (kind, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release cannot generate with chunks and a static cache, under any attention")
    options = {"cache_implementation": cache, "disable_compile": True, **overlay(kind, device)}
    assert_generate_alike(models(kind), tokens, padding("left", device), **options)
    assert_patterns(calls[:2])
    assert all(inputs.block_map is None for inputs, _ in calls[2:])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
@torch.no_grad()
def test_a_cache_moves_the_rule(models, tokens, device, calls, kind, static):
    mask, results = padding("left", device), []
    create, rules = {
        "llama": (masking_utils.create_causal_mask, {"and_mask_function": lambda b, h, q, k: (q - k) % 3 != 1}),
        "mistral": (
            masking_utils.create_sliding_window_causal_mask,
            {"and_mask_function": lambda b, h, q, k: (k % 3 != 1) | (q == k)},
        ),
        "llama4_text": (masking_utils.create_chunked_causal_mask, {}),
    }[kind]
    for model in models(kind):
        cache = transformers.StaticCache(model.config, 40) if static else transformers.DynamicCache(config=model.config)
        logits = []
        for start, end in ((0, 4), (4, 13), (13, 14), (14, LENGTH)):
            x = model.get_input_embeddings()(tokens[:, start:end])
            own = create(model.config, x, mask[:, :end], cache, **rules)
            logits.append(model(inputs_embeds=x, attention_mask=own, past_key_values=cache).logits)
        results.append(torch.cat(logits, 1)[mask.bool()])
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)
    assert_patterns(calls[:4] + calls[6:])


@pytest.mark.parametrize("given", ["no cache", "cache", "padding", "cu_seq_lens", "cu_seq_lens alone"])
@pytest.mark.parametrize("kind", ["gemma3", "paligemma"])
def test_packed_documents_under_an_overlay(models, tokens, device, calls, kind, given):
    ours, eager = models(kind)
    documents = [[5, 1, 11, 7], [14, 8, 2]]
    tokens, types = tokens[:2], overlay(kind, device)["token_type_ids"][:2]
    lengths = documents[0] + documents[1]
    edges = torch.tensor([0, *lengths], device=device).cumsum(0)
    kept = torch.ones_like(tokens)
    kept[1, -2:] = 0
    inputs = {"position_ids": positions_of(documents, device)} | {
        "no cache": {"use_cache": False},
        "cache": {"use_cache": True},
        "padding": {"attention_mask": kept},
        "cu_seq_lens": {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges},
        "cu_seq_lens alone": {"cu_seq_lens_q": edges, "position_ids": positions_of([[LENGTH]] * 2, device)},
    }[given]
    parts = zip(*(x.view(1, -1).split(lengths, 1) for x in (tokens, types, inputs["position_ids"])), strict=True)
    apart = torch.cat([eager(x, token_type_ids=y, position_ids=z).logits[0] for x, y, z in parts])
    renumbers = hasattr(masking_utils, "remap_positions_for_packed_sequence")
    if kind == "gemma3" and renumbers and given not in ("padding", "cu_seq_lens alone"):
        # Such a release looks a window's images up by position in the document, so a packed row differs from its parts.
        apart = eager(tokens, token_type_ids=types, **inputs).logits.flatten(0, 1)
    packed = ours(tokens, token_type_ids=types, **inputs).logits.flatten(0, 1)
    assert_same(with_gradients(ours, packed[:-2]), with_gradients(eager, apart[:-2]))
    assert_patterns(calls)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["paligemma", "llama4_text"])
def test_layers_share_one_pattern(models, tokens, device, calls, kind, packed):
    edges = {"cu_seq_lens_q": torch.arange(0, 3 * LENGTH + 1, 12, device=device)} if packed else {}
    models(kind)[0](tokens, **overlay(kind, device), **edges)
    assert_patterns(calls)
    assert calls[0][0].by_query.data_ptr() == calls[1][0].by_query.data_ptr()


@pytest.mark.parametrize("kind", ["gemma3", "llama4_text"])
def test_output_attentions(models, tokens, device, calls, kind):
    results = []
    for model in models(kind):
        weights = attentions(model(tokens, output_attentions=True, **overlay(kind, device)))
        results.append(with_gradients(model, torch.stack(weights)))
    assert_same(*results)
    assert_patterns(calls)


def test_documents_beside_a_bias_need_no_mask(models, tokens, device, calls):
    edges = torch.tensor([0, *DOCUMENTS[0]], device=device).cumsum(0)
    models("t5")[0].get_encoder()(tokens[:1], cu_seq_lens_q=edges)
    assert_patterns(calls)


@pytest.mark.parametrize("part", ["model", "layers"])
@pytest.mark.parametrize("kind", ["gemma3", "llama4_text"])
def test_compiled_models(models, tokens, device, one_graph, kind, part):
    operator, given = torch.ops.attnkit.attention.default, []

    def backend(graph, inputs):
        names = [argument.name for argument in operator._schema.arguments]
        nodes = [node for node in graph.graph.nodes if node.target is operator]
        given.extend(dict(zip(names, node.args, strict=False)) | node.kwargs for node in nodes)
        return graph.forward

    ours, eager = models(kind)
    for module in [ours] if part == "model" else getattr(ours.model, "language_model", ours.model).layers:
        module.compile(**one_graph | {"backend": backend})
    mask = padding("left", device)
    inputs = {"input_ids": tokens, "attention_mask": mask, "use_cache": False, **overlay(kind, device)}
    assert_agree((ours, eager), mask.bool(), **inputs)
    assert given
    for arguments in given:
        assert arguments["block_map"] is not None
        assert arguments["mask"] is None or arguments["mask"].meta["example_value"].shape[2] == 1


def test_a_compiled_decoding_step(models, tokens, device, one_graph):
    config = transformers.CompileConfig(**one_graph, mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, **overlay("paligemma", device)}
    assert_generate_alike(models("paligemma"), tokens, padding("left", device), **options)


# From here on, one mask and one layer, over several blocks.

CONFIG = transformers.LlamaConfig(attention_chunk_size=200, attn_implementation="attnkit")
EAGER = transformers.LlamaConfig(attention_chunk_size=200, attn_implementation="eager")
LAYER = torch.nn.Module()
attend = transformers.AttentionInterface()["attnkit"]


def sequence(length, device):
    """q, k and v in one; each token's image, or -1; and positions that start anew once."""
    at = torch.arange(length, device=device)
    images = torch.stack([torch.where(at % size < size // 2, at // size, -1) for size in (90, 330)])
    positions = torch.stack([at.where(at < cut, at - cut) for cut in (length // 3, length - 5)])
    return torch.randn(2, 1, length, 16, device=device, requires_grad=True), images, positions


def mask_of(kind, x, images, config=CONFIG):
    def sliced(b, h, q, k):
        row = images.index_select(0, b.reshape(1))[0]
        return row[q] == row[k]

    def many_tables(b, h, q, k):
        return sum(table[b, q] - table[b, k] for table in tables) == 0

    tables = [images + n for n in range(5)]
    if kind == "chunks":
        return masking_utils.create_chunked_causal_mask(config, x[:, 0], None, None)
    rules = {"images": {"block_sequence_ids": images}, "sliced": {"or_mask_function": sliced}}
    return masking_utils.create_causal_mask(
        config, x[:, 0], None, None, **rules.get(kind, {"or_mask_function": many_tables})
    )


def assert_attends(out, x, mask, positions=None):
    if positions is not None:
        documents = (positions == 0).cumsum(1)[:, None]
        mask = mask.masked_fill(documents[..., None] != documents[..., None, :], -torch.inf)
    expected = ((x @ x.mT / 4 + mask).softmax(-1) @ x).transpose(1, 2)
    results = [(y, *torch.autograd.grad(y.square().sum(), x)) for y in (out, expected)]
    torch.testing.assert_close(*results, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["images", "chunks", "sliced"])
def test_one_mask_serves_documents_that_change(device, calls, monkeypatch, kind):
    monkeypatch.setattr("attnkit.integrations.transformers.strips.SCORES_AT_ONCE", 1)
    x, images, positions = sequence(450, device)
    mask, dense = (mask_of(kind, x, images, config) for config in (CONFIG, EAGER))
    assert_attends(attend(LAYER, x, x, x, mask)[0], x, dense)
    for _ in range(2):
        assert_attends(attend(LAYER, x, x, x, mask, position_ids=positions)[0], x, dense, positions)
        positions.copy_(positions.flip(0))
    assert_patterns(calls)


class Largest(TorchDispatchMode):
    """The bytes of the largest result of any operator."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("kind", ["images", "chunks", "sliced"])
def test_no_tensor_has_a_byte_for_each_score(device, monkeypatch, kind):
    monkeypatch.setattr("attnkit.integrations.transformers.strips.SCORES_AT_ONCE", 1)
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(f"attnkit.sparse.rules.{name}", 8)
    x, images, positions = sequence(1280, device)
    with Largest() as largest:
        attend(LAYER, x, x, x, mask_of(kind, x, images), position_ids=positions)
    assert 0 < largest.bytes < 1280**2


def test_a_graph_holds_no_mask_and_serves_every_length(device, one_graph):
    long_axes = []

    def note(graph, inputs):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        long_axes.append(max(sum(bool(n >= 300) for n in x.shape) for x in values if isinstance(x, torch.Tensor)))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=note, bw_compiler=lambda graph, inputs: make_boxed_func(graph.forward))

    def run(x, images, positions):
        mask = masking_utils.create_causal_mask(CONFIG, x[:, 0], None, None, block_sequence_ids=images)
        return checkpoint(attend, LAYER, x, x, x, mask, position_ids=positions, use_reentrant=False)[0]

    compiled = torch.compile(run, **one_graph | {"backend": backend})
    for length in (300, 450, 1100):
        x, images, positions = sequence(length, device)
        assert_attends(compiled(x, images, positions), x, mask_of("images", x, images, EAGER), positions)
    assert long_axes == [1, 1]  # one graph for the first length, and one for all others


@pytest.mark.parametrize("kind", ["sliced", "many tables"])
def test_a_graph_runs_rules_that_the_kernels_cannot(device, one_graph, kind):
    def run(x, images, positions):
        return attend(LAYER, x, x, x, mask_of(kind, x, images), position_ids=positions)[0]

    x, images, positions = sequence(140, device)
    out = torch.compile(run, **one_graph)(x, images, positions)
    assert_attends(out, x, mask_of(kind, x, images, EAGER), positions)


def test_an_exported_program_serves_every_length(device):
    class Model(torch.nn.Module):
        def forward(self, x, images, positions):
            return attend(LAYER, x, x, x, mask_of("images", x, images), position_ids=positions)[0]

    length = torch.export.Dim("length", min=4, max=4096)
    program = torch.export.export(Model(), sequence(40, device), dynamic_shapes=({2: length}, {1: length}, {1: length}))
    x, images, positions = sequence(300, device)
    assert_attends(program.module()(x, images, positions), x, mask_of("images", x, images, EAGER), positions)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_the_model_alters(device, one_graph, in_place, compiled):
    warnings.filterwarnings("ignore", "this model computes")

    def altered(mask):
        mask = mask if in_place else mask + 0
        mask[:, 0, :, 2:9].fill_(-1e30)
        return mask

    def run(x, images):
        return attend(LAYER, x, x, x, altered(mask_of("images", x, images)))[0]

    x, images, _ = sequence(140, device)
    out = (torch.compile(run, **one_graph) if compiled else run)(x, images)
    assert_attends(out, x, altered(mask_of("images", x, images, EAGER)))


def test_a_graph_parts_documents_under_a_mask_that_was_read(device, one_graph):
    def run(x, images, positions):
        mask = mask_of("images", x, images)
        return mask.amax() + attend(LAYER, x, x, x, mask, position_ids=positions)[0]

    x, images, positions = sequence(140, device)
    out = torch.compile(run, **one_graph)(x, images, positions)
    assert_attends(out, x, mask_of("images", x, images, EAGER), positions)


@pytest.mark.parametrize("kind", ["images", "chunks"])
def test_a_pattern_moves_with_its_mask(device, kind):
    x, images, _ = sequence(140, device)
    out, _ = attend(LAYER, *[x.to("meta")] * 3, mask_of(kind, x, images).to("meta"))
    assert out.is_meta
