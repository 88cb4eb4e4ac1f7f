"""explain and use_backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.backends import BACKENDS, CPU
from support.compare import assert_same, random_dout, run
from support.shapes import CROWDED, TINY

import attnkit
from attnkit.backends import dispatch

NAMED = {backend.name: backend for backend in BACKENDS}
needs_triton = pytest.mark.skipif("triton" not in NAMED, reason="needs Triton")


def chosen(*inputs, **options):
    first_line = attnkit.explain(*inputs, **options).splitlines()[0]
    assert first_line.startswith("backend: ")
    return first_line.removeprefix("backend: ")


def test_explain_sees_that_v_is_a_view_of_k(monkeypatch):
    """Hopper takes a head of 576 channels only then."""
    seen, choose = [], dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda problem: seen.append(problem.options.v_in_k) or choose(problem))
    q, k, other = (torch.empty(1, 8, heads, 576, dtype=torch.bfloat16) for heads in (16, 1, 1))
    for v in (k[..., :512], k[..., 64:], other[..., :512]):
        attnkit.explain(q, k, v)
    assert seen == [True, False, False]


def test_a_forced_back_end_is_the_one_explained(backend):
    assert chosen(*backend.qkv(TINY), causal=True) == backend.name


def test_cpu_tensors_go_to_the_cpu_back_end():
    assert chosen(*CPU.qkv(TINY)) == "cpu"


@pytest.mark.gpu
def test_cuda_tensors_go_to_the_fastest_that_takes_them():
    best = BACKENDS[-1]
    assert chosen(*best.qkv(CROWDED)) == best.name
    fp32 = best.qkv(TINY, torch.float32)
    assert chosen(*fp32) == "triton"
    assert "hopper" in attnkit.explain(*fp32), "it says why the others declined"


def test_explain_checks_its_input():
    with pytest.raises(ValueError, match="window"):
        attnkit.explain(*CPU.qkv(TINY), window=(-5, 0))


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match="hopper"), attnkit.use_backend("cudnn"):
        pass


@pytest.mark.parametrize(("name", "dtype"), [("hopper", torch.float16), ("triton", torch.float64)], ids=str)
def test_a_forced_back_end_that_declines_raises(name, dtype):
    inputs = CPU.qkv(TINY, dtype)
    attnkit.attention(*inputs)  # a choice remembered from here must not answer below
    with attnkit.use_backend(name), pytest.raises(ValueError, match=name):
        attnkit.attention(*inputs)


@needs_triton
def test_use_backend_nests_unwinds_and_reaches_other_threads():
    inputs = NAMED["triton"].qkv(TINY)
    default = chosen(*inputs)
    with attnkit.use_backend("triton"):
        with pytest.raises(KeyError), attnkit.use_backend("cpu"):
            assert chosen(*CPU.qkv(TINY)) == "cpu"
            raise KeyError
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen, *inputs).result() == "triton"
    assert chosen(*inputs) == default


def test_a_backward_uses_its_forwards_back_end(backend):
    q, k, v = (x.requires_grad_() for x in backend.qkv(TINY))
    dout = random_dout(q, v)
    want = run(q, k, v, dout)
    out = attnkit.attention(q, k, v)
    with attnkit.use_backend("cpu" if backend.on_gpu else "hopper"):  # which would decline these tensors
        out.backward(dout)
    assert_same({"dq": q.grad}, {"dq": want["dq"]})
