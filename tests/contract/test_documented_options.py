"""The table of options by back end in docs/api.md is what the dispatcher does."""

import pathlib
import re

import pytest
import torch

from attnkit.backends import dispatch
from attnkit.functional.arguments import parse
from attnkit.ops.attention import validate
from attnkit.problem import E4M3, Inputs
from attnkit.runtime.machine import Machine
from attnkit.runtime.plan import Plan
from attnkit.runtime.view import signature
from attnkit.sparse import Pattern

pytest.importorskip("triton")

DOCS = (pathlib.Path(__file__).parents[2] / "docs" / "api.md").read_text()
TABLE = {name: row for name, *row in re.findall(r"^\| (.+?) \| (yes|no) \| (yes|no) \| (yes|no) \|$", DOCS, re.M)}
H100 = Machine("cuda", 90, 132, 227 * 1024)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def call(dtype=torch.bfloat16, size=64, cache=None, **options):
    q = torch.zeros((128, 2, size) if "layout" in options else (1, 128, 2, size), dtype=dtype)
    inputs, settled = parse(q, q, q, **options)
    if cache is None:
        return inputs, settled
    return inputs._replace(key_end=ints(1), **cache), settled._replace(appended=0)


CALLS = {
    "packed batches": lambda: call(layout="thd", cu_seqlens_q=ints(3)),
    "causal, window, key_range": lambda: call(causal=True, window=(9, 0), key_range=(ints(1), ints(1))),
    "mask, bias": lambda: call(mask=ints(128).bool(), bias=torch.zeros(128, 128)),
    "softcap, ALiBi, sinks": lambda: call(softcap=9.0, alibi_slopes=torch.ones(2), sinks=torch.ones(2)),
    "dropout": lambda: call(dropout_p=0.1, rng_state=ints(2).long()),
    "deterministic": lambda: call(deterministic=True),
    "block maps": lambda: call(sparsity=Pattern.from_block_map(ints(1, 2))),
    "runs and columns": lambda: call(sparsity=Pattern.from_lists(ints(2), ints(2, 1))),
    "FP8": lambda: call(precision="fp8"),
    "contiguous cache": lambda: call(cache={}),
    "paged cache": lambda: call(cache={"block_table": ints(1, 1)}),
    "e4m3 cache": lambda: call(cache=dict.fromkeys("kv", torch.empty(1, 128, 2, 64, dtype=E4M3))),
    "head size 512": lambda: call(size=512),
    "fp32": lambda: call(torch.float32),
    "fp64": lambda: call(torch.float64),
}


def takes(name, inputs, options):
    views = Inputs._make(Plan(inputs.q.device, signature(inputs)).inputs)
    try:
        problem = validate.problem_of(Machine("cpu") if name == "cpu" else H100, options._replace(backend=name), views)
    except TypeError:
        return "no"
    return "no" if dispatch.load(name).declines(problem) else "yes"


def test_the_table_is_true():
    assert TABLE == {row: [takes(name, *make()) for name in dispatch.BACKENDS] for row, make in CALLS.items()}
