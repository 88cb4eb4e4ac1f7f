"""Inputs with offsets, and dq held to eager PyTorch's error with no allowance."""

import torch

from support.compare import assert_within, differentiate, oracle_for, random_dout, run


def assert_dq_beats_eager(q, k, v, dlse=None, *, attend=None, label="", **options):
    """With no floor, and no allowance for what the output's rounding brings. `attend(q)` may stand in for the call."""
    __tracebackhide__ = True
    dout, oracle = random_dout(q, v), oracle_for(q, k, options)
    terms = {name: options[name] for name in ("sinks", "bias") if name in options}
    want, eager = (
        differentiate(lambda q: oracle(q.dtype, q, k, v, **terms), {"q": x}, dout, dlse)["dq"] for x in (q.double(), q)
    )
    got = differentiate(lambda q: (attend(q), None), {"q": q}, dout) if attend else run(q, k, v, dout, dlse, **options)
    assert_within("dq", got["dq"], want, 1.5 * ((eager - want).norm() / want.norm()).item(), label)


def clusters(backend, count, length, dim, size):
    """(1, length, 1, dim): rows take turns among `count` offsets."""
    offsets = size * backend.randn(count, 1, dim, dtype=torch.bfloat16).sign()
    return (backend.randn(length, 1, dim, dtype=torch.bfloat16) + offsets[torch.arange(length) % count])[None]


def two_kinds(backend, queries, keys, dim=64, heads=1, spread=1.0):
    """The queries attend to every second key, so no centre is near their mean key. The values have an offset."""
    k, v = clusters(backend, 2, keys, dim, 1), clusters(backend, 1, keys, dim, 8)
    lean = (k[:, ::2].float().mean(1) - k[:, 1::2].float().mean(1)) * 2 / dim**0.5
    return (spread * backend.randn(1, queries, heads, dim, dtype=k.dtype) + lean).to(k.dtype), k, v
