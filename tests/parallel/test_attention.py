"""Ring and Ulysses attention against the reference for the whole sequence."""

import contextlib

import pytest
import torch
from parallel import jobs
from parallel.cases import TOKENS, assert_right, check, qkv
from parallel.ranks import Ranks
from support.compare import assert_near, assert_same, random_dout
from torch import randn, tensor

from attnkit import reference

S = TOKENS
STATE = tensor([5, 6])


def slopes(*shape):
    return 2 ** -(1 + 6 * torch.rand(shape))


def packed(*edges):
    return {"layout": "thd", "cu_seqlens_q": tensor([0, *edges], dtype=torch.int32)}


def poisoned(inputs, start, end):
    outside = (torch.arange(S) < start[:, None]) | (torch.arange(S) >= end[:, None])
    hidden = {name: inputs[name].masked_fill(outside[..., None, None], torch.nan) for name in "kv"}
    return inputs | hidden, {"key_range": (start, end)}


def everything(dtype):
    terms = {"alibi_slopes": slopes(8), "bias": randn(8, S, S), "sinks": randn(8), "mask": randn(2, 1, 1, S) > -1}
    return qkv(dtype), terms | {"causal": True, "window": (30, None), "softcap": 8.0, "scale": 0.2}


CASES = {
    "plain": lambda: (qkv(), {"return_lse": False}),
    "causal bf16": lambda: (qkv(torch.bfloat16), {"causal": True, "return_lse": False}),
    "causal fp16 to fp32": lambda: (qkv(torch.float16), {"causal": True, "out_dtype": torch.float32}),
    "one key head": lambda: (qkv(key_heads=1, value_dim=24), {"causal": True, "deterministic": True}),
    "three key heads": lambda: (qkv(heads=12, key_heads=3), {}),
    "bhsd": lambda: ({n: x.transpose(1, 2) for n, x in qkv().items()}, {"layout": "bhsd", "causal": True}),
    "no batch": lambda: (qkv(batch=()), {"causal": True}),
    "two batch axes": lambda: (qkv(batch=(2, 3)), {"alibi_slopes": slopes(6, 8), "q_offset": torch.arange(6)}),
    "window of one key": lambda: (qkv(), {"window": (0, 0)}),
    "window just into the next shard": lambda: (qkv(), {"causal": True, "window": (15, -1)}),
    "window on both sides": lambda: (qkv(), {"window": (8, 1)}),
    "alibi": lambda: (qkv(), {"alibi_slopes": slopes(2, 8)}),
    "more keys": lambda: (qkv(queries=24), {"causal": True, "alibi_slopes": slopes(8)}),
    "more queries": lambda: (qkv(keys=24), {"causal": True}),
    "top left": lambda: (qkv(queries=24), {"causal": True, "q_offset": 0}),
    "no key in sight": lambda: (qkv(), {"causal": True, "q_offset": -S, "sinks": randn(8)}),
    "offset tensor": lambda: (qkv(), {"window": (9, 0), "q_offset": tensor([-20, 17], dtype=torch.int32)}),
    "key range": lambda: poisoned(qkv(), tensor([3, 30]), tensor([41, 33])),
    "bool mask": lambda: (qkv(), {"mask": randn(2, 8, S, S) > 1.5}),
    "float mask": lambda: (qkv(), {"mask": randn(S).masked_fill(randn(S) > 0, -1e9)}),
    "rows under a finite mask": lambda: (
        qkv(),
        {"mask": torch.zeros(S, 1).masked_fill(randn(S, 1) > 0, -1e9), "causal": True},
    ),
    "key bias": lambda: (qkv(), {"bias": randn(2, 1, 1, S)}),
    "query bias": lambda: (qkv(), {"bias": randn(8, S, 1), "sinks": randn(8)}),
    "sinks": lambda: (qkv(), {"sinks": 4 + randn(8)}),
    "everything fp64": lambda: everything(torch.float64),
    "everything bf16": lambda: everything(torch.bfloat16),
    "packed": lambda: (qkv(batch=()), packed(5, 5, 37, 42, S)),
    "packed causal with padding": lambda: (
        qkv(batch=()),
        packed(3, 33, 45) | {"causal": True, "window": (20, 0), "alibi_slopes": slopes(3, 8), "sinks": randn(8)},
    ),
    "packed with an offset": lambda: (qkv(batch=()), packed(33, S) | {"causal": True, "q_offset": 9}),
    "packed cross": lambda: (
        qkv(batch=(), queries=24),
        packed(13, 20, 24)
        | {"cu_seqlens_k": tensor([0, 4, 47, S]), "causal": True, "key_range": (tensor([0, 15, 2]), tensor(40))},
    ),
    "no queries": lambda: (qkv(queries=0), {"causal": True}),
    "no keys": lambda: (qkv(keys=0), {"causal": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(ranks, method, case):
    """Each case meets both orders of tokens: one on 2 ranks, and the other on 4."""
    inputs, options = CASES[case]()
    check(ranks, method, inputs, zigzag=(ranks.size == 4) == (list(CASES).index(case) % 2 == 0), **options)


def test_ulysses_gives_a_score_function_the_whole_calls_heads(ranks):
    check(ranks, "ulysses_attention", qkv(), zigzag=True, score_mod=jobs.tilted)


def test_ulysses_takes_a_packed_mask_and_bias(ranks):
    terms = {"bias": randn(8, 40, 40), "mask": randn(2, 1, 1, 40) > -1, "max_seqlen_q": 40, "max_seqlen_k": 40}
    check(ranks, "ulysses_attention", qkv(batch=()), **packed(16, S), **terms)


@pytest.mark.parametrize("zigzag", [False, True], ids=["consecutive", "zigzag"])
def test_dropout_has_one_mask_forward_and_backward_with_no_part_repeated(ranks, method, zigzag):
    options = {"dropout_p": 0.4, "rng_state": STATE, "alibi_slopes": slopes(8) / 64, "zigzag": zigzag}
    # With the identity for values, the output is the probabilities after dropout.
    probe = qkv(dim=1) | {"v": torch.eye(S)[:, None].expand(2, S, 4, S)}
    keep = ranks.run(jobs.attend, method, probe, randn(2, S, 8, S), **options)[0]["out"].transpose(1, 2) != 0
    assert keep.float().mean().item() == pytest.approx(0.6, abs=0.01)
    tiles = keep.unfold(2, 7, 7).unfold(3, 7, 7).reshape(-1, 49)
    assert len(tiles.unique(dim=0)) == len(tiles)
    check(ranks, method, qkv(), keep=keep, **options)


def test_fresh_dropout_follows_the_generator_and_survives_checkpointing(ranks, method):
    arguments = method, qkv() | {"bias": randn(S)}, randn(2, S, 8, 16)
    first = ranks.run(jobs.seeded, jobs.attend, *arguments, dropout_p=0.5)[0]
    second = ranks.run(jobs.attend, *arguments, dropout_p=0.5)[0]
    assert not torch.equal(first["out"], second["out"])
    assert_same(ranks.run(jobs.seeded, jobs.attend_in_checkpoint, *arguments, dropout_p=0.5)[0], first, exactly=True)


def test_autocast_applies_in_the_forward_only(ranks, method):
    inputs, dout = qkv(torch.bfloat16), randn(2, S, 8, 16).bfloat16()
    wide = {name: x.float() for name, x in inputs.items()}
    got = ranks.run(jobs.attend_in_autocast, method, wide, dout)[0]
    assert (got["out"].dtype, got["dk"].dtype) == (torch.bfloat16, torch.float32)
    assert_right(got, inputs, dout)
    inputs = qkv()
    assert_right(ranks.run(jobs.attend_before_autocast, method, inputs, dout.float())[0], inputs, dout.float())


def test_inside_a_compiled_model(ranks, method):
    inputs, dout = qkv(), randn(2, S, 8, 16)
    assert_right(ranks.run(jobs.attend_compiled, method, inputs, dout)[0], inputs, dout, causal=True)


def test_inference_mode(ranks, method):
    inputs = qkv()
    want, _ = reference.attention(**inputs, causal=True)
    assert_near("out", ranks.run(jobs.in_inference_mode, method, **inputs)[0], want, 1e-5)


def test_ranks_may_read_different_results(ranks, method):
    inputs, dout, dlse = qkv(), randn(2, S, 8, 16), randn(2, 8, S)
    got = ranks.run(jobs.loss_by_rank, method, inputs, dout, dlse)[0]
    dout[:, : S // ranks.size], dlse[..., S // ranks.size :] = 0, 0
    assert_right(got, inputs, dout, dlse)


def test_each_group_of_a_mesh_works_alone(ranks, method):
    cases = [(inputs, random_dout(inputs["q"], inputs["v"])) for inputs in (qkv(), qkv(queries=24))]
    for rank, got in enumerate(ranks.run(jobs.attend_on_mesh, method, cases)):
        assert_right(got, *cases[rank % 2], causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2)])
def test_on_one_gpu(backend, size, tmp_path):
    """NCCL refuses two ranks on one card, so it is gloo that takes the kernels round a real ring."""

    def on_gpu(arguments):
        return {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}

    shape = {"dtype": torch.bfloat16, "queries": 1000, "keys": 1000, "dim": 64, "value_dim": 64}
    cases = [
        (qkv(**shape), {"causal": True, "window": (600, 0), "alibi_slopes": slopes(8) / 8, "sinks": randn(8)}),
        (qkv(**shape, batch=()), packed(130, 777, 990) | {"causal": True, "return_lse": False}),
    ]
    with contextlib.closing(Ranks(size, tmp_path, backend)) as ranks:
        for method in ("ring_attention", "ulysses_attention"):
            for inputs, options in cases:
                check(ranks, method, on_gpu(inputs), zigzag=True, **on_gpu(options))
