"""The selectors' steps, each run by Triton or by PyTorch. q and k are (..., H, S, D) and track no gradient."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnkit.backends import dispatch
from attnkit.ops.attention.autograd import is_traced
from attnkit.ops.selection import cpu
from attnkit.ops.selection.cpu import block_total
from attnkit.problem import RUN
from attnkit.runtime.machine import machine_of
from attnkit.runtime.view import signature

Function = TypeVar("Function", bound=Callable[..., Any])


def uses_triton(x: Tensor) -> bool:
    return x.is_cuda if dispatch.forced is None else dispatch.forced != "cpu"


def run_plan(module: str, builder: str, tensors: tuple[Tensor, ...], *settings: Any) -> Any:
    """Runs `builder(*settings, signature, machine)` of a module that needs Triton, and so is imported only now."""
    device = tensors[0].device
    return getattr(_load(module, device), builder)(*settings, signature(tensors), machine_of(device))(*tensors)


@functools.cache
def _load(module: str, device: torch.device) -> Any:
    if reason := dispatch.unavailable("triton", machine_of(device)):
        raise ValueError(f"the triton back end declines this call: {reason}")
    return importlib.import_module(module)


def _step(name: str, tensors: tuple[Tensor, ...], *settings: Any) -> Any:
    if not uses_triton(tensors[0]):
        return getattr(cpu, name)(*tensors, *settings)
    results = run_plan("attnkit.ops.selection.gpu", name, tensors, *settings)
    return results[0] if len(results) == 1 else tuple(results)


def _operator(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """torch.compile needs operators. Eager calls go around them, as they cost tens of microseconds each."""

    def register(function: Any) -> Any:
        traced = torch.library.custom_op(f"attnkit::{function.__name__}", function, mutates_args=())
        traced.register_fake(fake)

        def call(*arguments: Any) -> Any:
            return traced(*arguments) if is_traced(arguments[0]) else function(*arguments)

        return call

    return register


def _fake_pool(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    rows = (*x.shape[:-2], block_total(x.shape[-2], block))
    return x.new_empty(*rows, x.shape[-1], dtype=torch.float32), x.new_empty(rows, dtype=torch.float32)


@_operator(_fake_pool)
def pool(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each block's mean row (..., H, N, D), and the mean cosine over all pairs of its rows (..., H, N), in fp32."""
    return _step("pool", (x,), block)


def _fake_best(q: Tensor, k: Tensor, keep: float, causal: bool, block_q: int, block_k: int) -> Tensor:
    blocks = block_total(q.shape[-2], block_q), block_total(k.shape[-2], block_k)
    return q.new_empty(*q.shape[:-2], *blocks, dtype=torch.bool)


@_operator(_fake_best)
def best_blocks(q: Tensor, k: Tensor, keep: float, causal: bool, block_q: int, block_k: int) -> Tensor:
    """A bool map (..., H, NQ, NK) of the key blocks whose means score best. Ties go to the earlier block.

    Taking the mean key from k first, as SLA does, would move all of a row's scores alike, and so is left out.
    """
    count = cpu.blocks_kept(keep, k.shape[-2], block_k)
    return _step("best_blocks", (q, k), count, causal, block_q, block_k)


def _fake_masses(q: Tensor, k: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(*q.shape[:-2], k.shape[-2], dtype=torch.float32) for _ in range(2))


@_operator(_fake_masses)
def weigh_lines(q: Tensor, k: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The causal probabilities of at most 64 queries, summed by key and by distance: two of (..., H, Sk)."""
    return _step("weigh_lines", (q, k, lse.contiguous()))


def _fake_lists(columns: Tensor, distances: Tensor, queries: int, keys: int) -> tuple[Tensor, ...]:
    rows = (*columns.shape[:-1], block_total(queries, RUN))
    room = torch.sym_min(distances.shape[-1], block_total(keys, RUN))
    shapes = (rows, (*rows, room), rows, (*rows, columns.shape[-1]))
    return tuple(columns.new_empty(shape, dtype=torch.int32) for shape in shapes)


@_operator(_fake_lists)
def list_lines(columns: Tensor, distances: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The lists of a `Pattern` that visits each head's ascending columns and descending distances, no key twice."""
    return _step("list_lines", (columns.contiguous(), distances.contiguous()), queries, keys)
