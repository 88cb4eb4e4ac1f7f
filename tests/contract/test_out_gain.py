"""An accurate dq in a stray row whose weights are all rounded one way, whichever kernel ran the forward.

Its neighbours are peaked, so no tile takes the extra pass. Without the gain, dq is many times as far off as eager's.
"""

import pytest
import torch
from support.compare import differentiate
from support.offsets import STRAY, assert_beats_eager, stray_row

import attnkit
from attnkit.sparse import Pattern

BF16, FP16 = torch.bfloat16, torch.float16


def check(q, k, v, dout, attend=attnkit.attention, **options):
    dq = differentiate(lambda q: (attend(q, k, v, **options), None), {"q": q}, dout)["dq"]
    assert_beats_eager(dq, q, k, v, dout, **options)


@pytest.mark.parametrize("way", [8, "cancelling", "orthogonal"])
def test_whatever_makes_its_weights_equal(backend, way):
    check(*stray_row(backend, way))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 80], ids=["split_keys", "whole"])
@pytest.mark.parametrize(("dim", "dtype"), [(64, BF16), (64, FP16), (128, BF16), (256, FP16), (320, BF16)])
def test_tiles(gpu_backend, dim, dtype, heads):
    check(*(x.repeat(1, 1, heads, 1) for x in stray_row(gpu_backend, queries=130, dim=dim, dtype=dtype)))


@pytest.mark.parametrize("case", ["fp32 output", "sinks", "softcap", "window"])
def test_options(backend, case):
    q, k, v, dout = stray_row(backend)
    options = {
        "fp32 output": {"out_dtype": torch.float32},
        "sinks": {"sinks": torch.full((1,), -20.0, device=q.device)},
        "softcap": {"softcap": 50.0},
        "window": {"window": (511, 0)},
    }
    check(q, k, v, dout, **options[case])


@pytest.mark.parametrize("queries", [40, 300], ids=["a_program_for_each_split", "one_for_all"])
def test_batch_invariant(backend, queries):
    if backend.name == "cpu" or (backend.interpreted and queries > 40):
        pytest.skip("the CPU has no fixed splits, and the interpreter is slow")
    inputs = stray_row(backend, queries=queries, keys=2048)
    check(*(x.repeat(1, 1, queries // 8 if queries > 40 else 1, 1) for x in inputs), batch_invariant=True)


def test_through_forward_mode(backend):
    def attend(q, k, v):
        return torch.func.jvp(lambda q: attnkit.attention(q, k, v), (q,), (torch.ones_like(q),))[0]

    check(*stray_row(backend), attend)


@pytest.mark.gpu
def test_latent_heads(gpu_backend):
    q, k, v, dout = stray_row(gpu_backend, dim=576)
    k[..., :256], q[..., :256] = v[..., :256], 0
    q[:, STRAY] /= 8
    q, dout = (x.repeat(1, 1, 64, 1) for x in (q, dout[..., :512] * (torch.arange(512, device=q.device) < 256)))
    keys = torch.arange(k.shape[1], device=q.device).expand(1, 1, q.shape[1], -1)
    check(q, k, k[..., :512], dout, sparsity=Pattern.from_indices(keys))
