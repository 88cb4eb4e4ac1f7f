"""The suites of masks and score functions, beside compiled FlexAttention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import TOGETHER, Case, Suite
from attnkit.tools.bench.goals import Ceiling, Ratio
from attnkit.tools.bench.programmable_workloads import Building, Masked, Scored, in_documents
from attnkit.tools.bench.workloads import Attention, Forward, Inputs

SIZE = (1, 16384, 16, 128)
"""Batch, tokens, heads and head size."""


def _given_as(form: Any, workload: Masked, inputs: Inputs) -> Forward:
    return replace(workload, given_as=form).call(inputs)


def _flex(workload: Masked | Scored | Building, inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = workload.length
    if isinstance(workload, Building):
        create, rule = e._compiled(create_block_mask), in_documents(inputs["starts"])

        def build() -> Tensor:
            blocks: Any = create(rule, None, None, length, length, inputs["starts"].device)
            return (blocks.kv_num_blocks + blocks.full_kv_num_blocks)[0, 0]

        return build
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    options: dict[str, Any]
    if isinstance(workload, Masked):
        options = {"block_mask": create_block_mask(workload.mask_mod(q.device), None, None, length, length, q.device)}
    else:
        options = {"score_mod": workload.score_mod(inputs)}
    flex = e._compiled(flex_attention)
    return lambda: flex(q, k, v, **options).transpose(1, 2)


FLEX = replace(e.FLEX, bind=_flex)
RANGES, MASK = (replace(e.ATTNKIT, name=form, bind=partial(_given_as, form)) for form in ("ranges", "mask"))


def _cases() -> Iterator[Case]:
    for phase in TOGETHER:
        for rule in ("documents", "prefix", "neighbours"):
            yield Case(Masked(*SIZE, rule=rule), phase, (e.ATTNKIT, RANGES, MASK, FLEX), topic="rule")
        yield Case(Attention(*SIZE), phase, (e.ATTNKIT, e.CUDNN), topic="plain")
    for function in ("arithmetic", "table"):
        yield Case(Scored(*SIZE, function=function), "both", (e.ATTNKIT, e.PLAIN, FLEX), Attention(*SIZE))
    yield Case(Building(2**18, "ranges"), "forward", (e.ATTNKIT,))
    yield Case(Building(2**15, "function"), "forward", (e.ATTNKIT, FLEX))


def _mask_goals() -> Iterator[Ratio]:
    forms = (
        ("attnkit", "from_function", 1.6, 1.6),
        ("ranges", "from_ranges", 1.6, 1.6),
        ("mask", "bool mask", 1.2, 1.3),
    )
    for entrant, form, forward, both in forms:
        yield Ratio(f"{form}, forward / Flex", ("flex",), forward, entrant, "rule", "forward")
        yield Ratio(f"{form}, with backward / Flex", ("flex",), both, entrant, "rule", "both")


SUITES = (
    Suite(
        "programmable",
        "Masks, score functions and the building of patterns, beside compiled FlexAttention",
        tuple(_cases()),
        (
            *_mask_goals(),
            Ratio("arithmetic score function / Flex", ("flex",), 1.5, topic="arithmetic"),
            Ratio("learned table / plain", ("plain",), 0.25, topic="table"),
            Ratio("learned table / Flex", ("flex",), 1.0, topic="table"),
            Ceiling("building from ranges, ms", "seconds", 1, topic="from-ranges", scale=1000),
            Ratio("building from a function / Flex", ("flex",), 1.0, topic="from-function", speed="eager_seconds"),
            Ratio("plain / cuDNN", ("cudnn",), topic="plain"),
        ),
        as_time=True,
    ),
    Suite(
        "programmable-compiles",
        "A first call with a pattern or a score function, and then other masks, lengths and captured values",
        tuple(
            Case(workload, "both", (e.ATTNKIT,))
            for workload in (Masked(4, 2048, 16, 128), Scored(4, 2048, 16, 128, function="table"))
        ),
        (Ceiling("cache entries made by other calls", "new_cache_entries", 0),),
        kind="first call",
    ),
)
