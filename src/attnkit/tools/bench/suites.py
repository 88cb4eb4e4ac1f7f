"""The named suites: their cases, and the ratios that each is meant to show."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from attnkit.tools.bench import (
    derivative_suite,
    host_suite,
    model_suites,
    programmable_suites,
    serving_suites,
    sparse_suites,
)
from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import APART, TOGETHER, Case, Phase, Suite
from attnkit.tools.bench.goals import Ceiling, Growth, Ratio, against_fastest, by_phase
from attnkit.tools.bench.workloads import Attention, Softmax, Triangle


def standard(length: int, head_size: int, causal: bool, **options: Any) -> Attention:
    """A point of the standard grid: 16,384 tokens a batch, and heads x head size = 2,048."""
    return Attention(max(1, 16384 // length), length, 2048 // head_size, head_size, causal, **options)


def _grid(phase: Phase, *extra: e.Entrant) -> Iterator[Case]:
    for head_size, causal, length in product((64, 128, 256), (False, True), (1024, 4096, 16384)):
        entrants = [e.ATTNKIT, *extra, e.CUDNN, e.FA4]
        if head_size <= 128:
            entrants += [e.PORTABLE, e.FA2]
        if (head_size, causal, length) == (128, True, 4096):  # far behind everywhere, and slow to compile or to run
            entrants += [e.FLEX, e.EFFICIENT]
        yield Case(
            standard(length, head_size, causal), phase, tuple(entrants), topic="narrow" if head_size <= 128 else "wide"
        )


def _untidy() -> Iterator[Case]:
    mixed = (311, 3907, 1024, 2500, 777, 4093, 1650, 2122)  # 16,384 in all
    for phase, head_size, causal in product(APART, (64, 128), (False, True)):
        dense = (e.ATTNKIT, e.PLAIN, e.CUDNN, e.FA4)
        tidy = standard(3072, head_size, causal)
        yield Case(replace(tidy, length=3000), phase, dense, tidy, "ragged off-grid")
        tidy = standard(4096, head_size, causal)
        yield Case(replace(tidy, group=4), phase, (e.ATTNKIT, e.PLAIN), tidy, "gqa")
        tidy = standard(2048, head_size, causal)
        packed = replace(tidy, length=max(mixed), packed=mixed)
        yield Case(packed, phase, (e.ATTNKIT, e.PLAIN, e.FA4, e.FA2), tidy, "packed")
    for phase, causal in product(APART, (False, True)):
        for workload in (Attention(1, 32760, 12, 128, causal), Attention(2, 4096, 28, 128, causal, group=7)):
            yield Case(workload, phase, (e.ATTNKIT, e.CUDNN, e.FA4), topic="off-grid")
    for phase, (head_size, wider) in product(APART, ((80, 128), (96, 128), (192, 256))):
        tidy = standard(4096, wider, causal=True)
        yield Case(replace(tidy, head_size=head_size), phase, (e.ATTNKIT, e.PLAIN), tidy, "narrower")


def _cpu() -> Iterator[Case]:
    dense = Attention(1, 4096, 8, 64, dtype=torch.float32, heads_first=True)
    for phase in TOGETHER:
        yield Case(dense, phase, (e.ATTNKIT, e.SDPA), topic="dense")
        yield Case(replace(dense, causal=True, window=256), phase, (e.ATTNKIT, e.SDPA), topic="window")
        for causal in (replace(dense, causal=True), Attention(1, 2048, 4, 64, causal=True, dtype=torch.float32)):
            yield Case(causal, phase, (e.ATTNKIT, e.SDPA), topic="decoder")


def _options() -> Iterator[Case]:
    for length in (4096, 16384):
        plain = standard(length, 128, causal=True)
        for phase in TOGETHER:
            yield Case(plain, phase, (e.ATTNKIT, e.CUDNN, e.FA4), topic="plain")
            yield Case(replace(plain, alibi=True), phase, (e.ATTNKIT, e.PLAIN), plain, "alibi")
            yield Case(replace(plain, sinks=True), phase, (e.ATTNKIT, e.PLAIN, e.FA4), plain, "sinks")
        # A low cap, so that a kernel which ignored it would be wrong. Its value does not change the work.
        yield Case(replace(plain, softcap=5.0), "forward", (e.ATTNKIT, e.FA4), topic="softcap")
        yield Case(replace(plain, dropout_p=0.1), "both", (e.ATTNKIT, e.CUDNN, e.FA2), topic="dropout")
        for window in (1024, 4096):
            yield Case(replace(plain, window=window), "both", (e.ATTNKIT, e.FA4, e.FA2), topic="window")


def _softmax() -> Iterator[Case]:
    rows = [Softmax((2, 32, 8, 128, keys)) for keys in (512, 1024, 1536, 2048)]
    yield from (Case(row, "forward", (e.ATTNKIT, e.COPY, e.NEGATE, e.EAGER)) for row in rows)
    yield from (Case(replace(row, dropout_p=0.1), "both", (e.ATTNKIT, e.COMPILED, e.EAGER)) for row in rows)


def _triangle() -> Iterator[Case]:
    for phase, size in product(TOGETHER, (384, 512, 768, 1024)):
        yield Case(Triangle(size), phase, (e.ATTNKIT, e.CUDNN, e.EFFICIENT))


def _masks() -> Iterator[Case]:
    yield Case(Attention(16, 2048, 16, 64, bias=True), "both", (e.ATTNKIT, e.CUDNN, e.EFFICIENT), topic="bias")
    plain = standard(4096, 128, causal=False)
    for phase in APART:
        yield Case(replace(plain, padding_mask=True), phase, (e.ATTNKIT, e.PLAIN, e.CUDNN), plain, "padding")


MASKED_SDPA = ("cudnn", "efficient")  # the back ends that take a mask

# In the order in which `all` runs them.
_SUITES = (
    Suite(
        "forward",
        "The standard grid, forward",
        tuple(_grid("forward")),
        (
            Ratio("attnkit / cuDNN", ("cudnn",), 1.0),
            against_fastest("D 64 and 128", 1.1, 1.0, topic="narrow"),
            against_fastest("D 256", 1.02, topic="wide"),
            Ratio("portable / FA2", ("fa2",), 1.2, "portable"),
        ),
    ),
    Suite(
        "backward",
        "The standard grid, backward",
        tuple(_grid("backward", e.DETERMINISTIC)),
        (
            Ratio("attnkit / cuDNN", ("cudnn",), 0.95),
            against_fastest("attnkit", 1.0, 0.92),
            against_fastest("D 64 and 128", 1.06, 0.97, topic="narrow"),
            Ratio("deterministic / attnkit", ("attnkit",), 0.9, "deterministic"),
            Ratio("portable / FA2", ("fa2",), 1.0, "portable"),
        ),
    ),
    *sparse_suites.SUITES,
    *programmable_suites.SUITES,
    *serving_suites.SUITES,
    *derivative_suite.SUITES,
    host_suite.SUITE,
    *model_suites.SUITES,
    Suite(
        "shapes",
        "Ragged lengths, GQA, packed batches and other head sizes, beside the tidy case of like size",
        tuple(sorted(_untidy(), key=lambda case: case.topic)),
        (
            *by_phase("gqa", "plain", 0.9, APART),
            Ratio("D 80, 96 and 192, calls a second / D 128 and 256", ("plain",), topic="narrower", speed="seconds"),
            *by_phase("packed", "plain", 0.9, APART),
            *by_phase("ragged", "plain", 0.9, APART),
            Ratio("packed / FA4", ("fa4",), topic="packed"),
            against_fastest("off the grid, forward", 1.1, 1.0, topic="off-grid", phase="forward"),
            against_fastest("off the grid, backward", 1.06, 0.97, topic="off-grid", phase="backward"),
        ),
    ),
    Suite(
        "options",
        "Score terms, dropout and windows",
        tuple(sorted(_options(), key=lambda case: case.topic)),
        (
            *by_phase("alibi", "plain", 0.85, TOGETHER),
            Ratio("dropout / FA2", ("fa2",), 1.3, topic="dropout"),
            Ratio("plain / cuDNN", ("cudnn",), topic="plain"),
            *by_phase("sinks", "plain", 0.97, TOGETHER),
            Ratio("softcap / FA4", ("fa4",), 1.5, topic="softcap"),
            Ratio("window / FA2", ("fa2",), 2.0, topic="window"),
            Ratio("window / FA4", ("fa4",), 1.0, topic="window"),
        ),
        budget=0.3,  # Shorter samples scatter by more than the 3% that sinks may cost.
    ),
    Suite(
        "softmax",
        "The fused softmax, with a key mask and a shared bias",
        tuple(_softmax()),
        (
            Ratio("forward / a copy of x", ("copy", "negate"), 0.85, phase="forward"),
            Ratio("dropout, with backward / torch.compile", ("compiled",), 2.0, phase="both"),
        ),
    ),
    Suite(
        "triangle",
        "Triangle attention, beside SDPA given the summed mask",
        tuple(_triangle()),
        (
            Ratio("forward / SDPA", MASKED_SDPA, 5.0, phase="forward"),
            Ratio("forward / SDPA's memory-efficient back end", ("efficient",), phase="forward"),
            Ratio("with backward / SDPA", MASKED_SDPA, 3.0, phase="both"),
            Ceiling("N 1,024, forward, ms", "seconds", 2.2, "attnkit", "N1024 fwd", scale=1000),
            Ceiling("N 1,024, with backward, ms", "seconds", 10, "attnkit", "N1024 fwd+bwd", scale=1000),
        ),
    ),
    Suite(
        "masks",
        "A T5-style bias with its gradient, and a key-padding mask that hides nothing",
        tuple(_masks()),
        (
            Ratio("bias / SDPA", MASKED_SDPA, 2.0, topic="bias"),
            *by_phase("padding", "plain", 0.9, APART),
        ),
    ),
    Suite(
        "memory",
        "Peak memory of a forward and backward",
        tuple(
            Case(Attention(1, length, 8, 128, causal=True), "both", (e.ATTNKIT, e.PORTABLE, e.FA2))
            for length in (16384, 163840)
        ),
        (
            Ratio("attnkit / FA2", ("fa2",), 1.1, cost="peak_bytes"),
            Ratio("attnkit / FA2, inputs left out", ("fa2",), cost="added_bytes"),
            Ratio("portable / FA2", ("fa2",), 1.1, "portable", cost="peak_bytes"),
        ),
        kind="memory",
    ),
    Suite(
        "triangle-memory",
        "Peak memory of triangle attention, forward and backward",
        (
            *(Case(Triangle(size), "both", (e.ATTNKIT, e.EFFICIENT)) for size in (256, 512, 1024)),
            Case(Triangle(2048), "both", (e.ATTNKIT,)),  # SDPA's summed mask and its gradient would take 128 GiB
        ),
        (Growth("power of N in attnkit's peak", 2.1),),
        kind="memory",
    ),
    Suite(
        "cpu",
        "The CPU in fp32, beside SDPA given the window as a mask",
        tuple(_cpu()),
        (
            *by_phase("dense", "sdpa", 0.8, TOGETHER),
            *by_phase("decoder", "sdpa", 0.95, TOGETHER),
            *by_phase("window", "sdpa", 3.0, TOGETHER),
        ),
        device="cpu",
        budget=0.5,
    ),
    Suite(
        "first-call",
        "The first call with an empty cache: forward, then backward",
        (Case(standard(4096, 128, causal=True), "both", (e.ATTNKIT, e.PORTABLE)),),
        (
            Ceiling("forward, seconds", "seconds", 10),
            Ceiling("backward, seconds", "backward_seconds", 15),
            Ceiling("cache entries made by other sizes", "new_cache_entries", 0),
        ),
        kind="first call",
    ),
)
SUITES = {suite.name: suite for suite in _SUITES}


def _lacking(suite: Suite) -> str | None:
    if suite.device == "cuda" and not torch.cuda.is_available():
        return "a GPU"
    return "an NVIDIA GPU" if suite.kind == "slowdown" and torch.version.hip else None


def select(
    names: Sequence[str], entrants: Sequence[str] = (), patterns: Sequence[str] = (), any_machine: bool = False
) -> list[Suite]:
    """The named suites, cut down to `entrants`, and to the cases whose label has every word of some pattern."""
    has_gpu = any_machine or torch.cuda.is_available()
    chosen: dict[str, Suite] = {}
    for name in names or (("forward", "backward") if has_gpu else ("cpu",)):
        if name == "all":
            chosen |= {suite.name: suite for suite in SUITES.values() if any_machine or not _lacking(suite)}
        elif name not in SUITES:
            raise ValueError(f"there is no suite {name!r}; choose from all, {', '.join(SUITES)}")
        elif not any_machine and (lacking := _lacking(SUITES[name])):
            raise ValueError(f"the suite {name!r} needs {lacking}, and PyTorch finds none")
        else:
            chosen[name] = SUITES[name]

    known = dict.fromkeys(x.name for suite in chosen.values() for case in suite.cases for x in case.entrants)
    if unknown := [name for name in entrants if name not in known]:
        raise ValueError(f"these suites have no entrant {unknown[0]!r}; choose from {', '.join(known)}")
    for pattern in patterns:
        if not any(case.matches(pattern) for suite in chosen.values() for case in suite.cases):
            example = next(iter(chosen.values())).cases[0].label
            raise ValueError(f"no case matches {pattern!r}; a case is named like {example!r}")

    suites = []
    for suite in chosen.values():
        cases = [case for case in suite.cases if not patterns or any(case.matches(p) for p in patterns)]
        cases = [case.among([x for x in case.entrants if not entrants or x.name in entrants]) for case in cases]
        if entered := tuple(case for case in cases if case.entrants):
            suites.append(replace(suite, cases=entered))
    if not suites:
        raise ValueError(f"none of {', '.join(entrants)} is entered in a case that matches {list(patterns)}")
    return suites
