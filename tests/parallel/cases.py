"""Inputs for the whole sequence, and the error rule applied to what a group makes of them."""

import torch
from parallel import jobs
from support.compare import assert_accurate, assert_same, describe, oracle_for, random_dout, to_rows

TOKENS = 56
"""On 4 ranks a zigzag chunk has 7, which no tile divides."""


def qkv(dtype=torch.float32, batch=(2,), queries=TOKENS, keys=TOKENS, heads=8, key_heads=4, dim=16, value_dim=16):
    """Peaked attention: a uniform one would hide most faults."""
    return {
        "q": 2.5 * torch.randn(*batch, queries, heads, dim).to(dtype),
        "k": torch.randn(*batch, keys, key_heads, dim).to(dtype),
        "v": torch.randn(*batch, keys, key_heads, value_dim).to(dtype),
    }


def assert_right(got, inputs, dout, dlse=None, **options):
    __tracebackhide__ = True
    oracle = oracle_for(inputs["q"], inputs["k"], options)
    rule = {"layout": options.get("layout", "bshd"), "softcap": options.get("softcap")}
    assert_accurate(got, oracle, inputs, dout, dlse, label=describe(**inputs, **options), **rule)


def check(ranks, method, inputs, *, zigzag=False, return_lse=True, keep=None, **options):
    """Holds the output, the LSE and every gradient to the error rule."""
    __tracebackhide__ = True
    q = inputs["q"]
    inputs = inputs | {name: options.pop(name) for name in ("bias", "sinks") if name in options}
    dout = random_dout(q, inputs["v"])
    dlse = to_rows(torch.randn(q.shape[:-1], device=q.device), options.get("layout")) if return_lse else None
    got, *others = ranks.run(jobs.attend, method, inputs, dout, dlse, zigzag=zigzag, **options)
    for other in others:
        assert_same(other, got, exactly=True)
    dtypes = {"out": options.get("out_dtype", q.dtype)} | {f"d{name}": x.dtype for name, x in inputs.items()}
    dtypes |= {"lse": torch.promote_types(q.dtype, torch.float32)} if return_lse else {}
    assert {name: x.dtype for name, x in got.items()} == dtypes
    assert_right(got, inputs, dout, dlse, **options, keep=keep)
