"""How much a call slows while another kernel holds some of the GPU's SMs, as a collective's does."""

import torch

from attnkit.tools import timing
from attnkit.tools.bench.cases import Case, Result
from attnkit.tools.bench.measure import GPU_PATIENCE, admit
from attnkit.tools.bench.worker import Announce

HELD_SMS = 16  # about what NCCL takes


def slowdown_case(case: Case, device: torch.device, budget: float, announce: Announce) -> list[Result]:
    """`seconds` is the time with every SM free."""
    from attnkit.tools.bench.sm_holder import Holder  # needs Triton

    with timing.side_stream(device):
        results, calls = admit(case, device, announce)
        announce(None)
        holder = Holder(HELD_SMS, device, limit=1 + 2 * budget)  # a sample takes a sixth of the budget, if not slowed
        announce(None, GPU_PATIENCE + 40 * budget * len(calls))
        contexts = {entrant.name: entrant.context for entrant in case.entrants}
        pairs, errors = timing.race_disturbed(calls, holder.hold, device=device, budget=budget, contexts=contexts)

    for entrant, result in zip(case.entrants, results, strict=True):
        if entrant.name in errors:  # timed eagerly, the host would hide the slowdown
            result.raised(RuntimeError(f"no graph could be captured: {errors[entrant.name]}"))
        elif entrant.name in pairs:
            free, held = pairs[entrant.name]
            result.seconds, result.slowdown = free, held / free
            result.rate = case.workload_of(entrant).work(case.phase) / free
    return results
