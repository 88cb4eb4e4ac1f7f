"""Linear attention in Triton. Each kernel passes once over its tokens, and keeps the features f(x) out of memory.

A program takes one chunk of one head's tokens. A chunk's summary is products = f(k)^T v and totals = sum(f(k)).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.common.strided import Strided, load_rows, plane, store_rows


class Work(NamedTuple):
    heads: int
    length: int
    chunk: int
    FEATURE_MAP: tl.constexpr
    ROWS: tl.constexpr
    WIDTH: tl.constexpr
    STAGES: tl.constexpr
    FP16: tl.constexpr
    """The tokens' dtype, in which products are taken, if it is not bf16."""


class Summary(NamedTuple):
    """Each is `Strided`, with (batch, head) as its batch and the chunk as its head."""

    products: Strided  # (B, H, N, D, D)
    totals: Strided  # (B, H, N, 1, D)


class Place(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    chunk: tl.tensor
    start: tl.tensor
    end: tl.tensor


@triton.jit
def _locate(work: Work) -> Place:
    program, chunks = tl.program_id(0), tl.cdiv(work.length, work.chunk)
    head, chunk, batch = program % work.heads, program // work.heads % chunks, program // work.heads // chunks
    return Place(batch, head, chunk, chunk * work.chunk, tl.minimum((chunk + 1) * work.chunk, work.length))


@triton.jit
def _load(x: Strided, work: Work, at: Place, first: tl.tensor) -> tl.tensor:
    rows = first + tl.arange(0, work.ROWS)[:, None]
    return load_rows(x, plane(x, at.batch, at.head), rows, tl.arange(0, work.WIDTH)[None, :], rows < at.end)


@triton.jit
def _store(x: Strided, work: Work, at: Place, first: tl.tensor, tile: tl.tensor) -> None:
    rows = first + tl.arange(0, work.ROWS)[:, None]
    store_rows(x, plane(x, at.batch, at.head), rows, tl.arange(0, work.WIDTH)[None, :], rows < at.end, tile)


@triton.jit
def _load_summary(x: Summary, work: Work, at: Place) -> tuple:
    """The products [D, D] in 16 bits, a factor that goes with them, and the totals [1, D]."""
    pair, channels = at.batch * work.heads + at.head, tl.arange(0, work.WIDTH)
    live = channels < x.products.width
    products = load_rows(
        x.products, plane(x.products, pair, at.chunk), channels[:, None], channels[None, :], live[:, None]
    )
    totals = tl.load(plane(x.totals, pair, at.chunk) + channels * x.totals.column, mask=live, other=0.0)
    factor = 1.0
    if work.FP16:  # Sums over many keys pass its range, and their gradients fall below it.
        factor = tl.maximum(tl.max(tl.abs(products)), 1e-30) / 2**15
        products /= factor
    return _operand(products, work), factor, totals[None, :]


@triton.jit
def _store_row(x: Strided, work: Work, at: Place, row: tl.tensor) -> None:
    channels = tl.arange(0, work.WIDTH)
    tl.store(plane(x, at.batch * work.heads + at.head, at.chunk) + channels, row, mask=channels < x.width)


@triton.jit
def _store_summary(x: Summary, work: Work, at: Place, products: tl.tensor, totals: tl.tensor) -> None:
    origin, channels = plane(x.products, at.batch * work.heads + at.head, at.chunk), tl.arange(0, work.WIDTH)
    store_rows(x.products, origin, channels[:, None], channels[None, :], channels[:, None] < x.products.width, products)
    _store_row(x.totals, work, at, totals)


@triton.jit
def _operand(tile: tl.tensor, work: Work) -> tl.tensor:
    return tile.to(tl.float16 if work.FP16 else tl.bfloat16)


@triton.jit
def _features(x: Strided, work: Work, at: Place, first: tl.tensor) -> tl.tensor:
    """f of a tile of x, in fp32, and 0 outside x."""
    tile = _load(x, work, at, first).to(tl.float32)
    if x.NARROW:
        tile = tl.where(tl.arange(0, work.WIDTH)[None, :] < x.width, tile, float("-inf"))
    live = first + tl.arange(0, work.ROWS)[:, None] < at.end
    if work.FEATURE_MAP == "softmax":
        weights = tl.exp(tile - tl.max(tile, 1, keep_dims=True))
        features = weights * tl.where(live, 1 / tl.sum(weights, 1, keep_dims=True), 0.0)
    elif work.FEATURE_MAP == "elu":
        features = tl.where(live, tl.where(tile > 0, tile + 1, tl.exp(tile)), 0.0)
    else:
        features = tl.where(tile < 0, 0.0, tile)
    return features


@triton.jit
def _through_features(features: tl.tensor, gradient: tl.tensor, work: Work) -> tl.tensor:
    """The gradient of x, from that of f(x)."""
    if work.FEATURE_MAP == "softmax":
        gradient = features * (gradient - tl.sum(features * gradient, 1, keep_dims=True))
    elif work.FEATURE_MAP == "elu":
        gradient *= tl.minimum(features, 1.0)
    else:
        gradient = tl.where(features > 0, gradient, 0.0)
    return gradient


@triton.jit
def _reciprocal(features: tl.tensor, totals: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """1 over each query's normaliser, and 0 for a query that gives no key any weight."""
    normaliser = tl.sum(features * totals, 1, keep_dims=True) + eps
    return tl.where(normaliser == 0, 0.0, 1 / normaliser)


@triton.jit
def summarise(k: Strided, v: Strided, summary: Summary, work: Work) -> None:
    at = _locate(work)
    products, totals = tl.zeros([work.WIDTH, work.WIDTH], tl.float32), tl.zeros([work.WIDTH], tl.float32)
    for first in tl.range(at.start, at.end, work.ROWS, num_stages=work.STAGES):
        features = _features(k, work, at, first)
        products = tl.dot(_operand(features, work).T, _load(v, work, at, first), products)
        totals += tl.sum(features, 0)
    _store_summary(summary, work, at, products, totals)


@triton.jit
def summarise_backward(k: Strided, v: Strided, dsummary: Summary, dk: Strided, dv: Strided, work: Work) -> None:
    at = _locate(work)
    dproducts, factor, dtotals = _load_summary(dsummary, work, at)
    for first in tl.range(at.start, at.end, work.ROWS, num_stages=work.STAGES):
        features = _features(k, work, at, first)
        _store(dv, work, at, first, tl.dot(_operand(features, work), dproducts) * factor)
        dfeatures = tl.dot(_load(v, work, at, first), dproducts.T) * factor + dtotals
        _store(dk, work, at, first, _through_features(features, dfeatures, work))


@triton.jit
def consult(
    q: Strided, summary: Summary, base: Strided, bias: tl.tensor, out: Strided, eps: tl.tensor, work: Work
) -> None:
    """out = base + bias + f(q) products / (eps + f(q) totals)."""
    at = _locate(work)
    products, factor, totals = _load_summary(summary, work, at)
    channels = tl.arange(0, work.WIDTH)[None, :]
    shift = tl.load(bias + channels, mask=channels < q.width, other=0.0)
    for first in tl.range(at.start, at.end, work.ROWS, num_stages=work.STAGES):
        features = _features(q, work, at, first)
        linear = tl.dot(_operand(features, work), products) * (_reciprocal(features, totals, eps) * factor)
        _store(out, work, at, first, linear + shift + _load(base, work, at, first))


@triton.jit
def consult_backward(
    q: Strided,
    summary: Summary,
    dout: Strided,
    dq: Strided,
    dsummary: Summary,
    dbias: Strided,
    eps: tl.tensor,
    work: Work,
) -> None:
    at = _locate(work)
    products, factor, totals = _load_summary(summary, work, at)
    dproducts = tl.zeros([work.WIDTH, work.WIDTH], tl.float32)
    dtotals, dshift = tl.zeros([work.WIDTH], tl.float32), tl.zeros([work.WIDTH], tl.float32)
    for first in tl.range(at.start, at.end, work.ROWS, num_stages=work.STAGES):
        features, gradient = _features(q, work, at, first), _load(dout, work, at, first)
        reciprocal = _reciprocal(features, totals, eps)
        weights = features * reciprocal
        dweights = tl.dot(gradient, products.T) * factor
        delta = tl.sum(weights * dweights, 1, keep_dims=True)
        _store(dq, work, at, first, _through_features(features, (dweights - delta * totals) * reciprocal, work))
        if work.FP16:  # The weights are near 1 / Sk, which fp16 cannot hold. TF32 has the same digits.
            dproducts = tl.dot(weights.T, gradient.to(tl.float32), dproducts)
        else:
            dproducts = tl.dot(weights.to(tl.bfloat16).T, gradient, dproducts)
        dtotals -= tl.sum(weights * delta, 0)
        dshift += tl.sum(gradient.to(tl.float32), 0)
    _store_summary(dsummary, work, at, dproducts, dtotals)
    _store_row(dbias, work, at, dshift)
