"""The portable back end: plain Triton, for NVIDIA from Ampere on and for AMD. It takes every option."""

import torch
from triton.runtime.interpreter import InterpretedFunction

from attnkit.backends.common.scores import TERMS
from attnkit.backends.common.split_kv import packs_heads
from attnkit.backends.side_kernels.cache_append import append
from attnkit.backends.side_kernels.check_edges import check_values
from attnkit.backends.triton.backward import backward
from attnkit.backends.triton.captured_gradients import captured_gradients
from attnkit.backends.triton.dual import dual
from attnkit.backends.triton.exact_delta import excess_share
from attnkit.backends.triton.forward import forward, portable_forward
from attnkit.backends.triton.hessian import hessian
from attnkit.backends.triton.probabilities import probabilities
from attnkit.backends.triton.tuning import choose_tiles, decode_tiles
from attnkit.problem import PARTIAL_TILES, SERVING, Problem
from attnkit.runtime.machine import Machine

__all__ = [
    "FEATURES",
    "append",
    "backward",
    "captured_gradients",
    "check_values",
    "declines",
    "describe",
    "dual",
    "excess_share",
    "forward",
    "hessian",
    "probabilities",
    "unavailable",
]

FEATURES = TERMS | PARTIAL_TILES | SERVING


def unavailable(machine: Machine) -> str | None:
    if machine.kind == "cuda" and int(machine.arch) < 80:
        return f"the GPU is sm_{machine.arch}, and it needs sm_80 or later"
    if not machine.is_gpu and not (machine.kind == "cpu" and isinstance(portable_forward, InterpretedFunction)):
        return "it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    return None


def declines(problem: Problem) -> str | None:
    if torch.float64 in (problem.dtype, problem.out_dtype):
        return "it does not compute in float64"
    if problem.inputs.q.dtype == torch.bfloat16 and not problem.machine.is_gpu:
        return "Triton's interpreter multiplies bfloat16 wrongly"
    return None


def describe(problem: Problem) -> str:
    tiles = {kernel: choose_tiles(problem, kernel) for kernel in ("forward", "dq", "dkdv")}
    decode = None
    if packs_heads(problem):
        tiles["forward"], decode = decode_tiles(problem)
    lines = [f"{name}: {x.owned} x {x.streamed} tiles, {x.warps} warps, {x.stages} stages" for name, x in tiles.items()]
    if decode:
        lines[0] += f", {decode.heads} heads packed, keys split in {decode.splits}"
    return "\n".join(lines)
