"""Holds forward mode and second derivatives to the error of eager PyTorch."""

import torch
from torch.func import grad, jvp, vjp

import attnkit
from support.compare import UNIT, assert_within, describe, oracle_for, random_dout, to_rows


def curved(s, b, h, i, j):
    """Well above the diagonal it is NaN, which the reference's derivatives would not survive."""
    return 3 * torch.sin(s / 3) + s * (i - j + 14.5).log() / 8


def tame_curved(s, b, h, i, j):
    return curved(s, b, h, i, j.minimum(i + 14))


def derivatives(function, inputs, along, weights, every_mix):
    """Of `function(*inputs) -> (out, lse)`. The backward of the backward runs both kernels, and the rest reuse them."""

    def results(*x):
        out, lse = function(*x)
        return out, lse.masked_fill(lse.isinf(), 0)

    def backward(x, incoming):
        found, pull = vjp(results, *x)
        return pull(tuple(w.to(y.dtype) for w, y in zip(incoming, found, strict=True)))

    def dot(a, b):
        return sum((x.double() * y).sum() for x, y in zip(a, b, strict=True))

    found = {}
    found["second"], found["by weights"] = grad(lambda x, w: dot(backward(x, w), along), (0, 1))(inputs, weights)
    if every_mix:
        found["tangent"] = jvp(results, inputs, along)[1]
        found["tangent of backward"] = jvp(backward, (inputs, weights), (along, weights))[1]
        of_tangent = grad(lambda x, t: dot(jvp(results, x, t)[1], weights), (0, 1))
        found["backward of tangent"], found["by tangents"] = of_tangent(inputs, along)
    return {f"{name} {at}": x for name, parts in found.items() for at, x in enumerate(parts)}


def check_derivatives(q, k, v, every_mix=False, may_cancel=False, **options):
    """Each has at most three times the error of eager PyTorch, and two roundings.

    With `may_cancel`, one whose terms cancel, as in a row with one key, may be off by a rounding of the largest.
    """
    __tracebackhide__ = True
    tamed = {"score_mod": tame_curved} if options.get("score_mod") is curved else {}
    names, oracle = [x for x in ("bias", "sinks") if x in options], oracle_for(q, k, options | tamed)
    inputs = (q, k, v, *map(options.get, names))

    def ours(q, k, v, *terms):
        return attnkit.attention(q, k, v, **options | dict(zip(names, terms, strict=True)), return_lse=True)

    def reference(dtype):
        return lambda q, k, v, *terms: oracle(dtype, q, k, v, **dict(zip(names, terms, strict=True)))

    weights = (
        random_dout(q, v),
        to_rows(torch.randn(q.shape[:-1], device=q.device), options.get("layout", "bshd")),
    )
    arguments = (inputs, tuple(map(torch.randn_like, inputs)), weights)
    got, eager = (derivatives(function, *arguments, every_mix) for function in (ours, reference(q.dtype)))
    exact = derivatives(reference(torch.float64), *(tuple(x.double() for x in part) for part in arguments), every_mix)
    floor = may_cancel * UNIT[q.dtype] * max(x.norm() for x in exact.values())
    for name, want in exact.items():
        if (got[name] - want).norm() < floor:
            continue
        eager_error = ((eager[name] - want).norm() / want.norm()).nan_to_num(0, 0)
        assert_within(name, got[name], want, 3 * eager_error + 2 * UNIT[q.dtype], describe(q=q, k=k, v=v, **options))
