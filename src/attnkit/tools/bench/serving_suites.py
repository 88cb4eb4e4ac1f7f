"""The suites of inference: FP8, decoding, prefill, latent heads, and calls that take microseconds."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import APART, Case, Suite
from attnkit.tools.bench.goals import Ceiling, Rate, Ratio
from attnkit.tools.bench.serving_workloads import Decode, Fp8, LatentDecode, ManyHeadedDecode, Mixed, PickedKeys
from attnkit.tools.bench.sparse_suites import VIDEO
from attnkit.tools.bench.workloads import Attention

PREFILL = Decode(4, 8192, 32, 128, causal=True, group=4, queries=2048)
MIXED = Mixed(98, 4096, 32, 128, causal=True, group=4, shortest=128, prefills=(2048, 2048))
STEPS = [Decode(batch, length, 32, 128, group=4) for batch, length in ((1, 131072), (32, 8192), (128, 1024))]
LATENT_CACHES = ((128, 4096), (32, 16384))


def _latent(heads: int) -> dict[str, Any]:
    return {"heads": heads, "group": heads, "head_size": 576, "value_size": 512}


def _decode() -> Iterator[Case]:
    yield from (Case(step, "forward", (e.ATTNKIT, e.CUDNN, e.FA2)) for step in STEPS)
    changes: list[dict[str, Any]] = [{"page": 16}, {"queries": 4, "causal": True}, {"quantised": True}]
    for change, step in product(changes, STEPS):
        yield Case(replace(step, **change), "forward", (e.ATTNKIT, e.PLAIN), step)
    yield Case(replace(STEPS[1], length=32768, shortest=100), "forward", (e.ATTNKIT, e.PLAIN), STEPS[1])
    for size in LATENT_CACHES:
        yield Case(LatentDecode(*size, **_latent(16), page=64), "forward", (e.ATTNKIT, e.PORTABLE, e.CACHE_COPY))


def _prefill() -> Iterator[Case]:
    entrants = (e.ATTNKIT, e.PORTABLE, e.FA4)
    for topic, workload in (("prefill", PREFILL), ("", MIXED)):
        yield from (Case(replace(workload, page=page), "forward", entrants, topic=topic) for page in (16, 128))
    yield Case(replace(PREFILL, page=1), "forward", (e.ATTNKIT, e.PORTABLE))
    yield Case(replace(PREFILL, page=16, quantised=True), "forward", (e.ATTNKIT, e.PORTABLE))


def _latent_products() -> Iterator[Case]:
    for size in LATENT_CACHES:
        yield Case(ManyHeadedDecode(*size, **_latent(128), page=64), "forward", (e.ATTNKIT, e.PORTABLE))
    for phase, heads in product(APART, (64, 128)):
        yield Case(PickedKeys(1, 8192, **_latent(heads), queries=4096), phase, (e.ATTNKIT, e.PORTABLE))


def _invariant() -> Iterator[Case]:
    prefills = [replace(PREFILL, page=128), Attention(4, 4096, 32, 128, causal=True, group=4)]
    for topic, workloads in (("prefill", prefills), ("decoding", STEPS)):
        yield from (Case(workload, "forward", (e.ATTNKIT, e.INVARIANT), topic=topic) for workload in workloads)


def short_calls() -> Iterator[Attention]:
    def call(batch: int, heads: int, queries: int, keys: int, head_size: int = 128, **options: Any) -> Attention:
        return Attention(batch, keys, heads, head_size, queries=queries, **options)

    for causal in (False, True):
        yield from (call(4, 8, 1024, 128, size, causal=causal) for size in (64, 128, 192, 256))
        yield call(1, 1, 128, 2048, causal=causal)
        yield call(4, 8, 17, 1030, causal=causal)
        yield from (call(4, 8, 1024, 1024, size, causal=causal, group=4, alibi=True) for size in (128, 192))
        yield call(4, 4, 1, 519, causal=causal, alibi=True)
        yield from (call(1, 4, 1, 1024, causal=causal, group=4, alibi=alibi) for alibi in (False, True))
        yield call(1, 1, 1024, 1024, causal=causal, dropout_p=0.2)
    for sizes in ((1, 1, 128, 2048), (8, 32, 1024, 1024), (8, 32, 1024, 128), (8, 32, 17, 1030)):
        yield call(*sizes, window=256)
        # The aten op takes a side as long as the keys to be open, which is wrong where the queries outnumber them.
        yield call(*sizes, window=128, ahead=min(128, sizes[-1] - 1))
    yield call(8, 32, 1024, 1024, 192, window=256)


def _short() -> Iterator[Case]:
    for workload in short_calls():
        # PyTorch's wheels build the aten op without ALiBi, so there it is given less to do.
        entrants = (e.ATTNKIT, replace(e.ATEN, plain=workload.alibi))
        plain = replace(workload, alibi=False) if workload.alibi else None
        yield Case(workload, "forward", entrants, plain, "narrow" if workload.head_size <= 128 else "wide")


SUITES = (
    Suite(
        "fp8",
        "FP8 beside bf16: the kernel alone, on e4m3 inputs, and with quantisation",
        tuple(
            Case(Fp8(*VIDEO, quantised=quantised), "forward", (e.ATTNKIT, e.PLAIN), Attention(*VIDEO))
            for quantised in (True, False)
        ),
        (
            Ratio("kernel alone / bf16", ("plain",), topic="e4m3"),
            Ratio("with quantisation / bf16", ("plain",), 1.25, topic="fp8"),
            Ceiling("relative error", "error", 0.07),
        ),
        budget=0.9,  # The two draw different power, and the clock takes some tens of milliseconds to follow.
    ),
    Suite(
        "decode",
        "A step of decoding, 32 heads over 8; plain is one query over a whole, contiguous bf16 cache",
        tuple(_decode()),
        (
            Ratio("attnkit / cuDNN", ("cudnn",), 1.0),
            Ratio("pages of 16 / plain", ("plain",), 0.9, topic="pages16"),
            Ratio("4 queries / plain", ("plain",), 0.85, topic="q4"),
            Ratio("spread lengths / plain", ("plain",), 0.8, topic="spread"),
            Ratio("e4m3 cache, steps a second / plain", ("plain",), 1.6, topic="e4m3", speed="seconds"),
            Ratio("16 latent heads / a copy", ("copy",), 0.85),
        ),
    ),
    Suite(
        "prefill",
        "A paged cache, 32 heads over 8: prefills of 2,048 queries, alone and beside 96 decoding rows",
        tuple(_prefill()),
        (
            Ratio("prefill / FA4", ("fa4",), 1.0, topic="prefill"),
            Ratio("with decoding rows / FA4", ("fa4",), 1.1, topic="mixed"),
            Ratio("attnkit / portable", ("portable",)),
        ),
        as_time=True,
    ),
    Suite(
        "latent",
        "Latent heads of 576 channels: decoding, and each query's top 2,048 keys",
        tuple(_latent_products()),
        (
            Rate("decoding with 128 heads", 550, "cache"),
            Rate("top-k, forward", 450, "top2k fwd"),
            Rate("top-k, backward", 200, "top2k bwd"),
        ),
    ),
    Suite(
        "invariant",
        "batch_invariant beside the default",
        tuple(_invariant()),
        tuple(Ratio(f"{x} / the default", ("attnkit",), 0.8, "invariant", x) for x in ("prefill", "decoding")),
        as_time=True,
    ),
    Suite(
        "short",
        "Short calls beside the aten flash op, by graph replay / eagerly",
        tuple(_short()),
        (
            Ratio("replayed / aten", ("aten",), 1.3),
            Ratio("replayed, D up to 128 / aten", ("aten",), topic="narrow", floor=0.95),
            Ratio("replayed, D 192 and 256 / aten", ("aten",), topic="wide", floor=0.95),
            Ratio("eager / aten", ("aten",), 1.0, floor=0.95, speed="eager_seconds"),
        ),
        as_time=True,
    ),
)
