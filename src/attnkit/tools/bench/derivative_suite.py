"""The suites of forward mode and the double backward, each beside the pass that it differentiates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

import attnkit
from attnkit import reference
from attnkit.tools.bench import entrants as e
from attnkit.tools.bench.cases import Case, Suite
from attnkit.tools.bench.goals import Growth, Ratio
from attnkit.tools.bench.workloads import ALL, LAST, Attention, Draw, Expected, Forward, Inputs

Kind = Literal["jvp", "backward", "double-backward"]


@dataclass(frozen=True)
class Derivative(Attention):
    """Its "forward" is the derivative, with all three tangents. The result is the output's tangent, or q's part."""

    kind: Kind = "jvp"

    @property
    def variant(self) -> str:
        return f"{super().variant} {self.kind}"

    def inputs(self, draw: Draw) -> Inputs:
        made = super().inputs(draw)
        return made | {f"t{name}": draw.normal(*made[name].shape, dtype=self.dtype) for name in "qkv"}

    def call(self, inputs: Inputs, **extra: Any) -> Forward:
        return self.derivative_of(partial(attnkit.attention, causal=self.causal, **extra), inputs)

    def expected(self, inputs: Inputs, gradients: bool) -> dict[str, Expected]:
        """The last queries of the last head, whose results owe nothing to the others."""
        rows = (LAST, slice(-256, None), LAST)
        few = {
            name: x[rows if name in ("q", "tq", "dout") else (LAST, ALL, LAST)].double() for name, x in inputs.items()
        }
        return {
            "out": Expected(rows, self.derivative_of(lambda *x: reference.attention(*x, causal=self.causal)[0], few)())
        }

    def derivative_of(self, attend: Callable[..., Tensor], inputs: Inputs) -> Forward:
        primals, tangents = tuple(inputs[x] for x in "qkv"), tuple(inputs[f"t{x}"] for x in "qkv")
        if self.kind == "jvp":
            return lambda: torch.func.jvp(attend, primals, tangents)[1]
        leaves = [x.detach().requires_grad_() for x in (*primals, inputs["dout"])]
        backward = partial(torch.autograd.grad, attend(*leaves[:3]), leaves[:3], leaves[3], retain_graph=True)
        if self.kind == "double-backward":
            backward = partial(torch.autograd.grad, backward(create_graph=True), leaves, tangents, retain_graph=True)
        return lambda: backward()[0]


def _jvp_flash_attention(workload: Derivative, inputs: Inputs) -> Forward:
    try:
        from jvp_flash_attention.jvp_attention import JVPAttn
    except ImportError as error:
        raise e.CannotRun(f"not installed ({error})") from error
    heads_first = {name: x.transpose(1, 2).contiguous() for name, x in inputs.items()}
    forward = workload.derivative_of(partial(JVPAttn.fwd_dual, causal=workload.causal), heads_first)
    return lambda: forward().transpose(1, 2)


JVP_FA = e.Entrant("jvp-fa", _jvp_flash_attention, compiles="variant")


def _cases() -> Iterator[Case]:
    for length, causal in product((4096, 16384), (False, True)):
        sizes = (16384 // length, length, 16, 128, causal)
        yield Case(jvp := Derivative(*sizes), "forward", (e.ATTNKIT, e.PLAIN, JVP_FA), Attention(*sizes))
        second, first = replace(jvp, kind="double-backward"), replace(jvp, kind="backward")
        yield Case(second, "forward", (e.ATTNKIT, e.PLAIN), first)


KINDS: tuple[Kind, ...] = ("jvp", "double-backward")
SUITES = (
    Suite(
        "derivatives",
        "Forward mode beside the forward, and the backward of the backward beside the backward",
        tuple(_cases()),
        (
            Ratio("jvp, time / the forward's", ("plain",), 4.0, topic="jvp", cost="seconds"),
            Ratio("jvp / jvp-flash-attention", ("jvp-fa",), 3.0, speed="seconds"),
            Ratio("double backward, time / the backward's", ("plain",), 7.0, topic="double-backward", cost="seconds"),
        ),
        as_time=True,
    ),
    Suite(
        "derivative-memory",
        "Peak memory of forward mode and of the backward of the backward",
        tuple(
            Case(Derivative(1, length, 8, 128, True, kind=kind), "forward", (e.ATTNKIT,), topic=kind)
            for kind, length in product(KINDS, (16384, 163840))
        ),
        tuple(Growth(f"{kind}, power of the length", 1.05, kind) for kind in KINDS),
        kind="memory",
    ),
)
