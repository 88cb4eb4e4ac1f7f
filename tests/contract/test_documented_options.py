"""The examples in docs/api.md run, and its table of options by back end is what the dispatcher does."""

import pathlib
import re
from dataclasses import replace

import pytest
import torch

import attnkit
from attnkit.backends import dispatch
from attnkit.functional.arguments import parse
from attnkit.ops.attention import operators, validate
from attnkit.problem import E4M3
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan_cache import views_of
from attnkit.sparse import Pattern

pytest.importorskip("triton")

DOCS = (pathlib.Path(__file__).parents[2] / "docs" / "api.md").read_text()
TABLE = {name: row for name, *row in re.findall(r"^\| (.+?) \| (yes|no) \| (yes|no) \| (yes|no) \|$", DOCS, re.M)}
H100 = Machine("cuda", 90, 132, 227 * 1024)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def call(dtype=torch.bfloat16, size=64, cache=None, **options):
    q = torch.zeros((128, 2, size) if "layout" in options else (1, 128, 2, size), dtype=dtype)
    tensors, settings = parse(q, q, q, options)
    return (
        (tensors, settings) if cache is None else (tensors | cache | {"key_end": ints(1)}, settings | {"appended": 0})
    )


CALLS = {
    "packed batches": lambda: call(layout="thd", cu_seqlens_q=ints(3)),
    "causal, window, key_range": lambda: call(causal=True, window=(9, 0), key_range=(ints(1), ints(1))),
    "mask, bias": lambda: call(mask=ints(128).bool(), bias=torch.zeros(128, 128)),
    "softcap, ALiBi, sinks": lambda: call(softcap=9.0, alibi_slopes=torch.ones(2), sinks=torch.ones(2)),
    "score_mod": lambda: call(score_mod=lambda s, b, h, i, j: s * h),
    "dropout": lambda: call(dropout_p=0.1, rng_state=ints(2).long()),
    "deterministic": lambda: call(deterministic=True),
    "block maps": lambda: call(sparsity=Pattern.from_block_map(ints(1, 2))),
    "patterns from a function or ranges": lambda: call(sparsity=Pattern.from_ranges(ints(128, 1), ints(128, 1), 128)),
    "runs and columns": lambda: call(sparsity=Pattern.from_lists(ints(2), ints(2, 1))),
    "FP8": lambda: call(precision="fp8"),
    "FP8 with a pattern from a function or ranges": lambda: call(
        precision="fp8", sparsity=Pattern.from_function(lambda b, h, i, j: j <= i, 128, 128)
    ),
    "contiguous cache": lambda: call(cache={}),
    "pages of a multiple of 16 slots": lambda: call(cache={"block_table": ints(1, 1)}),
    "other pages": lambda: call(
        cache={"block_table": ints(1, 1)} | dict.fromkeys("kv", torch.empty(1, 24, 2, 64).bfloat16())
    ),
    "cache_batch_idx": lambda: call(cache={"cache_batch_idx": ints(1)}),
    "e4m3 cache": lambda: call(cache=dict.fromkeys("kv", torch.empty(1, 128, 2, 64, dtype=E4M3))),
    "head size 512": lambda: call(size=512),
    "fp32": lambda: call(torch.float32),
    "fp64": lambda: call(torch.float64),
}


def takes(name, tensors, settings):
    """Past validation, which refuses fp64 on a GPU before any back end is asked."""
    tensors, settings = operators.as_planned(tensors, settings)
    problem = validate.problem_of(Machine("cpu"), views_of(tensors), settings | {"backend": name})
    problem = replace(problem, machine=Machine("cpu") if name == "cpu" else H100)
    backend = dispatch.load(name)
    return "yes" if problem.features <= backend.FEATURES and not backend.declines(problem) else "no"


def test_the_examples_run_and_the_checkpoint_policy_keeps_attention():
    *others, checkpointed = re.findall(r"```python\n(.*?)```", DOCS, re.S)
    names = {"torch": torch, "attnkit": attnkit}
    for code in others:
        exec(code, names)
    before = dispatch.served.total()
    exec(checkpointed, names)
    assert dispatch.served.total() == before + 1 and names["q"].grad.any()


def test_the_table_is_true():
    assert TABLE == {row: [takes(name, *make()) for name in dispatch.BACKENDS] for row, make in CALLS.items()}


@pytest.mark.parametrize("name", dispatch.BACKENDS)
def test_a_back_end_declines_a_feature_that_it_does_not_know(name, monkeypatch):
    tensors, settings = call(softcap=9.0)
    problem = validate.problem_of(Machine("cpu"), views_of(tensors), settings | {"backend": name})
    monkeypatch.setattr(dispatch, "unavailable", lambda *_: None)
    monkeypatch.setattr(dispatch.load(name), "FEATURES", dispatch.load(name).FEATURES - {"softcap"})
    with pytest.raises(ValueError, match="does not take softcap"):
        dispatch.choose(problem)
