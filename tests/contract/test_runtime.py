"""No surprises on a GPU: streams, devices, CUDA graphs, host synchronisation and compilation."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.compare import assert_same, check, random_dout, run
from support.shapes import MEDIUM, MEDIUM_PACKING, Packing, Shape
from support.strides import aligned_pitch

import attnkit

pytestmark = pytest.mark.gpu


def calls(backend):
    """Arguments of `run` that between them take every kind of tensor option."""
    packed, packing = backend.packed(MEDIUM_PACKING)
    lengths = backend.randint(200, MEDIUM.keys, MEDIUM.batch)
    padding = aligned_pitch(backend.coins(MEDIUM.batch, 1, 1, MEDIUM.keys))
    rng_state = backend.ints([1, 0], torch.int64)
    for (q, k, v), options in [
        (backend.qkv(MEDIUM), {"causal": True, "sinks": backend.randn(MEDIUM.heads, dtype=torch.float32)}),
        (backend.qkv(MEDIUM), {"key_range": (lengths // 3, lengths)}),
        (backend.qkv(MEDIUM), {"alibi_slopes": backend.slopes(MEDIUM.heads)}),
        (backend.qkv(MEDIUM), {"bias": backend.randn(1, MEDIUM.heads, MEDIUM.queries, MEDIUM.keys)}),
        (backend.qkv(MEDIUM), {"dropout_p": 0.2, "rng_state": rng_state}),
        (backend.qkv(MEDIUM, torch.bfloat16, 128), {"mask": padding}),
        (backend.qkv(MEDIUM, torch.bfloat16, 128), {"window": (99, 0), "q_offset": lengths - MEDIUM.queries}),
        (packed, packing),
    ]:
        yield (q, k, v, random_dout(q, v)), options


def capture(function):
    """A graph of `function`, and the results that each replay overwrites."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def test_the_host_never_waits_for_the_device(gpu_backend):
    for tensors, options in calls(gpu_backend):
        options.pop("rng_state", None)  # drawing fresh state must not wait either
        run(*tensors, **options)
        # Another length, so that whatever is set up for a new shape is set up under watch.
        shorter = [x[:-1] if x.dim() == 3 else x[:, :-1] for x in tensors]
        if "bias" in options:
            options["bias"] = options["bias"][..., :-1, :-1]
        if "mask" in options:
            options["mask"] = options["mask"][..., :-1]
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = run(*shorter, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert got["dq"].isfinite().all(), list(options)


def test_work_goes_to_the_current_stream(gpu_backend):
    """The inputs hold NaN until a busy side stream fills them: a kernel on any other stream would read that."""
    stream = torch.cuda.Stream()
    for tensors, options in calls(gpu_backend):
        want = run(*tensors, **options)
        late = [torch.full_like(x, torch.nan) for x in tensors]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            for target, source in zip(late, tensors, strict=True):
                target.copy_(source)
            got = run(*late, **options)
        torch.cuda.synchronize()
        assert_same(got, want, list(options))


def test_graph_replays_read_new_inputs(gpu_backend):
    for tensors, options in calls(gpu_backend):
        graph, got = capture(lambda: run(*tensors, **options))  # noqa: B023
        for _ in range(2):
            for x in tensors:
                x.normal_()
            for name in ("cu_seqlens_q", "cu_seqlens_k", "q_offset", "rng_state"):
                if name in options:
                    options[name].copy_(options[name] * 3 // 4)
            graph.replay()
            assert_same(got, run(*tensors, **options), list(options))


def test_dropout_draws_anew_at_each_replay(gpu_backend):
    """One-hot values show the forward's mask in the output, and one-hot output gradients the backward's in dv."""
    zeros = torch.zeros(2, 4, 64, 64, dtype=torch.float16, device="cuda")
    eye = torch.eye(64, dtype=torch.float16, device="cuda").repeat(2, 4, 1, 1)
    graph, got = capture(lambda: run(zeros, zeros, eye, eye, layout="bhsd", dropout_p=0.5))
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(got["out"] != 0)
        assert torch.equal(got["dv"].mT != 0, masks[-1])
    assert (masks[0] == masks[1]).float().mean().item() == pytest.approx(0.5, abs=0.02)


def test_new_lengths_and_batch_sizes_compile_nothing(gpu_backend, monkeypatch):
    import triton

    def both_layouts(batch, queries, keys):
        q, k, v = gpu_backend.qkv(Shape(batch, queries, keys, 4, 2))
        run(q, k, v, random_dout(q, v), causal=True)
        (q, k, v), options = gpu_backend.packed(Packing((queries,) * batch, (keys,) * batch, 4, 2))
        run(q, k, v, random_dout(q, v), **options)

    # The tile classes: too little work to fill the GPU or enough, at lengths that suit tiles of 192 queries or of 128.
    for sizes in [(2, 1024, 1024), (32, 1152, 1152), (2, 512, 512), (32, 512, 512)]:
        both_layouts(*sizes)
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda *, src, **_: compiled.append(src.name))
    # Triton would by default specialise on an integer that is 1 or a multiple of 16.
    for sizes in [(1, 1000, 1001), (3, 1025, 1777), (16, 1536, 2047)]:
        both_layouts(*sizes)
        assert not compiled, f"(batch, queries, keys) = {sizes} compiled {compiled}"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_another_device_than_the_current(gpu_backend):
    inputs = gpu_backend.qkv(MEDIUM)
    attnkit.attention(*inputs)
    got = check(*(x.to("cuda:1") for x in inputs))
    assert {x.device.index for x in got.values()} == {1}
    assert torch.cuda.current_device() == 0


def test_an_unknown_calling_convention_goes_through_tritons_launcher(gpu_backend, monkeypatch):
    from attnkit.runtime import launch, plan_cache

    tensors, options = next(calls(gpu_backend))
    want = run(*tensors, **options)
    monkeypatch.setattr(launch.Launch, "surprise", lambda _: "this test says so")
    monkeypatch.setattr(plan_cache, "_classes", {})
    with pytest.warns(UserWarning, match="own launcher"):
        assert_same(run(*tensors, **options), want)


def test_a_kernel_that_overruns_shared_memory_is_named(gpu_backend, monkeypatch):
    from attnkit.runtime import launch, plan_cache

    oversized = SimpleNamespace(name="oversized", metadata=SimpleNamespace(shared=300_000))
    monkeypatch.setattr(launch, "compile_kernel", lambda *_: oversized)
    monkeypatch.setattr(plan_cache, "_classes", {})
    with pytest.raises(RuntimeError, match="oversized needs 300000 bytes of shared memory"):
        attnkit.attention(*gpu_backend.qkv(MEDIUM))


def test_the_first_call_needs_no_c_compiler(tmp_path):
    program = "import torch, attnkit; q = torch.ones(2, 256, 2, 64).half().cuda()\n"
    program += "print(attnkit.attention(q, q, q).mean().item())"
    environment = os.environ | {"CC": "false", "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=300).split() == [b"1.0"]


def test_streams_and_graphs_that_run_together_share_no_tile_counter(gpu_backend):
    q, k, v = gpu_backend.qkv(Shape(8, 1152, 1152, 8, 8))
    want = attnkit.attention(q, k, v, causal=True)
    graphs = [capture(lambda: attnkit.attention(q, k, v, causal=True)) for _ in range(2)]
    streams, results = [torch.cuda.Stream() for _ in range(4)], [out for _, out in graphs]
    torch.cuda.synchronize()
    for _ in range(20):
        for at, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                graphs[at][0].replay() if at < 2 else results.append(attnkit.attention(q, k, v, causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, want) for out in results)
