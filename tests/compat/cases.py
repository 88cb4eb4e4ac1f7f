"""Inputs and checks that the drop-ins' tests share.

On a GPU each new set of options is a compilation, so the tests keep to bf16, head size 64 and a few sets.
"""

import torch
from support import compare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

DTYPE = torch.bfloat16

# Sequences with fewer queries than keys, with none, and with more.
EDGES_Q, EDGES_K = (0, 30, 30, 100), (0, 75, 80, 120)
LONGEST = (70, 75)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE).to(DTYPE)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def dense(queries=50, keys=77, key_heads=2):
    """q is doubled, so that attention is peaked and a wrong mask shows."""
    return 2 * randn(2, queries, 4, 64), randn(2, keys, key_heads, 64), randn(2, keys, key_heads, 64)


def packed():
    """(q, k, v), the four arguments that upstream's packed functions take, and the same for the reference."""
    cu_q, cu_k = ints(*EDGES_Q), ints(*EDGES_K)
    qkv = 2 * randn(EDGES_Q[-1], 4, 64), randn(EDGES_K[-1], 2, 64), randn(EDGES_K[-1], 2, 64)
    return qkv, (cu_q, cu_k, *LONGEST), {"layout": "thd", "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}


def paged(k, v):
    """`packed`'s keys and values in shuffled pages of 16, with NaN in the free slots; and their table."""
    table = torch.randperm(15, device=DEVICE).int().view(3, 5)
    pools = [torch.full((15, 16, *x.shape[1:]), torch.nan, dtype=x.dtype, device=DEVICE) for x in (k, v)]
    for row, start, end in zip(table, EDGES_K, EDGES_K[1:], strict=False):
        at = torch.arange(end - start, device=DEVICE)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[row[at // 16], at % 16] = x[start:end]
    return *pools, table


def slopes():
    return torch.tensor([0.3, 0.1, 0.02, 0.2], device=DEVICE)


def assert_right(got, q, k, v, dout=None, **options):
    """`got` holds `out`, and any of lse, dq, dk, dv and dbias, of attention under the reference's `options`."""
    inputs = {"q": q, "k": k, "v": v} | ({"bias": options["bias"]} if "bias" in options else {})
    dout = torch.zeros_like(got["out"]) if dout is None else dout
    rule = {"layout": options.get("layout", "bshd"), "softcap": options.get("softcap")}
    compare.assert_accurate(got, compare.oracle_for(q, k, options), inputs, dout, label=str(list(options)), **rule)


def assert_trains(function, q, k, v, **options):
    """`function(q, k, v)` gives attention's output and gradients."""
    dout = compare.random_dout(q, v)
    inputs = {"q": q, "k": k, "v": v} | ({"bias": options["bias"]} if "bias" in options else {})
    got = compare.differentiate(lambda **x: (function(*x.values()), None), inputs, dout)
    assert_right(got, q, k, v, dout, **options)


def rotated(x, angles, interleaved=False):
    """x (..., H, D) in fp64, with its first channels turned through `angles` (..., pairs) as complex numbers."""
    x, pairs = x.double(), angles.shape[-1]
    a, b = (x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]) if interleaved else x[..., : 2 * pairs].chunk(2, -1)
    z = torch.complex(a, b) * (1j * angles.double()).exp()[..., None, :]
    turned = torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def gradients(found):
    return dict(zip(("dq", "dk", "dv"), found, strict=True))


def survivors(probs, dropout_p):
    """The dropout mask that signed probabilities show, once their share of negatives is seen to be right."""
    assert abs((probs < 0).sum() / (probs != 0).sum() - dropout_p) < 0.03
    return ~probs.signbit()
