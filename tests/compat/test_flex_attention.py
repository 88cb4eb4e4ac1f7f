"""The drop-in for FlexAttention, against what PyTorch's kernels compute from a `BlockMask`, and its patch."""

import collections
import inspect
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.attention.flex_attention as theirs
from support.backends import BACKENDS
from support.compare import assert_near, assert_within, differentiate

import attnkit
from attnkit import reference
from attnkit.compat import _hand_back
from attnkit.compat.flex_attention import _block_masks, flex_attention, patch

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def qkv(queries=150, keys=300, batch=2, heads=2, device=DEVICE, dtype=DTYPE):
    sizes = {"query": (queries, heads), "key": (keys, 1), "value": (keys, 1)}
    return {n: torch.randn(batch, *x, 64, device=device, dtype=dtype).transpose(1, 2) for n, x in sizes.items()}


def tilted(s, b, h, i, j):
    return s - (h + 1) * (i - j).abs() / 50


def dense(mask, query, key):
    """What the lists and the rule keep together."""
    kept = theirs.create_mask(mask.mask_mod, *query.shape[:3], key.shape[2], query.device)

    def spread(counts, columns):
        live = torch.arange(columns.shape[-1], device=counts.device) < counts[..., None]
        blocks = torch.arange(key.shape[2], device=counts.device) // mask.BLOCK_SIZE[1]
        listed = ((columns[..., None] == blocks) & live[..., None]).any(-2)
        return listed.repeat_interleave(mask.BLOCK_SIZE[0], -2)[..., : query.shape[2], :]

    kept = kept & spread(mask.kv_num_blocks, mask.kv_indices)
    return kept if mask.full_kv_indices is None else kept | spread(mask.full_kv_num_blocks, mask.full_kv_indices)


def check(function, x, mask, score_mod=None):
    kept, dout = mask and dense(mask, x["query"], x["key"]), torch.randn_like(x["query"])

    def exact(query, key, value):
        key, value = (y.expand(len(query), -1, -1, -1) for y in (key, value))
        return reference.attention(query, key, value, layout="bhsd", mask=kept, score_mod=score_mod)

    options = {"score_mod": score_mod, "block_mask": mask, "enable_gqa": True, "return_lse": True}
    got, want = differentiate(lambda **x: function(**x, **options), x, dout), differentiate(exact, x, dout)
    for name in want:
        assert_within(name, got[name].nan_to_num(neginf=-99), want[name].nan_to_num(neginf=-99), 3e-3)
    assert got["out"].stride() == x["query"].stride()


def at_odds(device, block_size=128):
    """Its full blocks keep what its rule hides, its lists omit what the rule keeps, and only the rule knows b and h."""
    lists = theirs.create_block_mask(lambda b, h, i, j: j <= i + 130, None, None, 150, 300, device, block_size)
    steps = torch.tensor([[2, 3], [5, 7]], device=device)
    lists.kv_num_blocks[..., 0] -= 1
    lists.mask_mod = lambda b, h, i, j: (i + j) % steps[b, h] != 0
    return lists


def test_the_signature_is_pytorchs():
    def parameters(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    expected = parameters(theirs.flex_attention)
    with patch():
        assert parameters(flex_attention) == parameters(theirs.flex_attention) == expected


def test_results_are_pytorchs_own():
    x, request = qkv(dtype=torch.float32, device="cpu"), theirs.AuxRequest(lse=True)
    mask = theirs.create_block_mask(lambda b, h, i, j: (j < i) & (i - j < 140), None, None, 150, 300, "cpu")
    options = {"score_mod": tilted, "block_mask": mask, "scale": 0.2, "enable_gqa": True}
    torch.testing.assert_close(flex_attention(**x, **options), theirs.flex_attention(**x, **options))
    assert flex_attention(**x, **options, return_aux=request)[1].max_scores is None


@pytest.mark.parametrize("block_size", [128, 64, (256, 48)])
@pytest.mark.parametrize("in_kernels", [False, True])
def test_the_lists_are_authoritative(block_size, in_kernels, monkeypatch):
    monkeypatch.setattr(_block_masks.internals, "is_watched", lambda: in_kernels)
    check(flex_attention, qkv(), at_odds(DEVICE, block_size))


@pytest.mark.skipif(DEVICE == "cuda", reason="the test above runs the kernels")
def test_the_portable_kernels_evaluate_a_rule(monkeypatch):
    monkeypatch.setattr(_block_masks.internals, "is_watched", lambda: True)
    with attnkit.use_backend("triton"):
        check(flex_attention, qkv(batch=1, dtype=torch.float16), at_odds("cpu"))


def test_one_batch_of_keys_serves_all_queries():
    check(flex_attention, qkv(batch=1) | {"query": qkv()["query"].contiguous()}, None, tilted)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, i, j: torch.where(i > 0, s + j / 9, -math.inf)])
def test_the_maximum_score(backend, score_mod):
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in backend.qkv((1, 70, 90, 2, 2)))
    with attnkit.use_backend(backend.name):
        out, aux = flex_attention(q, k, v, score_mod, return_aux=theirs.AuxRequest(lse=True, max_scores=True))
        plain = flex_attention(q, k, v, score_mod)
        assert_within("dq", *(torch.autograd.grad(x, q, q)[0] for x in (out, plain)), 2e-3)
    s, at = q.double() @ k.double().mT / 8, torch.arange(90, device=q.device)
    s = score_mod(s, 0, 0, at[:70, None], at) if score_mod else s
    assert_near("max_scores", aux.max_scores, s.amax(-1), 1e-3)
    assert_near("lse", aux.lse, s.logsumexp(-1), 1e-3)
    assert aux.lse.requires_grad and not aux.max_scores.requires_grad


def test_a_mask_is_converted_again_only_after_a_change(monkeypatch):
    conversions, convert = [], _block_masks._with_bits
    monkeypatch.setattr(_block_masks, "_with_bits", lambda *x: conversions.append(1) or convert(*x))
    x, offset, step = qkv(), torch.tensor(3, device=DEVICE), 5
    mask = theirs.create_block_mask(lambda b, h, i, j: (i + offset + j) % step != 0, None, None, 150, 300, DEVICE)
    for change in range(4):
        for _ in range(2):
            check(flex_attention, x, mask)
        assert len(conversions) == change + 1
        if change == 0:
            offset += 1
        elif change == 1:
            step = 4
        else:
            mask.kv_num_blocks[..., 0] -= 1


def test_a_mask_first_used_in_inference_mode_can_be_trained_with():
    x, mask = qkv(), at_odds(DEVICE)
    with torch.inference_mode():
        flex_attention(**x, block_mask=mask, enable_gqa=True)
    check(flex_attention, x, mask)


def test_a_rule_that_only_pytorch_can_evaluate():
    ends = torch.tensor([40, 200], device=DEVICE)
    mask = theirs.create_block_mask(lambda b, h, i, j: (i >= ends).sum() == (j >= ends).sum(), 1, 1, 150, 300, DEVICE)
    check(flex_attention, qkv(), mask)


def test_bad_arguments():
    x, mask = qkv(), at_odds(DEVICE)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(**x)
    with pytest.raises(ValueError, match="150 queries and 300 keys; expected this call's 149 and 300"):
        flex_attention(**qkv(149, heads=1), block_mask=mask)
    with pytest.raises(TypeError, match="block_mask is a Tensor"):
        flex_attention(**qkv(heads=1), block_mask=x["key"])
    with pytest.raises(ValueError, match="return_lse is given with return_aux"):
        flex_attention(**qkv(heads=1), return_lse=True, return_aux=theirs.AuxRequest())


def test_the_patch_serves_compiled_calls_and_follows_their_masks():
    x, mask, served = qkv(), at_odds(DEVICE), attnkit.backends.dispatch.served
    with patch():
        compiled = torch.compile(theirs.flex_attention, fullgraph=True, backend="aot_eager")
        for _ in range(2):
            before = served.total()
            check(compiled, x, mask, tilted)
            assert served.total() == before + 1
            mask.mask_mod.__closure__[0].cell_contents.add_(1)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_patch_hands_back_what_cannot_be_lowered(compiled, monkeypatch):
    monkeypatch.setattr(_hand_back, "handed_back", collections.Counter())
    x = qkv(20, 30, heads=1, device="cpu", dtype=torch.float32) | {"score_mod": lambda s, b, h, i, j: torch.asinh(s)}
    want = theirs.flex_attention(**x)
    with patch():
        function = theirs.flex_attention
        got = (torch.compile(function, fullgraph=True, backend="eager") if compiled else function)(**x)
    torch.testing.assert_close(got, want)
    assert _hand_back.handed_back == {("PyTorch", "flex_attention", "a score_mod that attnkit cannot lower"): 1}


def test_the_patch_serves_forward_mode():
    x, tangent = torch.randn(2, 1, 2, 9, 64, device=DEVICE)
    with patch():
        got = torch.func.jvp(lambda x: theirs.flex_attention(x, x, x, lambda s, b, h, i, j: s * 2), (x,), (tangent,))
    want = torch.func.jvp(lambda x: (x @ x.mT / 4).softmax(-1) @ x, (x,), (tangent,))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_attnkit_run_switches_a_program_over(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import torch\nfrom torch.nn.attention.flex_attention import flex_attention\n"
        "x = torch.randn(1, 1, 8, 16, requires_grad=True)\n"
        "flex_attention(x, x, x, lambda s, b, h, i, j: s + i - j).sum().backward()\n"
    )
    result = subprocess.run([sys.executable, "-m", "attnkit", "run", program], capture_output=True, text=True)
    assert result.returncode == 0 and "the cpu back end served 1 call" in result.stderr, result.stderr
