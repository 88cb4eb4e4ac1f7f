"""The suites of real networks: their shapes beside the best peer, and a layer that shares the GPU."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch

from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import APART, TOGETHER, Case, Phase, Suite
from attnkit.tools.bench.contention import HELD_SMS
from attnkit.tools.bench.goals import Ceiling, Ratio, against_fastest, by_phase
from attnkit.tools.bench.workloads import Attention

FUSED = (e.CUDNN, e.FA4)

# Self-attention at head sizes 64 and 128, which has the targets of the standard grid.
DENSE = {
    "llm qwen": Attention(1, 12288, 28, 128, causal=True, group=7),
    "llm llama": Attention(2, 8192, 32, 128, causal=True, group=4),
    "llm gpt2": Attention(16, 1024, 12, 64, causal=True),
    "bert": Attention(128, 128, 12, 64),
    "vit": Attention(256, 197, 12, 64),
    "dit flux": Attention(1, 4608, 24, 128),
    "dit wan": Attention(1, 32760, 12, 128),
    "unet sdxl": Attention(8, 4096, 10, 64),
}


def _packed(lengths: list[int]) -> Attention:
    return Attention(len(lengths), max(lengths), 12, 64, packed=tuple(lengths))


def _models() -> Iterator[Case]:
    peers: tuple[e.Entrant, ...]
    phase: Phase
    for name, workload in DENSE.items():
        peers = (*FUSED, e.FA2) if workload.length < 1024 else FUSED  # FA2's small tiles suit short sequences
        for phase in (*APART, "both"):
            yield Case(workload, phase, (e.ATTNKIT, *peers), topic="narrow", model=name)
    for name in ("llm llama", "unet sdxl"):
        trained = replace(DENSE[name], key_offset=8.0)
        yield Case(trained, "backward", (e.ATTNKIT, e.PLAIN, e.FA4), DENSE[name], model=name)
        yield Case(replace(DENSE[name], even=True), "backward", (e.ATTNKIT, e.PLAIN), DENSE[name], model=name)
    for name in ("llm llama", "llm gpt2"):
        yield Case(replace(DENSE[name], tracked=True), "forward", (e.ATTNKIT, e.PLAIN), DENSE[name], model=name)
    sentences = random.Random(0).choices(range(8, 129), k=1024)
    others = {
        "llm gemma": (Attention(1, 8192, 16, 256, causal=True, group=2), FUSED),
        "llm deepseek": (Attention(2, 8192, 32, 192, causal=True, value_size=128), FUSED),
        "swin": (Attention(4096, 49, 3, 32, bias=True), (e.CUDNN, e.EFFICIENT)),
        "dit xl": (Attention(32, 1024, 16, 72), (*FUSED, e.FA2)),
        "unet cross": (Attention(8, 77, 8, 40, queries=4096), (*FUSED, e.FA2, e.SDPA)),
        "vae": (Attention(2, 16384, 1, 512), (e.SDPA,)),
        "fp32 encoder": (Attention(8, 2048, 8, 64, dtype=torch.float32), (e.SDPA,)),
        "search queries": (_packed([16] * 4096), (e.FA4, e.FA2)),
        "sentences": (_packed(sentences), (e.FA4, e.FA2)),
    }
    for name, (workload, peers) in others.items():
        yield from (Case(workload, phase, (e.ATTNKIT, *peers), model=name) for phase in TOGETHER)


SUITES = (
    Suite(
        "models",
        "Shapes from real networks",
        tuple(_models()),
        (
            against_fastest("D 64 and 128, forward", 1.1, 1.0, topic="narrow", phase="forward"),
            against_fastest("D 64 and 128, backward", 1.06, 0.97, topic="narrow", phase="backward"),
            Ratio("D 64 and 128, with backward / the best peer", (), topic="narrow", phase="both"),
            against_fastest("D 256, forward", 1.02, topic="D256", phase="forward"),
            *by_phase("deepseek", "fa4", 1.0, ["forward"]),
            *by_phase("deepseek", "fa4", 1.1, ["both"]),
            *by_phase("vae", "sdpa", 3.0, ["forward"]),
            *by_phase("vae", "sdpa", 5.0, ["both"]),
            *by_phase("fp32", "sdpa", 1.2, ["both"]),
            Ratio("77 keys, forward / sdpa", ("sdpa",), 1.0, topic="cross", phase="forward"),
            Ratio("keys with an offset, backward / without", ("plain",), topic="offset"),
            Ratio("even attention, backward / uneven", ("plain",), topic="even"),
            Ratio("a forward in training / in inference", ("plain",), topic="tracked"),
            Ratio("packed / the best peer", (), topic="packed"),
            Ratio("every case / the best peer", ()),
        ),
    ),
    Suite(
        "contention",
        f"A forward's slowdown while another kernel holds {HELD_SMS} SMs",
        (Case(Attention(1, 2048, 32, 128, causal=True, group=4), "forward", (e.ATTNKIT, e.SDPA, *FUSED, e.FA2)),),
        (Ceiling("attnkit's slowdown", "slowdown", 1.25, entrant="attnkit"),),
        kind="slowdown",
        budget=0.1,
    ),
)
