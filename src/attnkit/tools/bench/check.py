"""Is an entrant's result right? A fast wrong answer must never be timed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnkit.tools.bench.workloads import Expected

# Of the error's norm to the exact result's. Sound kernels stay under a third of these.
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-4}


class Verdict(NamedTuple):
    error: float | None  # the largest relative error; None with dropout, where there is no exact result
    fault: str | None = None


def check(results: dict[str, Tensor], expected: dict[str, Expected], dropout_p: float = 0.0) -> Verdict:
    """Every result is finite throughout, and agrees with fp64 in the part that `expected` holds."""
    for name, result in results.items():
        if not result.isfinite().all():
            return Verdict(None, f"{name} is not finite")
    errors = []
    for name, (part, exact, tolerance) in expected.items():
        got = results[name].detach()[part].double()
        if got.shape != exact.shape:
            return Verdict(None, f"{name} has the wrong shape, {tuple(results[name].shape)}")
        if not dropout_p:
            errors.append(error := ((got - exact).norm() / exact.norm()).item())
            if not error <= (limit := tolerance or TOLERANCE[results["out"].dtype]):
                finite = error if math.isfinite(error) else None  # JSON has no NaN
                return Verdict(finite, f"{name} is off by {error:.2g}; the limit is {limit:g}")
        elif fault := _dropout_fault(got, exact, dropout_p):
            return Verdict(None, f"{name} {fault}")
    return Verdict(max(errors, default=None))


def _dropout_fault(got: Tensor, exact: Tensor, p: float) -> str | None:
    """Each library draws its own mask, so compare statistics with the exact result without dropout.

    Dropout leaves the mean alone, and adds noise of sqrt(p / (1 - p)) of a row's norm. That exposes a missing
    dropout, a missing rescale or wrong attention beneath. It cannot expose a backward that draws a different mask.
    """
    norms = exact.norm(dim=-1)
    rows = norms > 1e-3 * norms.mean()  # a query with one key has no gradient
    got, exact, norms = got[rows], exact[rows], norms[rows]
    # Row by row and clamped, or the few queries that see only a few keys would decide.
    gain = ((got * exact).sum(dim=-1) / norms**2).clamp(0, 2).mean().item()
    noise = ((got - exact).norm(dim=-1) / norms).median().item() / math.sqrt(p / (1 - p))
    if abs(gain - 1) > p / 2:
        return f"averages {gain:.2f} times the exact result"
    if not 0.3 < noise < 1.4:  # in a row of few keys the median lies well below the root mean square
        return f"has {noise:.2f} times the noise that dropout {p:g} makes"
    return None
