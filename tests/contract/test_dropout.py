"""Dropout: a mask that depends only on the RNG state and (batch, head, i, j)."""

import pytest
import torch
from support.compare import assert_near, assert_same, check, differentiate, random_dout, run, survivors
from support.shapes import MEDIUM, SHAPES, TINY, Shape
from torch import bfloat16, float16
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.ops.rng import draw_rng_state


def forward_mask(backend, **options):
    """(B, H, Sq, Sk) = (2, 2, 64, 64). With equal scores and one-hot values, the output shows the survivors."""
    zeros = torch.zeros(2, 2, 64, 64, dtype=float16, device=backend.device)
    v = torch.eye(64, dtype=float16, device=backend.device).repeat(2, 2, 1, 1)
    return attnkit.attention(zeros, zeros, v, layout="bhsd", dropout_p=0.5, **options) != 0


def assert_unrelated(a, b, what):
    """Two masks of fair coins agree half of the time, within five deviations."""
    agreement = (a == b).float().mean().item()
    assert abs(agreement - 0.5) < 2.5 / a.numel() ** 0.5, f"{what} agree in {agreement:.1%} of places"


@pytest.mark.parametrize(("dtype", "dim", "causal"), [(float16, 64, False), (bfloat16, 128, True)], ids=str)
def test_both_directions_use_the_mask_that_probs_shows(backend, dtype, dim, causal):
    for index, shape in enumerate(backend.affordable(SHAPES)):
        dropout_p = (0.1, 0.5, 0.875)[index % 3]
        check(*backend.qkv(shape, dtype, dim), causal=causal, dropout_p=dropout_p, lse_gradient=index % 2 == 0)


@pytest.mark.parametrize("state", [(0, 0), (1234, 8), (2**62 + 5, 2**33 + 4), (-7, 2**32 - 1)], ids=str)
def test_every_back_end_draws_the_same_mask(backend, state):
    """The CPU's is cut from a larger call: a place's fate does not depend on the lengths either."""
    with attnkit.use_backend("cpu"):
        want = survivors(2, 2, 70, 131, 0.5, torch.tensor(state))[..., :64, :64]
    got = forward_mask(backend, rng_state=backend.ints(state, torch.int64))
    assert_near("mask", got.cpu(), want, 0, f"rng_state {state}")


def test_no_part_of_the_mask_repeats_another(backend):
    mask = forward_mask(backend, rng_state=backend.ints([5, 0], torch.int64))
    assert_unrelated(mask[0], mask[1], "batch entries")
    assert_unrelated(mask[:, 0], mask[:, 1], "heads")
    assert_unrelated(mask[0, 1], mask[1, 0], "swapped batch and head")
    for step in (1, 2, 4, 8, 16, 32):
        assert_unrelated(mask[:, :, step:], mask[:, :, :-step], f"rows {step} apart")
        assert_unrelated(mask[..., step:], mask[..., :-step], f"columns {step} apart")
    for state in ([6, 0], [5, 4], [5 + 2**32, 0], [5, 2**32]):
        assert_unrelated(mask, forward_mask(backend, rng_state=backend.ints(state, torch.int64)), f"[5, 0] and {state}")


def test_the_rate_is_finer_than_eight_bits(backend):
    """Eight bits would turn 0.002 into 0 or 0.0039."""
    side = 128 if backend.interpreted else 1024
    for p in (0.002, 0.1):
        dropped = 1 - survivors(1, 2, side, side, p, backend.ints([3, 0], torch.int64)).float().mean().item()
        assert dropped == pytest.approx(p, abs=5 * (p / (2 * side**2)) ** 0.5)


def test_fresh_state_follows_manual_seed(backend):
    torch.manual_seed(11)
    first, second = forward_mask(backend), forward_mask(backend)
    assert_unrelated(first, second, "successive calls")
    torch.manual_seed(11)
    assert torch.equal(forward_mask(backend), first)
    torch.manual_seed(12)
    assert_unrelated(forward_mask(backend), first, "two seeds")


def test_no_dropout_and_a_given_state_leave_the_generator_alone(backend):
    q, k, v = backend.qkv(TINY)
    get_state = torch.cuda.get_rng_state if backend.on_gpu else torch.get_rng_state
    before, rng_state = get_state(), backend.ints([1, 2], torch.int64)
    attnkit.attention(q, k, v, dropout_p=0.0)
    attnkit.attention(q, k, v, dropout_p=0.5, rng_state=rng_state)
    assert torch.equal(get_state(), before)
    assert rng_state.tolist() == [1, 2]


def test_the_backward_replays_fresh_state(backend):
    """dv of one-hot output gradients shows the backward's mask, as the output of one-hot values shows the forward's."""
    zeros = torch.zeros(1, 2, 64, 64, dtype=float16, device=backend.device)
    eye = torch.eye(64, dtype=float16, device=backend.device).repeat(1, 2, 1, 1)
    v = eye.clone().requires_grad_()
    out = attnkit.attention(zeros, zeros, v, layout="bhsd", dropout_p=0.5)
    forward_mask(backend)  # moves the generator on
    out.backward(eye)
    assert_near("the backward's mask", v.grad.mT != 0, out != 0, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    inputs = backend.qkv(backend.affordable([TINY, MEDIUM])[-1])
    dout = random_dout(inputs[0], inputs[2])

    def layer(q, k, v):
        return attnkit.attention(q, k, v, dropout_p=0.3)

    torch.manual_seed(3)
    want = differentiate(lambda **x: (layer(**x), None), dict(zip("qkv", inputs, strict=True)), dout)
    torch.manual_seed(3)
    q, k, v = (x.requires_grad_() for x in inputs)
    out = checkpoint(layer, q, k, v, use_reentrant=reentrant)
    out.backward(dout)
    assert_same({"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}, want)


def test_dropping_everything_gives_zeros_and_the_usual_lse(backend):
    q, k, v = backend.qkv(TINY)
    dout = random_dout(q, v)
    plain = run(q, k, v, dout)
    want = {name: x if name == "lse" else torch.zeros_like(x) for name, x in plain.items()}
    assert_same(run(q, k, v, dout, dropout_p=1.0), want)


@pytest.mark.gpu
def test_the_mask_does_not_repeat_past_2_to_the_32_scores(gpu_backend):
    """Every row averages the same values, so two rows are equal only if their masks are."""
    for shape in (Shape(257, 4096, 4096, 1, 1), Shape(1, 2**16 + 128, 2**16, 1, 1)):
        q, k, v = gpu_backend.qkv(shape)
        out = attnkit.attention(q.zero_(), k, v[:1].repeat(shape.batch, 1, 1, 1), dropout_p=0.5)
        prints = out.contiguous().view(torch.int64).sum(dim=-1).flatten()
        assert len(prints.unique()) == len(prints), shape


@pytest.mark.gpu
def test_a_kernel_draws_the_state_that_pytorch_would(gpu_backend):
    """An eager call passes the generator's own state, where a traced or captured one calls `torch.randint`."""
    q, k, v = gpu_backend.qkv(Shape(2, 200, 200, 2, 2))
    torch.manual_seed(2**40 + 7)
    got = [attnkit.attention(q, k, v, dropout_p=0.5) for _ in range(3)]
    torch.manual_seed(2**40 + 7)
    for out in got:
        assert torch.equal(out, attnkit.attention(q, k, v, dropout_p=0.5, rng_state=draw_rng_state(q.device)))
