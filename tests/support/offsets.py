"""Inputs with offsets, and dq held to eager PyTorch's error with no allowance."""

import torch
from torch.nn.functional import normalize, pad

from support.compare import assert_within, differentiate, oracle_for, random_dout, run

EVEN = 2**-11
"""A spread of scores at which weights are rounded alike in bf16. In fp16 that is an eighth of it."""
STRAY = 17


def assert_beats_eager(dq, q, k, v, dout, dlse=None, *, label="", **options):
    """With no floor, and no allowance for what the output's rounding brings."""
    __tracebackhide__ = True
    oracle, terms = oracle_for(q, k, options), {name: options[name] for name in ("sinks", "bias") if name in options}
    want, eager = (
        differentiate(lambda q: oracle(q.dtype, q, k, v, **terms), {"q": x}, dout, dlse)["dq"] for x in (q.double(), q)
    )
    assert_within("dq", dq, want, 1.5 * ((eager - want).norm() / want.norm()).item(), label)


def assert_dq_beats_eager(q, k, v, dlse=None, *, attend=None, label="", **options):
    """Through autograd. `attend(q)` may stand in for the call."""
    __tracebackhide__ = True
    dout = random_dout(q, v)
    got = differentiate(lambda q: (attend(q), None), {"q": q}, dout) if attend else run(q, k, v, dout, dlse, **options)
    assert_beats_eager(got["dq"], q, k, v, dout, dlse, label=label, **options)


def clusters(backend, count, length, dim, size):
    """(1, length, 1, dim): rows take turns among `count` offsets."""
    offsets = size * backend.randn(count, 1, dim, dtype=torch.bfloat16).sign()
    return (backend.randn(length, 1, dim, dtype=torch.bfloat16) + offsets[torch.arange(length) % count])[None]


def even(backend, queries, keys, dim=64, heads=1, dtype=torch.bfloat16):
    """Eager PyTorch holds these probabilities exactly, if a query sees a power of 2 of the keys."""
    k, v = (clusters(backend, 1, keys, dim, size).to(backend.dtype(dtype)) for size in (1, 8))
    spread = EVEN if k.dtype == torch.bfloat16 else EVEN / 8
    return spread * backend.randn(1, queries, heads, dim, dtype=k.dtype), k, v


def partly_even(backend, queries, keys, dim=64, heads=1, step=2):
    """One query in `step` is ordinary, so no tile's LSEs agree."""
    q, k, v = even(backend, queries, keys, dim, heads)
    q[:, ::step] = torch.randn_like(q[:, ::step])
    return q, k, v


def disguised(backend, way, rows, queries, keys, dim=64, dtype=torch.bfloat16):
    """These rows weigh a power of 2 of the keys equally, though their queries are not faint and their LSEs differ.

    `way` is "orthogonal", "cancelling", or the number of channels that hide every second key.
    """
    flat, k, v = (x.float() for x in even(backend, queries, keys, dim, dtype=dtype))
    if way == "orthogonal":
        along = pad(normalize(torch.randn_like(k[0, 0, 0, 1:]), dim=0), (0, 1))
        flat, k = flat + along / 4, k - (k @ along)[..., None] * along
    elif way == "cancelling":
        flat[..., :2], k[..., 1] = 1, -k[..., 0]
    else:
        flat[..., :way], k[:, ::2, :, :way] = 16, 0
        k[:, 1::2, :, :way] = -16 - 16 * torch.rand_like(k[:, 1::2, :, :way])
    q = torch.randn_like(flat)
    flat[..., -1], k[..., -1] = q[..., -1], 1
    q[:, rows] = flat[:, rows]
    return tuple(x.to(backend.dtype(dtype)) for x in (q, k, v))


def stray_row(backend, way="orthogonal", queries=40, keys=1024, dim=64, dtype=torch.bfloat16):
    """(q, k, v, dout). Only the `disguised` row STRAY has a gradient, which leans along the values' offset."""
    q, k, v = disguised(backend, way, [STRAY], queries, keys, dim, dtype)
    is_stray = (torch.arange(queries, device=q.device) == STRAY)[:, None, None]
    return torch.where(is_stray, q, 4 * q), k, v, is_stray * (random_dout(q, v) + v[:, :1].sign())


def two_kinds(backend, queries, keys, dim=64, heads=1, spread=1.0):
    """The queries attend to every second key, so no centre is near their mean key. The values have an offset."""
    k, v = clusters(backend, 2, keys, dim, 1), clusters(backend, 1, keys, dim, 8)
    lean = (k[:, ::2].float().mean(1) - k[:, 1::2].float().mean(1)) * 2 / dim**0.5
    return (spread * backend.randn(1, queries, heads, dim, dtype=k.dtype) + lean).to(k.dtype), k, v
