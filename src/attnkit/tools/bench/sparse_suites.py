"""The suites of sparse attention, at the sizes of video diffusion and of a long prompt."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import TOGETHER, Case, Suite
from attnkit.tools.bench.goals import Ratio
from attnkit.tools.bench.sparse_workloads import BlockSparse, SparseLinear, TopK, VerticalSlash
from attnkit.tools.bench.workloads import Attention

# Batch, tokens, heads and head size.
CLIP, VIDEO, PROMPT = (1, 19440, 5, 128), (1, 32760, 12, 128), (1, 131072, 12, 128)


def _block_maps() -> Iterator[Case]:
    points = list(product((CLIP, VIDEO), (0.7, 0.3, 0.1)))
    for blocks, peers in (((128, 128), (e.FA4,)), ((128, 64), ())):
        for size, kept in points:
            workload = BlockSparse(*size, kept=kept, blocks=blocks)
            yield Case(workload, "forward", (e.ATTNKIT, e.PLAIN, *peers), Attention(*size))
    for size, kept in points:
        yield Case(BlockSparse(*size, kept=kept, blocks=(128, 128)), "both", (e.ATTNKIT, e.FLEX))


SUITES = (
    Suite(
        "sparse",
        "Random block maps, counting the kept blocks only, beside dense attention",
        tuple(_block_maps()),
        (
            Ratio("128 x 128, forward / dense", ("plain",), 0.9, topic="128x128"),
            Ratio("128 x 64, forward / dense", ("plain",), 0.8, topic="128x64"),
            Ratio("128 x 128, forward / FA4", ("fa4",), 0.95),
            Ratio("with backward / FlexAttention", ("flex",), 1.3),
        ),
    ),
    Suite(
        "selection",
        "Top-k selection alone, and vertical-slash with its attention, beside the dense forward",
        (
            Case(TopK(*VIDEO), "forward", (e.ATTNKIT, e.PLAIN), Attention(*VIDEO)),
            Case(VerticalSlash(*PROMPT), "forward", (e.ATTNKIT, e.PLAIN), Attention(*PROMPT, causal=True)),
        ),
        (
            Ratio("top-k's time / dense", ("plain",), 0.03, topic="top-k", cost="seconds"),
            Ratio("vertical-slash / dense", ("plain",), 5.0, topic="vertical-slash", speed="seconds"),
        ),
        as_time=True,
    ),
    Suite(
        "sla",
        "The whole Sparse-Linear Attention module, beside dense attention",
        tuple(
            Case(
                SparseLinear(*VIDEO),
                phase,
                (e.ATTNKIT, e.PLAIN, replace(e.CUDNN, plain=True)),
                Attention(*VIDEO),
            )
            for phase in TOGETHER
        ),
        (
            Ratio("forward / dense cuDNN", ("cudnn",), 5.0, phase="forward", speed="seconds"),
            Ratio("with backward / dense cuDNN", ("cudnn",), 4.0, phase="both", speed="seconds"),
        ),
        as_time=True,
    ),
)
