"""`attnkit demo`: one forward and backward on the best device, checked and timed beside PyTorch's."""

import torch

from attnkit.tools import system_info
from attnkit.tools.bench.cases import Case, Phase, Result
from attnkit.tools.bench.entrants import ATTNKIT, SDPA
from attnkit.tools.bench.measure import race_case
from attnkit.tools.bench.workloads import Attention
from attnkit.tools.tables import figure, show, show_table

WORKLOADS = {
    "cuda": Attention(4, 4096, 16, 128, causal=True),
    "cpu": Attention(1, 2048, 4, 64, causal=True, dtype=torch.float32),
}
BUDGET = 0.3  # seconds of timing for each figure
PHASES: tuple[Phase, ...] = ("forward", "backward")


def demo() -> bool:
    """True if attnkit's results were right."""
    device = system_info.best_device()
    workload = WORKLOADS[device.type]
    shape = (workload.batch, workload.length, workload.heads, workload.head_size)
    show(system_info.headline(system_info.hardware(), system_info.libraries()))
    show(f"attnkit.attention(q, k, v, causal=True) on {shape} {workload.dtype}", "bold")

    races = {phase: race_case(Case(workload, phase, (ATTNKIT, SDPA)), device, BUDGET) for phase in PHASES}
    show(f"backend: {races['forward'][0].backend}\n")
    rows = []
    for phase, (ours, theirs) in races.items():
        speedup = f"{ours.rate / theirs.rate:.2f} x" if ours.rate and theirs.rate else ""
        rows += [[phase, "attnkit", *_cells(ours), speedup], ["", "PyTorch SDPA", *_cells(theirs), ""]]
    show_table(["", "", "error against fp64", "ms", "TFLOP/s", "speed"], rows, labels=2)

    results = [result for pair in races.values() for result in pair]
    for result in results:
        if result.status != "ok":
            show(f"{result.entrant} {result.status} in {result.case}: {result.note}", "red")
    return all(result.status == "ok" for result in results if result.ours)


def _cells(result: Result) -> list[str]:
    if result.seconds is None or result.rate is None:
        return [result.status, "", ""]
    return [f"{result.error:.1e}", figure(result.seconds * 1e3), figure(result.rate)]
