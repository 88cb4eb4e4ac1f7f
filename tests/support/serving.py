"""A server's calls over a cache, and their checks: packed queries, trees of draft tokens and latent heads."""

from itertools import accumulate, pairwise

import torch
from torch import float16

from attnkit import attention_with_kvcache, reference
from support.caches import E4M3, Storage, rotated
from support.compare import assert_forward_accurate, assert_near, assert_within
from support.shapes import Shape

SPARE = 3
"""Tokens after the last edge, as in a CUDA graph's buffers."""


def check_packed(backend, old, new, capacity, heads, key_heads, *, page=None, indexed=False, append=True, **options):
    """Each sequence against the reference, and the whole caches afterwards. Slots that are not in use hold NaN."""
    __tracebackhide__ = True
    edges, device = [0, *accumulate(new)], backend.device
    dim, total = options.pop("dim", 64), edges[-1] + SPARE
    q, k, v = (x[0] for x in backend.qkv(Shape(1, total, total, heads, key_heads), dim=dim))
    lengths, ends = backend.ints(old, torch.int64), backend.ints(old) + backend.ints(new) * append
    storage, (_, *factors) = Storage(ends, capacity, page, indexed), options.get("descale", (1, 1, 1))
    dtype = E4M3 if "descale" in options else q.dtype
    in_use = (torch.arange(capacity, device=device) < lengths[:, None])[..., None, None]
    history = backend.qkv(Shape(len(old), 1, capacity, heads, key_heads), dim=dim)[1:]
    want = [(x / s).where(in_use, torch.nan).to(dtype).double() for x, s in zip(history, factors, strict=True)]
    caches = [storage.holding(x).to(dtype) for x in want]
    given = {"cache_seqlens": lengths, "cu_seqlens_q": backend.ints(edges)} | ({"k": k, "v": v} if append else {})
    out, lse = attention_with_kvcache(q, *caches, **given, **storage.options, **options, return_lse=True)
    assert not out[-SPARE:].any() and lse[:, -SPARE:].isneginf().all()

    terms = {name: x for name, x in options.items() if name in ("causal", "window", "softcap", "sinks", "score_mod")}
    for b, (first, stop) in enumerate(pairwise(edges)):
        if first == stop:
            continue
        end, (own_q, own_k, own_v) = int(ends[b]), (x[None, first:stop] for x in (q, k, v))
        if "rotary_cos" in options:
            at = torch.arange(old[b], end, device=device)[None]
            q_at = at if options.get("causal") or "window" in options else at[:, :1]
            own_q, own_k = rotated(own_q, q_at, **options), rotated(own_k, at, **options)
        if append:
            want[0][b, old[b] : end], want[1][b, old[b] : end] = own_k[0] / factors[0], own_v[0] / factors[1]
        keys = [x.double()[storage.index][b : b + 1, :end] * s for x, s in zip(caches, factors, strict=True)]
        terms["mask"] = seen = torch.ones(new[b], end, dtype=torch.bool, device=device)
        if "mask" in options:
            seen[:, end - new[b] :] = options["mask"][b, : new[b], : new[b]]
        if "sparsity" in options:
            starts, stops = (x[: new[b]] for x in options["sparsity"].ranges)
            seen &= (torch.arange(end, device=device) >= starts) & (torch.arange(end, device=device) < stops)
        got, label = (out[None, first:stop], lse[None, :, first:stop]), f"sequence {b} of {old} + {new}"
        if own_q.dtype == dtype:
            assert_forward_accurate(*got, own_q, *(x.to(dtype) for x in keys), label=label, **terms)
        else:  # A rotated q, or a scaled k or v, may be rounded once more.
            exact = reference.attention(own_q, *keys, **terms)
            assert_within("out", got[0], exact[0], 3e-3, label)
            assert_near("lse", got[1], exact[1], 2e-2, label)
    rounding = torch.finfo(dtype).eps * ("rotary_cos" in options or dtype == E4M3)
    for name, cache, x in zip("kv", caches, map(storage.holding, want), strict=True):
        allowed = rounding * (x.nan_to_num(0).abs() + 2**-6)
        assert_near(f"{name}_cache", cache.double().nan_to_num(1e9), x.nan_to_num(1e9), allowed)


def trees(backend, batch, size):
    """Each token sees itself and its ancestors."""
    mask = torch.eye(size, dtype=torch.bool).repeat(batch, 1, 1)
    for token in range(1, size):
        mask[:, token] |= mask[torch.arange(batch), torch.randint(token, (batch,))]
    return mask.to(backend.device)


def latent_step(backend, shape, dim, value_dim, dtype=float16, **options):
    """Appends to a paged latent cache. Returns q, the keys that it should then hold, where they end, and results."""
    q, keys, _ = backend.qkv(shape, dtype, dim)
    lengths = backend.randint(0, shape.keys - shape.queries, shape.batch)
    ends, slots = lengths + shape.queries, torch.arange(shape.keys, device=q.device)
    storage, kind = Storage(ends, shape.keys, 16), E4M3 if "descale" in options else q.dtype
    keys = keys.to(kind).to(q.dtype)
    before, after = (
        storage.holding(keys.where((slots < x[:, None])[..., None, None], torch.nan)) for x in (lengths, ends)
    )
    cache, new = before.to(kind), torch.stack([x[at : at + shape.queries] for x, at in zip(keys, lengths, strict=True)])
    options |= {"k": new, "cache_seqlens": lengths, "causal": True, "return_lse": True} | storage.options
    results = attention_with_kvcache(q, cache, cache[..., :value_dim], **options)
    assert torch.equal(cache.float().nan_to_num(1e4), after.float().nan_to_num(1e4))
    return q, keys, {"key_range": (None, ends), "q_offset": lengths, "causal": True}, results
