"""KV caches in which every slot that a call may not see holds NaN, and the check of a call over one."""

import math

import torch

import attnkit
from attnkit import reference
from support.compare import assert_forward_accurate, assert_near, assert_within, describe

E4M3 = torch.float8_e4m3fn
ON_SCORES = ("scale", "causal", "window", "alibi_slopes", "softcap", "sinks")


def rotary_tables(backend, positions, size, dtype):
    angles = 7 * torch.rand(positions, size // 2, device=backend.device)
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def rotated(x, positions, rotary_cos, rotary_sin, rotary_interleaved=True, **_):
    """x is (B, S, H, D), and `positions` (B, S)."""
    half = rotary_cos.shape[-1]
    pairs = torch.arange(half, device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if rotary_interleaved else (pairs, pairs + half)
    turn = torch.complex(rotary_cos.double(), rotary_sin.double())[positions][:, :, None]
    turned, result = torch.complex(x[..., first].double(), x[..., second].double()) * turn, x.double()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


class Storage:
    """Where the slots (B, capacity) of each sequence lie: in rows, in rows that an index picks, or in pages."""

    def __init__(self, lengths, capacity, page=None, indexed=False):
        batch, device = len(lengths), lengths.device
        slot = torch.arange(capacity, device=device).expand(batch, -1)
        if page:
            each = math.ceil(capacity / page)
            table = torch.randperm(batch * each + 2, device=device)[2:].view(batch, each)
            self.size, self.index = (batch * each + 2, page), (table.gather(1, slot // page), slot % page)
            unused = torch.arange(each, device=device) * page >= lengths[:, None]
            self.options = {"block_table": table.masked_fill(unused, -1).int()}
        else:
            rows = torch.randperm(batch + 2, device=device)[2:] if indexed else torch.arange(batch, device=device)
            self.size, self.index = (batch + 2 * indexed, capacity), (rows[:, None].expand_as(slot), slot)
            self.options = {"cache_batch_idx": rows.int()} if indexed else {}

    def holding(self, x):
        return x.new_full((*self.size, *x.shape[2:]), torch.nan).index_put(self.index, x)


def check_cache(backend, shape, lengths=None, *, new=0, page=None, indexed=False, **options):
    """Hold the output, the LSE and the caches afterwards to the reference. `shape.keys` is the capacity.

    `dtype`, `dim` and `store` say how the tensors are made. With `descale`, the caches are e4m3.
    """
    __tracebackhide__ = True
    dtype, dim, store = options.pop("dtype", torch.float16), options.pop("dim", 64), options.pop("store", torch.clone)
    q, k, v = backend.qkv(shape, dtype, dim)
    lengths = backend.randint(0, shape.keys - new, shape.batch) if lengths is None else lengths
    end, j = lengths + new, torch.arange(shape.keys, device=q.device)
    start = options.get("cache_leftpad", torch.zeros_like(end))
    if (left := options.get("window", (None,))[0]) is not None:
        start = start.maximum(end - shape.queries - left)
    filled = ((j >= start[:, None]) & (j < lengths[:, None]))[..., None, None]
    storage = Storage(end, shape.keys, page, indexed)
    cache_dtype = E4M3 if "descale" in options else q.dtype
    factors = [torch.as_tensor(s, device=q.device).double() for s in options.get("descale", (1, 1, 1))[1:]]
    factors = [s[:, None, :, None] if s.dim() else s for s in factors]
    stored = [
        (x.double() / s).where(filled, torch.nan).to(cache_dtype).double() for x, s in zip((k, v), factors, strict=True)
    ]
    caches = [store(storage.holding(x).to(cache_dtype)) for x in stored]

    steps = torch.arange(new, device=q.device)
    fresh = dict(zip("kv", backend.qkv(shape._replace(keys=new), dtype, dim)[1:], strict=True)) if new else {}
    arguments = {"cache_seqlens": lengths} | fresh | storage.options | options
    label = describe(q=q, k_cache=caches[0], **arguments)
    before = {name: x.clone() for name, x in (arguments | {"q": q}).items() if isinstance(x, torch.Tensor)}
    out, lse = attnkit.attention_with_kvcache(q, *caches, return_lse=True, **arguments)
    for name, x in before.items():
        assert torch.equal(x, (arguments | {"q": q})[name]), f"{name} was overwritten in {label}"

    if "rotary_cos" in options:
        fresh["k"] = rotated(fresh["k"], lengths[:, None] + steps, **options)
        moving = options.get("causal") or "window" in options
        q = rotated(q, lengths[:, None] + torch.arange(shape.queries, device=q.device) * bool(moving), **options)
    for name, x, cache, factor in zip("kv", stored, caches, factors, strict=True):
        allowed = torch.zeros_like(x)
        if new:
            at = (torch.arange(shape.batch, device=q.device)[:, None], lengths[:, None] + steps)
            x[at] = fresh[name].double() / factor
            if cache_dtype == E4M3 or (name == "k" and "rotary_cos" in options):
                allowed[at] = torch.finfo(cache_dtype).eps * (x[at].abs() + 2**-6)
        got, want = (y.nan_to_num(1e9) for y in (cache.double(), storage.holding(x)))
        assert_near(f"{name}_cache", got, want, storage.holding(allowed).nan_to_num(0), label)

    k, v = (cache.double()[storage.index] * s for cache, s in zip(caches, factors, strict=True))
    terms = {name: x for name, x in options.items() if name in ON_SCORES}
    terms |= {"key_range": (start, end), "q_offset": end - shape.queries}
    assert (out.dtype, lse.dtype) == (backend.dtype(dtype), torch.float32), label
    if q.dtype == cache_dtype:
        assert_forward_accurate(out, lse, q, k.to(q.dtype), v.to(q.dtype), label=label, **terms)
    else:  # a rotated q, or a scaled k or v, may be rounded once more
        want, want_lse = reference.attention(q, k, v, **terms)
        eps = torch.finfo(out.dtype).eps
        assert_within("out", out, want, 3 * eps, label)
        assert_near("lse", lse, want_lse, 12 * eps, label)
    return out, lse
