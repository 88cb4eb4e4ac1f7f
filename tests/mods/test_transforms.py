"""A score function under PyTorch's compiler, exporter, transforms and CUDA graphs."""

import functools
import io
import math

import pytest
import torch
from support.compare import assert_same, differentiate
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import reference
from attnkit.ops.attention.schemas import LATER_TENSORS

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
IS_NEW = torch.__version__ >= "2.13"  # An older torch.compile fixes a float that Python computes with.


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.reach = torch.nn.Parameter(torch.randn(2, 32, device=DEVICE)), 15

    def forward(self, q, k, v, table=None):
        table, reach = self.table if table is None else table, self.reach
        return attnkit.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, (i - j).clamp(-reach, reach)], return_lse=True
        )


def inputs(length=40):
    qkv = {name: torch.randn(2, length, 2, 64, device=DEVICE, dtype=DTYPE) for name in "qkv"}
    return qkv | {"table": torch.randn(2, 32, device=DEVICE)}


def assert_alike(got, want):
    assert_same({name: x.to(DTYPE) for name, x in got.items()}, {name: x.to(DTYPE) for name, x in want.items()})


def test_torch_compile_inside_a_checkpoint():
    layer, x = Layer(), inputs()
    dout = torch.randn_like(x["q"])

    def step(q, k, v, table):
        return checkpoint(layer, q, k, v, table, use_reentrant=False)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_alike(differentiate(compiled, x, dout), differentiate(layer, x, dout))


def test_torch_compile_follows_lengths_and_numbers():
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for length, layer.reach in ((40, 15), (33, 3), (21, 7)):
        x = inputs(length)
        assert_alike(differentiate(compiled, x, x["q"]), differentiate(layer, x, x["q"]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_function(strict):
    layer, file, (*qkv, _) = Layer(), io.BytesIO(), inputs().values()
    torch.export.save(torch.export.export(layer, tuple(qkv), strict=strict), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(*qkv)[0], layer(*qkv)[0])


def test_a_text_must_fit_its_tensors():
    q, k, v, table = inputs().values()
    with pytest.raises(ValueError, match="other tensors or numbers"):
        torch.ops.attnkit.attention(
            q, k, v, later=[table if x == "captured_0" else None for x in LATER_TENSORS], score_mod="load:f:2:0 5"
        )


def test_vmap_does_not_renumber_the_batch():
    q, k, v = torch.randn(3, 3, 2, 9, 2, 16, dtype=torch.float64)
    attend = functools.partial(attnkit.attention, score_mod=lambda s, b, h, i, j: s * (b + 1))
    torch.testing.assert_close(
        torch.vmap(attend)(q, k, v), torch.stack([attend(*x) for x in zip(q, k, v, strict=True)])
    )


def test_vmap_over_a_captured_tensor_alone():
    (*qkv, _), tables = inputs().values(), torch.randn(3, 2, 32, device=DEVICE)
    attend = functools.partial(Layer(), *qkv)
    assert torch.equal(torch.vmap(attend)(tables)[0], torch.stack([attend(table)[0] for table in tables]))


def test_func_grad_through_work_on_a_captured_tensor():
    q, k, v = torch.randn(3, 1, 9, 2, 16, dtype=torch.float64)

    def loss(attend, logs):
        return attend(q, k, v, score_mod=lambda s, b, h, i, j: s - logs.exp()[h] * (i - j).abs())[0].square().sum()

    ours, logs = functools.partial(attnkit.attention, return_lse=True), torch.randn(2, dtype=torch.float64)
    got, want = (torch.func.grad(functools.partial(loss, attend))(logs) for attend in (ours, reference.attention))
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_table_anew_and_nothing_waits():
    layer, x, graph = Layer(), inputs(), torch.cuda.CUDAGraph()
    differentiate(layer, x, x["q"])
    with torch.cuda.graph(graph):
        got = differentiate(layer, x, x["q"])
    x["table"].normal_()
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        want = differentiate(layer, x, x["q"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_alike(got, want)


def test_torch_compile_stops_compiling_for_new_floats():
    q, k, v, table = inputs().values()
    counter = CompileCounterWithBackend("inductor" if DEVICE == "cuda" else "aot_eager")

    def attend(cap, slope, q):
        step = slope / math.sqrt(cap) if IS_NEW else slope

        def function(s, b, h, i, j):
            return cap * torch.tanh(s / cap) + table[h, j % 32] * 0.5 - step * (i - j).abs()

        return attnkit.attention(q, k, v, score_mod=function, return_lse=True)

    compiled, counts = torch.compile(attend, fullgraph=True, backend=counter), []
    for step in range(12):
        numbers = (2.5 + step, 0.1 - step / 50)
        assert_alike(*(differentiate(functools.partial(f, *numbers), {"q": q}, q) for f in (compiled, attend)))
        counts.append(counter.frame_count)
    assert counts[-1] == counts[1]
