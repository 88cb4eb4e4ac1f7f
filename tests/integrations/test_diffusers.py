"""Small random diffusers models, patched and not."""

import copy

import pytest
import torch

import attnkit
from attnkit.integrations.diffusers import patch

diffusers = pytest.importorskip("diffusers")

pytestmark = pytest.mark.filterwarnings("error:.*ran without attnkit")

TOKENS, TEXT = 3 * 9 * 10, 7


@pytest.fixture
def wan(device):
    """The model, and a function that runs it or a copy."""
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "text_dim": 16,
        "freq_dim": 16,
        "ffn_dim": 32,
        "num_layers": 2,
    }
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, **sizes).to(device)
    with torch.no_grad():
        for block in model.blocks:
            block.attn1.norm_q.weight *= 3  # peaked attention
            block.scale_shift_table[:, 2] = 3  # self-attention's gate
    inputs = torch.randn(2, 4, 3, 18, 20), torch.tensor([3, 500]), torch.randn(2, TEXT, 16)
    return model, lambda model=model: model(*(x.to(device) for x in inputs)).sample


def with_gradients(model, run):
    out = run()
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device)
    gradients = torch.autograd.grad(out, list(model.parameters()), direction, materialize_grads=True)
    return out.detach(), torch.cat([x.flatten() for x in gradients])


def distance(got, expected):
    return ((got - expected).abs().max() / expected.abs().max()).item()


def assert_patch_changes_nothing(model, run):
    expected = with_gradients(model, run)
    with patch(model):
        errors = list(map(distance, with_gradients(model, run), expected))
    assert max(errors) < 1e-4


@pytest.mark.parametrize("checkpointed", [False, True])
def test_wan(wan, calls, checkpointed):
    if checkpointed:
        wan[0].enable_gradient_checkpointing()
    assert_patch_changes_nothing(*wan)
    assert [inputs.k.shape[1] for inputs, _ in calls] == [TOKENS, TEXT] * (4 if checkpointed else 2)


def test_a_unet_with_older_processors_and_a_text_mask(device, calls):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    ).to(device)
    image, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, TEXT, 16, device=device)
    mask = torch.arange(TEXT, device=device) < torch.tensor([[3], [TEXT]], device=device)
    assert_patch_changes_nothing(model, lambda: model(image, 5, text, encoder_attention_mask=mask).sample)
    assert [inputs.mask is not None for inputs, _ in calls] == [False, True] * 2


def test_fp8_quantises_self_attention_only(wan, monkeypatch):
    model, run = wan
    exact, seen, attention = run(), [], attnkit.attention
    monkeypatch.setattr(attnkit, "attention", lambda q, k, v, **o: seen.append(k.shape[1]) or attention(q, k, v, **o))
    with patch(model, "fp8"), torch.autocast(exact.device.type, torch.bfloat16):
        quantised = run()
    with patch(model), torch.autocast(exact.device.type, torch.bfloat16):
        dense = run()
    assert seen == [TOKENS] * 2
    assert (dense - exact).norm() < (quantised - exact).norm() < 0.1 * exact.norm()


def test_sla_that_keeps_every_block_is_dense(wan):
    model, run = wan
    exact, errors = run(), {}
    for topk in (1.0, 0.25):
        with patch(model, "sla", topk=topk):
            errors[topk] = distance(run(), exact)
    assert errors[1.0] < 0.03 < errors[0.25]  # SLA computes in bf16


def test_sla_gives_each_self_attention_layer_weights_that_train(wan):
    model, run = wan
    before = set(model.state_dict())
    with patch(model, "sla", topk=0.5):
        added = set(model.state_dict()) - before
        assert added == {f"blocks.{i}.attn1.sla.proj_l.{name}" for i in (0, 1) for name in ("weight", "bias")}
        run().square().mean().backward()
        assert all(model.get_parameter(name).grad.any() for name in added)
    assert set(model.state_dict()) == before


def train_a_step(run, optimizer):
    optimizer.zero_grad()
    run().square().mean().backward()
    optimizer.step()


def sla_optimizer(model):
    return torch.optim.Adam([x for name, x in model.named_parameters() if ".sla." in name], lr=0.1)


def test_trained_sla_weights_outlive_the_patch(wan):
    model, run = wan
    fresh, dense = copy.deepcopy(model), run()
    with patch(model, "sla", topk=0.5):
        untrained = run()
        train_a_step(run, sla_optimizer(model))
        trained, inside = run(), copy.deepcopy(model.state_dict())
    assert distance(trained, untrained) > 0.01
    assert torch.equal(run(), dense)
    torch.testing.assert_close(model.state_dict(), inside, atol=0, rtol=0)

    model.load_state_dict(fresh.state_dict())  # it has no SLA weights
    with patch(model):
        assert distance(run(), dense) < 1e-4
    with patch(model, "sla", topk=0.5):
        assert torch.equal(run(), trained)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict(fresh.state_dict())
    with patch(model, "sla", topk=1.0):
        assert distance(run(), trained) > 0.01
    with patch(fresh, "sla", topk=0.5):
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(run(fresh), trained)


def test_an_optimizer_serves_from_one_patch_to_the_next(wan):
    model, run = wan
    with patch(model, "sla", topk=0.5):
        optimizer, before = sla_optimizer(model), run()
    for _ in range(2):
        with patch(model, "sla", topk=0.5):
            train_a_step(run, optimizer)
            after = run()
        assert distance(after, before) > 0.01
        before = after


def test_sla_refuses_a_mask(wan, device):
    layer = wan[0].blocks[0].attn1
    with patch(layer, "sla", topk=0.5), pytest.raises(ValueError, match="asks for a mask"):
        layer(torch.randn(1, 8, 128, device=device), None, torch.ones(1, 8, dtype=torch.bool, device=device))


def test_remove_restores_the_model(wan, calls):
    model, run = wan
    model.set_attention_backend("_native_math")
    layer = model.blocks[0].attn1
    expected, attributes = run(), set(vars(layer))
    handle = patch(model)
    run()
    handle.remove()
    handle.remove()
    assert torch.equal(run(), expected)
    assert len(calls) == 4
    assert set(vars(layer)) == attributes
    assert layer.processor._attention_backend == "_native_math"


def test_remove_leaves_a_later_hook_in_place(wan, calls):
    model, run = wan
    seen = []

    class Hook(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append(module)
            return output

    with patch(model):
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn1).register_hook(Hook(), "spy")
    run()
    assert len(seen) == 1
    assert not calls


def test_a_deep_copy_is_patched_and_has_its_own_weights(wan, calls):
    model, run = wan
    with patch(model):
        expected, twin = run(), copy.deepcopy(model)
    torch.nn.init.zeros_(model.blocks[0].attn1.to_v.weight)
    assert torch.equal(run(twin), expected)
    assert len(calls) == 8


def test_a_layer_that_bypasses_attnkit_warns(device):
    processors = diffusers.models.attention_processor
    layer = processors.Attention(16, processor=processors.AttnProcessor()).to(device)
    with patch(layer), pytest.warns(UserWarning, match="AttnProcessor ran without attnkit"):
        layer(torch.randn(1, 5, 16, device=device))


def test_bad_arguments_leave_the_model_as_it_was(wan):
    model, run = wan
    for arguments, options, error, message in [
        ((object(),), {}, TypeError, "expected a module"),
        ((torch.nn.Linear(2, 2),), {}, ValueError, "no diffusers attention layer"),
        ((model, "sage"), {}, ValueError, "mode is 'sage'"),
        ((model,), {"topk": 0.1}, TypeError, "topk given with mode 'dense'"),
        ((model, "sla"), {}, TypeError, "topk is missing"),
    ]:
        with pytest.raises(error, match=message):
            patch(*arguments, **options)
    with patch(model):
        with pytest.raises(ValueError, match="already patched"):
            patch(model.blocks[1])
        model.blocks[0].attn1.processor._parallel_config = object()
        with pytest.raises(ValueError, match="context parallelism"):
            run()


def test_compiled_blocks_follow_the_patch(wan):
    model, run = wan
    graphs = []
    for block in model.blocks:
        block.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    expected = run()
    graphs.clear()
    with patch(model):
        assert distance(run(), expected) < 1e-4
    assert graphs
    assert all("ops.attnkit" in code and "scaled_dot_product_attention" not in code for code in graphs)
    torch.compiler.reset()
